// Attention with queries across the lanes, so that softmax needs no horizontal step.
//
// A task's rows are cut into panels of up to three vectors, each with its Q and O transposed. For each block of keys
// and each panel: S^T = K Q^T, then the softmax down the columns, then O^T += V^T P^T. In both products the panel
// supplies the vectors and stays in L1, and K and V supply the broadcast scalars, so that neither has to be transposed.
#if defined(FUSIUM_CPU_SDPA_MANY_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_MANY_ROWS_INL
#undef FUSIUM_CPU_SDPA_MANY_ROWS_INL
#else
#define FUSIUM_CPU_SDPA_MANY_ROWS_INL
#endif

#include <algorithm>

#include "cpu/microkernel-inl.hpp"
#include "cpu/sdpa_common-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// Fetches the rows that will be needed next, a few at a time, while a product keeps the processor busy. Rows that lie
/// far apart, as in BSHD, escape the hardware's own prefetching.
class Lookahead {
 public:
  Lookahead(const SdpaRun& run, const SdpaTask& task)
      : run_(run), task_(task), query_(run.problem, task), output_(query_) {}

  void want_keys(int first, int count) {
    key_ = first;
    keys_left_ = count;
  }
  void want_queries(int first, int count) {
    query_ = RowCursor(run_.problem, task_, first);
    queries_left_ = count;
  }
  void want_outputs(int first, int count) {
    output_ = RowCursor(run_.problem, task_, first);
    outputs_left_ = count;
  }

  HWY_INLINE void step() {
    if (keys_left_ > 0 || queries_left_ > 0 || outputs_left_ > 0) fetch_rows();
  }

 private:
  HWY_INLINE void fetch(SdpaProblem::Operand operand, i64 index, int columns, DType dtype) const {
    const auto size = static_cast<i64>(size_of(dtype));
    prefetch(run_.operands[operand] + index * size, columns * size);
  }

  HWY_NOINLINE void fetch_rows() {
    const SdpaProblem& p = run_.problem;
    if (keys_left_-- > 0) {
      fetch(SdpaProblem::kK, p.k.strides.at(task_.batch, task_.kv_head, key_), p.head_dim, p.dtype);
      fetch(SdpaProblem::kV, p.v.strides.at(task_.batch, task_.kv_head, key_++), p.v_dim, p.dtype);
    }
    if (queries_left_-- > 0) {
      fetch(SdpaProblem::kQ, query_.index_in(p.q), p.head_dim, p.dtype);
      query_.advance();
    }
    if (outputs_left_-- > 0) {
      fetch(SdpaProblem::kO, output_.index_in(p.o), p.v_dim, p.out_dtype);
      output_.advance();
    }
  }

  const SdpaRun& run_;
  const SdpaTask& task_;
  RowCursor query_;
  RowCursor output_;
  int key_ = 0;
  i64 keys_left_ = 0;
  i64 queries_left_ = 0;
  i64 outputs_left_ = 0;
};

template <Words32 kKind>
class ManyRows {
 public:
  ManyRows(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch)
      : run_(run),
        p_(run.problem),
        task_(task),
        scratch_(scratch),
        visibility_(p_.visibility()),
        factor_(p_.score_scale().log2_factor),
        qk_pitch_(run.blocking.qk_pitch),
        v_pitch_(run.blocking.v_pitch),
        qk_steps_(ceil_div(p_.head_dim, kPerWord)),
        ahead_(run, task) {}

  void run() {
    const int padded_rows = round_up(task_.rows, kLanes);
    std::fill_n(scratch_.max, padded_rows, -kInfinity);
    std::fill_n(scratch_.sum, padded_rows, 0.0F);
    std::fill_n(scratch_.o, padded_rows * v_pitch_, 0.0F);

    int key = task_.key_begin;
    do {
      const int end = lesser(key + run_.blocking.keys, task_.key_end);
      const bool first = key == task_.key_begin;
      const bool last = end == task_.key_end;
      pack_keys(key, greater(end - key, 0));
      ahead_.want_keys(end, lesser(run_.blocking.keys, task_.key_end - end));
      for_each_panel([&](int row, int vectors) HWY_ATTR {
        const int next_row = lesser(row + vectors * kLanes, task_.rows);
        if (first) pack_queries(row, vectors);
        if (first) ahead_.want_queries(next_row, lesser(kMaxVectors * kLanes, task_.rows - next_row));
        if (last) ahead_.want_outputs(row, next_row - row);
        if (const int count = lesser(end, key_end(next_row - 1)) - key; count > 0) {
          if (vectors == 3) attend<3>(row, key, count);
          if (vectors == 2) attend<2>(row, key, count);
          if (vectors == 1) attend<1>(row, key, count);
        }
        if (last) finish(row, vectors);
      });
      key = end;
    } while (key < task_.key_end);
  }

 private:
  static constexpr int kPerWord = kKind == Words32::pairs ? 2 : 1;

  /// Calls body(first row, vectors). A single vector makes a poor tile, so the last four are two and two.
  template <class Body>
  void for_each_panel(const Body& body) const {
    for (int row = 0; row < task_.rows;) {
      const int left = ceil_div(task_.rows - row, kLanes);
      const int vectors = left == 4 ? 2 : lesser(left, kMaxVectors);
      body(row, vectors);
      row += vectors * kLanes;
    }
  }

  [[nodiscard]] int key_end(int row) const { return visibility_.end(RowCursor(p_, task_, row).position()); }

  /// Turns rows of f32 that came from bf16 into rows of pairs, in place.
  void pair_columns(float* rows, int count) const {
    for (float* row = rows; row < rows + count * qk_pitch_; row += qk_pitch_) {
      for (int i = 0; i < p_.head_dim; i += kLanes) store(load(row + i), reinterpret_cast<bf16*>(row) + i);
    }
  }

  void pack_queries(int row, int vectors) const {
    const i64 width = i64{vectors} * kLanes;
    float* const rows = scratch_.rows;
    RowCursor cursor(p_, task_, row);
    for (int first = 0; first < width; first += kLanes) {
      const int count = lesser(task_.rows - row - first, kLanes);
      load_queries(run_, cursor, count, rows);
      if constexpr (kKind == Words32::pairs) pair_columns(rows, count);
      std::fill(rows + count * qk_pitch_, rows + kLanes * qk_pitch_, 0.0F);
      for (int step = 0; step < qk_steps_; step += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = load(rows + i * qk_pitch_ + step);
        transpose(square);
        for (int i = 0; i < kLanes; ++i) store(square[i], scratch_.q + row * qk_pitch_ + (step + i) * width + first);
      }
    }
  }

  void pack_keys(int key, int count) const {
    load_keys(run_, SdpaProblem::kK, task_, key, count, scratch_.k);
    load_keys(run_, SdpaProblem::kV, task_, key, count, scratch_.v);
    if constexpr (kKind == Words32::pairs) {
      pair_columns(scratch_.k, count);
      for (int row = 0; row < count; row += 2) {
        const float* source = scratch_.v + row * v_pitch_;
        for (int i = 0; i < p_.v_dim; i += kLanes) {
          const Vec second = row + 1 < count ? load(source + v_pitch_ + i) : hn::Zero(kF);
          store(make_pairs(load(source + i), second), scratch_.v + row / 2 * v_pitch_ + i);
        }
      }
    }
  }

  /// One panel against the first `count` keys of the block that starts at `key`.
  template <int kVectors>
  void attend(int row, int key, int count) {
    Vec max[kVectors];
    Vec shrink[kVectors];
    for (int v = 0; v < kVectors; ++v) max[v] = load(scratch_.max + row + v * kLanes);
    score<kVectors>(row, key, count, max);
    weigh<kVectors>(row, count, max, shrink);
    add_values<kVectors>(row, count, shrink);
  }

  /// Fills scratch's scores, hides what each row may not see, and raises `max`.
  template <int kVectors>
  HWY_NOINLINE void score(int row, int key, int count, Vec (&max)[kVectors]) {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    const int all_see = key_end(row) - key;
    float ends[kWidth];  // Within the block, so floats hold them exactly.
    if (all_see < count) {
      RowCursor cursor(p_, task_, row);
      for (int i = 0; i < kWidth; ++i, cursor.advance())
        ends[i] = static_cast<float>(lesser(visibility_.end(cursor.position()) - key, count));
    }

    const float* const q = scratch_.q + row * qk_pitch_;
    float* const scores = scratch_.scores;
    cover<kMaxRows<kVectors>>(0, count, [&]<int kRows>(int first) FUSIUM_LAMBDA {
      ahead_.step();
      Tile<kRows, kVectors, kKind> tile;
      tile.accumulate(scratch_.k + first * qk_pitch_, qk_pitch_, 1, q, kWidth, qk_steps_);
      if (first + kRows > all_see) {
        tile.for_each([&](int r, int v) FUSIUM_LAMBDA {
          const auto visible = hn::Lt(splat(static_cast<float>(first + r)), load(ends + v * kLanes));
          tile.sums[r][v] = hn::IfThenElse(visible, tile.sums[r][v], splat(-kInfinity));
        });
      }
      tile.for_each([&](int r, int v) FUSIUM_LAMBDA {
        store(tile.sums[r][v], scores + (first + r) * kWidth + v * kLanes);
        if (r > 0) tile.sums[0][v] = hn::Max(tile.sums[0][v], tile.sums[r][v]);
      });
      FUSIUM_UNROLL
      for (int v = 0; v < kVectors; ++v) max[v] = hn::Max(max[v], tile.sums[0][v]);
    });
  }

  /// Replaces the scores by their weights, and gives the factor by which earlier weights `shrink`.
  template <int kVectors>
  HWY_NOINLINE void weigh(int row, int count, const Vec (&max)[kVectors], Vec (&shrink)[kVectors]) const {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    const Vec factor = splat(factor_);
    constexpr int kTogether = 4;
    std::fill(scratch_.scores + count * kWidth, scratch_.scores + round_up(count, kTogether) * kWidth, -kInfinity);
    for (int v = 0; v < kVectors; ++v) {
      float* const scores = scratch_.scores + v * kLanes;
      const Vec base = softmax_base(max[v]);
      Vec sum = hn::Zero(kF);
      for (int key = 0; key < count; key += kTogether) {
        const auto weights = softmax_weights(
            Bundle<kTogether>::of([&](int i) FUSIUM_LAMBDA { return load(scores + (key + i) * kWidth); }), base,
            factor);
        sum = hn::Add(sum, hn::Add(hn::Add(weights[0], weights[1]), hn::Add(weights[2], weights[3])));
        FUSIUM_UNROLL
        for (int i = 0; i < kTogether; i += kPerWord) {
          store(kPerWord == 1 ? weights[i] : make_pairs(weights[i], weights[i + kPerWord - 1]),
                scores + (key + i) / kPerWord * kWidth);
        }
      }
      const int at = row + v * kLanes;
      shrink[v] = softmax_weight(load(scratch_.max + at), base, factor);
      store(max[v], scratch_.max + at);
      store(hn::MulAdd(load(scratch_.sum + at), shrink[v], sum), scratch_.sum + at);
    }
  }

  /// Each block's sum starts from zero, which keeps long sums accurate.
  template <int kVectors>
  HWY_NOINLINE void add_values(int row, int count, const Vec (&shrink)[kVectors]) const {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    float* const o = scratch_.o + row * v_pitch_;
    cover<kMaxRows<kVectors>>(0, p_.v_dim, [&]<int kRows>(int first) FUSIUM_LAMBDA {
      Tile<kRows, kVectors, kKind> tile;
      tile.accumulate(scratch_.v + first, 1, v_pitch_, scratch_.scores, kWidth, ceil_div(count, kPerWord));
      tile.for_each([&](int r, int v) FUSIUM_LAMBDA {
        float* const at = o + (first + r) * kWidth + v * kLanes;
        store(hn::MulAdd(load(at), shrink[v], tile.sums[r][v]), at);
      });
    });
  }

  void finish(int row, int vectors) const {
    const i64 width = i64{vectors} * kLanes;
    float* const rows = scratch_.rows;
    RowCursor cursor(p_, task_, row);
    for (int first = 0; first < width; first += kLanes) {
      for (int column = 0; column < p_.v_dim; column += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = load(scratch_.o + row * v_pitch_ + (column + i) * width + first);
        transpose(square);
        for (int i = 0; i < kLanes; ++i) store(square[i], rows + i * v_pitch_ + column);
      }
      for (int i = 0; i < lesser(task_.rows - row - first, kLanes); ++i, cursor.advance()) {
        finish_row(run_, task_, cursor, rows + i * v_pitch_, scratch_.max[row + first + i],
                   scratch_.sum[row + first + i]);
      }
    }
  }

  const SdpaRun& run_;
  const SdpaProblem& p_;
  const SdpaTask& task_;
  const SdpaScratch scratch_;
  const Visibility visibility_;
  const float factor_;
  const i64 qk_pitch_;
  const i64 v_pitch_;
  const int qk_steps_;
  Lookahead ahead_;
};

inline void attend_many_rows(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch) {
  if constexpr (constexpr Words32 kBf16 = kHasPairs ? Words32::pairs : Words32::floats; kHasPairs) {
    if (run.problem.dtype == DType::bf16) return ManyRows<kBf16>(run, task, scratch).run();
  }
  ManyRows<Words32::floats>(run, task, scratch).run();
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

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

#include "cpu/sdpa_cache-inl.hpp"
#include "cpu/sdpa_dropout-inl.hpp"
#include "cpu/sdpa_lookahead-inl.hpp"
#include "cpu/sdpa_panels-inl.hpp"
#include "cpu/sdpa_scores-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

template <Words32 kKind>
class ManyRows {
 public:
  ManyRows(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch, float* parts)
      : run_(run),
        p_(run.problem),
        task_(task),
        scratch_(scratch),
        parts_(parts),
        k_(run.k, run.pages, task.batch, task.kv_head),
        v_(run.v, run.pages, task.batch, task.kv_head),
        qk_pitch_(run.blocking.qk_pitch),
        v_pitch_(run.blocking.v_pitch),
        qk_steps_(ceil_div(p_.head_dim, kPerWord)),
        values_(p_.v_in_k && kPerWord == 1 ? scratch.k : scratch.v),
        values_pitch_(values_ == scratch.k ? qk_pitch_ : v_pitch_),
        ahead_(run, task, k_, v_) {}

  void run() {
    const AmxScope scope(amx());
    const std::span<SdpaPanel> panels = make_panels(run_, task_, scratch_.panels, scratch_.facts);
    Reach reach;
    for (const SdpaPanel& panel : panels) reach.add(panel.reach);
    const Range share = task_.share_of(reach.some);

    for (Range block = first_run(run_, reach, share); !block.empty();) {
      const Range rest{block.end, share.end};
      const Range next = first_run(run_, reach, rest);
      pack_keys(block);
      ahead_.want_keys(next, ceil_div(kMaxRows<2>, static_cast<int>(panels.size())));
      for (SdpaPanel& panel : panels) attend_block(panel, block, rest);
      block = next;
    }
    for (SdpaPanel& panel : panels) {
      if (panel.started) continue;
      start(panel);
      std::fill_n(scratch_.o + panel.row * v_pitch_, width_of(panel) * p_.v_dim, 0.0F);
      finish(panel);
    }
  }

 private:
  static constexpr int kPerWord = HWY_NAMESPACE::kPerWord<kKind>;

  [[nodiscard]] bool amx() const { return uses_amx<kKind>(run_); }

  void attend_block(SdpaPanel& panel, Range block, Range rest) {
    visit_runs<kKind>(
        run_, task_, ahead_, panel, block, rest,
        [&]() FUSIUM_LAMBDA {
          start(panel);
          pack_queries(panel);
        },
        [&]<int kVectors>(Range keys, int offset) FUSIUM_LAMBDA { attend<kVectors>(panel, keys, offset); },
        [&]() FUSIUM_LAMBDA { finish(panel); });
  }

  void start(const SdpaPanel& panel) const {
    std::fill_n(scratch_.max + panel.row, width_of(panel), -kInfinity);
    std::fill_n(scratch_.sum + panel.row, width_of(panel), 0.0F);
  }

  void pack_queries(const SdpaPanel& panel) const {
    const int row = panel.row;
    const i64 width = width_of(panel);
    const i64 pitch = qk_pitch_;
    float* const q = scratch_.q + row * pitch;
    float* const rows = scratch_.rows;
    RowCursor cursor(p_, task_, row);
    for (int first = 0; first < width; first += kLanes) {
      const int count = lesser(task_.rows - row - first, kLanes);
      load_queries(run_, cursor, count, rows);
      pack_lanes<kKind>(rows, pitch, count, p_.head_dim, q + first, width);
    }
  }

  void pack_keys(Range block) const {
    if constexpr (kKind == Words32::pairs) {
      k_.convert_to_column_pairs(block, scratch_.k, qk_pitch_);
      v_.convert_to_row_pairs(block, scratch_.v, v_pitch_);
      if (amx()) pairs_to_columns(scratch_.v, v_pitch_, block.end - block.begin, p_.v_dim, scratch_.v_columns);
    } else {
      k_.convert(block, scratch_.k, qk_pitch_);
      if (!p_.v_in_k) v_.convert(block, scratch_.v, v_pitch_);
    }
  }

  /// One panel against a run of keys, which begins `offset` keys into the block.
  template <int kVectors>
  void attend(const SdpaPanel& panel, Range keys, int offset) {
    const int row = panel.row;
    const int count = keys.end - keys.begin;
    const ScoreChanges changes(run_, panel.reach, keys);
    if (changes.reads_mask()) ahead_.want_mask(scratch_.facts + row, panel.rows, keys);
    Vec max[kVectors];
    Vec shrink[kVectors];
    const float* const k = scratch_.k + offset * qk_pitch_;
    if (amx()) {
      multiply_keys(k, qk_pitch_, count, p_.head_dim, scratch_.q + row * qk_pitch_, width_of(panel), scratch_.scores,
                    ahead_);
    } else {
      score<kVectors>(row, k, count, max);
    }
    if (changes.any())
      changes.apply_to_panel(scratch_.facts + row, panel.rows, kVectors * kLanes, scratch_.scores, scratch_.rows);
    if (changes.any() || amx()) find_max<kVectors>(count, max);
    weigh<kVectors>(row, count, max, shrink);
    if (run_.rules.dropout.threshold != 0)
      drop_in_panel<kKind>(run_.rules.dropout, scratch_.facts + row, panel.rows, keys, kVectors * kLanes,
                           scratch_.scores);
    if (amx()) return add_values_on_amx(panel, offset, count, shrink);
    add_values<kVectors>(panel, values_ + offset / kPerWord * values_pitch_, count, shrink);
  }

  /// Fills scratch's scores, and gives each row's greatest.
  template <int kVectors>
  HWY_NOINLINE void score(int row, const float* k, int count, Vec (&max)[kVectors]) {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    const float* const q = scratch_.q + row * qk_pitch_;
    float* const scores = scratch_.scores;
    for (Vec& each : max) each = splat(-kInfinity);
    cover<kMaxRows<kVectors>>(0, count, [&]<int kRows>(int first) FUSIUM_LAMBDA {
      ahead_.step();
      Tile<kRows, kVectors, kKind> tile;
      tile.accumulate(k + first * qk_pitch_, qk_pitch_, 1, q, kWidth, qk_steps_);
      tile.for_each([&](int r, int v) FUSIUM_LAMBDA {
        store(tile.sums[r][v], scores + (first + r) * kWidth + v * kLanes);
        if (r > 0) tile.sums[0][v] = hn::Max(tile.sums[0][v], tile.sums[r][v]);
      });
      FUSIUM_UNROLL
      for (int v = 0; v < kVectors; ++v) max[v] = hn::Max(max[v], tile.sums[0][v]);
    });
  }

  template <int kVectors>
  HWY_INLINE void find_max(int count, Vec (&max)[kVectors]) const {
    const float* const scores = scratch_.scores;
    Bundle<kVectors> found = -kInfinity;
    for (int key = 0; key < count; key += 2) {
      const float* const first = scores + key * kVectors * kLanes;
      const float* const second = key + 1 < count ? first + kVectors * kLanes : first;
      found = Bundle<kVectors>::of([&](int v) FUSIUM_LAMBDA {
        return hn::Max(found[v], hn::Max(load(first + v * kLanes), load(second + v * kLanes)));
      });
    }
    for (int v = 0; v < kVectors; ++v) max[v] = found[v];
  }

  /// Replaces the scores by their weights, and gives the factor by which earlier weights `shrink`.
  template <int kVectors>
  HWY_NOINLINE void weigh(int row, int count, const Vec (&block_max)[kVectors], Vec (&shrink)[kVectors]) const {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    const Vec factor = splat(run_.units.log2_unit);
    constexpr int kTogether = 4;
    std::fill(scratch_.scores + count * kWidth, scratch_.scores + round_up(count, kTogether) * kWidth, -kInfinity);
    for (int v = 0; v < kVectors; ++v) {
      float* const scores = scratch_.scores + v * kLanes;
      const int at = row + v * kLanes;
      const Vec max = hn::Max(load(scratch_.max + at), block_max[v]);
      const Vec base = softmax_base(max);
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
      shrink[v] = softmax_weight(load(scratch_.max + at), base, factor);
      store(max, scratch_.max + at);
      store(hn::MulAdd(load(scratch_.sum + at), shrink[v], sum), scratch_.sum + at);
    }
  }

  /// Each block's sum starts from zero, which keeps long sums accurate.
  template <int kVectors>
  HWY_NOINLINE void add_values(const SdpaPanel& panel, const float* values, int count,
                               const Vec (&shrink)[kVectors]) const {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    float* const o = scratch_.o + panel.row * v_pitch_;
    const bool started = panel.started;
    cover<kMaxRows<kVectors>>(0, p_.v_dim, [&]<int kRows>(int first) FUSIUM_LAMBDA {
      Tile<kRows, kVectors, kKind> tile;
      tile.accumulate(values + first, 1, values_pitch_, scratch_.scores, kWidth, ceil_div(count, kPerWord));
      const auto at = [&](int r, int v) FUSIUM_LAMBDA { return o + (first + r) * kWidth + v * kLanes; };
      if (started) {
        tile.for_each([&](int r, int v)
                          FUSIUM_LAMBDA { tile.sums[r][v] = hn::MulAdd(load(at(r, v)), shrink[v], tile.sums[r][v]); });
      }
      tile.for_each([&](int r, int v) FUSIUM_LAMBDA { store(tile.sums[r][v], at(r, v)); });
    });
  }

  HWY_NOINLINE void add_values_on_amx(const SdpaPanel& panel, int offset, int count, const Vec* shrink) const {
    const i64 width = width_of(panel);
    float* const o = scratch_.o + panel.row * v_pitch_;
    for (int first = 0; first < width && panel.started; first += kLanes) {
      const Vec factor = shrink[first / kLanes];
      if (hn::AllTrue(kF, hn::Eq(factor, splat(1)))) continue;
      const float* const end = o + p_.v_dim * width;
#pragma GCC unroll 4
      for (float* at = o + first; at < end; at += width) store(hn::Mul(load(at), factor), at);
    }
    multiply_columns(scratch_.v_columns + offset / 2, p_.v_dim, scratch_.scores, count, width, o, panel.started);
  }

  void finish(const SdpaPanel& panel) const {
    const int row = panel.row;
    const i64 width = width_of(panel);
    const i64 pitch = v_pitch_;
    const float* const o = scratch_.o + row * pitch;
    float* const rows = scratch_.rows;
    RowCursor cursor(p_, task_, row);
    for (int first = 0; first < width; first += kLanes) {
      lanes_to_rows(o + first, width, p_.v_dim, rows, pitch);
      for (int i = 0; i < lesser(task_.rows - row - first, kLanes); ++i, cursor.advance()) {
        finish_row(run_, parts_, row + first + i, cursor, rows + i * pitch, scratch_.max[row + first + i],
                   scratch_.sum[row + first + i]);
      }
    }
  }

  const SdpaRun& run_;
  const SdpaProblem& p_;
  const SdpaTask& task_;
  const SdpaScratch scratch_;
  float* const parts_;
  const CacheReader k_;
  const CacheReader v_;
  const i64 qk_pitch_;
  const i64 v_pitch_;
  const int qk_steps_;
  const float* const values_;  ///< The block of V, which may be that of K.
  const i64 values_pitch_;
  Lookahead ahead_;
};

inline void attend_many_rows(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch, float* parts) {
  if (run.problem.dtype == DType::bf16) return ManyRows<kBf16Words>(run, task, scratch, parts).run();
  ManyRows<Words32::floats>(run, task, scratch, parts).run();
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

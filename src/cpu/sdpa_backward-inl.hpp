// Attention's backward pass for some rows of one sequence and KV head, on the forward pass's panels.
//
// For each block of keys and each panel, five products share the weights P^T and the scores' gradients dS^T:
//   S^T = K Q^T     dP^T = V dO^T     dQ^T += K^T dS^T    with the panel's rows across the lanes,
//   dV += P^T dO    dK += dS^T Q                          with the head's columns across them.
// In the last two, P^T and dS^T supply the broadcast scalars, so neither is ever transposed.
#if defined(FUSIUM_CPU_SDPA_BACKWARD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_BACKWARD_INL
#undef FUSIUM_CPU_SDPA_BACKWARD_INL
#else
#define FUSIUM_CPU_SDPA_BACKWARD_INL
#endif

#include <algorithm>

#include "cpu/sdpa_backward_kernels.hpp"
#include "cpu/sdpa_dropout-inl.hpp"
#include "cpu/sdpa_lookahead-inl.hpp"
#include "cpu/sdpa_panels-inl.hpp"
#include "cpu/sdpa_scores-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

template <Words32 kKind>
class Backward {
 public:
  Backward(const BackwardRun& run, const SdpaTask& task, const BackwardScratch& scratch, const BackwardSums& sums)
      : run_(run),
        p_(run.problem),
        wanted_(run.gradients),
        task_(task),
        scratch_(scratch),
        sums_(sums),
        k_(run.k, run.pages, task.batch, task.kv_head),
        v_(run.v, run.pages, task.batch, task.kv_head),
        qk_pitch_(run.blocking.qk_pitch),
        v_pitch_(run.blocking.v_pitch),
        needs_d_scores_(wanted_.dq || wanted_.dk || wanted_.d_mask),
        ahead_(run, task, k_, v_, &wanted_) {}

  void run() {
    const AmxScope scope(amx());
    const std::span<SdpaPanel> panels = make_panels(run_, task_, scratch_.panels, scratch_.facts);
    Reach reach;
    for (const SdpaPanel& panel : panels) reach.add(panel.reach);
    if (!needs_d_scores_ && !wanted_.dv) reach = {};

    for (Range block = first_run(run_, reach, reach.some); !block.empty();) {
      const Range rest{block.end, reach.some.end};
      const Range next = first_run(run_, reach, rest);
      pack_keys(block);
      ahead_.want_keys(next, ceil_div(kMaxRows<2>, static_cast<int>(panels.size())));
      for (SdpaPanel& panel : panels) visit_block(panel, block, rest);
      block = next;
    }
    for (const SdpaPanel& panel : panels) {
      if (panel.started) continue;
      pack_rows(panel);
      store_dq(panel);
    }
  }

 private:
  using enum SdpaBackwardProblem::Operand;
  static constexpr int kPerWord = HWY_NAMESPACE::kPerWord<kKind>;
  static constexpr bool kPairs = kKind == Words32::pairs;

  [[nodiscard]] bool amx() const { return uses_amx<kKind>(run_); }

  void visit_block(SdpaPanel& panel, Range block, Range rest) {
    visit_runs<kKind>(
        run_, task_, ahead_, panel, block, rest, [&]() FUSIUM_LAMBDA { pack_rows(panel); },
        [&]<int kVectors>(Range keys, int offset) FUSIUM_LAMBDA { visit<kVectors>(panel, keys, offset); },
        [&]() FUSIUM_LAMBDA { store_dq(panel); });
  }

  void pack_keys(Range block) const {
    if constexpr (kPairs) {
      k_.convert_to_column_pairs(block, scratch_.k, qk_pitch_);
      k_.convert_to_row_pairs(block, scratch_.k_pairs, qk_pitch_);
      if (needs_d_scores_) v_.convert_to_column_pairs(block, scratch_.v, v_pitch_);
      if (amx())
        pairs_to_columns(scratch_.k_pairs, qk_pitch_, block.end - block.begin, p_.head_dim, scratch_.k_columns);
    } else {
      k_.convert(block, scratch_.k, qk_pitch_);
      if (needs_d_scores_) v_.convert(block, scratch_.v, v_pitch_);
    }
  }

  HWY_NOINLINE void pack_rows(const SdpaPanel& panel) const {
    const i64 width = width_of(panel);
    RowCursor cursor(p_, task_, panel.row);
    for (int first = 0; first < panel.rows; first += kLanes) {
      const int row = panel.row + first;
      const int count = lesser(panel.rows - first, kLanes);
      const auto pack = [&](float* panels, float* rows, i64 pitch, int columns, const auto& read) FUSIUM_LAMBDA {
        float* const own = rows + row / kPerWord * pitch;
        float* const floats = kPairs ? scratch_.rows : own;
        read(floats);
        if constexpr (kPairs) pair_rows(floats, pitch, count, columns, own, pitch);
        pack_lanes<kKind>(floats, pitch, count, columns, panels + panel.row * pitch + first, width);
      };
      pack(scratch_.d_o_panels, scratch_.d_o_rows, v_pitch_, p_.v_dim,
           [&](float* rows) FUSIUM_LAMBDA { read_d_o(cursor, row, count, rows); });
      pack(scratch_.q_panels, scratch_.q_rows, qk_pitch_, p_.head_dim,
           [&](float* rows) FUSIUM_LAMBDA { load_queries(run_, cursor, count, rows); });
    }
    for (int row = panel.row + panel.rows; row < panel.row + width; ++row) silence(row);
    if (!amx()) return;
    complete_square(scratch_.q_rows + panel.row / 2 * qk_pitch_, qk_pitch_, panel.rows);
    complete_square(scratch_.d_o_rows + panel.row / 2 * v_pitch_, v_pitch_, panel.rows);
  }

  /// Converts `count` rows of dO to f32, and finds what their scores are measured from.
  void read_d_o(RowCursor cursor, int row, int count, float* target) const {
    float* const o = scratch_.rows + kLanes * v_pitch_;
    const auto read = [&](int operand, const HeadLayout& layout, DType dtype, float* floats) FUSIUM_LAMBDA {
      with_element_type(dtype, [&]<class T>(T) FUSIUM_LAMBDA {
        load_row(reinterpret_cast<const T*>(run_.operands[operand]) + cursor.index_in(layout.strides),
                 layout.strides.column, p_.v_dim, floats);
      });
    };
    for (const int end = row + count; row < end; ++row, cursor.advance(), target += v_pitch_) {
      read(kDO, wanted_.d_o, p_.dtype, target);
      read(SdpaProblem::kO, p_.o, p_.out_dtype, o);
      Vec dot = hn::Zero(kF);
      for (int i = 0; i < p_.v_dim; i += kLanes) dot = hn::MulAdd(load(target + i), load(o + i), dot);
      describe_softmax(cursor, row, hn::ReduceSum(kF, dot));
    }
  }

  HWY_INLINE void describe_softmax(const RowCursor& cursor, int row, float d_o_dot_o) const {
    const auto read = [&](int operand, const HeadLayout& layout) FUSIUM_LAMBDA {
      return reinterpret_cast<const float*>(run_.operands[operand])[cursor.index_in(layout.strides)];
    };
    const float lse = read(SdpaProblem::kLse, p_.lse);
    if (lse == -kInfinity) return silence(row);
    const float rest = p_.lse_rest ? read(SdpaProblem::kLseRest, *p_.lse_rest) : 0;
    const float delta = wanted_.d_lse ? d_o_dot_o - read(kDLse, *wanted_.d_lse) : d_o_dot_o;
    scratch_.lse[row] = lse;
    scratch_.lse_rest[row] = rest;
    scratch_.delta[row] = delta;
    if (!wanted_.d_sinks) return;
    const float sink = run_.rules.sinks.at(task_.batch, cursor.head());
    sums_.d_sinks[cursor.head() % p_.group()] -= delta * std::exp(sink - lse - rest);
  }

  /// Gives every key of a row the weight 0.
  void silence(int row) const {
    scratch_.lse[row] = kInfinity;
    scratch_.lse_rest[row] = scratch_.delta[row] = 0;
  }

  /// One panel against a run of keys, which begins `offset` keys into the block.
  template <int kVectors>
  void visit(const SdpaPanel& panel, Range keys, int offset) {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    const int row = panel.row;
    const int count = keys.end - keys.begin;
    float* const weights = scratch_.weights;
    float* const d_scores = scratch_.d_scores;
    const ScoreChanges changes(run_, panel.reach, keys);
    if (changes.reads_mask()) ahead_.want_mask(scratch_.facts + row, panel.rows, keys);

    multiply<kVectors>(scratch_.k + offset * qk_pitch_, qk_pitch_, count, scratch_.q_panels + row * qk_pitch_,
                       p_.head_dim, weights);
    if (changes.any())
      changes.apply_to_panel(scratch_.facts + row, panel.rows, kWidth, weights, scratch_.rows, scratch_.spare);
    if (needs_d_scores_)
      multiply<kVectors>(scratch_.v + offset * v_pitch_, v_pitch_, count, scratch_.d_o_panels + row * v_pitch_,
                         p_.v_dim, d_scores);
    if (run_.rules.dropout.threshold != 0) {
      weigh<true>(panel, keys);
    } else {
      weigh<false>(panel, keys);
    }

    const i64 key = keys.begin - task_.visibility.keys.begin;
    if (wanted_.dv)
      add_by_key<kVectors>(weights, count, panel, scratch_.d_o_rows, v_pitch_, p_.v_dim, sums_.dv + key * v_pitch_);
    if (wanted_.d_mask) add_to_d_mask(panel, keys);
    for (i64 i = 0; run_.rules.softcap != 0 && i < count * kWidth; i += kLanes)
      store(hn::Mul(load(d_scores + i), load(scratch_.spare + i)), d_scores + i);
    if (wanted_.dq) add_to_dq<kVectors>(panel, offset, count);
    if (wanted_.dk)
      add_by_key<kVectors>(d_scores, count, panel, scratch_.q_rows, qk_pitch_, p_.head_dim, sums_.dk + key * qk_pitch_);
  }

  /// `count` rows of K or V times a panel.
  template <int kVectors>
  HWY_NOINLINE void multiply(const float* rows, i64 pitch, int count, const float* panel, int columns, float* target) {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    if (amx()) return multiply_keys(rows, pitch, count, columns, panel, kWidth, target, ahead_);
    cover<kMaxRows<kVectors>>(0, count, [&]<int kRows>(int first) FUSIUM_LAMBDA {
      ahead_.step();
      Tile<kRows, kVectors, kKind> tile;
      tile.accumulate(rows + first * pitch, pitch, 1, panel, kWidth, ceil_div(columns, kPerWord));
      tile.for_each([&](int r, int v)
                        FUSIUM_LAMBDA { store(tile.sums[r][v], target + (first + r) * kWidth + v * kLanes); });
    });
  }

  /// Replaces the scores by the weights that dropout keeps, and dP by dS.
  template <bool kDropout>
  HWY_NOINLINE void weigh(const SdpaPanel& panel, Range keys) const {
    constexpr int kTogether = 4;
    const i64 width = width_of(panel);
    const Vec unit = splat(run_.units.unit);
    const Vec gain = splat(run_.rules.dropout.gain);
    for (int first = 0; first < width; first += kLanes) {
      const int row = panel.row + first;
      const Draws draws(run_.rules.dropout, scratch_.facts + row, kDropout ? panel.rows - first : 1);
      const Vec less_lse = hn::Neg(load(scratch_.lse + row));
      const Vec less_rest = hn::Mul(load(scratch_.lse_rest + row), splat(-kLog2E));
      const Vec delta = load(scratch_.delta + row);
      float* weights = scratch_.weights + first;
      float* d_scores = scratch_.d_scores + first;
      for (int key = keys.begin; key < keys.end; key += kTogether) {
        const auto scores = Bundle<kTogether>::of([&](int i) FUSIUM_LAMBDA { return load(weights + i * width); });
        // No weight is above 1. The bound keeps one finite where the LSE is enormous and its rest is missing.
        const auto some = exp2(at_most(fma(fma(scores, unit, less_lse), kLog2E, less_rest), 1.0F));
        FUSIUM_UNROLL
        for (int i = 0; i < kTogether; ++i, weights += width, d_scores += width) {
          Vec kept = some[i];
          Vec d_weight = load(d_scores);
          if constexpr (kDropout) {
            const Vec keeps = draws.kept(key + i);
            kept = hn::And(kept, keeps);
            d_weight = hn::And(hn::Mul(d_weight, gain), keeps);
          }
          store(kept, weights);
          store(hn::Mul(some[i], hn::Sub(d_weight, delta)), d_scores);
        }
      }
    }
  }

  /// Adds to each key's sums its `factors` times the panel's `rows`. Pairs of the factors are made in place.
  template <int kVectors>
  HWY_NOINLINE void add_by_key(float* factors, int count, const SdpaPanel& panel, const float* rows, i64 pitch,
                               int columns, float* sums) const {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    if constexpr (kPairs) pair_columns(factors, kWidth, count, kWidth);
    rows += panel.row / kPerWord * pitch;
    const int steps = ceil_div(panel.rows, kPerWord);
    if (amx()) {
      std::fill(factors + count * kWidth, factors + round_up(count, kLanes) * kWidth, 0.0F);
      return amx_multiply({.left = factors,
                           .left_pitch = kWidth,
                           .right = rows,
                           .right_pitch = pitch,
                           .sums = sums,
                           .sum_pitch = pitch,
                           .rows = count,
                           .steps = steps,
                           .columns = columns,
                           .add = true});
    }
    const int vectors = ceil_div(columns, kLanes);
    cover<kMaxRows<2>>(0, count, [&]<int kRows>(int key) FUSIUM_LAMBDA {
      cover<2>(0, vectors, [&]<int kColumns>(int vector) FUSIUM_LAMBDA {
        Tile<kRows, kColumns, kKind> tile;
        tile.accumulate(factors + key * kWidth, kWidth, 1, rows + vector * kLanes, pitch, steps);
        tile.for_each([&](int r, int v) FUSIUM_LAMBDA {
          float* const at = sums + (key + r) * pitch + (vector + v) * kLanes;
          store(hn::Add(load(at), tile.sums[r][v]), at);
        });
      });
    });
  }

  template <int kVectors>
  HWY_NOINLINE void add_to_dq(const SdpaPanel& panel, int offset, int count) const {
    constexpr i64 kWidth = i64{kVectors} * kLanes;
    if constexpr (kPairs) pair_rows(scratch_.d_scores, kWidth, count, kWidth, scratch_.spare, kWidth);
    const float* const k = (kPairs ? scratch_.k_pairs : scratch_.k) + offset / kPerWord * qk_pitch_;
    const float* const d_scores = kPairs ? scratch_.spare : scratch_.d_scores;
    float* const dq = scratch_.dq + panel.row * qk_pitch_;
    const bool started = panel.started;
    if (amx())
      return multiply_columns(scratch_.k_columns + offset / 2, p_.head_dim, scratch_.spare, count, kWidth, dq, started);
    cover<kMaxRows<kVectors>>(0, p_.head_dim, [&]<int kRows>(int first) FUSIUM_LAMBDA {
      Tile<kRows, kVectors, kKind> tile;
      tile.accumulate(k + first, 1, qk_pitch_, d_scores, kWidth, ceil_div(count, kPerWord));
      tile.for_each([&](int r, int v) FUSIUM_LAMBDA {
        float* const at = dq + (first + r) * kWidth + v * kLanes;
        store(started ? hn::Add(load(at), tile.sums[r][v]) : tile.sums[r][v], at);
      });
    });
  }

  HWY_NOINLINE void add_to_d_mask(const SdpaPanel& panel, Range keys) const {
    const i64 width = width_of(panel);
    const int count = keys.end - keys.begin;
    const HeadStrides& strides = run_.mask_sums;
    std::fill(scratch_.d_scores + count * width, scratch_.d_scores + round_up(count, kLanes) * width, 0.0F);
    RowCursor cursor(p_, task_, panel.row);
    for (int first = 0; first < panel.rows; first += kLanes) {
      lanes_to_rows(scratch_.d_scores + first, width, count, scratch_.rows, kMaxBlockKeys);
      for (int i = 0; i < lesser(panel.rows - first, kLanes); ++i, cursor.advance()) {
        const float* const row = scratch_.rows + i * kMaxBlockKeys;
        float* const sums = sums_.d_mask + strides.at(0, cursor.head() % p_.group(), cursor.position());
        if (strides.column == 0) {
          Vec total = hn::Zero(kF);
          for (int key = 0; key < count; key += kLanes) total = hn::Add(total, load(row + key));
          *sums += hn::ReduceSum(kF, total);
          continue;
        }
        for (int key = 0; key < count; key += kLanes)
          store(hn::Add(load(sums + keys.begin + key), load(row + key)), sums + keys.begin + key);
      }
    }
  }

  HWY_NOINLINE void store_dq(const SdpaPanel& panel) const {
    if (!wanted_.dq) return;
    const HeadStrides& strides = wanted_.dq->strides;
    const float scale = run_.rules.factor();
    RowCursor cursor(p_, task_, panel.row);
    for (int first = 0; first < panel.rows; first += kLanes) {
      if (panel.started)
        lanes_to_rows(scratch_.dq + panel.row * qk_pitch_ + first, width_of(panel), p_.head_dim, scratch_.rows,
                      qk_pitch_);
      for (int i = 0; i < lesser(panel.rows - first, kLanes); ++i, cursor.advance()) {
        store_scaled(panel.started ? scratch_.rows + i * qk_pitch_ : nullptr, scale, p_.head_dim, run_.operands[kDQ],
                     p_.dtype, cursor.index_in(strides), strides.column);
      }
    }
  }

  const BackwardRun& run_;
  const SdpaProblem& p_;
  const SdpaBackwardProblem& wanted_;
  const SdpaTask& task_;
  const BackwardScratch scratch_;
  const BackwardSums sums_;
  const CacheReader k_;
  const CacheReader v_;
  const i64 qk_pitch_;
  const i64 v_pitch_;
  const bool needs_d_scores_;
  Lookahead ahead_;
};

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

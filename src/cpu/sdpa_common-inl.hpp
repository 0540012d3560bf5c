// How attention's kernels read a row of Q, weigh its scores, and finish it.
#if defined(FUSIUM_CPU_SDPA_COMMON_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_COMMON_INL
#undef FUSIUM_CPU_SDPA_COMMON_INL
#else
#define FUSIUM_CPU_SDPA_COMMON_INL
#endif

#include <cmath>

#include "cpu/math-inl.hpp"
#include "cpu/microkernel-inl.hpp"
#include "cpu/sdpa_kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

template <Words32 kKind>
constexpr int kPerWord = kKind == Words32::pairs ? 2 : 1;
/// The best way to multiply bf16.
constexpr Words32 kBf16Words = kHasPairs ? Words32::pairs : Words32::floats;

/// Rounds `count` rows of f32 to bf16, in place, which makes pairs of their columns. Zeros complete the last vector.
inline void pair_columns(float* rows, i64 pitch, int count, int columns) {
  for (float* row = rows; row < rows + count * pitch; row += pitch) {
    int i = 0;
    for (; i < columns; i += kLanes) store(load(row + i), reinterpret_cast<bf16*>(row) + i);
    if (i % (2 * kLanes) != 0) store(hn::Zero(kF), reinterpret_cast<bf16*>(row) + i);
  }
}

/// Rounds `count` rows, which begin at row_of(index), to bf16, and makes pairs of each two neighbours.
template <class RowOf>
HWY_INLINE void pair_rows(const RowOf& row_of, int count, int columns, float* target, i64 target_pitch) {
  for (int row = 0; row < count; row += 2, target += target_pitch) {
    const auto* const first = row_of(row);
    const auto* const second = row + 1 < count ? row_of(row + 1) : nullptr;
    for (int i = 0; i < columns; i += kLanes)
      store(make_pairs(load(first + i), second != nullptr ? load(second + i) : hn::Zero(kF)), target + i);
  }
}

inline void pair_rows(const float* rows, i64 pitch, int count, int columns, float* target, i64 target_pitch) {
  pair_rows([&](i64 row) FUSIUM_LAMBDA { return rows + row * pitch; }, count, columns, target, target_pitch);
}

/// Calls body(index, cursor) for the rows of all of a task's KV heads.
template <class Body>
HWY_INLINE void for_each_row(const SdpaProblem& p, const SdpaTask& task, const Body& body) {
  for (int head = 0; head < task.kv_heads; ++head) {
    RowCursor cursor(p, task.of_head(head));
    for (int row = 0; row < task.rows; ++row, cursor.advance()) body(head * task.rows + row, cursor);
  }
}

/// Converts `count` rows of Q to f32, with the sign of the scale.
inline void load_queries(const SdpaRun& run, RowCursor& cursor, int count, float* target) {
  const SdpaProblem& p = run.problem;
  const float sign = run.units.q_sign;
  with_element_type(p.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    for (int row = 0; row < count; ++row, cursor.advance(), target += run.blocking.qk_pitch) {
      load_row(reinterpret_cast<const T*>(run.operands[SdpaProblem::kQ]) + cursor.index_in(p.q.strides),
               p.q.strides.column, p.head_dim, target);
      if (sign == 1) continue;
      for (int i = 0; i < p.head_dim; i += kLanes) store(hn::Mul(load(target + i), splat(sign)), target + i);
    }
  });
}

/// What a row's scores are measured from: its maximum, unless it has seen no key.
HWY_INLINE Vec softmax_base(Vec max) { return hn::IfThenZeroElse(hn::Eq(max, splat(-kInfinity)), max); }

template <int kCount>
HWY_INLINE Bundle<kCount> softmax_weights(const Bundle<kCount>& scores, Vec base, Vec log2_factor) {
  return exp2((scores - base) * log2_factor);
}

HWY_INLINE Vec softmax_weight(Vec score, Vec base, Vec log2_factor) {
  return softmax_weights<1>(score, base, log2_factor)[0];
}

/// Writes `row` times `factor`, or zeros if there is no row, to the elements from `start` on.
HWY_INLINE void store_scaled(const float* row, float factor, int columns, std::byte* data, DType dtype, i64 start,
                             i64 stride) {
  with_element_type(dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    T* target = reinterpret_cast<T*>(data) + start;
    const Vec factors = splat(factor);
    int i = 0;
    if (stride == 1 && row != nullptr) {
      for (; i + kLanes <= columns; i += kLanes) store(hn::Mul(load(row + i), factors), target + i);
    }
    for (; i < columns; i += kLanes) {
      store(row == nullptr ? hn::Zero(kF) : hn::Mul(load(row + i), factors), target + i * stride, stride, columns - i);
    }
  });
}

/// The same for a row of O, with its LSE.
HWY_INLINE void store_row(const SdpaRun& run, int batch, int head, int position, const float* row, float factor,
                          float lse, float lse_rest = 0) {
  const SdpaProblem& p = run.problem;
  store_scaled(row, factor, p.v_dim, run.operands[SdpaProblem::kO], p.out_dtype, p.o.strides.at(batch, head, position),
               p.o.strides.column);
  if (p.has_lse)
    reinterpret_cast<float*>(run.operands[SdpaProblem::kLse])[p.lse.strides.at(batch, head, position)] = lse;
  if (p.lse_rest) {
    reinterpret_cast<float*>(run.operands[SdpaProblem::kLseRest])[p.lse_rest->strides.at(batch, head, position)] =
        std::isfinite(lse) ? lse_rest : 0;
  }
}

inline void clear_rows(const SdpaRun& run, int batch, int head, Range rows) {
  for (int position = rows.begin; position < rows.end; ++position)
    store_row(run, batch, head, position, nullptr, 0, -kInfinity);
}

/// Divides a row's weighted sums by the sum of its weights, the sink's included, and writes it and its LSE.
HWY_INLINE void store_result(const SdpaRun& run, const RowCursor& cursor, const float* row, float max, float sum) {
  const SideTensor& sinks = run.rules.sinks;
  const bool has_sink = sinks.data != nullptr;
  Sunk sunk{.lse = -kInfinity, .factor = 1};
  double largest = -kInfinity;  // Exact, as the product of two floats is.
  float log_sum = 0;
  if (sum != 0 && (run.problem.has_lse || has_sink)) {
    largest = double{max} * run.units.unit;
    log_sum = std::log(sum);
    sunk.lse = static_cast<float>(largest + log_sum);
  }
  const float sink = has_sink ? sinks.at(cursor.batch(), cursor.head()) : -kInfinity;
  sunk = add_sink(sunk.lse, sink);
  double rest = largest - sunk.lse + log_sum;
  if (has_sink && run.problem.lse_rest) {
    const double sink_rest = double{sink} - sunk.lse;
    rest = greater(rest, sink_rest) + std::log1p(std::exp(-std::abs(rest - sink_rest)));
  }
  store_row(run, cursor.batch(), cursor.head(), cursor.position(), sum == 0 ? nullptr : row,
            sunk.factor * run.rules.dropout.gain / sum, sunk.lse, static_cast<float>(rest));
}

/// A row that has been through some of its keys, laid out as SdpaKernels::Attend says.
class Part {
 public:
  Part(const SdpaRun& run, float* parts, int row)
      : run_(run), sums_(parts + i64{row} * run.blocking.v_pitch), end_(sums_ + run.blocking.v_pitch) {}

  [[nodiscard]] float* sums() const { return sums_; }
  [[nodiscard]] float& max() const { return end_[-2]; }
  [[nodiscard]] float& total() const { return end_[-1]; }

  /// The pitch leaves room for the maximum and the total, but perhaps in the last vector of the sums.
  void assign(const float* sums, float max, float total) const {
    load_row(sums, 1, run_.problem.v_dim, sums_);
    this->max() = max;
    this->total() = total;
  }

  /// Takes in the same row's part for other keys.
  void absorb(const float* sums, float max, float total) const {
    const float joint_max = greater(this->max(), max);
    const Vec base = softmax_base(splat(joint_max));
    const Vec own = softmax_weight(splat(this->max()), base, splat(run_.units.log2_unit));
    const Vec other = softmax_weight(splat(max), base, splat(run_.units.log2_unit));
    const float joint_total = hn::GetLane(own) * this->total() + hn::GetLane(other) * total;
    for (int i = 0; i < run_.problem.v_dim; i += kLanes)
      store(hn::MulAdd(other, load(sums + i), hn::Mul(own, load(sums_ + i))), sums_ + i);
    this->max() = joint_max;
    this->total() = joint_total;
  }

 private:
  const SdpaRun& run_;
  float* sums_;
  float* end_;
};

/// Hands over a task's row that has been through all of the task's keys.
HWY_INLINE void finish_row(const SdpaRun& run, float* parts, int row, const RowCursor& cursor, const float* sums,
                           float max, float total) {
  if (parts == nullptr) return store_result(run, cursor, sums, max, total);
  Part(run, parts, row).assign(sums, max, total);
}

inline void merge_splits(const SdpaRun& run, const SdpaTask& task, float* parts, i64 pitch) {
  for_each_row(run.problem, task, [&](int row, const RowCursor& cursor) FUSIUM_LAMBDA {
    const Part first(run, parts, row);
    for (int split = 1; split < task.splits; ++split) {
      const Part other(run, parts + split * pitch, row);
      first.absorb(other.sums(), other.max(), other.total());
    }
    store_result(run, cursor, first.sums(), first.max(), first.total());
  });
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

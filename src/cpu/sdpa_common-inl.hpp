// How attention's kernels find their operands, and what they do with a finished row.
#if defined(FUSIUM_CPU_SDPA_COMMON_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_COMMON_INL
#undef FUSIUM_CPU_SDPA_COMMON_INL
#else
#define FUSIUM_CPU_SDPA_COMMON_INL
#endif

#include <cmath>

#include "cpu/math-inl.hpp"
#include "cpu/sdpa_kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// Steps through a task's rows without dividing.
class RowCursor {
 public:
  RowCursor(const SdpaProblem& p, const SdpaTask& task, int row = 0)
      : batch_(task.batch),
        group_(p.group()),
        first_head_(task.kv_head * group_),
        member_(static_cast<int>((task.row + row) % group_)),
        position_(static_cast<int>((task.row + row) / group_)) {}

  [[nodiscard]] int position() const { return position_; }
  [[nodiscard]] i64 index_in(const HeadLayout& layout) const {
    return layout.strides.at(batch_, first_head_ + member_, position_);
  }
  /// The row's place among all of the problem's.
  [[nodiscard]] i64 ordinal(const SdpaProblem& p) const {
    return (i64{batch_} * p.heads + first_head_ + member_) * p.q_len + position_;
  }

  void advance() {
    if (++member_ < group_) return;
    member_ = 0;
    ++position_;
  }

 private:
  int batch_;
  int group_;
  int first_head_;
  int member_;
  int position_;
};

template <class T>
HWY_INLINE const T* key_row(const SdpaRun& run, SdpaProblem::Operand operand, const SdpaTask& task, int key) {
  const HeadLayout& layout = operand == SdpaProblem::kK ? run.problem.k : run.problem.v;
  return reinterpret_cast<const T*>(run.operands[operand]) + layout.strides.at(task.batch, task.kv_head, key);
}

/// Converts `count` rows of K or V, from `key` on, to f32.
inline void load_keys(const SdpaRun& run, SdpaProblem::Operand operand, const SdpaTask& task, int key, int count,
                      float* target) {
  const bool is_k = operand == SdpaProblem::kK;
  const HeadStrides strides = is_k ? run.problem.k.strides : run.problem.v.strides;
  const int columns = is_k ? run.problem.head_dim : run.problem.v_dim;
  const i64 pitch = is_k ? run.blocking.qk_pitch : run.blocking.v_pitch;
  with_element_type(run.problem.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    const T* source = key_row<T>(run, operand, task, key);
    if (strides.row == 1 && strides.column > 1) {  // Transposed in memory.
      for (int row = 0; row < count; row += kLanes) {
        for (int column = 0; column < columns; column += kLanes) {
          Vec square[kLanes];
          for (int i = 0; i < kLanes; ++i)
            square[i] = load(source + row + (column + i) * strides.column, 1, column + i < columns ? count - row : 0);
          transpose(square);
          for (int i = 0; i < kLanes; ++i) store(square[i], target + (row + i) * pitch + column);
        }
      }
      return;
    }
    for (int row = 0; row < count; ++row) {
      prefetch(source + (row + 8) * strides.row, columns * sizeof(T));
      load_row(source + row * strides.row, strides.column, columns, target + row * pitch);
    }
  });
}

/// Converts `count` rows of Q to f32, with the sign of the scale.
inline void load_queries(const SdpaRun& run, RowCursor& cursor, int count, float* target) {
  const SdpaProblem& p = run.problem;
  const float sign = p.score_scale().sign;
  with_element_type(p.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    for (int row = 0; row < count; ++row, cursor.advance(), target += run.blocking.qk_pitch) {
      load_row(reinterpret_cast<const T*>(run.operands[SdpaProblem::kQ]) + cursor.index_in(p.q), p.q.strides.column,
               p.head_dim, target);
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

/// Divides a row's weighted sums by the sum of its weights, and writes it and its LSE.
inline void store_result(const SdpaRun& run, const RowCursor& cursor, const float* row, float max, float sum) {
  const SdpaProblem& p = run.problem;
  with_element_type(p.out_dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    T* target = reinterpret_cast<T*>(run.operands[SdpaProblem::kO]) + cursor.index_in(p.o);
    const i64 stride = p.o.strides.column;
    const int columns = p.v_dim;
    const Vec inverse = splat(1 / sum);
    int i = 0;
    if (stride == 1 && sum != 0) {
      for (; i + kLanes <= columns; i += kLanes) store(hn::Mul(load(row + i), inverse), target + i);
    }
    for (; i < columns; i += kLanes) {
      store(sum == 0 ? hn::Zero(kF) : hn::Mul(load(row + i), inverse), target + i * stride, stride, columns - i);
    }
  });
  if (p.has_lse) {
    reinterpret_cast<float*>(run.operands[SdpaProblem::kLse])[cursor.index_in(p.lse)] =
        (sum == 0 ? 0 : max * static_cast<float>(std::abs(p.scale))) + std::log(sum);
  }
}

HWY_INLINE float* parts_of(const SdpaRun& run, const RowCursor& cursor) {
  return run.parts + cursor.ordinal(run.problem) * run.blocking.splits * run.blocking.v_pitch;
}

/// Hands over a row that has been through all of its task's keys.
HWY_INLINE void finish_row(const SdpaRun& run, const SdpaTask& task, const RowCursor& cursor, const float* row,
                           float max, float sum) {
  if (run.blocking.splits == 1) return store_result(run, cursor, row, max, sum);
  const i64 pitch = run.blocking.v_pitch;
  float* part = parts_of(run, cursor) + task.split * pitch;
  load_row(row, 1, run.problem.v_dim, part);
  part[pitch - 2] = max;
  part[pitch - 1] = sum;
}

inline void merge_splits(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch) {
  const i64 pitch = run.blocking.v_pitch;
  const Vec factor = splat(run.problem.score_scale().log2_factor);
  RowCursor cursor(run.problem, task);
  for (int row = 0; row < task.rows; ++row, cursor.advance()) {
    const float* parts = parts_of(run, cursor);
    const float* const end = parts + run.blocking.splits * pitch;
    float max = -kInfinity;
    for (const float* part = parts; part < end; part += pitch) max = greater(max, part[pitch - 2]);

    float sum = 0;
    std::fill_n(scratch.o, pitch, 0.0F);
    for (const float* part = parts; part < end; part += pitch) {
      const Vec weight = softmax_weight(splat(part[pitch - 2]), softmax_base(splat(max)), factor);
      sum += hn::GetLane(weight) * part[pitch - 1];
      for (int i = 0; i < run.problem.v_dim; i += kLanes)
        store(hn::MulAdd(weight, load(part + i), load(scratch.o + i)), scratch.o + i);
    }
    store_result(run, cursor, scratch.o, max, sum);
  }
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

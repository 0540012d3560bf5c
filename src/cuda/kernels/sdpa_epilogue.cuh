// Writes one warp's finished rows of attention.
#pragma once

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/sdpa_schedule.hpp"

namespace fusium::cuda {

FUSIUM_DEVICE float log_sum_exp(SoftmaxPart part, ScoreScale scale) {
  return fmaf(part.max, scale.log2_factor * kLn2, logf(part.sum));
}

/// Stores the normalized strip `o`, whose first packed row is `first`, and its LSE. A staged `o` is left to the caller.
template <class Out, SdpaStore kStore, class Softmax, int kOutputs>
FUSIUM_DEVICE void store_strip(const float (&o)[kOutputs], const Softmax& softmax, const SdpaOutput& output,
                               const SdpaSchedule& schedule, const SdpaWork& work, int first, ScoreScale scale) {
  if (kStore == SdpaStore::staged && output.lse == nullptr) return;
  const int split = kStore == SdpaStore::parts ? work.split : 0;
  FUSIUM_UNROLL
  for (int half = 0; half < 2; ++half) {
    const QueryRow query = schedule.query(work, first + lane_row(half));
    if constexpr (kStore != SdpaStore::staged) {
      Out* row = static_cast<Out*>(output.o) + output.o_strides.at(work.batch, query.head, query.position) +
                 split * output.o_split_stride;
      store_row<kStore != SdpaStore::elements>(row, output.o_strides.column, query.exists ? output.v_dim : 0, o, half);
    }
    if (output.lse != nullptr && query.exists && lane_column() == 0) {
      const i64 index = output.lse_strides.at(work.batch, query.head, query.position) + split * output.lse_split_stride;
      const SoftmaxPart part{softmax.max[half], softmax.sum[half]};
      if constexpr (kStore == SdpaStore::parts) {
        static_cast<SoftmaxPart*>(output.lse)[index] = part;
      } else {
        static_cast<float*>(output.lse)[index] = log_sum_exp(part, scale);
      }
    }
  }
}

}  // namespace fusium::cuda

// Adds up the splits of a weight's gradient, and takes it from the form back to the real weight.
#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/weight_gradient_config.hpp"

namespace fusium::cuda {

template <class Out>
struct GradientJoin {
  using Params = JoinParams;
  static constexpr int kMaxThreads = kJoinThreads;
  static constexpr int kMinBlocks = 8;

  static FUSIUM_DEVICE void run(const Params& p) {
    const i64 index = i64{blockIdx.x} * kMaxThreads + threadIdx.x;
    int rest = static_cast<int>(index);
    const int channel = p.sizes[4].take(rest);
    int tap[3];
    FUSIUM_UNROLL
    for (int axis = 2; axis >= 0; --axis) tap[axis] = p.sizes[1 + axis].take(rest);
    const ColumnTarget column{.phase = {}, .channel = p.sizes[0].take(rest)};
    const i64 offset = index < p.count ? p.form.weight_offset(p.strides, rest, column, tap, channel) : kNoWeight;
    wait_for_previous_kernel();
    if (offset == kNoWeight) return;

    const auto* const parts = static_cast<const Accumulator<Out>*>(p.sums) + index;
    Accumulator<Out> sum = 0;
#pragma unroll 16
    for (int split = 0; split < p.splits; ++split) sum += parts[split * p.count];
    static_cast<Out*>(p.weight)[offset] = narrow<Out>(sum);
  }
};

}  // namespace fusium::cuda

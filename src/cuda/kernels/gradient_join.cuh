// Adds up the splits of a weight's gradient, and takes it from the form back to the real weight.
#pragma once

#include "cuda/kernels/run.cuh"
#include "cuda/kernels/weight_gradient_config.hpp"

namespace fusium::cuda {

/// A thread takes kChannels, which are neighbours in the real weight too.
template <class Out, int kChannels>
struct GradientJoin {
  using Params = JoinParams;
  static constexpr int kMaxThreads = kJoinThreads;
  static constexpr int kMinBlocks = 8;

  static FUSIUM_DEVICE void run(const Params& p) {
    const i64 index = (i64{blockIdx.x} * kMaxThreads + threadIdx.x) * kChannels;
    int rest = static_cast<int>(index);
    const int channel = p.sizes[4].take(rest);
    int tap[3];
    FUSIUM_UNROLL
    for (int axis = 2; axis >= 0; --axis) tap[axis] = p.sizes[1 + axis].take(rest);
    const ColumnTarget column{.phase = {}, .channel = p.sizes[0].take(rest)};
    const i64 offset = index < p.count ? p.form.weight_offset(p.strides, rest, column, tap, channel) : kNoWeight;
    wait_for_previous_kernel();
    if (offset == kNoWeight) return;

    using Sum = Accumulator<Out>;
    Sum sums[kChannels] = {};
#pragma unroll(16 / kChannels)
    for (int split = 0; split < p.splits; ++split) {
      const auto part = Packet<Sum, kChannels>::load(static_cast<const Sum*>(p.sums) + index + split * p.count, true);
      FUSIUM_UNROLL
      for (int i = 0; i < kChannels; ++i) sums[i] += part[i];
    }
    FUSIUM_UNROLL
    for (int i = 0; i < kChannels; ++i) static_cast<Out*>(p.weight)[offset + i * p.strides[5]] = narrow<Out>(sums[i]);
  }
};

}  // namespace fusium::cuda

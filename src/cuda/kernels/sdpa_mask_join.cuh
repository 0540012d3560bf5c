// Adds up the splits of a mask's gradient, an element to a thread.
#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/sdpa_backward_params.hpp"

namespace fusium::cuda {

template <class Out>
struct SdpaMaskJoin {
  using Params = SdpaMaskJoinParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 4;

  static FUSIUM_DEVICE void run(const Params& p) {
    auto index = static_cast<int>(blockIdx.x * kMaxThreads + threadIdx.x);
    wait_for_previous_kernel();
    if (index >= p.count) return;
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < p.splits; ++split) sum += p.parts[split * p.count + index];
    const int column = p.columns.take(index);
    const int row = p.rows.take(index);
    const int head = p.heads.take(index);
    const HeadStrides& strides = p.d_mask.strides;
    static_cast<Out*>(p.d_mask.data)[strides.at(index, head, row) + column * strides.column] = narrow<Out>(sum);
  }
};

}  // namespace fusium::cuda

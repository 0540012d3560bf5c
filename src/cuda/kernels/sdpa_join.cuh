// Adds up the parts of a gradient that several blocks have summed: of a mask's, or of dK and dV.
#pragma once

#include "cuda/kernels/run.cuh"
#include "cuda/kernels/sdpa_backward_params.hpp"

namespace fusium::cuda {

/// A thread takes kColumns, which are contiguous and aligned if there are several.
template <class Out, int kColumns>
struct SdpaJoin {
  using Params = SdpaJoinParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 4;

  static FUSIUM_DEVICE void run(const Params& p) {
    const auto block = static_cast<int>(blockIdx.x);
    const bool second = block >= p.first_blocks;
    const Params::Gradient& g = p.gradients[second ? 1 : 0];
    auto index = static_cast<int>((block - (second ? p.first_blocks : 0)) * kMaxThreads + threadIdx.x) * kColumns;
    wait_for_previous_kernel();
    if (index >= g.count) return;
    float sums[kColumns] = {};
#pragma unroll(16 / kColumns)
    for (int part = 0; part < p.parts; ++part) {
      const auto values = Packet<float, kColumns>::load(g.parts + i64{part} * g.count + index, true);
      FUSIUM_UNROLL
      for (int i = 0; i < kColumns; ++i) sums[i] += values[i];
    }
    const int column = g.columns.take(index);
    const int row = g.rows.take(index);
    const int head = g.heads.take(index);
    const HeadStrides& strides = g.output.strides;
    Out* const target = static_cast<Out*>(g.output.data) + strides.at(index, head, row) + column * strides.column;
    Packet<Out, kColumns>::of(sums).store(target, true);
  }
};

}  // namespace fusium::cuda

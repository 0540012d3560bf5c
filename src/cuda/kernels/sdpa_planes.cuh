// Splits Q, K, V or dO, in f32 and any strides, into the planes that the backward kernel on Hopper loads.
#pragma once

#include "cuda/kernels/planes.cuh"
#include "cuda/kernels/sdpa_backward_sm90_config.hpp"

namespace fusium::cuda {

/// With kVectors, the rows are contiguous, aligned, and whole vectors.
template <bool kVectors>
struct SdpaPlanes {
  using Params = SdpaPlanesParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 4;

  static FUSIUM_DEVICE void run(const Params& p) {
    constexpr int kAtOnce = kMaxThreads / 16;
    const auto first = static_cast<int>(blockIdx.x * Params::kRows + threadIdx.x / 16);
    const auto column = static_cast<int>(threadIdx.x % 16 * 4);
    wait_for_previous_kernel();
    u32 words[Params::kRows / kAtOnce][4] = {};
    FUSIUM_UNROLL
    for (int i = 0; i < Params::kRows / kAtOnce; ++i) {
      int batch = first + i * kAtOnce;
      const bool exists = batch < p.count;
      const int row = p.rows.take(batch);
      const int head = p.heads.take(batch);
      const f32* const source = static_cast<const f32*>(p.input.data) + p.input.strides.at(batch, head, row);
      FUSIUM_UNROLL
      for (int j = 0; j < 4; j += kVectors ? 4 : 1) {
        load_global<kVectors ? 16 : 4>(words[i] + j, source + (column + j) * p.input.strides.column,
                                       exists && column + j < p.input.columns);
      }
    }
    FUSIUM_UNROLL
    for (int i = 0; i < Params::kRows / kAtOnce; ++i) {
      const i64 row = first + i * kAtOnce;
      u32 planes[3][2];
      split_strip<false>(words[i], planes);
      FUSIUM_UNROLL
      for (int plane = 0; plane < 3; ++plane)
        store_global<8>(static_cast<bf16*>(p.planes) + (3 * row + plane) * 64 + column, planes[plane], row < p.count);
    }
  }
};

}  // namespace fusium::cuda

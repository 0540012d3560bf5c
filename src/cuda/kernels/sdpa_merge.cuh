// Joins the results of attention over split keys: a block for each row, a warp for every few splits.
#pragma once

#include "cuda/kernels/sdpa_epilogue.cuh"

namespace fusium::cuda {

template <class Out>
struct SdpaMerge {
  using Params = SdpaMergeParams;
  static constexpr int kMaxThreads = 32 * kSdpaMergeWarps;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const u32 row = blockIdx.x;
    const auto index_in = [&](const HeadStrides& strides) {
      return strides.at(row / p.q_len / p.heads, row / p.q_len % p.heads, row % p.q_len);
    };
    const SoftmaxPart* parts = static_cast<const SoftmaxPart*>(p.parts.lse) + index_in(p.parts.lse_strides);
    const float* partial = static_cast<const float*>(p.parts.o) + index_in(p.parts.o_strides);
    Out* result = static_cast<Out*>(p.result.o) + index_in(p.result.o_strides);
    wait_for_previous_kernel();

    SoftmaxPart whole{-infinity(), 0};
    for (int s = lane_index(); s < p.splits; s += 32)
      whole.max = fmaxf(whole.max, parts[s * p.parts.lse_split_stride].max);
    for (int step = 16; step > 0; step /= 2) whole.max = fmaxf(whole.max, __shfl_xor_sync(kWholeWarp, whole.max, step));
    const float base = whole.max == -infinity() ? 0 : whole.max;
    const auto weight_of = [&](int split) {
      const SoftmaxPart part = parts[split * p.parts.lse_split_stride];
      return part.sum * fast_exp2((part.max - base) * p.scale.log2_factor);
    };
    for (int s = lane_index(); s < p.splits; s += 32) whole.sum += weight_of(s);
    for (int step = 16; step > 0; step /= 2) whole.sum += __shfl_xor_sync(kWholeWarp, whole.sum, step);
    if (p.result.lse != nullptr && threadIdx.x == 0) {
      static_cast<float*>(p.result.lse)[index_in(p.result.lse_strides)] = log_sum_exp(whole, p.scale);
    }

    // 128 columns at a time: each warp sums its splits, four columns a lane, and then each thread finishes one column.
    static_assert(kMaxThreads == 128);
    const float inverse = whole.sum == 0 ? 0 : 1 / whole.sum;
    for (int first = 0; first < p.result.v_dim; first += 128) {
      float4 sum{};
      if (const int column = first + 4 * lane_index(); column < p.result.v_dim) {
#pragma unroll 8
        for (int s = static_cast<int>(threadIdx.x / 32); s < p.splits; s += kSdpaMergeWarps) {
          const float4 value = *reinterpret_cast<const float4*>(partial + s * p.parts.o_split_stride + column);
          const float weight = weight_of(s) * inverse;
          sum = {fmaf(weight, value.x, sum.x), fmaf(weight, value.y, sum.y), fmaf(weight, value.z, sum.z),
                 fmaf(weight, value.w, sum.w)};
        }
      }
      shared_at<float4>(shared_base() + 16 * threadIdx.x) = sum;
      __syncthreads();
      float total = 0;
      for (int warp = 0; warp < kSdpaMergeWarps; ++warp)
        total += shared_at<float>(shared_base() + 4 * (128 * warp + threadIdx.x));
      const int column = first + static_cast<int>(threadIdx.x);
      if (column < p.result.v_dim) result[column * p.result.o_strides.column] = narrow<Out>(total);
      __syncthreads();
    }
  }
};

}  // namespace fusium::cuda

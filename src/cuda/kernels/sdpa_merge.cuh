// Joins the results of attention over split keys: a block for each row, a warp for every few splits.
#pragma once

#include "cuda/kernels/sdpa_epilogue.cuh"

namespace fusium::cuda {

template <class Out>
struct SdpaMerge {
  using Params = SdpaMergeParams;
  static constexpr int kMaxThreads = 32 * Params::kWarps;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaOutput& output = p.output;
    const u32 q_len = p.queries.size;
    QueryRow row{static_cast<int>(blockIdx.x / q_len % p.heads), static_cast<int>(blockIdx.x % q_len), true};
    auto batch = static_cast<int>(blockIdx.x / q_len / p.heads);
    const i64 first_part = output.part_strides.at(batch, row.head, row.position);
    const SoftmaxPart* parts = output.parts + first_part;
    const float* partial = output.part_rows + first_part * output.part_columns();
    Out* result = output_row<Out>(output, batch, row.head, row.position);
    wait_for_previous_kernel();

    const int splits = p.splits > 0 ? p.splits : parts->splits;
    row.live = splits > 0;
    if (p.queries.packed && p.sinks.strides.batch != 0) {
      while (batch + 1 < p.batch && row.position >= p.queries.at(batch).end) ++batch;
    }
    float max = -infinity();
    for (int s = lane_index(); s < splits; s += 32) max = fmaxf(max, parts[s].max);
    for (int step = 16; step > 0; step /= 2) max = fmaxf(max, __shfl_xor_sync(kWholeWarp, max, step));
    const auto weight_of = [&](int split) { return parts[split].sum * shrink_to(parts[split].max, max, p.log2_factor); };
    float sum = 0;
    for (int s = lane_index(); s < splits; s += 32) sum += weight_of(s);
    for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
    const float kept = close_row(output, p.sinks, batch, row, max, sum, p.log2_factor, threadIdx.x == 0);

    // 128 columns at a time: each warp sums its splits, four columns a lane, and then each thread finishes one column.
    static_assert(kMaxThreads == 128);
    const float inverse = sum == 0 ? 0 : kept / sum;
    for (int first = 0; first < output.v_dim; first += 128) {
      float4 four{};
      if (const int column = first + 4 * lane_index(); column < output.v_dim) {
#pragma unroll 8
        for (int s = static_cast<int>(threadIdx.x / 32); s < splits; s += Params::kWarps) {
          const float4 value = *reinterpret_cast<const float4*>(partial + s * output.part_columns() + column);
          const float weight = weight_of(s) * inverse;
          four = {fmaf(weight, value.x, four.x), fmaf(weight, value.y, four.y), fmaf(weight, value.z, four.z),
                  fmaf(weight, value.w, four.w)};
        }
      }
      shared_at<float4>(shared_base() + 16 * threadIdx.x) = four;
      __syncthreads();
      float total = 0;
      for (int warp = 0; warp < Params::kWarps; ++warp)
        total += shared_at<float>(shared_base() + 4 * (128 * warp + threadIdx.x));
      const int column = first + static_cast<int>(threadIdx.x);
      if (column < output.v_dim) result[column * output.o_strides.column] = narrow<Out>(total);
      __syncthreads();
    }
  }
};

}  // namespace fusium::cuda

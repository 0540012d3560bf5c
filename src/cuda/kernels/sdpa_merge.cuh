// Joins the results of attention over split keys: a warp for each row or, if the splits are many, a block.
#pragma once

#include "cuda/kernels/sdpa_epilogue.cuh"

namespace fusium::cuda {

template <class Out>
struct SdpaMerge {
  using Params = SdpaMergeParams;
  static constexpr int kMaxThreads = 32 * Params::kWarps;
  static constexpr int kMinBlocks = 4;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaOutput& output = p.output;
    const bool whole_block = p.row_warps > 1;
    const int warp = warp_index();
    auto batch = static_cast<int>(whole_block ? blockIdx.x : blockIdx.x * Params::kWarps + warp);
    if (batch >= p.rows) return;
    QueryRow row{.position = p.q_len.take(batch), .exists = true};
    row.head = p.heads.take(batch);
    const i64 first_part = output.part_strides.at(batch, row.head, row.position);
    const SoftmaxPart* parts = output.parts + first_part;
    const float* partial = output.part_rows + first_part * output.part_columns();
    Out* result = output_row<Out>(output, batch, row.head, row.position);
    const int first_split = whole_block ? warp : 0;
    wait_for_previous_kernel();

    const int splits = p.splits > 0 ? p.splits : parts->splits;
    row.live = splits > 0;
    if (p.queries.packed && p.sinks.strides.batch != 0) {
      while (batch + 1 < p.batch && row.position >= p.queries.at(batch).end) ++batch;
    }
    float max = -infinity();
#pragma unroll 2
    for (int s = lane_index(); s < splits; s += 32) max = fmaxf(max, parts[s].max);
    for (int step = 16; step > 0; step /= 2) max = fmaxf(max, __shfl_xor_sync(kWholeWarp, max, step));
    const auto weight_of = [&](int split) {
      return parts[split].sum * shrink_to(parts[split].max, max, p.log2_factor);
    };
    float sum = 0;
#pragma unroll 2
    for (int s = lane_index(); s < splits; s += 32) sum += weight_of(s);
    for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
    const float kept = close_row(output, p.sinks, batch, row, max, sum, first_split + lane_index() == 0);
    const float inverse = sum == 0 ? 0 : kept / sum;

    for (int first = 0; first < output.v_dim; first += 128) {
      const int column = first + 4 * lane_index();
      float four[4] = {};
      if (column < output.v_dim) {
#pragma unroll 4
        for (int s = first_split; s < splits; s += p.row_warps) {
          const float4 value = *reinterpret_cast<const float4*>(partial + s * output.part_columns() + column);
          add(four, value, weight_of(s) * inverse);
        }
      }
      if (whole_block) {
        __syncthreads();
        shared_at<float4>(shared_base() + 16 * threadIdx.x) = {four[0], four[1], four[2], four[3]};
        __syncthreads();
        if (warp > 0) continue;
        for (int other = 1; other < Params::kWarps; ++other)
          add(four, shared_at<float4>(shared_base() + 16 * (32 * other + lane_index())), 1);
      }
      FUSIUM_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (column + i < output.v_dim) result[(column + i) * output.o_strides.column] = narrow<Out>(four[i]);
      }
    }
  }

 private:
  static FUSIUM_DEVICE void add(float (&sums)[4], float4 value, float weight) {
    sums[0] = fmaf(weight, value.x, sums[0]);
    sums[1] = fmaf(weight, value.y, sums[1]);
    sums[2] = fmaf(weight, value.z, sums[2]);
    sums[3] = fmaf(weight, value.w, sums[3]);
  }
};

}  // namespace fusium::cuda

// Turns the sums that blocks have added to in any order into gradients.
//
// They lie as those blocks hold them, by strip: kAtOnce registers of each lane, and then the next ones.
#pragma once

#include "cuda/kernels/run.cuh"
#include "cuda/kernels/sdpa_gradients.cuh"

namespace fusium::cuda {

/// The first `columns` of a strip, and at most 64.
template <int kAtOnce>
FUSIUM_DEVICE void load_strip(float (&strip)[32], const float* sums, int columns) {
  FUSIUM_UNROLL
  for (int i = 0; i < 32; i += kAtOnce) {
    const auto values = Packet<float, kAtOnce>::load(sums + 32 * i + kAtOnce * lane_index(), column_of(i) < columns);
    FUSIUM_UNROLL
    for (int j = 0; j < kAtOnce; ++j) strip[i + j] = values[j];
  }
}

/// A block takes a tile of queries. With several at once, that is cut into panels.
template <class T, int kAtOnce, bool kVectors>
struct SdpaDqSums {
  using Params = SdpaSumsParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 6;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaBackwardCommon& c = p.common;
    // The last sums are still in L2.
    auto number = static_cast<int>(gridDim.x - 1 - blockIdx.x);
    const int head = c.heads.take(number);
    const int row = 16 * warp_index();
    wait_for_previous_kernel();
    const auto [batch, written] = c.numbers.at(number);
    if (written.begin + row >= written.end) return;
    const GradientRows queries{batch, head, written, c.sequences.queries.at(batch)};
    const float* const sums = c.dq_sums_of(head * c.head_tiles + number);
#pragma unroll 1
    for (int column = 0; column < p.output.columns; column += 64) {
      float strip[32];
      const int start = kAtOnce == 1 ? row * c.dq_columns + 16 * column
                                     : TileRows::kRows * column + row * dq_panel_columns(p.output.columns, column / 64);
      load_strip<kAtOnce>(strip, sums + start, p.output.columns - column);
      store_gradient<T, kVectors>(strip, c.rules.factor(), p.output, queries, written.begin + row, column);
    }
  }
};

/// A block takes 64 keys by 64 queries. The output's rows are keys.
template <class Out>
struct SdpaMaskSums {
  using Params = SdpaSumsParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 6;

  static FUSIUM_DEVICE void run(const Params& p) {
    const MaskSums& sums = p.common.mask_sums;
    auto batch = static_cast<int>(blockIdx.x);
    const int query = 64 * sums.query_tiles.take(batch);
    const int key = 64 * sums.key_tiles.take(batch) + 16 * warp_index();
    const int head = sums.heads.take(batch);
    wait_for_previous_kernel();
    float strip[32];
    load_strip<4>(strip, sums.at(batch, head, query, key), 64);
    const Range keys{0, p.common.sequences.keys.size};
    store_gradient<Out, false>(strip, 1, p.output, {batch, head, keys, keys}, key, query);
  }
};

}  // namespace fusium::cuda

// A mask's gradient on mma.sync, for any strides, lengths and type.
#pragma once

#include "cuda/kernels/sdpa_backward_tiles.cuh"
#include "cuda/kernels/sdpa_mask_gradient.cuh"

namespace fusium::cuda {

template <class T, class Out, SdpaBackwardSm80Config C>
class SdpaMaskGradientSm80 {
 public:
  using Params = SdpaMaskGradientParams;
  static constexpr int kMaxThreads = 32 * C.warps;
  static constexpr int kMinBlocks = 2;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaBackwardCommon& c = p.common;
    const int warp = warp_index();
    MaskRepeat* const list = &shared_at<MaskRepeat>(shared_base() + kListOffset);
    float sums[kCount] = {};
    float mask[kCount];
    bool has_mask = false;
    wait_for_previous_kernel();

    for (Range left = Tile::repeats(p); !left.empty(); left.begin += kListed) {
      const int count = lesser(left.end - left.begin, kListed);
      __syncthreads();
      if (threadIdx.x < count) list[threadIdx.x] = Tile::repeat(p, left.begin + threadIdx.x);
      __syncthreads();
      for (const MaskRepeat* repeat = list; repeat < list + count; ++repeat) {
        if (!__any_sync(kWholeWarp, repeat->needed)) continue;
        const GradientPiece& q = repeat->queries;
        __syncthreads();
        Tiles::kept().load(c, true, q.batch, q.head, q.written.begin, q.live);
        Tiles::streamed().load(c, false, q.batch, c.group.divide(q.head), repeat->key, q.other);
        Tiles::load_rows(q.rows_at(c, q.head, q.written.begin));
        const int query = q.written.begin + 16 * warp;
        const ScoreGradients<T, C.features, Kept::queries, C.streamed, true> gradients(
            c, q, Tiles::rows(), {q.head, query, repeat->key, (query - q.written_queries.begin) % TileRows::kRows});
        if (!has_mask) gradients.read_mask([&](int i, float value) { mask[i] = value; });
        has_mask = true;
        Tiles::wait();

        float s[1][kCount] = {};
        float dp[1][kCount] = {};
        Tiles::multiply(s, dp, warp);
        gradients.add_to(sums, s[0], dp[0], mask, [] {});
      }
    }
    Tile::store(p, sums);
  }

 private:
  using Tiles = BackwardTiles<T, C>;
  using Tile = MaskGradientTile<Out, C.warps, C.streamed>;
  static constexpr int kCount = Tile::kCount;
  static constexpr int kListOffset = C.list_offset();
  static constexpr int kListed = C.kListBytes / sizeof(MaskRepeat);
};

}  // namespace fusium::cuda

// The gradient of an additive mask. A block has one tile of it, and computes that tile of the scores again for every
// batch entry, head, and tile of rows or keys over which the mask is repeated, so no two blocks add to one element.
#pragma once

#include "cuda/kernels/sdpa_backward_tiles.cuh"

namespace fusium::cuda {

/// The sequences are not packed.
template <class T, class Out, SdpaBackwardSm80Config C>
class SdpaMaskGradient {
 public:
  using Params = SdpaMaskGradientParams;
  static constexpr int kMaxThreads = 32 * C.warps;
  static constexpr int kMinBlocks = 2;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaBackwardCommon& c = p.common;
    const int warp = warp_index();
    int own[4];
    digits(blockIdx.x, p.own, own);
    wait_for_previous_kernel();
    const float scale = c.rules.factor();

    float sums[C.streamed / 2] = {};
    const i64 repeats = i64{p.repeats[0]} * p.repeats[1] * p.repeats[2] * p.repeats[3];
    for (int at[4] = {}, turn = 0; turn < repeats; ++turn, count_up(at, p.repeats)) {
      const int head = own[1] + at[1];
      const int query = (own[2] + at[2]) * kRows;
      const int key = (own[3] + at[3]) * C.streamed;
      const GradientPiece piece = GradientPiece::of<Kept::queries>(c, own[0] + at[0], head, {query, query + kRows});
      const TileRows& rows = piece.rows_at(c, head, query);
      if (rows.keys.any.within({key, key + C.streamed}).empty()) continue;

      __syncthreads();
      Tiles::KeptSide::load(c, true, piece.batch, head, query, piece.live);
      Tiles::Streamed::load(c, false, piece.batch, head / c.group, key, piece.other);
      Tiles::load_rows(rows);
      Tiles::wait();
      float s[1][C.streamed / 2] = {};
      float dp[1][C.streamed / 2] = {};
      Tiles::multiply(s, dp, warp);
      const StripSite site{head, query + 16 * warp, key, (query + 16 * warp) % TileRows::kRows};
      ScoreGradients<T, C.features, Kept::queries, C.streamed, true>(c, piece, Tiles::rows(), site)
          .run(s[0], dp[0], scale, [] {});
      FUSIUM_UNROLL
      for (int i = 0; i < C.streamed / 2; ++i) sums[i] += dp[0][i];
    }
    store(p, own, sums, warp);
  }

 private:
  using Tiles = BackwardTiles<T, C>;
  static constexpr int kRows = Tiles::kKeptRows;

  static FUSIUM_DEVICE void digits(u32 number, const int (&bases)[4], int (&result)[4]) {
    FUSIUM_UNROLL
    for (int i = 3; i >= 0; --i) {
      result[i] = static_cast<int>(number % bases[i]);
      number /= bases[i];
    }
  }

  static FUSIUM_DEVICE void count_up(int (&number)[4], const int (&bases)[4]) {
    FUSIUM_UNROLL
    for (int i = 3; i >= 0; --i) {
      if (++number[i] < bases[i]) break;
      number[i] = 0;
    }
  }

  /// By way of shared memory, where a mask of one row or one column is summed the rest of the way.
  static FUSIUM_DEVICE void store(const Params& p, const int (&own)[4], const float (&sums)[C.streamed / 2], int warp) {
    const auto tile = [](int row, int column) -> float& {
      return shared_at<float>(shared_base() + 4 * (row * (C.streamed + 1) + column));
    };
    __syncthreads();
    FUSIUM_UNROLL
    for (int i = 0; i < C.streamed / 2; ++i)
      tile(16 * warp + lane_row(half_of(i)), lane_column() + column_of(i)) = sums[i];
    __syncthreads();

    const HeadStrides& strides = p.d_mask.strides;
    const int rows = strides.row == 0 ? 1 : lesser(p.common.sequences.queries.size - own[2] * kRows, kRows);
    const int columns =
        strides.column == 0 ? 1 : lesser(p.common.sequences.keys.size - own[3] * C.streamed, C.streamed);
    for (auto i = static_cast<int>(threadIdx.x); i < rows * C.streamed; i += kMaxThreads) {
      const int row = i / C.streamed;
      const int column = i % C.streamed;
      if (column >= columns) continue;
      float sum = 0;
      for (int r = row; r < (strides.row == 0 ? kRows : row + 1); ++r) {
        for (int j = column; j < (strides.column == 0 ? C.streamed : column + 1); ++j) sum += tile(r, j);
      }
      static_cast<Out*>(p.d_mask.data)[strides.at(own[0], own[1], own[2] * kRows + row) +
                                       (own[3] * C.streamed + column) * strides.column] = narrow<Out>(sum);
    }
  }
};

}  // namespace fusium::cuda

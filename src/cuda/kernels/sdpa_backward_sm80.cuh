// dQ, or dK and dV, on mma.sync: for any GPU from the A100 on, any strides, and f32. A block takes one piece and, with
// wide heads, one slice of the gradients' columns. The other blocks on the multiprocessor hide its loads.
#pragma once

#include "cuda/kernels/sdpa_backward_tiles.cuh"

namespace fusium::cuda {

template <class T, Kept kKept, SdpaBackwardSm80Config C>
class SdpaBackwardSm80 {
 public:
  using Params = SdpaGradientParams;
  static constexpr int kMaxThreads = 32 * C.warps;
  static constexpr int kMinBlocks = 2;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaBackwardCommon& c = p.common;
    const int first_column = static_cast<int>(blockIdx.x % kSlices) * C.slice;
    const int warp = warp_index();
    wait_for_previous_kernel();
    const GradientPiece piece = GradientPiece::find<kKept>(p, static_cast<int>(blockIdx.x / kSlices));
    if (piece.written.empty()) return;
    const int own = piece.written.begin + 16 * warp;
    const GradientOutput& first_output = kKeys ? p.dk : p.dq;
    const float scale = c.rules.factor();
    Tiles::KeptSide::load(c, !kKeys, piece.batch, piece.head, piece.written.begin, piece.live);
    if constexpr (!kKeys) Tiles::load_rows(piece.rows_at(c, piece.head, piece.written.begin));

    float first[1][kFirst / 2] = {};
    float second[1][kSecond / 2] = {};
    GradientSteps<kKept, C.streamed, C.features.scanned()> steps(c, piece);
    for (GradientStep step; steps.next(step);) {
      __syncthreads();
      Tiles::Streamed::load(c, kKeys, piece.batch, step.head, step.row, piece.other);
      if constexpr (kKeys) Tiles::load_rows(piece.rows_at(c, step.head, step.row));
      Tiles::wait();

      float s[1][C.streamed / 2] = {};
      float dp[1][C.streamed / 2] = {};
      Tiles::multiply(s, dp, warp);
      const int query = kKeys ? step.row : own;
      const StripSite site{kKeys ? step.head : piece.head, query, kKeys ? own : step.row,
                           (query - piece.written_queries.begin) % TileRows::kRows};
      ScoreGradients<T, C.features, kKept, C.streamed>(c, piece, Tiles::rows(), site).run(s[0], dp[0], scale);
      if (first_output.data != nullptr)
        add_slice(first, dp[0], Tiles::Streamed::first(), first_column, first_output.columns);
      if (kKeys && p.dv.data != nullptr) add_slice(second, s[0], Tiles::Streamed::second(), first_column, p.dv.columns);
    }
    Tiles::wait();  // A piece without steps has not waited for its own tiles.

    store_gradient<T, C.vectors>(first[0], scale, first_output, piece, own, first_column);
    if constexpr (kKeys)
      store_gradient<T, C.vectors>(second[0], C.features.dropout ? c.rules.dropout.gain : 1, p.dv, piece, own,
                                   first_column);
  }

 private:
  using Tiles = BackwardTiles<T, C>;
  static constexpr bool kKeys = kKept == Kept::keys;
  static constexpr int kFirst = lesser(C.head_dim, C.slice);
  static constexpr int kSecond = lesser(C.v_dim, C.slice);
  static constexpr int kSlices = ceil_div(greater(C.head_dim, kKeys ? C.v_dim : 0), C.slice);

  template <int kSums, int kColumns, int kPitch>
  static FUSIUM_DEVICE void add_slice(float (&sums)[1][kSums], const float (&strip)[C.streamed / 2],
                                      PaddedTile<T, C.streamed, kColumns, kPitch> tile, int first_column, int columns) {
    if (first_column >= columns) return;
    u32 words[1][C.streamed * sizeof(T) / 8];
    to_operand<T>(strip, words[0]);
    add_outputs(sums, words, PaddedTile<T, C.streamed, 2 * kSums, kPitch>{tile.at(0, first_column)},
                columns - first_column);
  }
};

}  // namespace fusium::cuda

// The gradient of an additive mask. A block has one tile of it, and computes that tile of the scores again for every
// batch entry, head, and tile of rows or keys over which the mask is repeated. A small mask's repeats are split between
// blocks, and a second launch adds those up. So no two blocks add to one element.
#pragma once

#include "cuda/kernels/sdpa_gradients.cuh"

namespace fusium::cuda {

/// One of the tiles of scores that add to a tile of the gradient.
struct MaskRepeat {
  GradientPiece queries;
  int key;
  bool needed;
};

/// A tile that a block's first kWarps warps hold, a strip of kKeys each.
template <class Out, int kWarps, int kKeys>
class MaskGradientTile {
 public:
  using Params = SdpaMaskGradientParams;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kCount = kKeys / 2;

  /// Those of this block's split.
  static FUSIUM_DEVICE Range repeats(const Params& p) {
    const int first = split(p) * p.split_repeats;
    return {first, lesser(first + p.split_repeats, p.all_repeats)};
  }

  static FUSIUM_DEVICE MaskRepeat repeat(const Params& p, int number) {
    const SdpaBackwardCommon& c = p.common;
    const auto [batch, head, rows, key] = place_of(p, number);
    MaskRepeat found{GradientPiece::of<Kept::queries>(c, batch, head, rows), key, false};
    for (int row = rows.begin; row < rows.end; row += TileRows::kRows)
      found.needed |= found.queries.rows_at(c, head, row).keys.meets({key, key + kKeys}, c.granule_log2);
    return found;
  }

  static FUSIUM_DEVICE void store(const Params& p, const float (&sums)[kCount]) {
    const Place place = place_of(p, 0);
    const HeadStrides& strides = p.d_mask.strides;
    Out* const first = static_cast<Out*>(p.d_mask.data) + i64{split(p)} * p.d_mask.part_stride +
                       strides.at(place.batch, place.head, place.rows.begin) + place.key * strides.column;
    const int rows = strides.row == 0 ? 1 : place.rows.end - place.rows.begin;
    const int columns = strides.column == 0 ? 1 : lesser(p.common.sequences.keys.size - place.key, kKeys);
    const auto row_of = [](int half) { return static_cast<int>(threadIdx.x / 32 * 16) + lane_row(half); };
    if (strides.row != 0 && strides.column != 0) {
      FUSIUM_UNROLL
      for (int half = 0; half < 2; ++half)
        store_row<false>(first + row_of(half) * strides.row, strides.column, row_of(half) < rows ? columns : 0, sums,
                         half);
      return;
    }

    // A mask of one row or one column is summed the rest of the way in shared memory.
    const auto tile = [](int row, int column) -> float& {
      return shared_at<float>(shared_base() + 4 * (row * (kKeys + 1) + column));
    };
    synchronize();
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) tile(row_of(half_of(i)), lane_column() + column_of(i)) = sums[i];
    synchronize();
    for (auto i = static_cast<int>(threadIdx.x); i < rows * columns; i += kThreads) {
      const int row = strides.row == 0 ? 0 : i;
      const int column = strides.row == 0 ? i : 0;
      float sum = 0;
      for (int r = row; r < (strides.row == 0 ? 16 * kWarps : row + 1); ++r) {
        for (int j = column; j < (strides.column == 0 ? kKeys : column + 1); ++j) sum += tile(r, j);
      }
      first[row * strides.row + column * strides.column] = narrow<Out>(sum);
    }
  }

 private:
  struct Place {
    int batch;
    int head;
    Range rows;
    int key;
  };

  static FUSIUM_DEVICE int split(const Params& p) { return p.tiles.divide(static_cast<int>(blockIdx.x)); }

  static FUSIUM_DEVICE Place place_of(const Params& p, int repeat) {
    auto tile = static_cast<int>(blockIdx.x);
    int at[4];
    FUSIUM_UNROLL
    for (int i = 3; i >= 0; --i) at[i] = p.own[i].take(tile) + p.repeats[i].take(repeat);
    const auto [sequence, rows] = p.rows.at(at[2]);
    return {p.rows.extents.packed ? sequence : at[0], at[1], rows, at[3] * kKeys};
  }

  static FUSIUM_DEVICE void synchronize() { named_barrier_wait(1, kThreads); }
};

}  // namespace fusium::cuda

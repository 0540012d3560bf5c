// What the host and the kernels of attention's backward pass agree on.
//
// A first launch settles, for every row, all that the options decide. In the main ones a block keeps a tile of queries
// or of keys, streams the other side past it, and sums the kept side's gradients in registers. Either there is one for
// each side, which makes seven products, or the blocks that keep keys also sum dQ between them, which makes five.
#pragma once

#include "cuda/kernels/sdpa_params.hpp"

namespace fusium::cuda {

/// Numbers the tiles of all sequences along one side. No tile spans two, so packed ones leave some numbers unused.
struct SequenceTiles {
  Extents extents;
  int batch;
  int rows;  ///< In a tile.

  struct Tile {
    int batch;
    Range written;  ///< Empty if the number is unused.
  };

  [[nodiscard]] FUSIUM_PORTABLE int first_of(int entry) const {
    return extents.packed ? extents.written(entry, batch).begin / rows + entry : entry * ceil_div(extents.size, rows);
  }
  [[nodiscard]] FUSIUM_PORTABLE int count() const {
    return extents.packed ? extents.size / rows + batch : batch * ceil_div(extents.size, rows);
  }

  [[nodiscard]] FUSIUM_PORTABLE Tile at(int number) const {
    int entry = 0;
    if (extents.packed) {
      for (int step = 1 << highest_bit(batch); step > 0; step /= 2) {
        if (entry + step < batch && first_of(entry + step) <= number) entry += step;
      }
    } else {
      entry = number / ceil_div(extents.size, rows);
    }
    const Range all = extents.written(entry, batch);
    const int first = all.begin + (number - first_of(entry)) * rows;
    return {entry, {first, lesser(first + rows, all.end)}};
  }
};

/// What 64 rows of one head have in common.
struct alignas(16) TileKeys {
  Range all;  ///< The keys that every row sees, of those that see any.
  Range any;
  u64 occupied;  ///< As in RowKeys, for any row.
  u64 uneven;

  /// It holds for a range just if it holds for one of its keys.
  [[nodiscard]] FUSIUM_PORTABLE bool meets(Range keys, int granule_log2) const {
    const Range both = any.within(keys);
    return !both.empty() && (occupied & granules_of(both, granule_log2)) != 0;
  }
};

/// 64 rows of one head. A weight is exp2((score - lse) * log2(e) - rest); a row that sees no key has an infinite lse.
struct alignas(16) TileRows {
  static constexpr int kRows = 64;

  struct Quick {
    float offset;  ///< lse * log2(e) + rest, which will do for 16-bit types unless the tile is `enormous`.
    float delta;   ///< dO . O - dLSE.
  };

  TileKeys keys;
  Quick quick[kRows];
  float lse[kRows];
  float rest[kRows];
  alignas(16) Range ranges[kRows];
  DropoutRow dropout[kRows];
  int enormous;
  int summed;  ///< The key up to which the sum of dQ has got.
};

struct GradientOutput {
  void* data;  ///< Null if it is not wanted.
  HeadStrides strides;
  int columns;
};

struct SdpaBackwardCommon {
  Sequences sequences;
  ScoreRules rules;
  int granule_log2;
  int heads;
  int group;
  TileRows* tiles;  ///< By head and number.
  int* drawn;       ///< Counts the pieces that each of the two main launches has handed out.
  SequenceTiles numbers;
  HeadInput q;
  HeadInput k;
  HeadInput v;
  HeadInput d_o;

  [[nodiscard]] FUSIUM_PORTABLE TileRows* tiles_of(int head) const { return tiles + i64{head} * numbers.count(); }
};

struct SdpaRowsParams {
  static constexpr int kThreads = 256;

  SdpaBackwardCommon common;
  MaskSummaries summaries;
  HeadInput o;
  SideTensor lse;
  SideTensor lse_rest;
  SideTensor d_lse;
  GradientOutput dq;  ///< If given, gets zeros in the tiles that see no key. Its rows are whole, aligned vectors.
};

struct SdpaSinksParams {
  SdpaBackwardCommon common;
  SideTensor lse;
  GradientOutput d_sinks;
};

/// The side that a block keeps.
enum class Kept : u8 { queries, keys };

struct SdpaGradientParams {
  SdpaBackwardCommon common;
  SequenceTiles kept;
  int tiles;           ///< In a stream.
  SdpaSchedule order;  ///< A row is a bundle of tiles, a split one of them, and a KV head any head of the kept side.
  GradientOutput dq;
  GradientOutput dk;
  GradientOutput dv;
};

struct SdpaMaskGradientParams {
  SdpaBackwardCommon common;
  GradientOutput d_mask;
  /// Of the batch, the heads, the tiles of rows and those of keys: how many the mask has, and how many it is repeated
  /// over.
  Divisor own[4];
  Divisor repeats[4];
  Divisor tiles;
  SequenceTiles rows;
  int all_repeats;
  int splits;
  int split_repeats;
  i64 split_stride;  ///< Each split has a d_mask of its own.
};

struct SdpaMaskJoinParams {
  static constexpr int kThreads = 256;

  const float* parts;  ///< (split, batch, head, row, column), without the sizes over which the mask is repeated.
  int splits;
  int count;  ///< In a split.
  Divisor heads;
  Divisor rows;
  Divisor columns;
  GradientOutput d_mask;
};

struct SdpaBackwardSm80Config {
  static constexpr int kListBytes = 1024;  ///< For the repeats that a mask's gradient will take next.

  int element_bytes;
  int head_dim;  ///< Rounded up to 16, and to whole slices.
  int v_dim;
  int slice;     ///< The most columns of a gradient that one block sums.
  int warps;     ///< Of 16 kept rows each.
  int streamed;  ///< The rows in a step.
  bool vectors;  ///< Whether the rows of all inputs and gradients are contiguous and aligned.
  SdpaFeatures features;

  [[nodiscard]] FUSIUM_PORTABLE constexpr int pitch(int columns) const { return columns * element_bytes + 16; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int row_bytes() const { return pitch(head_dim) + pitch(v_dim); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const {
    return (16 * warps + streamed) * row_bytes() + static_cast<int>(sizeof(TileRows)) + kListBytes;
  }
};

}  // namespace fusium::cuda

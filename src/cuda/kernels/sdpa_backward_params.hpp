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
  int rows_log2;      ///< In a tile.
  Divisor per_entry;  ///< Unless they are packed.

  struct Tile {
    int batch;
    Range written;  ///< Empty if the number is unused.
  };

  [[nodiscard]] FUSIUM_PORTABLE int rows() const { return 1 << rows_log2; }
  [[nodiscard]] FUSIUM_PORTABLE int first_of(int entry) const {
    return extents.packed ? (extents.written(entry, batch).begin >> rows_log2) + entry : entry * per_entry.value;
  }
  [[nodiscard]] FUSIUM_PORTABLE int count() const {
    return extents.packed ? (extents.size >> rows_log2) + batch : batch * per_entry.value;
  }

  [[nodiscard]] FUSIUM_PORTABLE Tile at(int number) const {
    int entry = 0;
    if (extents.packed) {
      for (int step = 1 << highest_bit(batch); step > 0; step /= 2) {
        if (entry + step < batch && first_of(entry + step) <= number) entry += step;
      }
    } else {
      entry = per_entry.divide(number);
    }
    const Range all = extents.written(entry, batch);
    const int first = all.begin + (number - first_of(entry)) * rows();
    return {entry, {first, lesser(first + rows(), all.end)}};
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

  /// A row's place in `offsets` and `deltas`. A lane finds its four columns of each 16 side by side.
  static FUSIUM_PORTABLE constexpr int place(int row) { return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2; }

  TileKeys keys;
  float offsets[kRows];  ///< lse * log2(e) + rest, which will do for 16-bit types unless the tile is `enormous`.
  float deltas[kRows];   ///< dO . O - dLSE.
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
  int part_stride;  ///< Unless 0, several blocks sum it, each into a part of its own, in f32.
};

/// Where blocks that keep keys add up a mask's gradient, in strips of 16 keys by 64 queries.
struct MaskSums {
  float* data;
  Divisor query_tiles;  ///< Of 64.
  Divisor key_tiles;
  Divisor heads;  ///< 1 if they share the mask.
  bool by_batch;

  [[nodiscard]] FUSIUM_PORTABLE float* at(int batch, int head, int query, int key) const {
    const int plane = (by_batch ? batch * heads.value : 0) + (heads.value > 1 ? head : 0);
    return data + ((plane * key_tiles.value * 64 + key) * query_tiles.value * 64 + 16 * query);
  }
};

struct SdpaBackwardCommon {
  Sequences sequences;
  ScoreRules rules;
  int granule_log2;
  Divisor heads;
  Divisor group;
  int parts_log2;   ///< Of the pieces that share a tile of keys, and take its steps in rotation.
  TileRows* tiles;  ///< By head and number.
  int head_tiles;
  float* dq_sums;  ///< In the same order, if the blocks that keep keys sum dQ between them.
  int dq_columns;
  bool ordered;  ///< Whether they do so in the order of their keys.
  MaskSums mask_sums;
  int* drawn;  ///< Counts the pieces that each of the two main launches has handed out.
  SequenceTiles numbers;
  HeadInput q;
  HeadInput k;
  HeadInput v;
  HeadInput d_o;

  [[nodiscard]] FUSIUM_PORTABLE TileRows* tiles_of(int head) const { return tiles + head * head_tiles; }
  [[nodiscard]] FUSIUM_PORTABLE float* dq_sums_of(int tile) const {
    return dq_sums + i64{tile} * (TileRows::kRows * dq_columns);
  }
};

/// On Hopper a tile's sums of dQ lie in panels of 64 columns, and within those in strips that have this many.
FUSIUM_PORTABLE constexpr int dq_panel_columns(int head_dim, int panel) {
  return greater(lesser(round_up(head_dim, 16) - 64 * panel, 64), 32);
}

struct SdpaRowsParams {
  static constexpr int kThreads = TileRows::kRows;

  SdpaBackwardCommon common;
  MaskSummaries summaries;
  HeadInput o;
  SideTensor lse;
  SideTensor lse_rest;
  SideTensor d_lse;
  GradientOutput dq;  ///< If given, gets zeros in the tiles that see no key. Its rows are whole, aligned vectors.
  float* zeroed;      ///< The sums that will be added to in any order.
  i64 zeroed_vectors;
};

struct SdpaSumsParams {
  static constexpr int kThreads = 128;

  SdpaBackwardCommon common;
  GradientOutput output;
};

struct SdpaSinksParams {
  SdpaBackwardCommon common;
  SideTensor lse;
  GradientOutput d_sinks;
};

/// The side that a block keeps.
enum class Kept : u8 { queries, keys };

/// The order of a launch's pieces. A stream is one head of the kept side, or one part of it, in one batch entry. A
/// section's streams go through their tiles together, a bundle of neighbours at a time.
struct GradientOrder {
  Divisor bundle;
  Divisor early_streams;  ///< In each section but the last.
  Divisor early_bundles;  ///< Of all those streams.
  Divisor last_streams;
  int early_count;  ///< Of those sections.
  Divisor streams;  ///< In a batch entry.
  int tiles;        ///< In a stream.
  int count;        ///< Of pieces, some of which may lie past their stream's tiles.

  struct Place {
    int batch;
    int stream;
    int tile;
  };

  [[nodiscard]] FUSIUM_PORTABLE Place at(int index) const {
    const int member = bundle.take(index);
    const int section = lesser(early_bundles.divide(index), early_count);
    index -= section * early_bundles.value;
    const Divisor width = section < early_count ? early_streams : last_streams;
    int batch = section * early_streams.value + width.take(index);
    const int stream = streams.take(batch);
    return {batch, stream, index * bundle.value + member};
  }
};

struct SdpaGradientParams {
  SdpaBackwardCommon common;
  SequenceTiles kept;
  GradientOrder order;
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
};

struct SdpaJoinParams {
  static constexpr int kThreads = 256;

  struct Gradient {
    const float* parts;  ///< (part, batch, head, row, column), without the sizes over which it is repeated.
    int count;           ///< In a part.
    Divisor heads;
    Divisor rows;
    Divisor columns;
    GradientOutput output;
  };

  Gradient gradients[2];
  int first_blocks;  ///< Those that take the first.
  int parts;
};

}  // namespace fusium::cuda

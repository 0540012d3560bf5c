// What the host and the sm90 matrix kernel agree on.
#pragma once

#include "cuda/kernels/conv_form.hpp"
#include "cuda/kernels/tensor_map.hpp"

namespace fusium::cuda {

struct ConvSm90Config {
  static constexpr int kMaxPatchTaps = 128;
  static constexpr int kMaxStages = 16;
  static constexpr int kBarrierBytes = 4 * 16 * kMaxStages;  ///< Slabs have a stage fewer, which leaves a word spare.

  int columns;      ///< In a tile.
  int strips;       ///< Each consumer has this many times 64 rows.
  int chunk_bytes;  ///< Of channels in a patch: 32, 64 or 128.
  int patch_taps;   ///< How many taps read one patch.
  int stage_taps;   ///< How many taps' weights are in one stage. It divides patch_taps.
  bool gathers;     ///< Whether rows of the tile are picked out of the patch, through registers, or are the patch.
  bool transposes;  ///< Whether patches arrive with channels first.
  /// In 16 bits wgmma can also read an operand across its rows, so it may lie with its channels apart. It then comes in
  /// panels of 64 pixels, or columns, for each channel.
  bool x_across;  ///< In f32, each thread picks its elements out of such a patch.
  bool weight_across;
  F32Math math;
  int flush_stages;  ///< After how many stages the tensor cores' sums are added to ordinary ones; 0 for never.
  int cluster;       ///< Blocks that share each load of weights.

  /// Whether a patch and a stage of weights always go together, and so share their barriers.
  [[nodiscard]] FUSIUM_PORTABLE constexpr bool one_ring() const { return patch_taps == stage_taps && !transposes; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int producer_warps() const { return transposes ? 8 : 4; }
  /// One instruction's. The assembler holds it to the registers that a thread is launched with: 128, given 512 threads.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int product_columns() const {
    return transposes && columns > 128 ? columns / 2 : columns;
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int planes() const { return planes_of(math); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int stage_bytes() const {
    return stage_taps * planes() * columns * chunk_bytes;
  }
};

/// A tile of the product.
struct ConvTile {
  Pixel first;
  int group;
  int column;
};

/// A tile's rows are a box of pixels. A strip here is one tile's worth of columns, in one group.
struct ConvSchedule {
  Divisor box[4];
  Divisor boxes[3];      ///< Along the depth, height and width.
  int row_tiles;         ///< Clusters' worth of boxes.
  Divisor column_tiles;  ///< In a group.
  int strips;
  int band;  ///< All rows go through this many strips, whose weights stay in L2, before the next ones.
  int count;

  [[nodiscard]] FUSIUM_PORTABLE ConvTile at(int index, int cluster, int rank, int columns) const {
    const u32 band_index = static_cast<u32>(index) / (band * row_tiles);
    const u32 within = index - band_index * band * row_tiles;
    const u32 width = lesser<u32>(band, strips - band_index * band);
    int rest = static_cast<int>(within / width) * cluster + rank;
    ConvTile tile{.first = {}, .group = static_cast<int>(band_index * band + within % width), .column = 0};
    tile.column = column_tiles.take(tile.group) * columns;
    for (int d = 3; d > 0; --d) tile.first.at[d] = boxes[d - 1].take(rest) * box[d].value;
    tile.first.at[0] = rest * box[0].value;
    return tile;
  }

  /// Where in the box a row of the tile is. Past the box, the first coordinate is too large.
  [[nodiscard]] FUSIUM_PORTABLE Pixel place_of(int row) const {
    Pixel place{};
    for (int d = 3; d > 0; --d) place.at[d] = box[d].take(row);
    place.at[0] = row;
    return place;
  }
};

/// A patch is the inputs, one chunk of channels each, that a tile reads through some taps: all of those along the inner
/// axes, which then have a halo, and one along the others.
struct PatchLayout {
  int outer_taps[3];  ///< 1 along an axis with a halo.
  int count;          ///< In a tile.
  int chunks;         ///< Of channels.
  int pitch[4];       ///< Rows of the patch from one pixel of the box to the next.
  int skew;           ///< Inputs before the first that is needed, which align a channels-first load.
  int pieces;         ///< A long line takes several loads.
  int piece_step;     ///< Inputs from one to the next.
  Divisor width;      ///< Of one.
  int lines;          ///< Runs of `width` in all.
  int bytes;          ///< That arrive.
  int stride;         ///< From one stage to the next.
  u16 tap_rows[ConvSm90Config::kMaxPatchTaps];  ///< From the first tap's; elements, if x is read across.

  /// Where an element is in a patch that lies as it arrives with channels first.
  [[nodiscard]] FUSIUM_PORTABLE int element_at(int row, int channel, int channels) const {
    const int within = width.take(row);
    return (row * channels + channel) * width.value + within;
  }
};

/// A slab is (pixel, column), or with channels first (piece of the width, line, column, pixel in the piece).
struct SlabLayout {
  int count;   ///< For each team.
  int offset;  ///< In shared memory.
  int stride;
  int bytes;  ///< That one load brings.
  Divisor piece_width;
  int piece_stride;
  u32 swizzle_mask;  ///< With channels first: the swizzle's row bytes less 16, or 0.
};

/// A tile of outputs in shared memory, along the output's five dimensions. A run is contiguous in both places.
struct MirrorLayout {
  int pitches[5];   ///< In bytes. Each equals the output's stride, modulo 16.
  Divisor runs[5];  ///< 1 along a dimension that lies within a run.
  int run_count;
  bool by_consumers;  ///< Whether they move the runs themselves, which is quicker but overlaps nothing.
  int run_axis;       ///< The outermost dimension within a run.
  int run_size;       ///< Along it, unless the output ends first.
};

template <class Chain>
struct ConvSm90Params {
  TensorMap x;       ///< (channel, width, height, depth, batch), or with the first two swapped.
  TensorMap weight;  ///< (channel, column, tap, group, plane).
  TensorMap y;       ///< Like x. This and the next are used only with slabs.
  TensorMap operand;
  ConvSchedule schedule;
  PatchLayout patch;
  SlabLayout slabs;  ///< A mirror takes the place of a slab.
  MirrorLayout mirror;
  int group_pitch;
  int early_patches;  ///< The chunks that go to L2 while the previous kernel ends.
  int early_weights;
  int teams;  ///< With 2, each consumer has tiles and slabs of its own.
  // Shared memory holds, in order: patches, those that await transposing, slabs, weights, and barriers.
  int patch_stages;
  int raw_stages;
  int weight_stages;
  int weight_offset;
  int barrier_offset;
  ConvOutput output;
  Chain chain;
};

}  // namespace fusium::cuda

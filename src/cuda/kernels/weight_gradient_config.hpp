// What the host and the kernels of the weight's and the bias's gradients agree on.
//
// A weight's gradient is a product with a row for each tap and channel of the form's input, and a column for each
// channel of dy. Its sum runs over the pixels, and is cut into splits that a second kernel joins in order.
#pragma once

#include "cuda/kernels/conv_form.hpp"
#include "cuda/kernels/tensor_map.hpp"

namespace fusium::cuda {

/// Where a product's results go: the gradient itself, or the splits' sums.
struct GradientTarget {
  void* data;
  i64 split;
  i64 strides[6];  ///< As a weight's: group, column, three taps, and channel.
  int channels;
  int columns;
};

struct JoinParams {
  const void* sums;  ///< (split, group, column, tap, channel).
  i64 count;         ///< In a split.
  int splits;
  ConvForm form;
  Divisor sizes[5];  ///< What an index is made of after the group.
  void* weight;
  i64 strides[6];
};

constexpr int kJoinThreads = 128;

struct GradientSm80Config {
  static constexpr int kThreads = 256;
  static constexpr int kStages = 3;

  int element_bytes;
  int panel;    ///< A tile's rows are panels of this many channels, each of any tap.
  int rows;     ///< In a tile.
  int columns;  ///< Likewise.
  int planes;
  bool flushes;

  /// In a stage.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int pixels() const { return planes == 1 && element_bytes == 2 ? 32 : 16; }
  /// The padding spreads the rows of a fragment over the banks.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int pitch(int elements) const {
    return elements * element_bytes + (element_bytes == 2 ? 16 : 32);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int plane_bytes() const { return pixels() * (pitch(rows) + pitch(columns)); }
};

/// x or dy in the form, with contiguous and aligned channels.
struct GradientOperand {
  TensorRef tensor;
  int group_pitch;
  int channels;  ///< Of all groups.
};

struct GradientSm80Params {
  GradientOperand x;
  GradientOperand dy;
  ConvAxis axes[3];
  Divisor outs[3];
  Divisor taps[3];
  Divisor tap_panels;  ///< In one tap.
  Divisor row_tiles;
  Divisor column_tiles;
  Divisor groups;
  int batch;
  int pixels;
  int split_pixels;  ///< A multiple of a stage's.
  GradientTarget target;
};

struct GradientSm90Config {
  static constexpr int kConsumers = 2;
  static constexpr int kMaxPanels = 48;
  static constexpr int kMaxSteps = 16;
  static constexpr int kMaxStages = 8;
  static constexpr int kBarrierBytes = 16 * kMaxStages;

  int panel;    ///< Channels of x in a patch: 16, 32 or 64.
  int strips;   ///< Each consumer has this many times 64 rows.
  int columns;  ///< In a tile.
  /// With few columns, the taps along the height shift dy rather than x, and one instruction takes this many of them.
  /// Otherwise 1.
  int shifts;
  int planes;
  bool flushes;
  int line_bytes;  ///< With channels first, a box's width: 32, 64 or 128. With channels last, 0.

  [[nodiscard]] FUSIUM_PORTABLE constexpr bool channels_first() const { return line_bytes > 0; }
  /// In one load of dy.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int column_panel() const {
    return channels_first() ? columns : lesser(columns, 64);
  }
};

/// Some channels and a tap, from a tile's first, and where the pixels that they read begin in a stage.
struct GradientPanel {
  int offset;
  int channel;  ///< Negative if the panel only fills up the tile.
  int tap[3];
};

/// A stage holds, for each plane, the patches of x that a box of pixels reads, and then that box of dy.
struct GradientSm90Params {
  TensorMap x;  ///< (channel, width, height, depth, batch), or with the first two swapped.
  TensorMap dy;
  ConvAxis axes[3];  ///< With shifts, boxes go through the lines of x, and the height is pointwise here.
  ConvAxis shifted;  ///< The real height.
  Divisor shift_tiles;
  int x_pitch;  ///< Channels from one group to the next.
  int dy_pitch;
  int batch;

  int tile_channels;
  int tile_taps[3];
  Divisor column_tiles;
  Divisor channel_tiles;
  Divisor tap_tiles[3];
  Divisor groups;

  int box[3];
  Divisor boxes[3];
  int box_count;
  int splits;

  int stages;
  int plane_bytes;
  int arriving_bytes;  ///< In a stage.
  int dy_offset;
  int dy_panel_bytes;  ///< From one panel of columns, or one shift, to the next.
  int steps;           ///< Each is 32 bytes of the sum.
  int half_step_bytes;
  int channel_bytes;                                ///< With channels first, from one channel of a patch to the next.
  int step_offsets[GradientSm90Config::kMaxSteps];  ///< In a patch.
  int patch_count;
  GradientPanel patches[GradientSm90Config::kMaxPanels];  ///< The first panel of each.
  GradientPanel panels[GradientSm90Config::kMaxPanels];   ///< Their offsets rise.
  GradientTarget target;
};

/// A block sums `items` of its split for `lanes` neighbouring vectors of channels. An item is a pixel, or a vector of
/// them if vectors run along the width.
struct ChannelSumParams {
  static constexpr int kThreads = 256;

  TensorRef x;
  Divisor sizes[3];  ///< What an item's index is made of after the batch.
  int items;
  int split_items;
  int channels;
  Divisor lanes;
  Divisor channel_tiles;
  void* target;
  i64 split_stride;
  i64 channel_stride;
};

}  // namespace fusium::cuda

// What the host and the sm80 matrix kernel agree on.
#pragma once

#include "cuda/kernels/conv_form.hpp"

namespace fusium::cuda {

struct ConvSm80Config {
  static constexpr int kThreads = 128;
  static constexpr int kRows = 128;
  static constexpr int kChunkBytes = 64;  ///< Of channels, in a stage.
  static constexpr int kPitch = kChunkBytes + 16;
  static constexpr int kStages = 3;

  int columns;
  F32Math math;
  int flush_stages;  ///< After how many stages the tensor cores' sums are added to ordinary ones; 0 for never.

  [[nodiscard]] FUSIUM_PORTABLE constexpr int planes() const { return planes_of(math); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int stage_bytes() const { return (kRows + planes() * columns) * kPitch; }
};

/// The form's weight: (plane, group, column, tap, channel), with contiguous and aligned channels.
struct WeightView {
  const void* data;
  i64 plane;
  i64 group;
  i64 column;
  i64 tap;
};

template <class Chain>
struct ConvSm80Params {
  TensorRef x;  ///< The form's input, with contiguous and aligned channels.
  int group_pitch;
  int x_channels;
  WeightView weight;
  int rows;
  Divisor sizes[3];  ///< Of the form's output.
  Divisor column_tiles;
  Divisor groups;
  ConvOutput output;
  Chain chain;
};

}  // namespace fusium::cuda

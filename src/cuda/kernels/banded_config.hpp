// What the host and the banded depthwise kernel agree on.
//
// A chunk is 16 bytes: eight pixels along the width of one channel or, with channels last, eight channels of one pixel.
// A plane is the channels of one chunk.
#pragma once

#include "cuda/kernels/conv_form.hpp"

namespace fusium::cuda {

struct BandedConfig {
  static constexpr int kMaxWarps = 8;

  bool channels_last;
  int height;  ///< A segment's lines, and its chunks in each. A warp computes 16 segments of one plane.
  int width;
  int taps_h;     ///< The taps along the height that are unrolled and share their loads. Any others are looped over.
  int diagonals;  ///< How many chunks of a line one chunk of outputs reads.
  int skipped;  ///< Those that a segment reads are `chunks` after this many. It leaves out any that are always padding.
  int chunks;
  int load_vector;  ///< Elements in one load, and in one store.
  int store_vector;

  /// A gap after each segment of even width spreads neighbours over the banks.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int gaps_before(u32 chunk) const {
    return width % 2 == 0 ? static_cast<int>(chunk / width) : 0;
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int spaced(int chunk) const { return chunk + gaps_before(chunk); }
  /// The words of the table that one line of taps takes for each diagonal, and in all.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int diagonal_words() const { return channels_last ? 9 : 8; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int line_words() const {
    return diagonals * diagonal_words() + (channels_last ? 0 : 8);
  }
};

/// A box in shared memory, along the batch, depth, height, width and planes. The pitches make the addresses of any
/// eight neighbouring segments differ in their banks.
struct ChunkBox {
  Divisor sizes[5];  ///< The width counts the threads that share a line.
  int parts;         ///< Their product.
  int line_items;    ///< What threads move at once, which may be less than a chunk.
  int pitches[5];    ///< In bytes.
  int line_gap;      ///< After each segment's lines.
};

template <class Chain>
struct BandedParams {
  int x_strides[5];
  int skew;             ///< Inputs before the first that is needed, which align the loads.
  int box[5];           ///< In outputs.
  Divisor boxes[5];     ///< Of outputs, in the tensor.
  Divisor segments[4];  ///< In a plane of the box.
  Divisor plane_warps;
  ChunkBox patch;
  ChunkBox results;  ///< In f32. They take the patch's place.
  int table_lines;   ///< The taps along the height, rounded up.
  int table_bytes;   ///< A plane's.
  int table_offset;  ///< In shared memory.
  const u8* table;
  ConvOutput output;
  Chain chain;
};

struct BandedTableParams {
  static constexpr int kThreads = 256;

  WeightRef weight;
  u32* table;  ///< (plane, depth, height, word), with each plane's rounded up to 16 bytes.
  int words;
  Divisor plane_words;
  Divisor heights;
  Divisor line_words;
  Divisor multiplier;
  int taps[3];
  int skew;
  bool channels_last;
};

}  // namespace fusium::cuda

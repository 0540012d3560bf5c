// What the host and the kernels of attention's backward pass on mma.sync agree on.
#pragma once

#include "cuda/kernels/sdpa_backward_params.hpp"

namespace fusium::cuda {

struct SdpaBackwardSm80Config {
  static constexpr int kListBytes = 1024;  ///< For the piece, or the repeats that a mask's gradient will take next.

  int element_bytes;
  int head_dim;  ///< Rounded up to 16 for each slice.
  int v_dim;
  int slices;  ///< Of the gradients' columns, each of which has a block of its own.
  int warps;
  int strips;    ///< Of 16 kept rows, for each warp.
  int streamed;  ///< The rows in a step.
  int chunk;     ///< How many of them a warp has the scores of at a time.
  int stages;
  bool adds_dq;  ///< A block that keeps keys adds its part of dQ to sums in memory.
  bool vectors;  ///< Whether the rows of all inputs and gradients are contiguous and aligned.
  SdpaFeatures features;

  [[nodiscard]] FUSIUM_PORTABLE constexpr int kept() const { return 16 * strips * warps; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int pitch(int columns) const { return columns * element_bytes + 16; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int row_bytes() const { return pitch(head_dim) + pitch(v_dim); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int stage_bytes() const {
    return streamed * row_bytes() + static_cast<int>(sizeof(TileRows));
  }

  // Shared memory holds, in order: the kept tiles, the stages, dS, and the list.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int ds_offset() const {
    return kept() * row_bytes() + stages * stage_bytes();
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int list_offset() const {
    return ds_offset() + (adds_dq ? kept() * pitch(streamed) : 0);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const { return list_offset() + kListBytes; }
};

}  // namespace fusium::cuda

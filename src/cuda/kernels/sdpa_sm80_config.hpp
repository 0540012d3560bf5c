// What the host and the sm80 attention kernel agree on.
#pragma once

#include "cuda/kernels/sdpa_schedule.hpp"

namespace fusium::cuda {

struct SdpaSm80Config {
  static constexpr int kWarps = 4;

  int element_bytes;
  int head_dim;       ///< Rounded up to 16.
  int v_dim;          ///< Rounded up to 16.
  int keys;           ///< In a tile.
  int strips;         ///< Of 16 rows, for each warp.
  bool vector_loads;  ///< Whether the rows of Q, K and V are all contiguous and aligned.
  SdpaStore store;

  /// Rows are padded by one chunk, which puts eight in a row into different banks.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int pitch(int columns) const { return columns * element_bytes + 16; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int rows() const { return kWarps * strips * 16; }

  // Shared memory holds one tile each of Q, K and V.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int k_offset() const { return rows() * pitch(head_dim); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int v_offset() const { return k_offset() + keys * pitch(head_dim); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const { return v_offset() + keys * pitch(v_dim); }
};

struct HeadInput {
  const void* data;
  HeadStrides strides;
  int columns;
};

struct SdpaSm80Params {
  HeadInput q;
  HeadInput k;
  HeadInput v;
  SdpaSchedule schedule;
  SdpaOutput output;
  ScoreScale scale;
};

}  // namespace fusium::cuda

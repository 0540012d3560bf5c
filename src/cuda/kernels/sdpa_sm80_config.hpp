// What the host and the sm80 attention kernel agree on.
#pragma once

#include "cuda/kernels/sdpa_params.hpp"

namespace fusium::cuda {

struct SdpaSm80Config {
  int element_bytes;
  int head_dim;  ///< Rounded up to 16.
  int v_dim;     ///< The same, or a multiple of 32 if V is cut into slices, each of which has a block of its own.
  bool sliced;
  int keys;  ///< In a tile.
  int stages;
  bool holds_q;  ///< In registers.
  int warps;
  int blocks;         ///< For how many a multiprocessor has to have registers.
  int strips;         ///< Of 16 rows, for each warp.
  bool vector_loads;  ///< Whether the rows of Q, K and V are all contiguous and aligned, and quantized ones whole
                      ///< vectors.
  SdpaStore store;
  SdpaFeatures features;
  KvFormat k;
  KvFormat v;

  /// Rows are padded by one chunk, which puts eight in a row into different banks.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int pitch(int columns) const { return columns * element_bytes + 16; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int rows() const { return warps * strips * 16; }

  // Shared memory holds a tile of Q, one each of K and V for every stage, and the strips.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int k_offset() const { return rows() * pitch(head_dim); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int v_offset() const { return k_offset() + keys * pitch(head_dim); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int stage_bytes() const { return keys * (pitch(head_dim) + pitch(v_dim)); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int strip_offset() const { return k_offset() + stages * stage_bytes(); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const {
    return strip_offset() + warps * strips * features.strip_bytes(keys);
  }
};

struct SdpaSm80Params {
  SdpaCommon common;
  HeadInput q;
  KvTensor k;
  KvTensor v;
};

}  // namespace fusium::cuda

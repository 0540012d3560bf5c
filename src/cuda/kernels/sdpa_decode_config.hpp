// What the host and the decoding kernel agree on.
#pragma once

#include "cuda/kernels/sdpa_params.hpp"

namespace fusium::cuda {

/// K or V in the decoding kernel.
struct DecodeOperand {
  KvFormat format;
  int columns;

  /// Rows are staged as they are stored, padded to whole steps of 32 bytes and of 16 columns.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int row_bytes() const {
    return round_up(columns * format.bits() / 8, greater(2 * format.bits(), 32));
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int padded_columns() const { return row_bytes() * 8 / format.bits(); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int pitch() const { return row_bytes() + 16; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int groups() const { return columns / format.group; }

  /// Scales are tabled for each key if there are few groups, none of which cuts a word. Otherwise they are tabled by
  /// column, which the format has to allow.
  [[nodiscard]] FUSIUM_PORTABLE constexpr bool by_key() const {
    return format.quantized() && format.group % 8 == 0 && groups() <= 8;
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int table_bytes(int keys) const {
    return !format.quantized() ? 0 : 8 * (by_key() ? groups() * keys : padded_columns());
  }
};

struct SdpaDecodeConfig {
  static constexpr int kRows = 16;

  DecodeOperand k;
  DecodeOperand v;
  int warps;
  int keys;  ///< In a warp's tile: 16 or 32.
  int stages;
  int blocks;  ///< On a multiprocessor.
  bool v_in_k;
  SdpaFeatures features;

  // Shared memory holds Q and then, for each warp, its stages of K and V, their tables, and its strip. At the end a
  // warp's part holds its outputs, maxima and sums.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int q_pitch() const {
    return (k.format.bits() == 32 ? 4 : 2) * k.padded_columns() + 16;
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int stage_bytes() const {
    return keys * (k.pitch() + (v_in_k ? 0 : v.pitch()));
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int strip_offset() const {
    return stages * stage_bytes() + k.table_bytes(keys) + v.table_bytes(keys);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int result_pitch() const { return 4 * v.padded_columns() + 16; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int warp_bytes() const {
    return greater(strip_offset() + features.strip_bytes(keys), kRows * result_pitch());
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const { return kRows * q_pitch() + warps * warp_bytes(); }
};

struct SdpaDecodeParams {
  SdpaCommon common;
  HeadInput q;
  KvTensor k;
  KvTensor v;
};

}  // namespace fusium::cuda

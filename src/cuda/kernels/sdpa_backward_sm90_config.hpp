// What the host and the sm90 kernel of attention's backward pass agree on.
#pragma once

#include "cuda/kernels/sdpa_backward_params.hpp"
#include "cuda/kernels/sdpa_sm90_config.hpp"

namespace fusium::cuda {

struct SdpaBackwardSm90Config {
  static constexpr int kRows = TileRows::kRows;  ///< That a consumer keeps, and in a step.
  static constexpr int kPanelSize = kRows * kPanelBytes;
  static constexpr int kNoteBytes = 3072;  ///< For a TileRows, and what else the producer has to say.
  static constexpr int kMaxStages = 6;
  static constexpr int kRelays = 3;
  static constexpr int kSumBuffers = 3;
  static constexpr int kSumBytes = kRows * 64 * 4;  ///< Of a tile of queries, for one panel of dQ in f32.
  static constexpr int kControlBytes = 2048;

  Kept kept;
  int head_dim;  ///< Rounded up to 16.
  int v_dim;
  int planes;  ///< 3 if f32 is held as that many bf16, a panel each, and otherwise 1.
  int consumers;
  int kept_stages;
  int stages;
  bool relays;      ///< A block that keeps keys adds its part of dQ, in 16-bit types.
  bool adds_dq;     ///< The same in f32, in any order.
  bool adds_mask;   ///< It adds to MaskSums.
  bool mask_tiles;  ///< The mask comes by TMA, in Q's type.
  SdpaFeatures features;

  [[nodiscard]] FUSIUM_PORTABLE constexpr bool narrow() const { return head_dim <= 64 && v_dim <= 64; }
  /// Whether its one consumer is two warpgroups.
  [[nodiscard]] FUSIUM_PORTABLE constexpr bool wide() const { return head_dim > 128 || v_dim > 128; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int warpgroups() const { return wide() ? 2 : consumers; }
  /// Whether the consumers leave enough registers for dQ to have a warpgroup of its own.
  [[nodiscard]] FUSIUM_PORTABLE constexpr bool dq_apart() const { return relays && (narrow() || consumers == 1); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int threads() const {
    return 128 * (1 + warpgroups() + (dq_apart() ? 1 : 0));
  }

  [[nodiscard]] FUSIUM_PORTABLE constexpr int panels(int columns) const { return planes * ceil_div(columns, 64); }
  /// The two tiles of 64 rows.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int tiles_bytes() const {
    return (panels(head_dim) + panels(v_dim)) * kPanelSize;
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int kept_bytes() const {
    return tiles_bytes() + (kept == Kept::queries ? kNoteBytes : 0);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int streamed_bytes() const {
    return tiles_bytes() + kNoteBytes + (mask_tiles ? consumers * kPanelSize : 0);
  }

  // Shared memory holds, in order: the kept slots, the streamed ones, two steps' dS, a wide consumer's weights,
  // the relays' sums, and the control.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int streamed_offset() const { return consumers * kept_stages * kept_bytes(); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int ds_offset() const {
    return streamed_offset() + stages * streamed_bytes();
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int sums_offset() const {
    return ds_offset() + (planes == 1 ? (2 * consumers + (wide() ? 1 : 0)) * kPanelSize
                          : adds_dq   ? planes * kPanelSize
                                      : 0);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int control_offset() const {
    return sums_offset() + (relays && !wide() ? kSumBuffers * kSumBytes : 0);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const { return control_offset() + kControlBytes; }
};

/// The maps are (column, row, head, batch).
struct SdpaBackwardSm90Params {
  HeadMap kept[2];
  HeadMap streamed[2];
  HeadMap mask;
  SdpaGradientParams gradients;
};

struct MaskGradientSm90Config {
  static constexpr int kRows = 128;
  static constexpr int kThreads = 384;
  static constexpr int kNoteBytes = 5120;

  int head_dim;  ///< Rounded up to 16.
  int v_dim;
  int parts;  ///< Of 64 keys each, in a tile.
  int stages;
  SdpaFeatures features;

  [[nodiscard]] FUSIUM_PORTABLE constexpr int stage_bytes() const {
    return (kRows + 64 * parts) * (ceil_div(head_dim, 64) + ceil_div(v_dim, 64)) * kPanelBytes + kNoteBytes;
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const { return stages * (stage_bytes() + 16); }
};

struct MaskGradientSm90Params {
  HeadMap queries[2];
  HeadMap keys[2];
  SdpaMaskGradientParams gradient;
};

/// Calls copy(a panel's place among those of two tiles, its map, and its column, head and batch there).
template <int kFirstPanels, int kSecondPanels, class Copy>
FUSIUM_PORTABLE void for_each_panel(const HeadMap (&maps)[2], int batch, int head, Copy copy) {
  FUSIUM_UNROLL
  for (int i = 0; i < kFirstPanels + kSecondPanels; ++i) {
    const HeadMap& map = maps[i < kFirstPanels ? 0 : 1];
    copy(i, map.map, 64 * (i < kFirstPanels ? i : i - kFirstPanels), head * map.head, batch * map.batch);
  }
}

/// Splits f32 into rows of three planes of 64 bf16, which lie in the order (batch, head, row).
struct SdpaPlanesParams {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 64;  ///< For a block.

  HeadInput input;
  void* planes;
  Divisor rows;
  Divisor heads;
  int count;  ///< Of all rows.
};

}  // namespace fusium::cuda

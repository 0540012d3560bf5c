#pragma once

#include "cuda/kernels/ptx_sm90.cuh"

namespace fusium::cuda {

/// A matrix in shared memory as TMA writes it and wgmma reads it: panels of kRows x 128 bytes side by side, in which
/// the 16-byte chunk c of row r lies at position c ^ (r % 8).
template <class T, int kRows, int kColumns>
struct SwizzledTile {
  static constexpr int kPanelColumns = kPanelBytes / sizeof(T);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelSize = kRows * kPanelBytes;
  static constexpr int kBytes = kPanels * kPanelSize;
  static_assert(kRows % 8 == 0);

  /// The `index`-th of a row of tiles that begins `offset` bytes into shared memory, a multiple of kTileAlignment.
  FUSIUM_DEVICE explicit SwizzledTile(int offset, int index = 0) : start_(offset / 16 + index * (kBytes / 16)) {}

  FUSIUM_DEVICE u32 panel(int index) const { return shared_base() + 16 * start_ + index * kPanelSize; }

  /// The address of a row's `index`-th chunk of 16 bytes.
  FUSIUM_DEVICE u32 chunk(int row, int index) const {
    return panel(index / 8) + row * kPanelBytes + ((index ^ row) % 8) * 16;
  }

  /// The descriptor of the `step`-th 32 bytes of every row, for a sum that runs along the rows.
  FUSIUM_DEVICE u64 k_major(int step) const { return descriptor(step / 4 * kPanelSize + step % 4 * 32); }

  /// The descriptor of the `step`-th 16 rows, for a sum that runs down the columns. Only 16-bit types have this form.
  FUSIUM_DEVICE u64 mn_major(int step) const { return descriptor(step * 16 * kPanelBytes); }

 private:
  // In units of 16 bytes: bits 0-13 the start; 16-29 the distance between panels, which only mn_major uses; 32-45 that
  // between groups of eight rows. Bit 62 selects the 128-byte swizzle.
  FUSIUM_DEVICE u64 descriptor(int offset) const {
    constexpr u64 kHigh = (u64{1} << 62) | (u64{kTileAlignment / 16} << 32);
    return kHigh | (shared_base() / 16 % 0x4000 + start_ + (offset / 16 + (kPanelSize / 16 << 16)));
  }

  u32 start_;  ///< In the descriptor's units, which leaves one addition for each use.
};

}  // namespace fusium::cuda

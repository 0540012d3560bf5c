#pragma once

#include "cuda/kernels/ptx_sm90.cuh"

namespace fusium::cuda {

/// Where TMA puts what would be at `address` in rows of kRowBytes: 32, 64 or 128. The 16-byte chunks of each 128 bytes
/// are permuted, so that the same chunk of eight rows lies in different banks.
template <int kRowBytes>
FUSIUM_DEVICE u32 swizzle(u32 address) {
  return address ^ (address >> 3 & (kRowBytes - 16));
}

/// The upper half of a wgmma descriptor, in units of 16 bytes: bits 0-13 the distance between groups of eight rows.
/// Bits 30-31 select the swizzle.
template <int kRowBytes>
FUSIUM_DEVICE constexpr u64 descriptor_high(u32 group_bytes = 8 * kRowBytes) {
  return u64{(kRowBytes == 128 ? 1U : kRowBytes == 64 ? 2U : 3U) << 30 | group_bytes / 16} << 32;
}

/// A matrix in shared memory as TMA writes it and wgmma reads it: swizzled panels of kRows x kRowBytes, side by side.
template <class T, int kRows, int kColumns, int kRowBytes = kPanelBytes>
struct SwizzledTile {
  static constexpr int kPanelColumns = kRowBytes / sizeof(T);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelSize = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelSize;
  static_assert(kRows % 8 == 0);

  /// The `index`-th of a row of tiles that begins `offset` bytes into shared memory, a multiple of kTileAlignment.
  FUSIUM_DEVICE explicit SwizzledTile(int offset, int index = 0, int stride = kBytes)
      : start_(static_cast<u32>(offset) / 16 + index * (stride / 16)) {}

  FUSIUM_DEVICE u32 panel(int index) const { return shared_base() + 16 * start_ + index * kPanelSize; }

  /// The address of a row's `index`-th chunk of 16 bytes.
  FUSIUM_DEVICE u32 chunk(u32 row, u32 index) const {
    static_assert(kRowBytes == 128);
    return panel(index / 8) + row * kPanelBytes + ((index ^ row) % 8) * 16;
  }

  /// The descriptor of the `step`-th 32 bytes of the rows from `first_row`, for a sum that runs along the rows.
  FUSIUM_DEVICE u64 k_major(int step, int first_row = 0) const {
    return descriptor(first_row * kRowBytes + step * 32 / kRowBytes * kPanelSize + step * 32 % kRowBytes);
  }

  /// The descriptor of the `step`-th 16 rows, for a sum that runs down the columns. Only 16-bit types have this form.
  FUSIUM_DEVICE u64 mn_major(int step, int first_panel = 0) const {
    return descriptor(step * 16 * kRowBytes + first_panel * kPanelSize);
  }

 private:
  // In units of 16 bytes: bits 0-13 the start; 16-29 the distance between panels, which only mn_major uses.
  FUSIUM_DEVICE u64 descriptor(int offset) const {
    constexpr u64 kHigh = descriptor_high<kRowBytes>();
    return kHigh | (shared_base() / 16 % 0x4000 + start_ + (offset / 16 + (kPanelSize / 16 << 16)));
  }

  u32 start_;  ///< In the descriptor's units, which leaves one addition for each use.
};

/// Issues sums = a b^T, over the first kColumns of two tiles of 16-bit rows.
template <class T, int kColumns, int kSums, class A, class B>
FUSIUM_DEVICE void multiply_rows(float (&sums)[kSums], A a, B b) {
  FUSIUM_UNROLL
  for (int step = 0; step < kColumns / 16; ++step)
    Wgmma<T, 2 * kSums>::template run<Major::k, Major::k>(sums, a.k_major(step), b.k_major(step), step > 0);
}

}  // namespace fusium::cuda

// A strip's part of a dense mask, for the tiles in which its rows' ranges do not say it all.
#pragma once

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

/// A warp copies a tile's values into shared memory of its own, one tile ahead, and so needs no barrier.
template <SdpaFeatures F, int kKeys>
class StripMask {
 public:
  FUSIUM_DEVICE StripMask(const SdpaCommon& c, u32 shared) : c_(c), shared_(shared) {}

  /// Rows outside the sequence take the mask's first.
  FUSIUM_DEVICE void begin(int batch, const QueryRow& row) const {
    const SideTensor& mask = c_.rules.mask;
    const i64 offset = row.live ? mask.strides.at(batch, row.head, row.position) : 0;
    row_address(lane_index() % 16) = static_cast<const u8*>(mask.data) + offset * kBytes;
    __syncwarp();
  }

  FUSIUM_DEVICE void fetch(int key) const {
    if constexpr (F.stages_mask()) {
      constexpr int kRowBytes = kKeys * kBytes;
      const int left = lesser(c_.schedule.visibility.keys.end - key, kKeys) * kBytes;
      const int first = lane_index() % 4 * 16;
      __syncwarp();
      FUSIUM_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u8* const start = row_address(lane_row(half)) + static_cast<u32>(key * kBytes);
        const int shift = shift_of(start);
        const auto copy = [&](int offset, int bytes) {
          if (bytes > 0) copy_async<true>(tile_row(lane_row(half)) + first + offset, start - shift + first + offset, bytes);
        };
        if (!kShifted && kRowBytes % 64 == 0 && left == kRowBytes) {
          FUSIUM_UNROLL
          for (int offset = 0; offset < kRowBytes; offset += 64) copy(offset, 16);
        } else {
          FUSIUM_UNROLL
          for (int offset = 0; offset < kRowBytes + (kShifted ? 16 : 0); offset += 64)
            copy(offset, lesser(left + shift - first - offset, 16));
        }
      }
      commit_copies();
    }
  }

  /// Calls change(i, the mask's value) for each of a strip's registers. Values past the last key are arbitrary.
  template <class Change>
  FUSIUM_DEVICE void for_each(int key, Change change) const {
    if constexpr (F.stages_mask()) {
      wait_for_copies<0>();
      __syncwarp();
    }
    if constexpr (F.access == MaskAccess::aligned && kBytes == 2) {
      FUSIUM_UNROLL
      for (int group = 0; group < kKeys / 2; group += 8) {
        u32 pairs[4];
        load_matrices(pairs, tile_row(lane_index() % 16) + lane_index() / 16 * 16 + 4 * group);
        FUSIUM_UNROLL
        for (int i = 0; i < 8; ++i) change(group + i, element_of<F.mask>(pairs[i / 2], i % 2));
      }
    } else {
      FUSIUM_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u8* const row = row_address(lane_row(half));
        const u32 staged = tile_row(lane_row(half)) + shift_of(row + i64{key} * kBytes) + lane_column() * kBytes;
        FUSIUM_UNROLL
        for (int i = 2 * half; i < kKeys / 2; i += i % 2 == 0 ? 1 : 3) {
          if constexpr (F.access == MaskAccess::direct) {
            const int column = lesser(key + lane_column() + column_of(i), c_.schedule.visibility.keys.end - 1);
            change(i, read_element(row, F.mask, column * c_.rules.mask.strides.column));
          } else {
            change(i, read_element(&shared_at<u8>(staged), F.mask, column_of(i)));
          }
        }
      }
    }
  }

 private:
  static constexpr int kBytes = bits_of(F.mask) / 8;
  static constexpr bool kShifted = F.access == MaskAccess::shifted;
  static constexpr int kPitch = F.mask_pitch(kKeys);

  static FUSIUM_DEVICE int shift_of(const u8* address) {
    return kShifted ? static_cast<int>(reinterpret_cast<u64>(address) % 16) : 0;
  }
  FUSIUM_DEVICE const u8*& row_address(int row) const { return shared_at<const u8*>(shared_ + 8 * row); }
  FUSIUM_DEVICE u32 tile_row(int row) const { return shared_ + 128 + row * kPitch; }

  const SdpaCommon& c_;
  u32 shared_;
};

}  // namespace fusium::cuda

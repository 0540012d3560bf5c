// A strip: 16 rows of f32 accumulators held by one warp, laid out as both mma.sync and wgmma leave them.
//
// Register i of a lane holds row lane / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (lane % 4) + i % 2. So the four
// lanes of a quad share two rows, and registers 8j to 8j + 7, packed in pairs, are the A operand of the j-th 16-wide
// step of a following product.
#pragma once

#include "cuda/kernels/elements.cuh"

namespace fusium::cuda {

/// Which of its lane's two rows a register holds.
FUSIUM_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
/// A register's column, less lane_column().
FUSIUM_DEVICE constexpr int column_of(int i) { return 8 * (i / 4) + i % 2; }

FUSIUM_DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
FUSIUM_DEVICE int lane_column() { return 2 * (lane_index() % 4); }

FUSIUM_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

FUSIUM_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

/// Transposes the 4 x 4 matrix whose rows are the `r` of a quad's lanes.
FUSIUM_DEVICE void quad_transpose(u32 (&r)[4]) {
  FUSIUM_UNROLL
  for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = (lane_index() & bit) != 0;
    FUSIUM_UNROLL
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const u32 received = __shfl_xor_sync(kWholeWarp, upper ? r[i] : r[i | bit], bit);
      r[i] = upper ? received : r[i];
      r[i | bit] = upper ? r[i | bit] : received;
    }
  }
}

/// Stores the first `columns` of one of the lane's two rows; none for a row that does not exist. The whole warp calls
/// it. With kVectors, rows are contiguous and aligned to 16 bytes, and `columns` fills whole vectors.
template <bool kVectors, class Out, int kRegisters>
FUSIUM_DEVICE void store_row(Out* row, i64 column_stride, int columns, const float (&strip)[kRegisters], int half) {
  if constexpr (kVectors && sizeof(Out) == 2) {
    FUSIUM_UNROLL
    for (int first = 0; first < kRegisters; first += 16) {
      u32 r[4] = {};
      FUSIUM_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int i = first + 4 * j + 2 * half;
        if (i < kRegisters) r[j] = pack<Out>(strip[i], strip[i + 1]);
      }
      quad_transpose(r);
      const int column = column_of(first) + 4 * lane_column();
      store_global<16>(row + column, r, column < (first + 16 > kRegisters ? lesser(columns, 2 * kRegisters) : columns));
    }
  } else {
    FUSIUM_UNROLL
    for (int i = 2 * half; i < kRegisters; i += 4) {
      const int column = column_of(i) + lane_column();
      if constexpr (kVectors && kSame<Out, f32>) {
        const u32 pair[2] = {__float_as_uint(strip[i]), __float_as_uint(strip[i + 1])};
        store_global<8>(row + column, pair, column < columns);
      } else {
        if (column < columns) row[column * column_stride] = narrow<Out>(strip[i]);
        if (column + 1 < columns) row[(column + 1) * column_stride] = narrow<Out>(strip[i + 1]);
      }
    }
  }
}

}  // namespace fusium::cuda

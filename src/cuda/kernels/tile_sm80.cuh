#pragma once

#include "cuda/kernels/ptx.cuh"

namespace fusium::cuda {

/// A row-major matrix in shared memory, kPitch bytes from row to row.
template <class T, int kRows, int kColumns, int kPitch>
struct PaddedTile {
  static constexpr int kVector = 16 / sizeof(T);

  u32 base;

  FUSIUM_DEVICE u32 at(int row, int column) const { return base + row * kPitch + column * sizeof(T); }

  /// Starts filling the tile, by kThreads neighbours. Row r comes from address_of(r) if exists(r), and is
  /// contiguous and aligned. The other rows are zeros, and so are the columns from `columns` on, of which there are at
  /// most kPadding. `origin` is any address in the tensor. All threads call address_of(), for absent rows too.
  template <int kThreads, int kPadding = 16, class Exists, class AddressOf>
  FUSIUM_DEVICE void copy(const T* origin, int columns, Exists exists, AddressOf address_of) const {
    // Eight threads, or four for short rows, go along a row.
    constexpr int kAcross = kColumns / kVector % 8 == 0 || kRows * 4 < kThreads ? 8 : 4;
    const int thread = static_cast<int>(threadIdx.x % kThreads);
    const int first_column = thread % kAcross * kVector;
    FUSIUM_UNROLL
    for (int i = 0; i < kRows; i += kThreads / kAcross) {
      const int row = i + thread / kAcross;
      if (kRows % (kThreads / kAcross) != 0 && row >= kRows) break;
      const bool valid = exists(row);
      const T* const address = address_of(row);
      const T* const source = (valid ? address : origin) + first_column;
      FUSIUM_UNROLL
      for (int j = 0; j < kColumns; j += kAcross * kVector) {
        if (j + kAcross * kVector > kColumns && j + first_column >= kColumns) break;
        const int count = j + kAcross * kVector <= kColumns - kPadding
                              ? kVector
                              : lesser(greater(columns - j - first_column, 0), kVector);
        copy_async(at(row, j + first_column), source + j, valid ? count * static_cast<int>(sizeof(T)) : 0);
      }
    }
  }

  /// Sets each element to value(row, column), by a block of kThreads. Neighbours go along the rows, or else down.
  template <int kThreads, class Value>
  FUSIUM_DEVICE void fill(bool along_rows, Value value) const {
#pragma unroll 8
    for (int i = static_cast<int>(threadIdx.x); i < kRows * kColumns; i += kThreads) {
      const int row = along_rows ? i / kColumns : i % kRows;
      const int column = along_rows ? i % kColumns : i / kRows;
      shared_at<T>(at(row, column)) = value(row, column);
    }
  }

  /// The A operand of the 16 rows from `row`, over the 32 bytes from `column`.
  FUSIUM_DEVICE void load_a(u32* a, int row, int column) const {
    load_matrices(a, at(row + lane_index() % 16, column + lane_index() / 16 * kVector));
  }

  /// The A operand of the 16 columns from `column`, for a sum over the 16 rows from `row`. For 16-bit types.
  FUSIUM_DEVICE void load_a_transposed(u32* a, int row, int column) const {
    load_matrices<true>(a, at(row + lane_index() % 8 + lane_index() / 16 * 8, column + lane_index() / 8 % 2 * 8));
  }

  /// The B operands of the 2 x 8 rows from `row`, for a sum over the 32 bytes from `column`.
  FUSIUM_DEVICE void load_b(u32* b, int row, int column) const {
    load_matrices(b, at(row + lane_index() % 8 + lane_index() / 16 * 8, column + lane_index() / 8 % 2 * kVector));
  }

  /// The B operands of the 2 x 8 columns from `column`, for a sum over the 16 rows from `row`. For 16-bit types.
  FUSIUM_DEVICE void load_b_transposed(u32* b, int row, int column) const {
    load_matrices<true>(b, at(row + lane_index() % 16, column + lane_index() / 16 * 8));
  }
};

}  // namespace fusium::cuda

// Attention's two kinds of product on mma.sync, from padded tiles in shared memory. In f32 each is three of TF32.
#pragma once

#include "core/portable/attention.hpp"
#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/tile_sm80.cuh"

namespace fusium::cuda {

/// PaddedTile::copy() for evenly spaced rows, of which those outside `live` become zeros. kSpares saves registers
/// between calls, and costs a few percent.
template <int kThreads, int kPadding, bool kSpares = false, class T, int kRows, int kColumns, int kPitch>
FUSIUM_DEVICE void copy_rows(PaddedTile<T, kRows, kColumns, kPitch> tile, const T* origin, i64 stride, int columns,
                             Range live) {
  constexpr int kVector = 16 / sizeof(T);
  if (live.begin > 0 || live.end < kRows || columns % kVector != 0) {
    return tile.template copy<kThreads, kPadding>(
        origin, columns, [&](int row) { return live.holds(row); }, [&](int row) { return origin + row * stride; });
  }
  // Most tiles are whole, and need far fewer instructions.
  constexpr int kAcross = kColumns / kVector % 8 == 0 || kRows * 4 < kThreads ? 8 : 4;
  constexpr int kDown = kThreads / kAcross;
  const u32 thread = kSpares ? fresh_thread_index() : threadIdx.x;
  const auto row = static_cast<int>(thread / kAcross);
  const auto column = static_cast<int>(thread % kAcross * kVector);
  const T* source = origin + static_cast<u32>(row) * stride + column;
  FUSIUM_UNROLL
  for (int i = 0; i < kRows; i += kDown, source += kDown * stride) {
    if (i + kDown > kRows && row + i >= kRows) break;
    FUSIUM_UNROLL
    for (int j = 0; j < kColumns; j += kAcross * kVector) {
      if (j + kAcross * kVector > kColumns && column + j >= kColumns) break;
      const bool exists = j + kAcross * kVector <= kColumns - kPadding || column + j < columns;
      copy_async(tile.at(row + i, column + j), source + j, exists ? 16 : 0);
    }
  }
}

/// s += Q K^T, for the rows of `q` from `tile_row` on.
template <class QTile, int kKeys, int kColumns, int kPitch>
FUSIUM_DEVICE void add_scores_f32(float (&s)[kKeys / 2], QTile q, int tile_row,
                                  PaddedTile<f32, kKeys, kColumns, kPitch> k) {
  constexpr int kSplitColumns = kColumns % 32 == 0 ? 32 : 16;
  // A few columns at a time on the tensor cores, and those sums in ordinary f32.
#pragma unroll 1
  for (int first = 0; first < kColumns; first += kSplitColumns) {
    float large[kKeys / 2] = {};
    float small[kKeys / 2] = {};
    FUSIUM_UNROLL
    for (int column = 0; column < kSplitColumns; column += 8) {
      u32 r[4];
      q.load_a(r, tile_row, first + column);
      SplitTf32<4> a;
      FUSIUM_UNROLL
      for (int i = 0; i < 4; ++i) a.set(i, __uint_as_float(r[i]));
      FUSIUM_UNROLL
      for (int key = 0; key < kKeys; key += 8) {
        if (key % 16 == 0) k.load_b(r, key, first + column);
        SplitTf32<2> b;
        b.set(0, __uint_as_float(r[key / 4 % 4]));
        b.set(1, __uint_as_float(r[key / 4 % 4 + 1]));
        mma_split(large + key / 2, small + key / 2, a, b);
      }
    }
    FUSIUM_UNROLL
    for (int i = 0; i < kKeys / 2; ++i) s[i] += large[i] + small[i];
  }
}

/// o += P V, for the first `v_dim` columns.
template <int kKeys, int kColumns, int kPitch>
FUSIUM_DEVICE void add_outputs_f32(float (&o)[kColumns / 2], const u32 (&weights)[kKeys / 2],
                                   PaddedTile<f32, kKeys, kColumns, kPitch> v, int v_dim) {
  // A lane holds keys 2t and 2t + 1 where the instruction wants t and t + 4. The order of a sum is free, so V's
  // rows are read in the lane's order instead.
  SplitTf32<4> a[kKeys / 8];
  FUSIUM_UNROLL
  for (int i = 0; i < kKeys / 2; ++i) a[i / 4].set(i % 2 * 2 + half_of(i), __uint_as_float(weights[i]));
  FUSIUM_UNROLL
  for (int column = 0; column < kColumns; column += 8) {
    // The branch also keeps the compiler from holding all of V's operands at once.
    if (column % 64 == 0 && column >= v_dim) break;
    float large[4] = {};
    float small[4] = {};
    FUSIUM_UNROLL
    for (int key = 0; key < kKeys; key += 8) {
      SplitTf32<2> b;
      b.set(0, shared_at<float>(v.at(key + lane_column(), column + lane_row(0))));
      b.set(1, shared_at<float>(v.at(key + lane_column() + 1, column + lane_row(0))));
      mma_split(large, small, a[key / 8], b);
    }
    FUSIUM_UNROLL
    for (int i = 0; i < 4; ++i) o[column / 2 + i] += large[i] + small[i];
  }
}

/// The same for neighbouring strips in any type. f32 has only one.
template <class T, class QTile, int kStrips, int kKeys, int kColumns, int kPitch>
FUSIUM_DEVICE void add_scores(float (&s)[kStrips][kKeys / 2], QTile q, int tile_row,
                              PaddedTile<T, kKeys, kColumns, kPitch> k) {
  if constexpr (kSame<T, f32>) {
    add_scores_f32(s[0], q, tile_row, k);
  } else {
    FUSIUM_UNROLL
    for (int column = 0; column < kColumns; column += 16) {
      u32 a[kStrips][4];
      FUSIUM_UNROLL
      for (int i = 0; i < kStrips; ++i) q.load_a(a[i], tile_row + 16 * i, column);
      FUSIUM_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        u32 b[4];
        k.load_b(b, key, column);
        FUSIUM_UNROLL
        for (int i = 0; i < kStrips; ++i) {
          mma<T>(s[i] + key / 2, a[i], b);
          mma<T>(s[i] + key / 2 + 4, a[i], b + 2);
        }
      }
    }
  }
}

template <class T, int kStrips, int kWords, int kKeys, int kColumns, int kPitch>
FUSIUM_DEVICE void add_outputs(float (&o)[kStrips][kColumns / 2], const u32 (&weights)[kStrips][kWords],
                               PaddedTile<T, kKeys, kColumns, kPitch> v, int v_dim) {
  if constexpr (kSame<T, f32>) {
    add_outputs_f32(o[0], weights[0], v, v_dim);
  } else {
    FUSIUM_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      FUSIUM_UNROLL
      for (int column = 0; column < kColumns; column += 16) {
        u32 b[4];
        v.load_b_transposed(b, key, column);
        FUSIUM_UNROLL
        for (int i = 0; i < kStrips; ++i) {
          mma<T>(o[i] + column / 2, weights[i] + key / 4, b);
          mma<T>(o[i] + column / 2 + 4, weights[i] + key / 4, b + 2);
        }
      }
    }
  }
}

}  // namespace fusium::cuda

// One strip's two products in f32 on mma.sync, as three of TF32 each, from padded tiles in shared memory.
#pragma once

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/tile_sm80.cuh"

namespace fusium::cuda {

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

}  // namespace fusium::cuda

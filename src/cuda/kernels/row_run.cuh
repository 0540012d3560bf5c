// What the kernels that go through tensors row by row share.
#pragma once

#include "cuda/kernels/cache_config.hpp"
#include "cuda/kernels/run.cuh"

namespace fusium::cuda {

FUSIUM_DEVICE RowSite site_in(const RowGrid& grid) {
  return grid.site(static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x));
}

/// The first `count` columns of a run, and zeros. With kVectors, rows are contiguous, aligned, and made of whole runs.
template <bool kVectors, class T>
FUSIUM_DEVICE void load_columns(const T* row, i64 stride, int first, int count, float* values) {
  load_run<kRowRun, kVectors ? kRowRun : 1>(row + first * (kVectors ? 1 : stride), stride, count, values);
}

template <bool kVectors, class T>
FUSIUM_DEVICE void store_columns(T* row, i64 stride, int first, int count, const float* values) {
  store_run<kRowRun, kVectors ? kRowRun : 1>(row + first * (kVectors ? 1 : stride), stride, count, values);
}

/// Over each aligned set of kLanes lanes. The whole warp calls it.
template <int kLanes>
FUSIUM_DEVICE Extremes across_lanes(Extremes own) {
  FUSIUM_UNROLL
  for (int step = kLanes / 2; step > 0; step /= 2)
    own.include(Extremes{__shfl_xor_sync(kWholeWarp, own.low, step), __shfl_xor_sync(kWholeWarp, own.high, step)});
  return own;
}

}  // namespace fusium::cuda

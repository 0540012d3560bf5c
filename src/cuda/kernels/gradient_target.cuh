#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/weight_gradient_config.hpp"

namespace fusium::cuda {

/// Stores a warp's 16 rows of a weight's gradient, which are channels of one tap, from the accumulators' layout.
template <class Out, int kColumns, class Sum>
FUSIUM_DEVICE void store_gradient(const GradientTarget& t, int split, int group, const int (&tap)[3], int channel,
                                  int column, const Sum* sums) {
  channel += lane_index() / 4;
  column += lane_index() % 4 * 2;
  Out* target = static_cast<Out*>(t.data) + split * t.split + group * t.strides[0] + column * t.strides[1] +
                tap[0] * t.strides[2] + tap[1] * t.strides[3] + tap[2] * t.strides[4] + channel * t.strides[5];
  FUSIUM_UNROLL
  for (int first = 0; first < kColumns; first += 8, target += 8 * t.strides[1]) {
    FUSIUM_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (channel + i / 2 * 8 < t.channels && column + first + i % 2 < t.columns)
        target[i % 2 * t.strides[1] + i / 2 * 8 * t.strides[5]] = narrow<Out>(sums[first / 2 + i]);
    }
  }
}

}  // namespace fusium::cuda

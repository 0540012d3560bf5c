// The sum of each channel over the pixels, which is a bias's gradient.
#pragma once

#include "cuda/kernels/run.cuh"
#include "cuda/kernels/weight_gradient_config.hpp"

namespace fusium::cuda {

/// A load takes kChannels channels or kPixels pixels; one of the two is 1.
template <class T, class Out, int kChannels, int kPixels>
struct ChannelSum {
  using Params = ChannelSumParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 4;

  static FUSIUM_DEVICE void run(const Params& p) {
    int split = static_cast<int>(blockIdx.x);
    int row = static_cast<int>(threadIdx.x);
    const int channel = (p.channel_tiles.take(split) * p.lanes.value + p.lanes.take(row)) * kChannels;
    const int rows = p.lanes.divide(kMaxThreads);
    const bool active = row < rows && channel < p.channels;
    const int end = active ? lesser(p.items, (split + 1) * p.split_items) : 0;
    const T* const data = static_cast<const T*>(p.x.data) + channel * p.x.strides[4];
    wait_for_previous_kernel();

    Sum sums[kChannels] = {};
    for (int first = split * p.split_items + row; first < end; first += kInFlight * rows) {
      Vector vectors[kInFlight];
      FUSIUM_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        Pixel pixel{{first + i * rows}};
        FUSIUM_UNROLL
        for (int d = 3; d > 0; --d) pixel.at[d] = p.sizes[d - 1].take(pixel.at[0]) * (d == 3 ? kPixels : 1);
        vectors[i] = Vector::load(data + p.x.offset_of(pixel), first + i * rows < end);
      }
      FUSIUM_UNROLL
      for (int e = 0; e < kChannels * kPixels; ++e)
        sums[e % kChannels] += (vectors[0][e] + vectors[1][e]) + (vectors[2][e] + vectors[3][e]);
    }

    // The upper half of the rows hands its sums to the lower, until one row is left.
    const auto slot = [](int c, int thread) -> Sum& {
      return shared_at<Sum>(shared_base() + (c * kMaxThreads + thread) * sizeof(Sum));
    };
    for (int left = rows; left > 1; left = ceil_div(left, 2)) {
      const int half = ceil_div(left, 2);
      FUSIUM_UNROLL
      for (int c = 0; c < kChannels; ++c) {
        if (row >= half && row < left) slot(c, threadIdx.x) = sums[c];
      }
      __syncthreads();
      FUSIUM_UNROLL
      for (int c = 0; c < kChannels; ++c) {
        if (row + half < left) sums[c] += slot(c, threadIdx.x + half * p.lanes.value);
      }
    }
    if (!active || row > 0) return;
    FUSIUM_UNROLL
    for (int c = 0; c < kChannels; ++c)
      static_cast<Out*>(p.target)[split * p.split_stride + (channel + c) * p.channel_stride] = narrow<Out>(sums[c]);
  }

 private:
  using Sum = Accumulator<T>;
  using Vector = Packet<T, kChannels * kPixels>;
  static constexpr int kInFlight = 4;
};

}  // namespace fusium::cuda

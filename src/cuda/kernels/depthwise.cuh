// Depthwise convolution. It has no sum over channels to give the tensor cores, so each thread keeps a tile of outputs
// in registers, and passes the rows of inputs that they need through registers too. L1 serves what neighbours share.
#pragma once

#include "cuda/kernels/chain.cuh"
#include "cuda/kernels/depthwise_config.hpp"
#include "cuda/kernels/run.cuh"

namespace fusium::cuda {

template <class T, class Out, DepthwiseConfig C, class Post>
class Depthwise {
 public:
  using Params = DepthwiseParams<typename Post::Params>;
  static constexpr int kMaxThreads = DepthwiseConfig::kThreads;
  static constexpr int kMinBlocks = C.min_blocks;

  static FUSIUM_DEVICE void run(const Params& p) {
    int index = static_cast<int>(blockIdx.x * kMaxThreads + threadIdx.x);
    wait_for_previous_kernel();
    if (index >= p.threads) return;

    Site site;
    if (C.channels_last) site.channel = p.channel_tiles.take(index) * C.channels;
    site.pixel.at[3] = p.tiles[2].take(index) * C.width;
    site.pixel.at[2] = p.tiles[1].take(index) * C.height;
    site.pixel.at[1] = p.tiles[0].take(index);
    if (!C.channels_last) site.channel = p.channel_tiles.take(index);
    site.pixel.at[0] = index;
    site.count = p.axes[2].out - site.pixel.at[3];

    Value sums[C.height][kRow] = {};
    const T* const image =
        static_cast<const T*>(p.x.data) + index * p.x.strides[0] + p.multiplier.divide(site.channel) * p.x.strides[4];
    const Value* const weights = static_cast<const Value*>(p.weight.data) + site.channel * p.weight.strides[4];
#pragma unroll 1
    for (int d = 0; d < p.axes[0].taps; ++d) {
      const int depth = p.axes[0].source(site.pixel.at[1], d);
      if (!p.axes[0].has(depth)) continue;
#pragma unroll 1
      for (int h = 0; h < p.axes[1].taps; h += C.taps_h) {
#pragma unroll 1
        for (int w = 0; w < p.axes[2].taps; w += C.taps_w) {
          accumulate(p, sums, image + depth * p.x.strides[1], p.axes[1].source(site.pixel.at[2], h),
                     p.axes[2].source(site.pixel.at[3], w) - C.skew, weights + p.weight.offset_of({0, d, h, w}));
        }
      }
    }

    FUSIUM_UNROLL
    for (int row = 0; row < C.height; ++row, ++site.pixel.at[2]) {
      if (site.pixel.at[2] >= p.axes[1].out) break;
      Post::template apply<Out>(sums[row], p.chain, site);
      site.template write<Out, Access::vectors>(p.y, sums[row]);
    }
  }

 private:
  using Value = Accumulator<T>;
  static constexpr int kRow = C.width * C.channels;
  static constexpr int kWindow = round_up(C.skew + (C.width - 1) * C.stride_w + C.taps_w, C.load_vector);
  static constexpr int kWeightVector = C.channels_last ? C.channels : C.taps_w > 1 ? 16 / sizeof(Value) : 1;

  template <class Element>
  static FUSIUM_DEVICE int bytes_along_width(const TensorRef& tensor) {
    return static_cast<int>(tensor.strides[3] * sizeof(Element));
  }

  /// One row of a thread's tile, as (width, channel).
  struct Site {
    Pixel pixel;
    int channel;
    int count;

    /// Calls body<elements>(address, stride, how many exist, first value) for each run that kVector divides.
    template <class Element, int kVector, class Body>
    FUSIUM_DEVICE void for_each_run(const TensorRef& tensor, Body body) const {
      Element* const start = static_cast<Element*>(tensor.data) + tensor.offset_of(pixel) + channel * tensor.strides[4];
      if constexpr (C.channels == 1) {
        body.template operator()<C.width>(start, tensor.strides[3], count, 0);
      } else {
        FUSIUM_UNROLL
        for (int i = 0; i < C.width; ++i) {
          body.template operator()<C.channels>(stepped(start, i, bytes_along_width<Element>(tensor)), tensor.strides[4],
                                               i < count ? C.channels : 0, i * C.channels);
        }
      }
    }

    /// Access::vectors means here that the operand allows the output's vectors.
    template <class Element, Access kAccess>
    FUSIUM_DEVICE void load(const TensorRef& tensor, Value (&values)[kRow]) const {
      if constexpr (kAccess == Access::channel) {
        load_run<C.channels, 1>(static_cast<const Element*>(tensor.data) + channel * tensor.strides[4],
                                tensor.strides[4], C.channels, values);
        FUSIUM_UNROLL
        for (int i = C.channels; i < kRow; ++i) values[i] = values[i % C.channels];
      } else {
        constexpr int kVector = kAccess == Access::vectors ? C.store_vector : 1;
        for_each_run<Element, kVector>(tensor,
                                       [&]<int kCount>(const Element* source, i64 stride, int existing, int first) {
                                         load_run<kCount, kVector>(source, stride, existing, values + first);
                                       });
      }
    }

    template <class Element, Access kAccess>
    FUSIUM_DEVICE void write(const TensorRef& tensor, const Value (&values)[kRow]) const {
      constexpr int kVector = kAccess == Access::vectors ? C.store_vector : 1;
      for_each_run<Element, kVector>(tensor, [&]<int kCount>(Element* target, i64 stride, int existing, int first) {
        store_run<kCount, kVector>(target, stride, existing, values + first);
      });
    }
  };

  /// Adds the unrolled taps, whose first input is at (top, left).
  static FUSIUM_DEVICE void accumulate(const Params& p, Value (&sums)[C.height][kRow], const T* plane, int top,
                                       int left, const Value* weights) {
    constexpr int kPacket = C.channels * C.load_vector;
    const T* source = plane + top * p.x.strides[2] + left * p.x.strides[3];
    Value taps[C.taps_h][round_up(C.taps_w * C.channels, kWeightVector)];
    FUSIUM_UNROLL
    for (int row = 0; row < (C.height - 1) * C.stride_h + C.taps_h; ++row, source += p.x.strides[2]) {
      if (row < C.taps_h) {
        FUSIUM_UNROLL
        for (int i = 0; i < C.taps_w * C.channels; i += kWeightVector) {
          const Value* const at =
              C.channels_last ? stepped(weights, row * C.taps_w + i / C.channels, bytes_along_width<Value>(p.weight))
                              : weights + row * round_up(C.taps_w, 4) + i;
          load_run<kWeightVector, kWeightVector>(at, 1, kWeightVector, taps[row] + i);
        }
      }

      // The branch also keeps the compiler from starting more loads than a large filter leaves registers for.
      if (C.taps_h * C.taps_w * C.channels > 25 && row > 0 && row % 2 == 0 && top + row >= p.axes[1].in) return;
      Value window[kWindow * C.channels];
      const u32 width = p.axes[1].has(top + row) ? p.axes[2].in : 0;
      FUSIUM_UNROLL
      for (int i = 0; i < kWindow; i += C.load_vector) {
        load_run<kPacket, kPacket>(C.load_vector > 1 ? source + i : stepped(source, i, bytes_along_width<T>(p.x)), 1,
                                   static_cast<u32>(left + i) < width ? kPacket : 0, window + i * C.channels);
      }

      FUSIUM_UNROLL
      for (int out = 0; out < C.height; ++out) {
        const int h = row - out * C.stride_h;
        if (h < 0 || h >= C.taps_h) continue;
        FUSIUM_UNROLL
        for (int w = 0; w < C.taps_w; ++w) {
          FUSIUM_UNROLL
          for (int i = 0; i < kRow; ++i) {
            const int c = i % C.channels;
            sums[out][i] +=
                window[(C.skew + i / C.channels * C.stride_w + w) * C.channels + c] * taps[h][w * C.channels + c];
          }
        }
      }
    }
  }
};

}  // namespace fusium::cuda

// What the host and the depthwise kernel agree on.
#pragma once

#include "core/portable/conv_axis.hpp"
#include "cuda/kernels/chain_params.hpp"
#include "cuda/kernels/divisor.hpp"

namespace fusium::cuda {

struct DepthwiseConfig {
  static constexpr int kThreads = 128;

  bool channels_last;  ///< Whether neighbouring threads take neighbouring channels, or neighbouring pixels.
  int channels;        ///< A thread's tile of outputs.
  int height;
  int width;
  int taps_h;  ///< The taps that are unrolled and share their loads. Any others are looped over.
  int taps_w;
  int stride_h;
  int stride_w;
  int load_vector;   ///< Elements along the width in one load.
  int skew;          ///< Inputs before a thread's first, which align its loads.
  int store_vector;  ///< Elements in one store: along the channels if a thread has several, and else along the width.
  int min_blocks;    ///< On a multiprocessor, which limits the registers.
};

template <class Chain>
struct DepthwiseParams {
  TensorRef x;
  TensorRef y;
  TensorRef weight;  ///< Widened, as (depth, height, width, channel) after a dimension of size 1.
  ConvAxis axes[3];
  Divisor channel_tiles;
  Divisor tiles[3];
  Divisor multiplier;
  int threads;
  Chain chain;
};

}  // namespace fusium::cuda

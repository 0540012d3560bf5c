// Packs a depthwise weight into the words that the banded kernel's lanes read.
//
// A lane's word of a matrix is two neighbours in one column. In a band, word i of a line has tap i - 7 - skew and the
// next. With channels last, each tap has a word for each channel, and then a zero.
#pragma once

#include "cuda/kernels/banded_config.hpp"
#include "cuda/kernels/run.cuh"

namespace fusium::cuda {

struct BandedTable {
  using Params = BandedTableParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const auto index = static_cast<int>(blockIdx.x * kMaxThreads + threadIdx.x);
    int plane = index;
    int line = p.plane_words.take(plane);
    const int word = p.line_words.take(line);
    const int height = p.heights.take(line);
    int group = p.channels_last ? 8 * plane + word % 9 : plane;
    const int member = p.multiplier.take(group);
    const auto& strides = p.weight.strides;
    const f16* const weights = static_cast<const f16*>(p.weight.data) + group * strides[0] + member * strides[1] +
                               line * strides[2] + height * strides[3];
    wait_for_previous_kernel();
    if (index >= p.words) return;

    u32 pair = 0;
    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int tap = p.channels_last ? word / 9 : word - 7 - p.skew + half;
      const bool exists = line < p.taps[0] && height < p.taps[1] && tap >= 0 && tap < p.taps[2] &&
                          (!p.channels_last || (word % 9 < 8 && word % 9 % 2 == half));
      pair |= Packet<f16, 1>::load(weights + tap * strides[4], exists).words[0] << 16 * half;
    }
    p.table[index] = pair;
  }
};

}  // namespace fusium::cuda

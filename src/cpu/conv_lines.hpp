// What the methods on the lanewise kernels share.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/conv_method.hpp"

namespace fusium::cpu {

/// A sum stays in one register throughout; longer ones would lose too many digits.
constexpr i64 kMostLineSteps = 2048;

inline bool is_depthwise(const ConvProblem& p) { return p.in_channels() == 1 && p.out_channels() == 1; }

/// Whether the pixels of a depthwise problem's x are rows of f32, which a patch of pointers can lead to.
inline bool points_into_x(const ConvProblem& p) {
  return p.dtype() == DType::f32 && p.x.strides[ConvProblem::kChannel] == 1;
}

/// How many taps along an axis read neighbours, and can share their loads.
inline int run_along(const ConvProblem& p, int axis) {
  const ConvAxis& along = p.axes[axis];
  if (p.transposed || along.stride > 1 || along.dilation > 1) return 1;
  for (const int run : {7, 5, 3}) {
    if (along.taps % run == 0) return run;
  }
  return 1;
}

/// For a line of `count` vectors. Without runs each multiply-add needs a load, which `load_cycles` is the cost of.
inline double line_cycles(double steps, double count, int run, double load_cycles, double plane_bytes) {
  const double tiles = std::ceil(count / kLineTile);
  const double loads = (count + tiles * (2 * run - 1)) / run * load_cycles;
  const double spilled = plane_bytes > 32 << 10 ? 1.1 : 1;  // From L1.
  return steps * std::max({count * cost::kMultiplyAdd, loads, tiles * cost::kLatency}) * spilled +
         tiles * cost::kCall / 2;
}

}  // namespace fusium::cpu

// What the host and the kernels with post-ops agree on.
#pragma once

#include "core/portable/prelude.hpp"

namespace fusium::cuda {

/// A position in the first four of a problem's five dimensions.
struct Pixel {
  int at[4];
};

struct TensorRef {
  void* data;
  i64 strides[5];

  [[nodiscard]] FUSIUM_PORTABLE i64 offset_of(const Pixel& pixel) const {
    return pixel.at[0] * strides[0] + pixel.at[1] * strides[1] + pixel.at[2] * strides[2] + pixel.at[3] * strides[3];
  }
};

/// How a kernel may read or write a tensor of the output's shape.
enum class Access : u8 {
  elements,  ///< Any strides.
  channel,   ///< It is the same for every pixel, as a bias is.
  channel_pairs,  ///< The same, and contiguous and aligned to pairs.
  vectors,   ///< The last dimension is contiguous, and aligned to 16 bytes.
  shifted,   ///< A 16-bit output whose last dimension is contiguous, but not aligned.
  pixel_pairs,  ///< 16-bit, contiguous along the width, and aligned to pairs.
  phase_pairs,  ///< The same, in any type, where neighbouring columns of a product are neighbours along the width.
};

struct StepParams {
  TensorRef other;
  float a;
  float b;
  double wide_a;
  double wide_b;
};

/// It ends a kernel's parameters: the host fills in the longest chain, and a kernel receives only as much as it declares.
template <int kSteps>
struct ChainParams {
  StepParams steps[kSteps + (kSteps == 0 ? 1 : 0)];
};

constexpr int kMaxSteps = 33;

}  // namespace fusium::cuda

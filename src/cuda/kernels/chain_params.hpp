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
  elements,       ///< Any strides.
  channel,        ///< It is the same for every pixel, as a bias is.
  channel_pairs,  ///< The same, and contiguous and aligned to pairs.
  vectors,        ///< The last dimension is contiguous, and aligned to 16 bytes.
  shifted,        ///< A 16-bit output whose last dimension is contiguous, but not aligned.
  pixel_pairs,    ///< Contiguous along the width and aligned to pairs; not f64, and channels under 2^31 bytes apart.
  phase_pairs,    ///< Contiguous and aligned likewise, where neighbouring columns of a product are neighbours along the
                  ///< width.
  // An output, through shared memory and copies of its runs:
  mirror_channels_last,
  mirror_channels_first,
  // Through shared memory and TMA:
  slab_channels_last,
  slab_channels_first,
};

FUSIUM_PORTABLE constexpr bool is_mirror(Access access) {
  return access == Access::mirror_channels_last || access == Access::mirror_channels_first;
}
FUSIUM_PORTABLE constexpr bool is_slab(Access access) { return access >= Access::slab_channels_last; }

struct StepParams {
  TensorRef other;
  union {
    float narrow[2];
    double wide[2];
  };  ///< The parameters a and b, in the precision of the sums.
};

/// It ends a kernel's parameters: the host fills in the longest chain, and a kernel receives only as much as it
/// declares.
template <int kSteps>
struct ChainParams {
  StepParams steps[kSteps + (kSteps == 0 ? 1 : 0)];
};

constexpr int kMaxSteps = 33;

}  // namespace fusium::cuda

#pragma once

#include <array>
#include <utility>

#include "core/conv_problem.hpp"
#include "cuda/kernels/conv_sm90_config.hpp"

namespace fusium::cuda::sm90 {

/// Lays tiles of an output out in shared memory as they lie in global memory.
class MirrorShape {
 public:
  explicit MirrorShape(const TensorDesc& y);

  /// Access::elements unless the channels or the width are contiguous.
  [[nodiscard]] Access kind() const;
  /// Also returns the bytes that it needs.
  [[nodiscard]] std::pair<MirrorLayout, int> layout_of(const std::array<int, 4>& box, int columns) const;

 private:
  const TensorDesc& y_;
  std::array<u8, 5> order_{0, 1, 2, 3, 4};  ///< The innermost first, and those of size 1 last.
};

}  // namespace fusium::cuda::sm90

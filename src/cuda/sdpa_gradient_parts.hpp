// A gradient of attention that several blocks may have to sum between them.
#pragma once

#include "cuda/kernels/sdpa_backward_params.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda {

/// With one part, a kernel writes the operand itself. With more, it writes f32 to the workspace.
class GradientParts {
 public:
  /// One that is not wanted.
  GradientParts() = default;
  /// `shape` is (batch, heads, rows, columns). Where a stride is 0, it has one element.
  GradientParts(int operand, const HeadStrides& strides, std::array<int, 4> shape, int parts, Program& program);

  [[nodiscard]] GradientOutput output(const Arguments& arguments) const;

  /// Appends the launch that adds up the parts of one or two gradients, if they have any. With `vectors`, their rows
  /// are whole, aligned vectors.
  static void join(const GradientParts& first, const GradientParts& second, DType dtype, bool vectors,
                   Program& program);

 private:
  [[nodiscard]] int count() const { return parts_ > 1 ? shape_[0] * shape_[1] * shape_[2] * shape_[3] : 0; }
  [[nodiscard]] GradientOutput whole(const Arguments& arguments) const;
  [[nodiscard]] SdpaJoinParams::Gradient to_join(const Arguments& arguments) const;

  int operand_ = 0;
  HeadStrides strides_{};
  std::array<int, 4> shape_{};
  int parts_ = 0;
  std::size_t offset_ = 0;
};

}  // namespace fusium::cuda

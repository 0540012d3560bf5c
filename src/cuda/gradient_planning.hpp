// What both GPU engines' kernels for a weight's gradient share: the operands in their form, and the join.
#pragma once

#include "cuda/conv_planning.hpp"
#include "cuda/kernels/weight_gradient_config.hpp"

namespace fusium::cuda {

/// f32 is multiplied as planes of bf16, since only 16-bit operands can be read across their rows.
int gradient_planes(const ConvProblem& problem);
DType gradient_operand_type(const ConvProblem& problem);
ConvForm gradient_form(const ConvProblem& problem, int merged_bytes = 64);
/// What the copies into the form read and write.
double gradient_copy_bytes(const ConvProblem& problem, const ConvForm& form);

/// Whether the tensor cores' truncation would show in a sum over this many pixels.
bool gradient_needs_flushes(const ConvProblem& problem, i64 pixels);

/// The limits of both engines.
Refusal check_gradient(const ConvProblem& problem);

/// All that comes before and after the product.
class GradientFrame {
 public:
  /// Begins the program with the copies that x and dy need, unless the product takes them `as_they_are`.
  GradientFrame(const ConvProblem& problem, const ConvForm& form, int splits, Program& program,
                bool as_they_are = false);

  /// What the product writes.
  [[nodiscard]] DType target_type() const { return target_type_; }
  [[nodiscard]] GradientTarget target(const Arguments& arguments) const;
  /// Ends the program with the join, unless the product writes the gradient itself.
  void finish(const ConvProblem& problem, const ConvForm& form, Program& program) const;

  FormInput x;
  FormInput dy;

 private:
  int splits_;
  DType target_type_;
  GradientTarget target_{};
  std::optional<std::size_t> sums_offset_;
};

}  // namespace fusium::cuda

#include "cuda/gradient_planning.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace fusium::cuda {
namespace {

/// x or dy, as the input of a form.
struct Operand {
  [[nodiscard]] bool fits() const {
    return problem.dtype() != DType::f32 && has_ordinary_strides(problem.x) && input_fits(problem, form);
  }

  FormInput bring(bool as_it_is, Program& program) const {
    return {problem, form, as_it_is || fits(), program, problem.dtype() == DType::f32 ? gradient_planes(problem) : 0,
            which};
  }

  ConvProblem problem;
  ConvForm form;
  ConvProblem::Operand which = ConvProblem::kX;
};

/// The input of a pointwise convolution whose groups are merged as the form's are.
Operand dy_operand(const ConvProblem& p, const ConvForm& form) {
  Operand dy{.problem = p, .form = form, .which = ConvProblem::kY};
  dy.problem.x = p.y;
  dy.form.real_in = form.real_out;
  dy.form.channels = form.columns;
  dy.form.phases_inside = false;
  for (int axis = 0; axis < 3; ++axis) {
    dy.form.real[axis] = dy.form.axes[axis] = {.in = p.axes[axis].out, .out = p.axes[axis].out};
    dy.form.fold[axis] = 1;
  }
  return dy;
}

}  // namespace

int gradient_planes(const ConvProblem& p) { return p.dtype() != DType::f32 ? 1 : p.tf32 ? 2 : 3; }

DType gradient_operand_type(const ConvProblem& p) { return p.dtype() == DType::f32 ? DType::bf16 : p.dtype(); }

ConvForm gradient_form(const ConvProblem& p, int merged_bytes) {
  ConvProblem narrow = p;
  narrow.x.dtype = gradient_operand_type(p);
  return make_form(narrow, merged_bytes);
}

double gradient_copy_bytes(const ConvProblem& p, const ConvForm& form) {
  double elements = 0;
  for (const Operand& operand : {Operand{p, form}, dy_operand(p, form)})
    elements += operand.fits() ? 0 : static_cast<double>(operand.problem.x.elements());
  return elements * static_cast<double>(size_of(p.dtype()) + gradient_planes(p) * size_of(gradient_operand_type(p)));
}

// As in steps_between_flushes().
bool gradient_needs_flushes(const ConvProblem& p, i64 pixels) {
  if (p.dtype() == DType::f64) return false;
  const i64 steps = pixels / 16 * (p.tf32 ? 3 : 1);
  return gradient_planes(p) == 3 || steps > (p.weight.dtype == DType::bf16 ? 16384 : 2048);
}

Refusal check_gradient(const ConvProblem& p) {
  const ConvForm form = gradient_form(p);
  if (1.0 * form.groups * form.columns * form.taps() * form.channels >= 0x1p31)
    return "its weight's gradient would have 2^31 elements or more";
  double rows = 1.0 * form.batch * form.groups * gradient_planes(p);
  for (const ConvAxis& axis : form.axes) rows *= greater(axis.in, axis.out);
  if (rows >= 0x1p31) return "its pixels times its groups reach 2^31";
  return std::nullopt;
}

GradientFrame::GradientFrame(const ConvProblem& p, const ConvForm& form, int splits, Program& program, bool as_they_are)
    : x(Operand{p, form}.bring(as_they_are, program)),
      dy(dy_operand(p, form).bring(as_they_are, program)),
      splits_(splits),
      target_type_(p.weight.dtype) {
  TensorDesc desc = p.weight;
  if (splits > 1 || form.merged > 1 || form.channels != p.in_channels()) {
    target_type_ = p.dtype() == DType::f64 ? DType::f64 : DType::f32;
    const auto& [depth, height, width] = form.axes;
    desc = {target_type_, {form.groups, form.columns, depth.taps, height.taps, width.taps, form.channels}};
    sums_offset_ = program.reserve(splits * desc.bytes());
  }
  target_ = {
      .data = nullptr, .split = desc.elements(), .strides = {}, .channels = form.channels, .columns = form.columns};
  std::ranges::copy(desc.strides, target_.strides);
}

GradientTarget GradientFrame::target(const Arguments& arguments) const {
  GradientTarget target = target_;
  target.data = sums_offset_ ? arguments.workspace + *sums_offset_ : arguments.operands[ConvProblem::kWeight];
  return target;
}

void GradientFrame::finish(const ConvProblem& p, const ConvForm& form, Program& program) const {
  if (!sums_offset_) return;
  JoinParams params{.sums = nullptr,
                    .count = target_.split,
                    .splits = splits_,
                    .form = form,
                    .sizes = {form.columns, form.axes[0].taps, form.axes[1].taps, form.axes[2].taps, form.channels},
                    .weight = nullptr,
                    .strides = {}};
  std::ranges::copy(p.weight.strides, params.strides);
  // Finding an element's place costs more than adding it up, unless there are too few to fill the GPU.
  const bool plain = form.merged == 1 && form.channels == p.in_channels() && target_type_ == DType::f32;
  const int channels = plain && form.channels % 4 == 0 && params.count >= 1 << 19 ? 4 : 1;
  program.add(
      {.name = "gradient_join", .type = fmt::format("GradientJoin<{}, {}>", to_string(p.weight.dtype), channels)},
      {.blocks = static_cast<int>(ceil_div(params.count / channels, kJoinThreads)), .threads = kJoinThreads},
      [params, offset = *sums_offset_](const Arguments& arguments) {
        JoinParams bound = params;
        bound.sums = arguments.workspace + offset;
        bound.weight = arguments.operands[ConvProblem::kWeight];
        return bound;
      });
}

}  // namespace fusium::cuda

#include <fmt/format.h>

#include "cuda/gradient_planning.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {
namespace {

GradientOperand operand_of(const FormInput& input) {
  return {.tensor = tensor_ref(input.desc),
          .group_pitch = input.group_pitch,
          .channels = static_cast<int>(input.desc.shape[ConvProblem::kChannel])};
}

}  // namespace

Refusal check(const WeightGradientProblem& problem) {
  return problem.bias ? std::nullopt : check_gradient(problem.conv);
}

Program plan(const WeightGradientProblem& problem, const GpuInfo& gpu) {
  const ConvProblem& p = problem.conv;
  if (problem.bias) return plan_bias_gradient(p, gpu);
  const ConvForm form = gradient_form(p);
  const DType type = gradient_operand_type(p);
  const bool wide = type == DType::f64;
  GradientSm80Config c{.element_bytes = static_cast<int>(size_of(type)),
                       .panel = 16,
                       .rows = wide ? 64 : 128,
                       .columns = form.columns <= 32           ? 32
                                  : form.columns <= 64 || wide ? 64
                                                               : 128,
                       .planes = gradient_planes(p),
                       .flushes = false};

  GradientSm80Params params{};
  params.batch = params.pixels = form.batch;
  for (int axis = 0; axis < 3; ++axis) {
    params.axes[axis] = form.axes[axis];
    params.outs[axis] = form.axes[axis].out;
    params.taps[axis] = form.axes[axis].taps;
    params.pixels *= form.axes[axis].out;
  }
  params.groups = form.groups;
  params.tap_panels = ceil_div(form.channels, c.panel);
  params.row_tiles = static_cast<int>(ceil_div(i64{params.tap_panels.value} * form.taps(), c.rows / c.panel));

  // Two blocks for each multiprocessor, while each has enough pixels to be worth its share of the join.
  constexpr int kFewestPixels = 256;
  const auto tiles = [&] { return params.row_tiles.value * ceil_div(form.columns, c.columns) * form.groups; };
  const int wanted = greater(lesser(2 * gpu.multiprocessors / tiles(), params.pixels / kFewestPixels), 1);
  params.split_pixels = round_up(ceil_div(params.pixels, wanted), c.pixels());
  const int splits = ceil_div(params.pixels, params.split_pixels);
  c.flushes = gradient_needs_flushes(p, params.split_pixels);
  if (c.flushes || c.planes > 1) c.columns = lesser(c.columns, 64);  // For want of registers.
  params.column_tiles = ceil_div(form.columns, c.columns);

  Program program;
  const GradientFrame frame(p, form, splits, program);
  params.x = operand_of(frame.x);
  params.dy = operand_of(frame.dy);
  program.add({.name = "weight_gradient_sm80",
               .type = fmt::format("WeightGradientSm80<{}, {}, GradientSm80Config{{.element_bytes = {}, .panel = {}, "
                                   ".rows = {}, .columns = {}, .planes = {}, .flushes = {}}}>",
                                   to_string(type), to_string(frame.target_type()), c.element_bytes, c.panel, c.rows,
                                   c.columns, c.planes, c.flushes)},
              {.blocks = tiles() * splits,
               .threads = GradientSm80Config::kThreads,
               .shared_bytes = GradientSm80Config::kStages * c.planes * c.plane_bytes()},
              [params, frame](const Arguments& arguments) {
                GradientSm80Params bound = params;
                bound.x.tensor.data = frame.x.address(arguments);
                bound.dy.tensor.data = frame.dy.address(arguments);
                bound.target = frame.target(arguments);
                return bound;
              });
  frame.finish(p, form, program);
  return program;
}

}  // namespace fusium::cuda::sm80

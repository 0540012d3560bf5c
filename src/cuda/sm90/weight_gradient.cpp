#include <fmt/format.h>

#include <algorithm>

#include "cuda/conv_rewrites.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/gradient_tiling.hpp"
#include "cuda/sm90/planners.hpp"

namespace fusium::cuda::sm90 {
namespace {

using enum ConvProblem::Dimension;

/// A load takes `channels` of `extents` pixels, which lie `steps` apart.
TensorMapShape box_map(const TensorDesc& t, int channels, const std::array<int, 3>& extents,
                       const std::array<int, 3>& steps, bool channels_first, int swizzle_bytes) {
  const auto side = [&](int d, int extent, int step) {
    return TensorMapShape::Axis{
        .size = t.shape[d], .stride = t.strides[d], .box = (extent - 1) * step + 1, .step = step};
  };
  const TensorMapShape::Axis channel = side(kChannel, channels, 1);
  const TensorMapShape::Axis width = side(kWidth, extents[2], steps[2]);
  return {t.dtype,
          {channels_first ? width : channel, channels_first ? channel : width, side(kHeight, extents[1], steps[1]),
           side(kDepth, extents[0], steps[0]), side(kBatch, 1, 1)},
          swizzle_bytes,
          t.dtype == DType::f32};
}

/// Lists a stage's patches, and where in them each panel and each step begins.
void lay_out_stage(const GradientTiling& t, int width_stride, GradientSm90Params& params) {
  const int row_bytes = t.element_bytes() * t.config.panel;
  std::array pitch{t.sharing[1].extent * t.sharing[2].extent * row_bytes, t.sharing[2].extent * row_bytes,
                   t.config.channels_first() ? t.element_bytes() : row_bytes};
  const int count = t.channel_panels * t.taps[0] * t.taps[1] * t.taps[2];
  for (int index = 0; index < count; ++index) {
    GradientPanel& panel = params.panels[index];
    int rest = index;
    for (int axis = 2; axis >= 0; --axis) panel.tap[axis] = Divisor(t.taps[axis]).take(rest);
    panel.channel = rest * t.config.panel;
    int patch = rest;
    int within = 0;
    for (int axis = 0; axis < 3; ++axis) {
      patch = patch * t.sharing[axis].patches + panel.tap[axis] % t.sharing[axis].period;
      within += t.sharing[axis].shift(panel.tap[axis]) * pitch[axis];
    }
    panel.offset = patch * t.patch_pitch() + within;
    if (within == 0) params.patches[patch] = panel;
  }
  std::ranges::sort(params.panels, params.panels + count, {}, &GradientPanel::offset);
  std::fill(params.panels + count, std::end(params.panels),
            GradientPanel{.offset = params.panels[count - 1].offset, .channel = -1, .tap = {}});

  if (t.config.channels_first()) pitch[2] *= width_stride;
  const int step_pixels = t.pixels() / t.steps();
  const auto offset_of = [&](int pixel) {
    int offset = 0;
    for (int axis = 2; axis >= 0; --axis) offset += Divisor(t.box[axis]).take(pixel) * pitch[axis];
    return offset;
  };
  params.steps = t.steps();
  for (int step = 0; step < params.steps; ++step) params.step_offsets[step] = offset_of(step_pixels * step);
  params.half_step_bytes = offset_of(step_pixels / 2);
  params.channel_bytes = t.sharing[2].extent * t.element_bytes();
  params.patch_count = t.patches();
  params.dy_offset = t.patches() * t.patch_pitch();
  params.plane_bytes = t.plane_bytes();
  params.arriving_bytes = t.arriving_bytes();
  params.stages = t.stages;
}

}  // namespace

Refusal check(const WeightGradientProblem& problem) {
  const ConvProblem& p = problem.conv;
  if (problem.bias) return "a bias's gradient multiplies no matrices";
  if (p.dtype() == DType::f64) return "wgmma has no f64";
  if (Refusal refusal = check_gradient(p)) return refusal;
  return check_strides(gradient_form(p));
}

Program plan(const WeightGradientProblem& problem, const GpuInfo& gpu) {
  const ConvProblem& p = problem.conv;
  const auto [form, t] = choose_gradient_tiling(p, gpu);
  // The persistent kernel is the quicker where the sum needs no splitting.
  if (const std::optional<ConvProblem> product = gradient_as_product(p); product && t.splits == 1 && !check(*product))
    return plan_gradient_product(*product, [&](const ConvProblem& same) { return plan(same, gpu); });
  const GradientSm90Config& c = t.config;
  Program program;
  const GradientFrame frame(p, form, t.splits, program, c.channels_first());

  GradientSm90Params params{};
  lay_out_stage(t, form.axes[2].stride, params);
  params.x_pitch = frame.x.group_pitch;
  params.dy_pitch = frame.dy.group_pitch;
  params.batch = form.batch;
  params.groups = form.groups;
  params.tile_channels = t.channel_panels * c.panel;
  params.channel_tiles = ceil_div(form.channels, params.tile_channels);
  params.column_tiles = ceil_div(form.columns, c.columns);
  params.box_count = static_cast<int>(t.boxes);
  params.splits = t.splits;
  std::array<int, 3> extents{};
  std::array<int, 3> strides{};
  params.shifted = form.axes[1];
  params.shift_tiles = ceil_div(form.axes[1].taps, c.shifts);
  params.dy_panel_bytes = (c.shifts > 1 ? form.axes[1].dilation * t.box[2] : t.pixels()) * 2 * c.column_panel();
  for (int axis = 0; axis < 3; ++axis) {
    const ConvAxis& a = params.axes[axis] = row_axes(form, c.shifts)[axis];
    params.tile_taps[axis] = t.taps[axis];
    params.tap_tiles[axis] = ceil_div(a.taps, t.taps[axis]);
    params.box[axis] = t.box[axis];
    params.boxes[axis] = ceil_div(a.out, t.box[axis]);
    extents[axis] = t.sharing[axis].extent;
    strides[axis] = t.sharing[axis].spacing;
  }

  const bool first = c.channels_first();
  const TensorMapShape x_map = box_map(frame.x.desc, c.panel, extents, strides, first, first ? 0 : 2 * c.panel);
  const TensorMapShape dy_map = box_map(frame.dy.desc, c.column_panel(), {t.box[0], t.dy_lines, t.box[2]}, {1, 1, 1},
                                        first, first ? c.line_bytes : 2 * c.column_panel());
  program.add({.name = "weight_gradient_sm90",
               .type = fmt::format("WeightGradientSm90<{}, {}, GradientSm90Config{{.panel = {}, .strips = {}, "
                                   ".columns = {}, .shifts = {}, .planes = {}, .flushes = {}, .line_bytes = {}}}>",
                                   to_string(t.dtype), to_string(frame.target_type()), c.panel, c.strips, c.columns,
                                   c.shifts, c.planes, c.flushes, c.line_bytes),
               .wgmma = {{t.dtype, c.shifts * c.columns}}},
              {.blocks = static_cast<int>(t.tiles * t.splits),
               .threads = 128 * (1 + GradientSm90Config::kConsumers),
               .shared_bytes = t.stages * c.planes * t.plane_bytes() + GradientSm90Config::kBarrierBytes},
              [params, frame, x_map, dy_map](const Arguments& arguments) {
                GradientSm90Params bound = params;
                bound.x = x_map.at(frame.x.address(arguments));
                bound.dy = dy_map.at(frame.dy.address(arguments));
                bound.target = frame.target(arguments);
                return bound;
              });
  frame.finish(p, form, program);
  return program;
}

}  // namespace fusium::cuda::sm90

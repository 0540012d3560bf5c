#include <fmt/format.h>

#include <algorithm>

#include "cuda/conv_rewrites.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/conv_tiling.hpp"
#include "cuda/sm90/mirror_shape.hpp"
#include "cuda/sm90/planners.hpp"

namespace fusium::cuda::sm90 {
namespace {

using enum ConvProblem::Dimension;

constexpr int kMaxStride = 8;  // TMA's limit on skipping elements.

struct InputChoice {
  bool in_place;
  ConvTiling tiling;
};

/// A channels-first input is read across or transposed by the kernel, or copied if that is quicker or TMA cannot reach
/// it. The tiling's cycles include the copy.
InputChoice choose_input(const ConvProblem& p, const ConvForm& form, const GpuInfo& gpu, double limit) {
  const bool ordinary = has_ordinary_strides(p.x);
  if (ordinary && input_fits(p, form)) return {true, choose_tiling(p, form, Reading::channels_last, gpu, limit)};

  InputChoice best{.in_place = false, .tiling = {.cycles = limit}};
  const auto consider = [&](Reading reading, double copy) {
    const ConvTiling tiling = choose_tiling(p, form, reading, gpu, best.tiling.cycles - copy);
    if (tiling.consumers == 0) return;
    best = {.in_place = reading != Reading::channels_last, .tiling = tiling};
    best.tiling.cycles += copy;
  };
  const bool unfolded = form.channels == form.merged * p.in_channels();
  if (ordinary && unfolded && p.x.shape[kWidth] > 1 && runs_aligned(p.x, kWidth, TensorMapShape::kAlignment)) {
    // Elements of f32 are picked again for each tap, which only long products hide.
    if (p.dtype() == DType::f32 ? form.taps() == 1 || form.columns >= 128 * form.axes[2].stride
                                : std::ranges::all_of(form.axes, &ConvAxis::pointwise))
      consider(Reading::across, 0);
    consider(Reading::transposed, 0);
  }
  consider(Reading::channels_last,
           kLaunchCycles + 2.0 * static_cast<double>(p.x.elements() * size_of(p.dtype())) / kMemoryBytesPerCycle);
  return best;
}

ConvSchedule make_schedule(const ConvProblem& p, const ConvForm& form, const ConvTiling& t, const GpuInfo& gpu) {
  ConvSchedule s{};
  std::ranges::copy(t.box, s.box);
  int boxes = ceil_div(form.batch, t.box[0]);
  for (int axis = 0; axis < 3; ++axis) {
    s.boxes[axis] = ceil_div(form.axes[axis].out, t.box[1 + axis]);
    boxes *= s.boxes[axis].value;
  }
  s.row_tiles = ceil_div(boxes, t.config.cluster);
  s.column_tiles = ceil_div(form.columns, t.config.columns);
  s.strips = s.column_tiles.value * form.groups;
  const i64 strip_bytes =
      i64{form.channels} * form.taps() * t.config.columns * t.config.planes() * static_cast<i64>(size_of(p.dtype()));
  const i64 fitting = greater(gpu.l2_bytes / 3 / strip_bytes, 8);
  s.band = static_cast<int>(ceil_div<i64>(s.strips, ceil_div<i64>(s.strips, fitting)));
  s.count = s.row_tiles * s.strips;
  return s;
}

PatchLayout make_patch_layout(const ConvProblem& p, const ConvForm& form, const ConvTiling& t) {
  PatchLayout layout{};
  layout.chunks = ceil_div(form.channels, t.config.chunk_bytes / static_cast<int>(size_of(p.dtype())));
  layout.count = form.taps() / t.config.patch_taps * layout.chunks;
  layout.skew = t.skew;
  layout.pieces = t.pieces;
  layout.piece_step = t.extent[3] * (t.has_halo(2) ? 1 : form.axes[2].stride);
  layout.width = t.extent[3];
  layout.lines = t.patch_rows() / t.extent[3];
  layout.bytes = t.patch_rows() * t.config.chunk_bytes;
  layout.stride = t.patch_stride;

  int pitch = 1;
  int taps = 1;  // Those of the axes so far, whose rows are already listed.
  for (int axis = 2; axis >= 0; pitch *= t.extent[1 + axis--]) {
    const ConvAxis& a = form.axes[axis];
    layout.pitch[1 + axis] = pitch * (t.has_halo(axis) ? a.stride : 1);
    layout.outer_taps[axis] = t.has_halo(axis) ? 1 : a.taps;
    if (!t.has_halo(axis)) continue;
    for (int tap = taps; tap < taps * a.taps; ++tap)
      layout.tap_rows[tap] = static_cast<u16>(layout.tap_rows[tap - taps] + a.dilation * pitch);
    taps *= a.taps;
  }
  layout.pitch[0] = pitch;
  for (u16& row : std::span(layout.tap_rows, t.config.x_across ? taps : 0))
    row = static_cast<u16>(layout.element_at(row, 0, t.config.chunk_bytes / static_cast<int>(size_of(p.dtype()))));
  return layout;
}

TensorMapShape input_map(const TensorDesc& x, const ConvForm& form, const ConvTiling& t) {
  const auto side = [&](int d) -> TensorMapShape::Axis {
    const int step = d == kBatch || t.has_halo(d - 1) ? 1 : form.axes[d - 1].stride;
    return {.size = x.shape[d], .stride = x.strides[d], .box = (t.extent[d] - 1) * step + 1, .step = step};
  };
  const TensorMapShape::Axis channels{.size = x.shape[kChannel],
                                      .stride = x.strides[kChannel],
                                      .box = t.config.chunk_bytes / static_cast<int>(size_of(x.dtype))};
  const bool first = t.config.transposes || t.config.x_across;
  return {x.dtype,
          {first ? side(kWidth) : channels, first ? channels : side(kWidth), side(kHeight), side(kDepth), side(kBatch)},
          t.config.x_across && !t.config.gathers ? kPanelBytes
          : first                                ? 0
                                                 : t.config.chunk_bytes,
          t.config.math == F32Math::tf32};
}

TensorMapShape weight_map(const TensorDesc& w, const ConvSm90Config& c) {
  const auto side = [&](int d, int box) {
    return TensorMapShape::Axis{.size = w.shape[d], .stride = w.strides[d], .box = box};
  };
  const auto channels = side(4, c.chunk_bytes / static_cast<int>(size_of(w.dtype)) / (c.weight_across ? c.cluster : 1));
  const auto columns = side(2, c.weight_across ? 64 : c.columns / c.cluster);
  return {
      w.dtype,
      {c.weight_across ? columns : channels, c.weight_across ? channels : columns, side(3, 1), side(1, 1), side(0, 1)},
      c.weight_across ? kPanelBytes : c.chunk_bytes,
      c.math == F32Math::tf32};
}

TensorMapShape slab_map(const TensorDesc& tensor, const ConvTiling& t) {
  const auto side = [&](int d, int box) {
    return TensorMapShape::Axis{.size = tensor.shape[d], .stride = tensor.strides[d], .box = box};
  };
  const auto channels = side(kChannel, t.slab_columns);
  const auto width = side(kWidth, t.slabs.piece_width.value);
  const bool first = t.slab == Access::slab_channels_first;
  const int swizzle = !first                      ? t.slab_columns * static_cast<int>(size_of(tensor.dtype))
                      : t.slabs.swizzle_mask == 0 ? 0
                                                  : static_cast<int>(t.slabs.swizzle_mask) + 16;
  return {tensor.dtype,
          {first ? width : channels, first ? channels : width, side(kHeight, t.box[2]), side(kDepth, t.box[1]),
           side(kBatch, t.box[0])},
          swizzle};
}

Program plan_product(const ConvProblem& p, const InputChoice& choice, const GpuInfo& gpu) {
  const ConvForm form = make_form(p);
  const auto& [in_place, t] = choice;
  const ConvSm90Config& c = t.config;
  Program program;
  const FormWeight weight(p, form, program, c.weight_across);
  const FormInput input(p, form, in_place, program);

  ConvSm90Params<HostChain> params{};
  params.schedule = make_schedule(p, form, t, gpu);
  params.patch = make_patch_layout(p, form, t);
  params.group_pitch = input.group_pitch;
  params.early_patches = lesser(params.patch.chunks, 4);
  params.early_weights = c.weight_across || form.taps() > 1 ? 0 : lesser(params.patch.chunks, 8);
  params.teams = t.teams;
  params.patch_stages = t.patch_stages;
  params.raw_stages = t.raw_stages;
  params.weight_stages = t.weight_stages;
  params.slabs = t.slabs;
  if (is_mirror(t.slab)) params.mirror = MirrorShape(p.y).layout_of(t.box, lesser(c.columns, form.group_out())).first;
  params.mirror.by_consumers = t.consumers_move;
  params.slabs.offset = (t.patch_stages + t.raw_stages) * t.patch_stride;
  params.weight_offset = params.slabs.offset + t.teams * t.slabs.count * t.slabs.stride;
  params.barrier_offset = params.weight_offset + t.weight_stages * c.stage_bytes();

  const PostStep* staged = is_slab(t.slab) ? staged_step(p) : nullptr;
  const bool reads_past_group = form.groups > 1 && input.group_pitch * size_of(p.dtype()) % c.chunk_bytes != 0;
  const std::string epilogue = epilogue_type(p, form,
                                             {.tile_columns = c.columns,
                                              .paired_rows = t.box[3] % 2 == 0,
                                              .reads_past_group = reads_past_group,
                                              .slab = t.slab,
                                              .slab_columns = t.slab_columns,
                                              .staged_operand = staged != nullptr ? &staged->other : nullptr});
  KernelSource kernel{
      .name = "conv_sm90",
      .type = fmt::format("ConvSm90<{}, ConvSm90Config{{.columns = {}, .strips = {}, .chunk_bytes = {}, .patch_taps = "
                          "{}, .stage_taps = {}, .gathers = {}, "
                          ".transposes = {}, .x_across = {}, .weight_across = {}, .math = F32Math({}), .flush_stages = "
                          "{}, .cluster = {}}}, {}>",
                          to_string(p.dtype()), c.columns, c.strips, c.chunk_bytes, c.patch_taps, c.stage_taps,
                          c.gathers, c.transposes, c.x_across, c.weight_across, fmt::underlying(c.math), c.flush_stages,
                          c.cluster, epilogue),
      .wgmma = {{p.dtype(), c.product_columns()}}};
  if (c.math == F32Math::split) kernel.wgmma.push_back({DType::bf16, c.product_columns()});

  program.add(
      std::move(kernel),
      {.blocks = lesser(params.schedule.count, gpu.multiprocessors / c.cluster) * c.cluster,
       .threads = 128 * t.teams * t.consumers + 32 * c.producer_warps(),
       .shared_bytes = params.barrier_offset + ConvSm90Config::kBarrierBytes,
       .cluster = c.cluster},
      [params, input, weight, x_shape = input_map(input.desc, form, t), weight_shape = weight_map(weight.desc, c),
       y_shape = is_slab(t.slab) ? std::optional(slab_map(p.y, t)) : std::nullopt,
       operand_shape = staged != nullptr ? std::optional(slab_map(staged->other, t)) : std::nullopt,
       operand = staged != nullptr ? ConvProblem::kFirstOther + (staged - p.post.data()) : 0,
       binder = EpilogueBinder(p, form)](const Arguments& arguments) {
        ConvSm90Params<HostChain> bound = params;
        bound.x = x_shape.at(input.address(arguments));
        bound.weight = weight_shape.at(weight.address(arguments));
        if (y_shape) bound.y = y_shape->at(arguments.operands[ConvProblem::kY]);
        if (operand_shape) bound.operand = operand_shape->at(arguments.operands[operand]);
        binder.bind(arguments, bound.output, bound.chain);
        return bound;
      });
  return program;
}

/// Splits the sum if that saves more than the kernel that adds the parts takes.
Program plan_sum(const ConvProblem& p, const GpuInfo& gpu) {
  constexpr double kJoinCycles = 2200;
  InputChoice best = choose_input(p, make_form(p), gpu, kNoLimit);
  int best_splits = 1;
  for (int splits = 2; splits <= most_splits(p, gpu.multiprocessors); splits *= 2) {
    const ConvProblem parts = split_problem(p, splits);
    const double joining =
        kJoinCycles + 1.2 * static_cast<double>(parts.y.bytes()) / kMemoryBytesPerCycle + 60 * splits;
    const InputChoice choice = choose_input(parts, make_form(parts), gpu, best.tiling.cycles - joining);
    if (choice.tiling.consumers == 0) continue;
    best = choice;
    best.tiling.cycles += joining;
    best_splits = splits;
  }
  if (best_splits == 1) return plan_product(p, best, gpu);
  return plan_split(p, best_splits, [&](const ConvProblem& parts) { return plan_product(parts, best, gpu); });
}

}  // namespace

Refusal check(const ConvProblem& p) {
  if (Refusal refusal = check_common(p)) return refusal;
  if (p.dtype() == DType::f64) return "wgmma has no f64";
  if (p.x.elements() == 0) return "TMA cannot describe an empty tensor";
  if (is_depthwise(p)) return "a depthwise convolution gains nothing from wgmma";
  return check_strides(make_form(p));
}

Refusal check_strides(const ConvForm& form) {
  for (const ConvAxis& axis : form.axes) {
    if (axis.stride > kMaxStride) return fmt::format("a stride is {}, and TMA's limit is {}", axis.stride, kMaxStride);
  }
  return std::nullopt;
}

Program plan(const ConvProblem& p, const GpuInfo& gpu) {
  if (!should_trade_operands(p)) return plan_sum(p, gpu);
  return plan_traded(p, [&](const ConvProblem& traded) { return plan_sum(traded, gpu); });
}

}  // namespace fusium::cuda::sm90

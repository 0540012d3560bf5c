// Brings a convolution's input and weight into its form.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/conv_planning.hpp"
#include "cuda/runtime/tensor_map.hpp"

namespace fusium::cuda {
namespace {

constexpr int kChunkBytes = 16;

int padded_channels(const ConvProblem& p, const ConvForm& form, int bf16_planes = 0) {
  return round_up(form.channels, kChunkBytes / static_cast<int>(size_of(bf16_planes > 0 ? DType::bf16 : p.dtype())));
}

bool is_folded(const ConvForm& form) { return form.fold[0].value * form.fold[1].value * form.fold[2].value > 1; }

/// If the program is just two copies that both run every time, makes them one launch.
void pair_gathers(Program& program) {
  if (program.launches.size() != 2 || (program.packing && program.packing->problem.constant)) return;
  const auto pair = std::exchange(program.launches, {});
  Grid grid = pair[0].grid;
  grid.blocks += pair[1].grid.blocks;
  program.add(
      {.name = "conv_gather", .type = fmt::format("GatherPair<{}, {}>", pair[0].kernel.type, pair[1].kernel.type)},
      grid, [pair](const Arguments& arguments) {
        GatherPairParams params;
        for (int i = 0; i < 2; ++i) pair[i].write_params(arguments, params.parts + i);
        params.first_blocks = pair[0].grid.blocks;
        return params;
      });
}

/// Appends a Gather of rows made of `sizes`, into target(arguments).
template <class Target>
void add_gather(const ConvProblem& p, const ConvForm& form, const std::string& source, const std::array<int, 5>& sizes,
                bool along_rows, Program& program, Target target, int bf16_planes = 0,
                ConvProblem::Operand input = ConvProblem::kX) {
  GatherParams params{.geometry = {}, .form = form, .x = tensor_ref(p.x), .weight = {}};
  std::ranges::copy(p.weight.strides, params.weight.strides);
  GatherGeometry& g = params.geometry;
  g.rows = sizes[0] * sizes[1] * sizes[2] * sizes[3] * sizes[4];
  g.chunks = static_cast<int>(padded_channels(p, form, bf16_planes) * size_of(p.dtype()) / kChunkBytes);
  if (g.rows == 0 || g.chunks == 0) return;
  g.lanes_log2 = std::clamp<int>(std::bit_width(static_cast<u32>(g.chunks - 1)), 1, 3);
  g.blocks_in_row = ceil_div(g.chunks, 1 << g.lanes_log2);
  g.along_rows = along_rows;
  std::copy(sizes.begin() + 1, sizes.end(), g.sizes);

  program.add(
      {.name = "conv_gather", .type = fmt::format("Gather<{}, {}, {}>", to_string(p.dtype()), source, bf16_planes)},
      {.blocks = ceil_div(g.rows, kGatherChunks >> g.lanes_log2) * g.blocks_in_row.value,
       .threads = kGatherThreads,
       .shared_bytes = (kGatherChunks + kGatherTableSize) * kChunkBytes},
      [=](const Arguments& arguments) {
        GatherParams bound = params;
        bound.geometry.target = target(arguments);
        bound.x.data = arguments.operands[input];
        bound.weight.data = arguments.operands[ConvProblem::kWeight];
        return bound;
      });
}

/// The stride from each tap to the next, if all three axes make one such run.
std::optional<i64> tap_stride(const TensorDesc& weight) {
  i64 stride = 0;
  i64 taps = 1;
  for (int d = 4; d >= 2; --d) {
    if (weight.shape[d] == 1) continue;
    if (taps == 1) stride = weight.strides[d];
    if (weight.strides[d] != stride * taps) return std::nullopt;
    taps *= weight.shape[d];
  }
  return stride;
}

}  // namespace

bool has_ordinary_strides(const TensorDesc& desc) {
  for (int d = 0; d < desc.rank(); ++d) {
    const i64 bytes = desc.strides[d] * static_cast<i64>(size_of(desc.dtype));
    if (desc.shape[d] > 1 && (bytes <= 0 || bytes >= TensorMapShape::kMaxStrideBytes)) return false;
  }
  return true;
}

bool input_fits(const ConvProblem& p, const ConvForm& form) {
  return !is_folded(form) && runs_aligned(p.x, ConvProblem::kChannel, kChunkBytes) &&
         (form.groups == 1 || form.channels == padded_channels(p, form));
}

FormInput::FormInput(const ConvProblem& p, const ConvForm& form, bool in_place, Program& program, int bf16_planes,
                     ConvProblem::Operand operand)
    : desc(p.x), group_pitch(form.channels), in_place_(in_place), operand_(operand) {
  if (in_place) return;
  group_pitch = padded_channels(p, form, bf16_planes);
  const auto& [depth, height, width] = form.axes;
  desc = TensorDesc(bf16_planes > 0 ? DType::bf16 : p.dtype(), {i64{form.batch} * greater(bf16_planes, 1), depth.in,
                                                                height.in, width.in, i64{form.groups} * group_pitch});
  offset_ = program.reserve(desc.bytes());
  add_gather(
      p, form, fmt::format("InputSource<{}, {}, {}>", to_string(p.dtype()), is_folded(form), form.phases_inside),
      {form.batch, depth.in, height.in, width.in, form.groups}, p.x.strides[ConvProblem::kChannel] != 1, program,
      [offset = offset_](const Arguments& arguments) { return arguments.workspace + offset; }, bf16_planes, operand);
  pair_gathers(program);
}

bool FormWeight::lies_across(const ConvProblem& p, const ConvForm& form) {
  return !p.constant && p.pointwise() && form.merged == 1 && p.weight.strides[ConvProblem::kIn] > 1 &&
         runs_aligned(p.weight, ConvProblem::kOut, kChunkBytes) && has_ordinary_strides(p.weight);
}

FormWeight::FormWeight(const ConvProblem& p, const ConvForm& form, Program& program, bool across) {
  const bool even = !is_folded(form) && form.merged == 1;
  const bool plain = even && !p.transposed;
  const F32Math math = math_of(p);
  const bool split = planes_of(math) > 1;
  const Dims shape{planes_of(math), form.groups, form.columns, form.taps(), form.channels};
  const Dims& strides = p.weight.strides;
  if (const std::optional<i64> tap = tap_stride(p.weight); across || (tap && plain && !split)) {
    desc = {p.dtype(),
            shape,
            {0, strides[ConvProblem::kGroup], strides[ConvProblem::kOut], tap.value_or(0), strides[ConvProblem::kIn]},
            p.weight.alignment};
    in_place_ = across || (runs_aligned(desc, 4, kChunkBytes) && has_ordinary_strides(desc));
    if (in_place_) return;
  }

  Dims padded = shape;
  padded[-1] = padded_channels(p, form);
  desc = TensorDesc(p.dtype(), padded);
  const std::size_t bytes = desc.bytes();
  desc.shape = shape;
  add_gather(
      p, form,
      fmt::format("WeightSource<{}, F32Math({}), {}>", to_string(p.dtype()), split ? fmt::underlying(math) : 0, even),
      {form.groups, form.columns, form.axes[0].taps, form.axes[1].taps, form.axes[2].taps},
      strides[ConvProblem::kIn] != 1, program, [](const Arguments& arguments) { return arguments.packed_weight; });

  std::string format = fmt::format("matrix {} {} {} {} {}", to_string(shape), form.phases_inside,
                                   math == F32Math::triple, p.transposed, form.inner_phases);
  for (int axis = 0; axis < 3 && !plain; ++axis)
    format += fmt::format(" {}/{}/{}", p.axes[axis].stride, p.axes[axis].dilation, form.lead[axis]);
  program.end_packing(p, std::move(format), bytes);
}

}  // namespace fusium::cuda

// Chooses how a matrix kernel finishes its outputs.
#include <fmt/format.h>

#include <algorithm>

#include "cuda/conv_planning.hpp"

namespace fusium::cuda {
namespace {

bool has_channel_vectors(const TensorDesc& tensor, const ConvForm& form, i64 length) {
  return form.inner_phases == 1 && form.group_out() % length == 0 &&
         tensor.shape[ConvProblem::kChannel] % length == 0 &&
         runs_aligned(tensor, ConvProblem::kChannel, length * static_cast<i64>(size_of(tensor.dtype)));
}

Access access_of(const TensorDesc& tensor, const ConvForm& form, const EpilogueConfig& config, bool paired_rows) {
  const auto size = static_cast<i64>(size_of(tensor.dtype));
  if (has_channel_vectors(tensor, form, size == 2 ? 8 : 2)) return Access::vectors;
  if (runs_aligned(tensor, ConvProblem::kWidth, 2 * size) && tensor.shape[ConvProblem::kWidth] % 2 == 0 &&
      tensor.strides[ConvProblem::kChannel] * size < i64{1} << 31) {
    if (form.inner_phases > 1 && form.shift[2] % 2 == 0) return Access::phase_pairs;
    if (size <= 4 && paired_rows && !config.phased) return Access::pixel_pairs;
  }
  return Access::elements;
}

/// Whether the form has weights that the real convolution lacks.
bool adds_zeros(const ConvForm& form) {
  for (int axis = 0; axis < 3; ++axis) {
    if (form.axes[axis].taps * form.fold[axis].value * form.phases[axis].value != form.real[axis].taps) return true;
  }
  return form.merged > 1;
}

}  // namespace

std::string epilogue_type(const ConvProblem& p, const ConvForm& form, const EpilogueNeeds& needs) {
  EpilogueConfig c{.block_columns = size_of(p.y.dtype) == 2   ? 64
                                    : p.y.dtype == DType::f32 ? 32
                                                              : 16,
                   .whole_blocks = false,
                   .unrolled = false,
                   .store = Access::elements,
                   .stages_operand = needs.staged_operand != nullptr,
                   .phased = form.phases[0].value * form.phases[1].value * form.phases[2].value > 1,
                   .inner_phases = form.inner_phases,
                   .repair = adds_zeros(form) || needs.reads_past_group};
  // These keep more in registers beside the block.
  const auto is_scattered = [&](const PostStep& step) {
    return is_binary(step.kind) && !is_per_channel(step.other) &&
           (!has_channel_vectors(step.other, form, 8) || step.other.dtype == DType::f32);
  };
  if (c.block_columns == 64 && (p.post.size() > 4 || std::ranges::any_of(p.post, is_scattered))) c.block_columns /= 2;
  const bool outer_phases = form.columns > form.phase_columns.value;
  while (needs.tile_columns % c.block_columns != 0 || (outer_phases && form.phase_columns.value % c.block_columns != 0))
    c.block_columns /= 2;

  if (is_slab(needs.slab)) c.block_columns = needs.slab_columns;
  c.whole_blocks = form.group_out() * form.inner_phases % c.block_columns == 0 && form.real_groups % form.merged == 0;
  // Unrolling saves moving each block out of the accumulators, but long code would overflow the instruction cache.
  const auto is_short = [&](const PostStep& step) {
    return is_binary(step.kind) || step.kind <= PostKind::leaky_relu || size_of(p.y.dtype) == 2;
  };
  c.unrolled = p.post.size() <= 3 && std::ranges::all_of(p.post, is_short);
  c.store = needs.slab != Access::elements ? needs.slab : access_of(p.y, form, c, needs.paired_rows);
  if (c.store == Access::elements && size_of(p.y.dtype) == 2 && p.y.strides[ConvProblem::kChannel] == 1 && !c.phased &&
      c.block_columns >= 32) {
    c.store = Access::shifted;
  }
  const std::string chain = chain_type(p.post, [&](const TensorDesc& operand) {
    if (&operand == needs.staged_operand) return needs.slab;
    if (!is_per_channel(operand)) return access_of(operand, form, c, needs.paired_rows);
    return has_channel_vectors(operand, form, 2) ? Access::channel_pairs : Access::channel;
  });
  return fmt::format(
      "ConvEpilogue<{}, {}, EpilogueConfig{{.block_columns = {}, .whole_blocks = {}, .unrolled = {}, .store = {}, "
      ".stages_operand = {}, .phased = {}, .inner_phases = {}, .repair = {}}}, {}>",
      to_string(p.dtype()), to_string(p.y.dtype), c.block_columns, c.whole_blocks, c.unrolled, to_source(c.store),
      c.stages_operand, c.phased, c.inner_phases, c.repair, chain);
}

EpilogueBinder::EpilogueBinder(const ConvProblem& p, const ConvForm& form)
    : output_{.form = form, .y = tensor_ref(p.y), .x = tensor_ref(p.x), .weight = {}}, chain_(p.post, p.y.dtype) {
  std::ranges::copy(p.weight.strides, output_.weight.strides);
}

void EpilogueBinder::bind(const Arguments& arguments, ConvOutput& output, HostChain& chain) const {
  output = output_;
  output.y.data = arguments.operands[ConvProblem::kY];
  output.x.data = arguments.operands[ConvProblem::kX];
  output.weight.data = arguments.operands[ConvProblem::kWeight];
  chain_.bind(arguments.operands.subspan(ConvProblem::kFirstOther), chain);
}

}  // namespace fusium::cuda

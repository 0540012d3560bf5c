// Chooses a convolution's form.
#include <algorithm>
#include <bit>

#include "cuda/conv_planning.hpp"

namespace fusium::cuda {
namespace {

int choose_merged(const ConvProblem& p, int bytes) {
  const i64 group_bytes = greater(p.in_channels(), 1) * static_cast<i64>(size_of(p.dtype()));
  const auto most = static_cast<int>(lesser(greater(bytes / group_bytes, 1), p.groups()));
  for (int merged = most; merged > 1; --merged) {
    if (merged == p.groups() || merged * group_bytes % 16 == 0) return merged;
  }
  return most;
}

/// The depthwise kernel steps along the width in 32 bits.
bool has_near_columns(const ConvProblem& p) {
  const auto near = [](const TensorDesc& tensor) { return tensor.strides[ConvProblem::kWidth] < 1 << 28; };
  return near(p.x) && near(p.y) &&
         std::ranges::all_of(p.post, [&](const PostStep& step) { return step.other.rank() == 0 || near(step.other); });
}

void fold_stride(ConvForm& form, int axis) {
  const ConvAxis& real = form.real[axis];
  if (real.stride == 1 || real.taps == 1 || real.dilation > 1 || real.stride > kMaxFold) return;
  const int taps = ceil_div(real.taps, real.stride);
  form.fold[axis] = lesser(real.stride, real.taps);
  form.axes[axis] = {.in = real.out + taps - 1, .out = real.out, .taps = taps};
}

/// Output q * stride + r - shift takes the taps whose distance from it, in outputs, is r more than a multiple of the
/// stride. Where the taps leave room for it, zeros go before them, so that rows of phases start with the output.
void split_phases(ConvForm& form, int axis) {
  const ConvAxis& real = form.real[axis];
  const int taps = real.stride == 1 ? real.taps : (real.taps - 1) * real.dilation / real.stride + 1;
  const int dilation = real.stride == 1 ? real.dilation : 1;
  form.phases[axis] = real.stride;
  const int lead = (real.stride - real.before % real.stride) % real.stride;
  form.lead[axis] = real.span(1) + lead <= i64{taps} * real.stride ? lead : 0;
  const int before = real.before + form.lead[axis];
  form.shift[axis] = before % real.stride;
  form.axes[axis] = {.in = real.in,
                     .out = (real.out - 1 + form.shift[axis]) / real.stride + 1,
                     .taps = taps,
                     .dilation = dilation,
                     .before = (taps - 1) * dilation - before / real.stride};
}

}  // namespace

Refusal check_common(const ConvProblem& p) {
  // An upper bound on the rows of the packed weight and of the copied input, which are counted in ints.
  double weight_rows = static_cast<double>(p.groups()) * round_up(p.out_channels(), p.transposed ? 32 : 1);
  double input_rows = static_cast<double>(p.batch()) * p.groups();
  for (const ConvAxis& axis : p.axes) {
    weight_rows *= p.transposed && axis.stride > 1 ? axis.span(1) + axis.stride : axis.taps;
    input_rows *= greater(axis.in, axis.out + axis.taps - 1);
  }
  if (weight_rows >= 0x1p31) return "its weight would have 2^31 rows or more once packed";
  if (input_rows / choose_merged(p, 64) >= 0x1p31 && !is_depthwise(p)) return "its pixels times its groups reach 2^31";
  return std::nullopt;
}

bool is_depthwise(const ConvProblem& p) {
  return p.in_channels() == 1 && (p.groups() > 1 || p.out_channels() == 1) && !p.transposed &&
         p.y.elements() < (i64{1} << 31) && has_near_columns(p);
}

ConvForm make_form(const ConvProblem& p, int merged_bytes) {
  ConvForm form{};
  form.transposed = p.transposed;
  form.real_in = p.in_channels();
  form.real_out = p.out_channels();
  form.real_groups = p.groups();
  form.batch = p.batch();
  form.merged = choose_merged(p, merged_bytes);
  form.groups = ceil_div(p.groups(), form.merged);
  form.channels = form.merged * p.in_channels();

  const bool few_channels = p.groups() == 1 && p.in_channels() > 0 && p.in_channels() * size_of(p.dtype()) < 32;
  int phases = 1;
  for (int axis = 0; axis < 3; ++axis) {
    form.real[axis] = form.axes[axis] = p.axes[axis];
    if (p.transposed) {
      split_phases(form, axis);
    } else if (few_channels) {
      fold_stride(form, axis);
    }
    form.channels *= form.fold[axis].value;
    phases *= form.phases[axis].value;
  }

  const ConvAxis& width = p.axes[2];
  const int vector = widest_vector(p.x, ConvProblem::kWidth, 8);
  form.phases_inside =
      vector * size_of(p.dtype()) == 16 && (form.fold[2].value | width.stride | width.before) % vector == 0;

  const int along_width = form.phases[2].value;
  const bool width_is_contiguous = p.y.strides[ConvProblem::kWidth] == 1;
  form.inner_phases =
      width_is_contiguous && along_width <= 16 && std::has_single_bit(static_cast<u32>(along_width)) ? along_width : 1;
  const int outer_phases = phases / form.inner_phases;
  form.phase_columns = round_up(form.group_out() * form.inner_phases, outer_phases > 1 ? 16 : 1);
  form.columns = outer_phases * form.phase_columns.value;
  return form;
}

// The error of split products is about that of a long plain sum, and shows beside a short one, or where chance makes
// all of a few outputs cancel. Such problems are seldom bound by arithmetic.
F32Math math_of(const ConvProblem& p) {
  constexpr i64 kShortSum = 128;
  constexpr i64 kFewOutputs = 512;
  if (p.dtype() != DType::f32) return F32Math::native;
  if (p.tf32) return F32Math::tf32;
  const i64 terms = p.weight.elements() / greater(i64{p.groups()} * p.out_channels(), 1);
  return terms <= kShortSum || p.y.elements() <= kFewOutputs ? F32Math::triple : F32Math::split;
}

// Each step loses up to 2^-23 of the sum, always towards zero. These keep the drift under 1e-6 for f32, and otherwise
// under a quarter of the rounding of the operands or of the result.
int steps_between_flushes(const ConvProblem& p, const ConvForm& form) {
  if (p.dtype() == DType::f64) return 0;
  if (planes_of(math_of(p)) > 1) return math_of(p) == F32Math::split ? 16 : 4;
  const i64 steps = form.taps() * ceil_div(form.channels * static_cast<i64>(size_of(p.dtype())), 32);
  return steps > (p.dtype() == DType::bf16 ? 16384 : 2048) ? 512 : 0;
}

}  // namespace fusium::cuda

#include <fmt/format.h>

#include "cuda/conv_planning.hpp"
#include "cuda/conv_rewrites.hpp"
#include "cuda/kernels/conv_sm80_config.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {

namespace {

Program plan_product(const ConvProblem& p, const GpuInfo& gpu) {
  const ConvForm form = make_form(p);
  Program program;
  const FormWeight weight(p, form, program);
  const FormInput input(p, form, input_fits(p, form), program);

  ConvSm80Params<HostChain> params{};
  params.x = tensor_ref(input.desc);
  params.group_pitch = input.group_pitch;
  params.x_channels = static_cast<int>(input.desc.shape[ConvProblem::kChannel]);
  const Dims& strides = weight.desc.strides;
  params.weight = {.data = nullptr, .plane = strides[0], .group = strides[1], .column = strides[2], .tap = strides[3]};
  params.rows = form.batch;
  for (int axis = 0; axis < 3; ++axis) {
    params.sizes[axis] = form.axes[axis].out;
    params.rows *= form.axes[axis].out;
  }
  params.groups = form.groups;

  // Registers limit the columns. Fewer are better if they waste less, or are needed to fill the GPU.
  ConvSm80Config c{.columns = 0, .math = math_of(p), .flush_stages = steps_between_flushes(p, form) / 2};
  c.columns = p.dtype() == DType::f64 ? 32 : c.flush_stages > 0 ? 64 : 128;
  const int row_tiles = ceil_div(params.rows, ConvSm80Config::kRows);
  const auto blocks = [&] { return i64{row_tiles} * form.groups * ceil_div(form.columns, c.columns); };
  while (c.columns > 32 && (form.columns <= c.columns / 2 || blocks() < gpu.multiprocessors)) c.columns /= 2;
  params.column_tiles = ceil_div(form.columns, c.columns);

  program.add(
      {.name = "conv_sm80",
       .type = fmt::format("ConvSm80<{}, ConvSm80Config{{.columns = {}, .math = F32Math({}), .flush_stages = {}}}, {}>",
                           to_string(p.dtype()), c.columns, fmt::underlying(c.math), c.flush_stages,
                           epilogue_type(p, form, {.tile_columns = c.columns, .paired_rows = true}))},
      {.blocks = static_cast<int>(blocks()),
       .threads = ConvSm80Config::kThreads,
       .shared_bytes = ConvSm80Config::kStages * c.stage_bytes()},
      [params, input, weight, epilogue = EpilogueBinder(p, form)](const Arguments& arguments) {
        ConvSm80Params<HostChain> bound = params;
        bound.x.data = input.address(arguments);
        bound.weight.data = weight.address(arguments);
        epilogue.bind(arguments, bound.output, bound.chain);
        return bound;
      });
  return program;
}

/// Splits the sum until the narrowest tiles give every multiprocessor two.
Program plan_sum(const ConvProblem& p, const GpuInfo& gpu) {
  const i64 tiles = ceil_div(p.y.elements() / p.y.shape[ConvProblem::kChannel], ConvSm80Config::kRows) *
                    ceil_div(p.out_channels(), 32);
  int splits = most_splits(p, gpu.multiprocessors);
  while (splits > 1 && tiles * splits > 3 * i64{gpu.multiprocessors}) splits /= 2;
  if (splits < 4) return plan_product(p, gpu);
  return plan_split(p, splits, [&](const ConvProblem& parts) { return plan_product(parts, gpu); });
}

}  // namespace

Refusal check(const ConvProblem& problem) { return check_common(problem); }

Program plan(const ConvProblem& p, const GpuInfo& gpu) {
  if (is_depthwise(p)) {
    std::optional<Program> banded = plan_banded(p, gpu);
    return banded ? std::move(*banded) : plan_depthwise(p, gpu);
  }
  if (!should_trade_operands(p)) return plan_sum(p, gpu);
  return plan_traded(p, [&](const ConvProblem& traded) { return plan_sum(traded, gpu); });
}

}  // namespace fusium::cuda::sm80

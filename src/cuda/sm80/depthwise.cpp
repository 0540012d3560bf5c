#include <fmt/format.h>

#include "core/tensor.hpp"
#include "cuda/conv_planning.hpp"
#include "cuda/elementwise_planning.hpp"
#include "cuda/kernels/depthwise_config.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {
namespace {

using enum ConvProblem::Dimension;

DepthwiseConfig choose_config(const ConvProblem& p, const GpuInfo& gpu) {
  const auto& [depth, height, width] = p.axes;
  const bool wide = p.dtype() == DType::f64;
  DepthwiseConfig c{};
  c.channels_last = p.x.strides[kWidth] != 1 && p.x.strides[kChannel] == 1;
  c.channels = c.channels_last && p.out_channels() == 1 && !wide ? widest_vector(p.x, kChannel, 2) : 1;

  // Taps are unrolled as far as their weights and a row of inputs fit in registers.
  const int words = c.channels * (wide ? 2 : 1);
  c.taps_w = width.dilation == 1 && width.taps * words <= 32 ? width.taps : 1;
  c.taps_h =
      c.taps_w == width.taps && height.dilation == 1 && height.taps <= 7 && c.taps_w * words <= 14 ? height.taps : 1;
  c.stride_w = width.stride;
  c.stride_h = height.stride;
  c.width = width.stride > 4                                                    ? 1
            : width.stride > 2 || wide || (width.stride == 2 && c.channels > 1) ? 4
            : c.taps_w > 14                                                     ? 16
                                                                                : 8;
  // Neighbouring threads must stay a vector apart, unless a long filter has more to gain from reuse or one has the row.
  const bool whole_row = !c.channels_last && width.out <= c.width && width.stride == 1;
  const int vector = widest_vector(p.y, kWidth, 2) > 1 ? widest_vector(p.x, kWidth, 8) : 1;
  if (!c.channels_last && !whole_row && width.taps <= 5) c.width = lesser(c.width, greater(vector, 2));

  // More rows share more loads, as long as there are threads enough to fill the GPU.
  const bool plenty = p.y.elements() / (c.width * c.channels) >= i64{gpu.multiprocessors} * 2048;
  c.height = c.taps_h > 1 && height.stride <= 2 && height.out > 2 && plenty && !whole_row ? 4 : 1;
  if (c.height == 4 && c.taps_w * c.channels > 10 && p.dtype() == DType::f32) c.width = lesser(c.width, 4);
  // Many networks' maps are multiples of 7, of which the small ones would waste much of an even tile.
  if (c.height == 4 && height.stride == 1 && height.out % 7 == 0 && width.out % 7 == 0 && width.out % 8 != 0) {
    if (c.width == 8 && c.channels_last && c.taps_w >= 5 && size_of(p.dtype()) == 2) c.width = 7;
    if (c.width == 2 || c.width == 7) c.height = 7;
  }
  if (c.height == 1) c.stride_h = 1;
  if (c.width == 1) c.stride_w = 1;

  c.load_vector = c.channels_last || c.taps_w < width.taps
                      ? 1
                      : widest_vector(p.x, kWidth, c.width * (c.stride_w % 2 == 0 ? 2 : 1));
  c.skew = width.before == 0 ? 0 : round_up(width.before, c.load_vector) - width.before;
  c.store_vector = c.channels > 1 ? widest_vector(p.y, kChannel, c.channels) : widest_vector(p.y, kWidth, c.width);
  c.min_blocks =
      c.taps_h * c.taps_w * c.channels <= 25 && size_of(p.dtype()) * c.channels <= 4 && p.post.size() <= 3 ? 3 : 2;
  if (c.min_blocks == 3 && !c.channels_last && (c.width <= 4 || whole_row)) c.min_blocks = 4;
  return c;
}

/// Begins the program with the copy that widens the weight, and returns it as (1, depth, height, width, channel).
TensorDesc pack_weight(const ConvProblem& p, const DepthwiseConfig& c, Program& program) {
  const auto& [depth, height, width] = p.axes;
  const i64 channels = p.y.shape[kChannel];
  const i64 tap = c.channels_last ? channels : 1;
  const i64 row = c.channels_last ? width.taps * tap : round_up(width.taps, 4);
  const i64 channel = c.channels_last ? 1 : row * height.taps * depth.taps;
  const DType dtype = p.dtype() == DType::f64 ? DType::f64 : DType::f32;
  const TensorDesc packed(dtype, {1, depth.taps, height.taps, width.taps, channels},
                          {0, row * height.taps, row, tap, channel});

  const std::array<int, 5> order = c.channels_last ? std::array{2, 3, 4, 1, 0} : std::array{0, 1, 2, 3, 4};
  const TensorDesc target(dtype, subrange(p.weight.shape, 0, 5),
                          {p.out_channels() * channel, channel, row * height.taps, row, tap});
  program = plan_elementwise({.x = permuted(p.weight, order), .y = permuted(target, order)});
  program.rebind([](const Arguments& arguments, Operands& operands) {
    operands[ElementwiseProblem::kX] = operands[ConvProblem::kWeight];
    operands[ElementwiseProblem::kY] = arguments.packed_weight;
  });
  program.end_packing(p, fmt::format("depthwise {}", c.channels_last), round_up(packed.bytes(), 16));
  return packed;
}

}  // namespace

Program plan_depthwise(const ConvProblem& p, const GpuInfo& gpu) {
  const DepthwiseConfig c = choose_config(p, gpu);
  Program program;
  DepthwiseParams<HostChain> params{};
  params.x = tensor_ref(p.x);
  params.y = tensor_ref(p.y);
  params.weight = tensor_ref(pack_weight(p, c, program));
  std::ranges::copy(p.axes, params.axes);
  params.channel_tiles = static_cast<int>(p.y.shape[kChannel] / c.channels);
  params.multiplier = p.out_channels();
  params.threads = p.batch() * params.channel_tiles.value;
  for (int axis = 0; axis < 3; ++axis) {
    params.tiles[axis] = ceil_div(p.axes[axis].out, axis == 0 ? 1 : axis == 1 ? c.height : c.width);
    params.threads *= params.tiles[axis].value;
  }

  const std::string chain = chain_type(p.post, [&](const TensorDesc& operand) {
    if (is_per_channel(operand)) return Access::channel;
    return widest_vector(operand, c.channels > 1 ? kChannel : kWidth, c.store_vector) == c.store_vector
               ? Access::vectors
               : Access::elements;
  });
  program.add(
      {.name = "depthwise",
       .type = fmt::format(
           "Depthwise<{}, {}, DepthwiseConfig{{.channels_last = {}, .channels = {}, .height = {}, .width = {}, .taps_h "
           "= {}, .taps_w = {}, "
           ".stride_h = {}, .stride_w = {}, .load_vector = {}, .skew = {}, .store_vector = {}, .min_blocks = {}}}, {}>",
           to_string(p.dtype()), to_string(p.y.dtype), c.channels_last, c.channels, c.height, c.width, c.taps_h,
           c.taps_w, c.stride_h, c.stride_w, c.load_vector, c.skew, c.store_vector, c.min_blocks, chain)},
      {.blocks = ceil_div(params.threads, DepthwiseConfig::kThreads), .threads = DepthwiseConfig::kThreads},
      [params, binder = ChainBinder(p.post, p.y.dtype)](const Arguments& arguments) {
        DepthwiseParams<HostChain> bound = params;
        bound.x.data = arguments.operands[ConvProblem::kX];
        bound.y.data = arguments.operands[ConvProblem::kY];
        bound.weight.data = arguments.packed_weight;
        binder.bind(arguments.operands.subspan(ConvProblem::kFirstOther), bound.chain);
        return bound;
      });
  return program;
}

}  // namespace fusium::cuda::sm80

#include <fmt/format.h>

#include "core/tensor.hpp"
#include "cuda/chain_planning.hpp"
#include "cuda/kernels/weight_gradient_config.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {
namespace {

using enum ConvProblem::Dimension;

/// How a tensor's pixels are shared out among blocks.
struct ChannelSumPlan {
  ChannelSumPlan(const TensorDesc& x, int most_blocks) : dtype(x.dtype) {
    constexpr int kFewestItems = 16;  // For each thread.
    const bool channels_last = x.strides[kChannel] == 1;
    channel_vector = widest_vector(x, kChannel, 8);
    pixel_vector = channels_last ? 1 : widest_vector(x, kWidth, 8);
    params.x = tensor_ref(x);
    params.channels = static_cast<int>(x.shape[kChannel]);
    params.items = static_cast<int>(x.elements() / params.channels / pixel_vector);
    for (int d = kDepth; d <= kWidth; ++d)
      params.sizes[d - 1] = static_cast<int>(x.shape[d] / (d == kWidth ? pixel_vector : 1));
    const int vectors = params.channels / channel_vector;
    params.channel_tiles = channels_last ? ceil_div(vectors, most_blocks > 1 ? 32 : 4) : vectors;
    params.lanes = ceil_div(vectors, params.channel_tiles.value);
    const int rows = ChannelSumParams::kThreads / params.lanes.value;
    splits = greater(lesser(most_blocks / params.channel_tiles.value, params.items / (rows * kFewestItems)), 1);
    params.split_items = ceil_div(params.items, splits);
    params.split_stride = params.channels;
  }

  /// source(arguments) and target(arguments) are the addresses.
  template <class Source, class Target>
  void add_to(Program& program, DType out, i64 stride, Source source, Target target) const {
    program.add({.name = "channel_sum",
                 .type = fmt::format("ChannelSum<{}, {}, {}, {}>", to_string(dtype), to_string(out), channel_vector,
                                     pixel_vector)},
                {.blocks = splits * params.channel_tiles.value,
                 .threads = ChannelSumParams::kThreads,
                 .shared_bytes = ChannelSumParams::kThreads * channel_vector * static_cast<int>(sizeof(double))},
                [=, params = params](const Arguments& arguments) {
                  ChannelSumParams bound = params;
                  bound.x.data = source(arguments);
                  bound.target = target(arguments);
                  bound.channel_stride = stride;
                  return bound;
                });
  }

  DType dtype;
  int channel_vector;
  int pixel_vector;
  int splits;
  ChannelSumParams params{};
};

}  // namespace

Program plan_bias_gradient(const ConvProblem& p, const GpuInfo& gpu) {
  const auto dy = [](const Arguments& arguments) { return arguments.operands[ConvProblem::kY]; };
  const auto bias = [](const Arguments& arguments) { return arguments.operands[ConvProblem::kWeight]; };
  const i64 stride = p.weight.strides[ConvProblem::kGroup];
  Program program;
  const ChannelSumPlan first(p.y, 4 * gpu.multiprocessors);
  if (first.splits == 1) {
    first.add_to(program, p.weight.dtype, stride, dy, bias);
    return program;
  }
  // The splits' sums are the pixels of a second pass.
  const TensorDesc sums(p.dtype() == DType::f64 ? DType::f64 : DType::f32, {1, 1, 1, first.splits, p.groups()});
  const auto parts = [at = program.reserve(sums.bytes())](const Arguments& arguments) {
    return arguments.workspace + at;
  };
  first.add_to(program, sums.dtype, 1, dy, parts);
  ChannelSumPlan(broadcast_to(sums, sums.shape), 1).add_to(program, p.weight.dtype, stride, parts, bias);
  return program;
}

}  // namespace fusium::cuda::sm80

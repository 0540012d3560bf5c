#include "support/conv_cases.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace fusium::test {
namespace {

using enum Channels;

TensorDesc arranged(DType dtype, const Dims& shape, Channels layout) {
  const bool channels_first = layout == first || layout == first_misaligned;
  const bool odd = layout == misaligned || layout == first_misaligned;
  std::vector<int> order;  // Innermost first.
  for (int d = shape.size() - 1; d >= 2; --d) order.push_back(d);
  if (channels_first && shape.size() == 2) {
    order = {0, 1};
  } else {
    order.insert(channels_first ? order.end() : order.begin(), 1);
    order.push_back(0);
  }

  TensorDesc desc(dtype, shape, shape, odd ? size_of(dtype) : 16);
  i64 stride = layout == scattered ? 2 : 1;
  for (const int d : order) {
    desc.strides[d] = stride;
    stride *= greater(shape[d], 1);
    if (d == order.front()) stride = odd ? stride | 1 : layout == padded ? round_up(stride + 1, 8) : stride;
  }
  if (layout == repeated) desc.strides[0] = 0;
  return desc;
}

const ConvOptions kSame{.padding = 1};
const PostCase kResidual{.op = Op::add};

std::vector<ConvCase> linear_cases() {
  return {
      {.name = "linear", .batch = 300, .in = 192, .out = 320, .post = {{Op::gelu}}},
      {.name = "linear_one_row", .batch = 1, .in = 1000, .out = 600, .bias = false, .post = {{Op::silu}}},
      {.name = "linear_few_rows", .batch = 7, .in = 520, .out = 264, .post = {kResidual}, .constant = true},
      {.name = "linear_odd", .batch = 133, .in = 77, .out = 301, .post = {kResidual, {Op::relu}}},
      {.name = "linear_one_element", .batch = 1, .in = 1, .out = 1},
      {.name = "linear_no_k", .batch = 5, .in = 0, .out = 9, .post = {{Op::exp}}},
      {.name = "linear_column_major", .batch = 70, .in = 100, .out = 90, .layout = first, .post = {kResidual}},
      {.name = "linear_transposed_weight", .batch = 40, .in = 136, .out = 200, .weight_layout = first},
      {.name = "linear_misaligned", .batch = 70, .layout = misaligned, .post = {kResidual}},
      {.name = "linear_long_sum", .batch = 3, .in = 70000, .out = 16, .values = Values::positive},
      {.name = "linear_long_sum_transposed_weight",
       .batch = 2,
       .in = 20001,
       .out = 48,
       .weight_layout = first,
       .values = Values::positive},
      {.name = "linear_split_sum", .batch = 20, .in = 8192, .out = 48, .post = {{Op::accumulate}, {Op::relu}}},
      {.name = "linear_traded", .batch = 5, .in = 4096, .out = 200, .weight_layout = first, .post = {kResidual}},
      {.name = "linear_infinite", .batch = 20, .values = Values::one_infinite},
  };
}

std::vector<ConvCase> convolution_cases() {
  return {
      {.name = "dense", .size = {14, 17}, .options = kSame, .post = {{Op::relu}}},
      {.name = "dense_first",
       .in = 40,
       .out = 72,
       .size = {14, 24},
       .options = kSame,
       .layout = first,
       .post = {kResidual}},
      {.name = "dense_first_odd",
       .in = 19,
       .out = 21,
       .size = {13, 7},
       .options = kSame,
       .layout = first,
       .post = {kResidual},
       .constant = true},
      {.name = "strided", .in = 32, .out = 48, .size = {21, 20}, .options = {.stride = 2, .padding = 1}},
      {.name = "pointwise_first",
       .in = 48,
       .out = 136,
       .size = {10, 12},
       .kernel = 1,
       .layout = first,
       .post = {kResidual, {Op::relu}}},
      {.name = "stem",
       .in = 3,
       .size = {37, 40},
       .kernel = 7,
       .options = {.stride = 2, .padding = 3},
       .post = {{Op::relu}}},
      {.name = "volume",
       .batch = 1,
       .in = 32,
       .out = 32,
       .size = {6, 9, 10},
       .options = kSame,
       .post = {{Op::leaky_relu, 0.2}}},
      {.name = "grouped", .size = {12, 13}, .options = {.padding = 1, .groups = 16}, .post = {{Op::relu}}},
      {.name = "depthwise",
       .in = 48,
       .out = 48,
       .size = {15, 19},
       .options = {.padding = 1, .groups = 48},
       .post = {{Op::hardswish}}},
      {.name = "depthwise_first",
       .in = 6,
       .out = 6,
       .size = {22, 24},
       .kernel = 5,
       .options = {.stride = 2, .padding = 2, .groups = 6},
       .layout = first,
       .post = {kResidual}},
      {.name = "transposed",
       .out = 32,
       .size = {9, 8},
       .kernel = 4,
       .options = {.stride = 2, .padding = 1, .transposed = true},
       .post = {kResidual}},
      {.name = "transposed_first",
       .in = 32,
       .out = 24,
       .size = {8, 16},
       .kernel = 2,
       .options = {.stride = 2, .transposed = true},
       .layout = first},
  };
}

/// Cases whose point is not the type.
std::vector<ConvCase> other_cases() {
  const ConvOptions grouped{.padding = 1, .groups = 16};
  const ConvOptions depthwise{.padding = 1, .groups = 64};
  const ConvOptions up{.stride = 2, .padding = 1, .transposed = true, .output_padding = 1};
  return {
      {.name = "linear_many_tiles", .batch = 9100, .in = 136, .out = 520, .post = {{.op = Op::mul}}},
      {.name = "linear_many_rows", .batch = 655360, .in = 10, .out = 10},
      {.name = "linear_odd_pitch", .batch = 200, .out = 1001, .bias = false},
      {.name = "linear_no_rows", .batch = 0},
      {.name = "linear_padded", .batch = 70, .in = 61, .out = 45, .layout = padded, .post = {kResidual}},
      {.name = "linear_scattered", .batch = 33, .in = 20, .out = 50, .layout = scattered, .post = {kResidual}},
      {.name = "linear_repeated_row", .batch = 33, .layout = repeated, .weight_layout = last, .out_layout = last},
      {.name = "linear_f32_output", .batch = 90, .post = {{.op = Op::add, .f32 = true}}, .f32_output = true},
      {.name = "linear_constant", .batch = 200, .in = 130, .out = 70, .constant = true},
      {.name = "linear_accumulate", .batch = 150, .in = 1100, .post = {{Op::accumulate, 0.5}, {Op::tanh}}},
      {.name = "linear_accumulate_nothing", .batch = 20, .post = {{Op::accumulate, 0}}},
      {.name = "broadcast_operands",
       .size = {6, 10},
       .options = kSame,
       .post = {{.op = Op::mul, .a = 0.5, .spread = Spread::channel},
                {.op = Op::sub, .a = -2, .spread = Spread::pixel},
                {.op = Op::div, .spread = Spread::scalar},
                {.op = Op::max, .spread = Spread::image},
                {.op = Op::min, .layout = first},
                {.op = Op::add, .layout = misaligned}}},
      {.name = "broadcast_operands_first",
       .size = {6, 10},
       .options = kSame,
       .layout = first,
       .post = {{.op = Op::mul, .spread = Spread::pixel},
                {.op = Op::add, .layout = last},
                {.op = Op::sub, .spread = Spread::image}}},
      {.name = "in_place_sum", .size = {9, 9}, .kernel = 1, .post = {{Op::accumulate}, {Op::relu}}},
      {.name = "in_place_sum_first",
       .in = 200,
       .size = {8, 8},
       .options = kSame,
       .layout = first,
       .post = {{Op::accumulate}, {Op::relu}}},
      {.name = "dense_many_tiles", .batch = 23, .in = 16, .out = 32, .size = {56, 56}, .options = kSame},
      {.name = "dense_first_many_tiles",
       .batch = 20,
       .in = 24,
       .out = 16,
       .size = {56, 64},
       .options = kSame,
       .layout = first},
      {.name = "dense_wide", .batch = 3, .in = 160, .out = 272, .size = {7, 7}, .options = kSame},
      {.name = "dense_wide_first",
       .batch = 1,
       .in = 144,
       .out = 128,
       .size = {16, 16},
       .options = kSame,
       .layout = first},
      {.name = "split_sum",
       .batch = 1,
       .in = 512,
       .out = 32,
       .size = {5, 5},
       .options = kSame,
       .post = {kResidual},
       .constant = true},
      {.name = "split_sum_first",
       .batch = 1,
       .in = 1024,
       .out = 24,
       .size = {4, 8},
       .options = kSame,
       .layout = first,
       .post = {kResidual}},
      {.name = "large_tiles", .batch = 30, .in = 32, .out = 256, .size = {24, 24}, .kernel = 1, .post = {kResidual}},
      {.name = "large_tiles_first",
       .batch = 9,
       .in = 8,
       .out = 264,
       .size = {2000},
       .kernel = 2,
       .options = {.padding = 1, .padding_after = 0},
       .layout = first,
       .post = {kResidual}},
      {.name = "nan_large_tiles",
       .batch = 24,
       .in = 3,
       .size = {96, 96},
       .options = {.stride = 2, .padding = 1},
       .values = Values::one_nan},
      {.name = "batch_past_65535", .batch = 66000, .in = 2, .out = 3, .size = {3}, .options = kSame},
      {.name = "groups_past_65535", .batch = 1, .in = 132000, .out = 66000, .size = {3}, .options = {.groups = 66000}},
      {.name = "depthwise_past_65535",
       .batch = 1,
       .in = 66000,
       .out = 66000,
       .size = {4},
       .options = {.groups = 66000},
       .layout = first},
      {.name = "no_batch", .batch = 0, .size = {5, 5}},
      {.name = "no_channels", .in = 0, .size = {5, 5}},
      {.name = "only_padding", .size = {0, 4}, .options = {.padding = 2}},
      {.name = "one_channel",
       .in = 1,
       .out = 10,
       .size = {12, 12},
       .kernel = 5,
       .layout = first,
       .weight_layout = last},
      {.name = "one_output_channel", .out = 1, .size = {12, 12}, .options = kSame},
      {.name = "one_pixel", .batch = 40, .size = {3, 3}},
      {.name = "uneven_axes",
       .in = 24,
       .out = 40,
       .size = {17, 23},
       .kernel = {2, 5},
       .options = {.stride = {3, 1}, .padding = {0, 4}, .padding_after = PerAxis{2, 1}, .dilation = {1, 2}}},
      {.name = "dilated", .size = {25, 25}, .options = {.padding = 12, .dilation = 12}},
      {.name = "dilated_line_first",
       .size = {600},
       .kernel = 7,
       .options = {.padding = 9, .dilation = 3},
       .layout = first,
       .post = {{Op::leaky_relu}}},
      {.name = "causal_line",
       .size = {1500},
       .kernel = 2,
       .options = {.padding = 512, .padding_after = 0, .dilation = 512}},
      {.name = "long_kernel", .in = 16, .out = 16, .size = {700}, .kernel = 300},
      {.name = "strided_pointwise", .size = {13, 13}, .kernel = 1, .options = {.stride = 2}},
      {.name = "strided_first", .size = {16, 24}, .options = {.stride = 2, .padding = 1}, .layout = first},
      {.name = "wide_stride", .size = {35, 50}, .kernel = 2, .options = {.stride = 11}},
      {.name = "patchify_first",
       .in = 3,
       .out = 96,
       .size = {48, 64},
       .kernel = 16,
       .options = {.stride = 16},
       .layout = first},
      {.name = "patchify_last", .in = 3, .out = 40, .size = {114, 227}, .kernel = 14, .options = {.stride = 14}},
      {.name = "windows_with_gaps", .in = 5, .out = 24, .size = {9, 3}, .kernel = 2, .options = {.stride = 3}},
      {.name = "stem_first",
       .in = 3,
       .size = {33, 31},
       .kernel = 7,
       .options = {.stride = 2, .padding = 3},
       .layout = first},
      {.name = "volume_first", .batch = 1, .in = 32, .out = 40, .size = {5, 6, 16}, .options = kSame, .layout = first},
      {.name = "volume_strided", .in = 8, .out = 16, .size = {7, 8, 9}, .options = {.stride = {2, 1, 2}, .padding = 1}},
      {.name = "first_to_last", .size = {8, 8}, .options = kSame, .layout = first, .out_layout = last},
      {.name = "last_to_first", .size = {8, 8}, .options = kSame, .out_layout = first},
      {.name = "misaligned", .size = {8, 8}, .options = kSame, .layout = misaligned},
      {.name = "misaligned_first", .size = {8, 8}, .options = kSame, .layout = first_misaligned, .post = {kResidual}},
      {.name = "scattered", .in = 10, .out = 12, .size = {8, 8}, .options = kSame, .layout = scattered},
      {.name = "repeated_image",
       .size = {8, 8},
       .options = kSame,
       .layout = repeated,
       .weight_layout = last,
       .out_layout = last},
      {.name = "two_groups", .in = 128, .out = 96, .size = {9, 9}, .options = {.padding = 1, .groups = 2}},
      {.name = "odd_groups", .in = 15, .out = 21, .size = {9, 9}, .options = {.padding = 1, .groups = 3}},
      {.name = "groups_of_24",
       .in = 72,
       .out = 72,
       .size = {9, 9},
       .options = {.stride = 2, .padding = 1, .groups = 3},
       .values = Values::one_nan},
      {.name = "grouped_first", .size = {12, 16}, .options = grouped, .layout = first},
      {.name = "grouped_pointwise", .size = {6, 6}, .kernel = 1, .options = {.groups = 4}, .constant = true},
      {.name = "depthwise_7",
       .in = 40,
       .out = 40,
       .size = {14, 14},
       .kernel = 7,
       .options = {.padding = 3, .groups = 40},
       .post = {kResidual},
       .constant = true},
      {.name = "depthwise_strided", .size = {15, 16}, .options = {.stride = 2, .padding = 1, .groups = 64}},
      {.name = "depthwise_odd", .in = 7, .out = 7, .size = {9, 11}, .options = {.padding = 1, .groups = 7}},
      {.name = "depthwise_odd_first",
       .in = 7,
       .out = 7,
       .size = {7, 7},
       .options = {.padding = 1, .groups = 7},
       .layout = first},
      {.name = "depthwise_multiplier", .in = 8, .out = 24, .size = {9, 11}, .options = {.padding = 1, .groups = 8}},
      {.name = "depthwise_dilated",
       .in = 8,
       .out = 8,
       .size = {19, 21},
       .options = {.padding = {6, 2}, .dilation = {6, 2}, .groups = 8},
       .layout = first},
      {.name = "depthwise_31",
       .in = 4,
       .out = 4,
       .size = {28, 28},
       .kernel = 31,
       .options = {.padding = 15, .groups = 4},
       .layout = first},
      {.name = "depthwise_line",
       .in = 12,
       .out = 12,
       .size = {300},
       .kernel = 31,
       .options = {.padding = 15, .groups = 12},
       .layout = first,
       .post = {{Op::silu}}},
      {.name = "depthwise_long_line",
       .in = 4,
       .out = 4,
       .size = {260},
       .kernel = 100,
       .options = {.padding = 99, .padding_after = 0, .groups = 4}},
      {.name = "depthwise_volume",
       .in = 4,
       .out = 4,
       .size = {7, 9, 16},
       .kernel = 5,
       .options = {.padding = 2, .groups = 4},
       .layout = first},
      {.name = "depthwise_accumulate",
       .size = {8, 8},
       .options = depthwise,
       .out_layout = first,
       .post = {{Op::accumulate}}},
      {.name = "transposed_odd", .in = 20, .out = 13, .size = {7, 6}, .options = up},
      {.name = "transposed_odd_first",
       .size = {7, 8},
       .options = up,
       .layout = first,
       .post = {kResidual},
       .constant = true},
      {.name = "transposed_line_first",
       .out = 32,
       .size = {104},
       .kernel = 16,
       .options = {.stride = 8, .padding = 4, .transposed = true},
       .layout = first,
       .post = {kResidual}},
      {.name = "transposed_volume_first",
       .batch = 1,
       .out = 32,
       .size = {4, 5, 8},
       .kernel = 2,
       .options = {.stride = 2, .transposed = true},
       .layout = first},
      {.name = "transposed_unstrided",
       .size = {7, 8},
       .options = {.padding = {0, 3}, .dilation = {2, 1}, .transposed = true}},
      {.name = "transposed_dilated",
       .in = 8,
       .out = 8,
       .size = {6},
       .options = {.stride = 2, .padding = 1, .dilation = 2, .transposed = true, .output_padding = 1}},
      {.name = "transposed_gaps",
       .in = 16,
       .out = 16,
       .size = {5, 5},
       .kernel = 2,
       .options = {.stride = 3, .transposed = true, .output_padding = 2}},
      {.name = "transposed_grouped",
       .in = 32,
       .out = 48,
       .size = {6, 6},
       .options = {.stride = 2, .groups = 4, .transposed = true}},
      {.name = "transposed_depthwise",
       .in = 16,
       .out = 16,
       .size = {6, 6},
       .kernel = 4,
       .options = {.stride = 2, .padding = 1, .groups = 16, .transposed = true},
       .layout = first},
      // NaN and Inf reach the outputs that depend on them, and no others.
      {.name = "nan_dense", .size = {12, 12}, .options = kSame, .post = {{Op::relu}}, .values = Values::one_nan},
      {.name = "infinite_dense", .size = {12, 12}, .options = kSame, .layout = first, .values = Values::one_infinite},
      {.name = "nan_grouped", .size = {8, 8}, .options = grouped, .post = {{Op::hardtanh}}, .values = Values::one_nan},
      {.name = "nan_depthwise",
       .size = {8, 8},
       .options = depthwise,
       .post = {{.op = Op::min}, {.op = Op::max}},
       .values = Values::one_nan},
      {.name = "infinite_stem",
       .in = 3,
       .size = {20, 20},
       .kernel = 7,
       .options = {.stride = 2, .padding = 3},
       .values = Values::one_infinite},
      {.name = "infinite_transposed", .size = {6, 6}, .options = up, .values = Values::one_infinite},
  };
}

/// Each way in which a kernel may write a value from the middle of its chain.
std::vector<ConvCase> keeping_cases() {
  const auto gelu = [](Channels layout) { return std::vector<PostCase>{{.op = Op::gelu, .kept = layout}}; };
  const ConvOptions depthwise{.padding = 1, .groups = 64};
  return {
      {.name = "keeps_linear", .batch = 2100, .in = 72, .out = 1096, .post = gelu(last), .dtype = DType::bf16},
      {.name = "keeps_wide", .batch = 70, .post = gelu(first), .dtype = DType::f64},
      {.name = "keeps_odd", .batch = 70, .out = 77, .post = gelu(last), .f32_output = true, .dtype = DType::f16},
      {.name = "keeps_one_row", .batch = 1, .post = gelu(last)},
      {.name = "keeps_split_sum", .batch = 20, .in = 8192, .out = 48, .post = gelu(last), .dtype = DType::f16},
      {.name = "keeps_traded", .batch = 6, .out = 200, .weight_layout = first, .post = gelu(padded)},
      {.name = "keeps_two_first",
       .size = {9, 16},
       .options = kSame,
       .layout = first,
       .post = {kResidual, {.op = Op::silu, .kept = first}, {.op = Op::mul, .kept = first}},
       .dtype = DType::bf16},
      {.name = "keeps_transposed",
       .size = {6, 6},
       .kernel = 4,
       .options = {.stride = 2, .padding = 1, .transposed = true},
       .layout = first,
       .post = gelu(first),
       .dtype = DType::f16},
      {.name = "keeps_depthwise", .size = {9, 9}, .options = depthwise, .post = gelu(last), .dtype = DType::bf16},
      {.name = "keeps_depthwise_first",
       .size = {9, 16},
       .options = depthwise,
       .layout = first,
       .post = gelu(scattered)},
  };
}

}  // namespace

TensorDesc ConvCase::x() const {
  Dims shape{batch, in};
  for (const i64 length : size) shape.push_back(length);
  return arranged(dtype, shape, layout);
}

TensorDesc ConvCase::weight() const {
  Dims shape = options.transposed ? Dims{in, out / options.groups} : Dims{out, in / options.groups};
  for (int d = 0; d < size.size(); ++d) shape.push_back(kernel[kernel.size() == 1 ? 0 : d]);
  return arranged(dtype, shape, weight_layout);
}

TensorDesc ConvCase::y(const Dims& shape) const { return arranged(f32_output ? DType::f32 : dtype, shape, out_layout); }

TensorDesc ConvCase::operand(const PostCase& step, const Dims& y_shape) const {
  Dims shape = y_shape;
  for (int d = 0; d < shape.size(); ++d) {
    const bool kept = step.spread == Spread::full || (step.spread == Spread::channel && d == 1) ||
                      (step.spread == Spread::pixel && d != 1) || (step.spread == Spread::image && d < 2);
    if (!kept) shape[d] = 1;
  }
  return arranged(step.f32 ? DType::f32 : dtype, shape, step.layout.value_or(out_layout));
}

double to_tf32(const Dims&, double x) {
  return std::bit_cast<float>((std::bit_cast<u32>(static_cast<float>(x)) + 0x1000) & 0xffffe000);
}

ConvGraph::ConvGraph(const ConvCase& c, const Constant* weight, bool stepwise) {
  const auto input = [&](const std::string& name, const TensorDesc& desc) {
    return inputs.emplace_back(graph.input(name, desc));
  };
  const auto apply = [&](const ConvOptions& options) {
    if (!c.size.empty()) return graph.conv(inputs[0], inputs[1], options);
    return graph.linear(inputs[0], inputs[1], {.bias = options.bias, .post = options.post, .tf32 = options.tf32});
  };
  input("x", c.x());
  inputs.push_back(weight != nullptr ? graph.constant("weight", *weight) : graph.input("weight", c.weight()));
  ConvOptions options = c.options;
  if (c.bias) options.bias = input("bias", {c.dtype, {c.out}});

  Tensor result = apply(options);
  const TensorDesc y = c.y(result.desc().shape);
  const bool as_nodes =
      stepwise || std::ranges::any_of(c.post, [](const PostCase& step) { return step.kept.has_value(); });
  for (const PostCase& step : c.post) {
    const bool accumulates = step.op == Op::accumulate;
    if (accumulates && step.a == 0 && stepwise) continue;
    PostOp op(step.op, step.a, step.b);
    if (accumulates && stepwise) op = {Op::add, input("old", y), step.a.value_or(1)};
    if (step.op >= Op::add && !accumulates) op.other = input("other", c.operand(step, y.shape));
    options.post.push_back(op);
    if (!as_nodes) continue;
    if (step.kept) checked.push_back(outputs.size());
    if (step.kept || stepwise)
      graph.output(outputs.emplace_back(result), step.kept ? arranged(c.dtype, y.shape, *step.kept) : result.desc());
    if (stepwise) result = graph.reshape(result, y.shape);  // Nothing is fused across a view.
    result =
        op.other ? graph.binary(op.op, result, *op.other, op.a.value_or(1)) : graph.unary(op.op, result, op.a, op.b);
  }
  if (!as_nodes) result = apply(options);
  checked.push_back(outputs.size());
  graph.output(outputs.emplace_back(result), y);
}

std::vector<ConvCase> conv_cases() {
  std::vector<ConvCase> cases;
  const auto add = [&](ConvCase c, DType dtype, bool tf32 = false) {
    c.dtype = dtype;
    c.options.tf32 = tf32;
    c.name = fmt::format("{}_{}", c.name, tf32 ? "tf32" : to_string(dtype));
    cases.push_back(c);
  };
  // The 16-bit types differ only in an instruction's name, so they take turns.
  int turn = 0;
  const auto half = [&] { return turn++ % 2 == 0 ? DType::f16 : DType::bf16; };
  for (const auto& list : {linear_cases(), convolution_cases()}) {
    for (const ConvCase& c : list) {
      for (const DType dtype : {half(), DType::f32, DType::f64}) add(c, dtype);
      if (c.name.starts_with("dense") || c.name == "linear" || c.name.ends_with("_first")) add(c, DType::f32, true);
    }
  }
  for (const ConvCase& c : other_cases()) {
    add(c, half());
    if (turn % 3 == 0 || c.values != Values::normal) add(c, DType::f32);
  }
  for (const DType dtype : {DType::f32, DType::bf16}) {
    add({.name = "linear_wide_range", .batch = 70, .values = Values::wide_range}, dtype);
    add({.name = "dense_wide_range", .size = {12, 12}, .options = kSame, .values = Values::wide_range}, dtype);
  }

  for (const ConvCase& c : keeping_cases()) add(c, c.dtype);

  ConvCase longest{.name = "longest_chain", .batch = 40};
  for (int i = 0; i < 8; ++i)
    longest.post.insert(longest.post.end(),
                        {{.op = Op::add, .a = 0.25}, {Op::tanh}, {Op::linear, 1.25, -0.25}, {Op::leaky_relu, 0.75}});
  add(longest, DType::bf16);
  return cases;
}

}  // namespace fusium::test

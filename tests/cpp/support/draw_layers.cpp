// Random linear layers, convolutions and elementwise nodes, forward and backward.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "support/conv_cases.hpp"
#include "support/draw.hpp"

namespace fusium::test {
namespace {

using enum DType;

DType any_type(Draw& draw) { return draw.kind.pick({f16, f16, bf16, bf16, f32, f32, f32, f64}); }
double noise_of_sums(DType dtype) { return dtype == f64 ? 1e-13 : 1e-5; }

/// The elementwise steps that end a trial. None of them magnifies an error much.
class Steps {
 public:
  Steps(Draw& draw, DType dtype, const Dims& shape, Order order)
      : draw_(draw), dtype_(dtype), shape_(shape), order_(std::move(order)) {}

  PostOp any() {
    using enum Op;
    const Op op = draw_.kind.pick({relu,      relu,        leaky_relu, gelu, gelu_tanh, silu,     sigmoid, tanh,
                                   hardswish, hardsigmoid, hardtanh,   elu,  mish,      softplus, abs,     linear,
                                   add,       add,         add,        sub,  mul,       div,      min,     max});
    draw_.trial.notes += fmt::format(" {}", to_string(op));
    ++steps_;
    if (op >= add) return {op, operand(op == div), draw_.kind.pick({1.0, 1.0, -0.5})};
    return op == linear ? PostOp(op, -1.5, 0.25) : PostOp(op);
  }

  Tensor add_node(const Tensor& x) {
    Graph& graph = draw_.trial.graph;
    const PostOp op = any();
    if (!op.other) return graph.unary(op.op, x, op.a, op.b);
    const bool reversed = draw_.kind.percent(25) && op.op != Op::div;
    return graph.binary(op.op, reversed ? *op.other : x, reversed ? x : *op.other, op.a.value_or(1));
  }

  /// Adds `count` nodes, some of whose inputs are outputs too, and marks the result.
  void finish(Tensor x, i64 count) {
    for (i64 i = 0; i < count; ++i) {
      if (draw_.kind.percent(50)) output(x);
      x = add_node(x);
    }
    output(x);
  }

  void output(const Tensor& x) {
    const DType dtype = draw_.beside(dtype_);
    draw_.trial.output(x, draw_.laid_out(dtype, shape_, order_, Use::distinct));
    // A GPU takes its quicker approximations where every result has 16 bits.
    if (size_of(dtype) == 2 && steps_ > 0) draw_.trial.noise = std::max(draw_.trial.noise, 0x1p-12);
  }

  Tensor operand(bool divides = false) {
    Dims shape = shape_;
    const bool whole = draw_.kind.percent(60);
    for (int d = 0; d < shape.size(); ++d) {
      if (!whole && draw_.kind.percent(50)) shape[d] = 1;
    }
    const DType dtype = draw_.beside(dtype_);
    const Tensor tensor = draw_.normal("operand", draw_.laid_out(dtype, shape, order_, Use::read));
    if (divides)
      draw_.trial.inputs.back().second.transform([](const Dims&, double x) { return x + std::copysign(1, x); });
    return tensor;
  }

 private:
  Draw& draw_;
  DType dtype_;
  Dims shape_;
  Order order_;
  int steps_ = 0;
};

/// A layer's shapes and options. A linear one has no spatial dimensions.
struct Layer {
  DType dtype = f32;
  int spatial = 0;
  Dims x{};
  Dims weight{};
  Order order{};  ///< The usual one of x and of the result.
  Order weight_order{};
  i64 outputs = 0;
  ConvOptions options{};
};

/// How many multiplications a layer may have, roughly.
i64 draw_work(Draw& draw) { return draw.size.pick({10'000, 300'000, 1'000'000, 3'000'000}); }

i64 draw_channels(Draw& draw, i64 most) {
  const i64 channels = draw.kind.length_or_none(most);
  return draw.tidy && draw.kind.percent(80) ? round_up(channels, 8) : channels;
}

Layer linear_layer(Draw& draw) {
  Layer layer{.dtype = any_type(draw)};
  const bool deep = draw.kind.percent(15);
  const i64 in = deep ? 512 * draw.kind.between(1, 8) : draw_channels(draw, 400);
  layer.outputs = draw_channels(draw, deep ? 70 : 400);
  i64 rows = lesser(draw_work(draw) / greater(in * layer.outputs, 1), 700);
  for (i64 d = draw.kind.pick({0, 1, 1, 1, 1, 1, 2, 3, 6}); d > 0; --d) {
    layer.x.push_back(draw.size.length_or_none(d == 1 ? rows : 3));
    rows /= greater(layer.x[-1], 1);
  }
  layer.x.push_back(in);
  layer.weight = {layer.outputs, in};
  layer.order = row_major(layer.x.size());
  layer.weight_order = draw.kind.percent(70) ? Order{0, 1} : Order{1, 0};
  return layer;
}

/// Adds a spatial dimension of at most `most` inputs, or of as few more as the kernel needs.
void add_axis(Draw& draw, Layer& layer, i64 most, bool pointwise, bool plain) {
  Dice& kind = draw.kind;
  ConvOptions& o = layer.options;
  const i64 taps = pointwise ? 1 : plain ? 3 : kind.between(1, layer.spatial == 1 ? 17 : layer.spatial == 2 ? 7 : 3);
  const i64 stride = plain || pointwise ? 1 : kind.pick({1, 1, 1, 2, 2, 3, 4, 9});
  const i64 dilation = plain ? 1 : kind.pick({1, 1, 1, 1, 2, 3});
  const i64 span = (taps - 1) * dilation + 1;
  const i64 before = pointwise ? 0 : kind.pick<i64>({0, span / 2, span / 2, span - 1, span + 1});
  const i64 after = kind.percent(75) ? before : kind.between(0, span);
  const i64 extra = o.transposed ? kind.between(0, greater(stride, dilation) - 1) : 0;
  const i64 least =
      o.transposed ? ceil_div(greater(before + after + 1 - span - extra, 0), stride) + 1 : span - before - after;
  const i64 unit = layer.x.size() == layer.spatial + 1 && draw.tidy && kind.percent(70) ? 8 : 1;
  layer.x.push_back(round_up(greater(draw.size.length(o.transposed ? ceil_div(most, stride) : most), least), unit));
  layer.weight.push_back(taps);
  o.stride.push_back(stride);
  o.dilation.push_back(dilation);
  o.padding.push_back(before);
  o.output_padding.push_back(extra);
  if (o.padding_after) o.padding_after->push_back(after);
}

Layer conv_layer(Draw& draw, bool depthwise) {
  Dice& kind = draw.kind;
  Layer layer{.dtype = any_type(draw), .spatial = kind.pick({1, 2, 2, 2, 3})};
  const i64 groups = depthwise ? greater(draw_channels(draw, 80), 1) : kind.pick({1, 1, 1, 1, 2, 3, 8});
  const i64 widest = groups > 1 ? 24 : layer.spatial == 3 ? 48 : 140;
  const i64 in = depthwise ? 1 : draw_channels(draw, widest);
  const i64 out = depthwise ? kind.pick({1, 1, 1, 2, 3}) : draw_channels(draw, widest);
  const Dims none;
  layer.options = {.stride = none,
                   .padding = none,
                   .padding_after = none,
                   .dilation = none,
                   .groups = groups,
                   .transposed = kind.percent(25),
                   .output_padding = none};
  layer.outputs = groups * out;
  layer.x = {draw.size.length_or_none(3), groups * in};
  layer.weight = layer.options.transposed ? Dims{groups * in, out} : Dims{groups * out, in};

  const bool pointwise = kind.percent(12);
  const bool plain = kind.percent(25);
  const i64 per_pixel = greater(groups * in * out, 1) * (pointwise ? 1 : 3 * layer.spatial) + 50 * layer.outputs;
  const auto pixels = static_cast<double>(lesser(draw_work(draw) / per_pixel, 2500));
  for (int axis = 0; axis < layer.spatial; ++axis)
    add_axis(draw, layer, 2 + static_cast<i64>(std::pow(pixels, 1.0 / layer.spatial)), pointwise, plain);

  for (Order* order : {&layer.order, &layer.weight_order}) {
    *order = row_major(layer.spatial + 2);
    if (kind.percent(50)) std::rotate(order->begin() + 1, order->begin() + 2, order->end());
  }
  const ConvOptions& o = layer.options;
  draw.trial.notes += fmt::format("weight {}, stride {}, padding {} and {}, dilation {}, groups {}, transposed {};",
                                  to_string(layer.weight), to_string(o.stride), to_string(o.padding),
                                  to_string(o.padding_after.value_or(0)), to_string(o.dilation), groups, o.transposed);
  return layer;
}

/// Adds x, the weight or dy. With TF32 they hold only what that type does, so that it loses nothing.
Tensor add_factor(Draw& draw, const Layer& layer, const std::string& name, const Dims& shape, double deviation = 1) {
  const Order& order = name == "weight" ? layer.weight_order : layer.order;
  const Tensor tensor = draw.normal(name, draw.laid_out(layer.dtype, shape, order, Use::read), deviation);
  if (layer.options.tf32) draw.trial.inputs.back().second.transform(to_tf32);
  return tensor;
}

/// Adds x and the weight, which may be a constant.
std::pair<Tensor, Tensor> add_factors(Draw& draw, Layer& layer) {
  Trial& trial = draw.trial;
  layer.options.tf32 = layer.dtype == f32 && draw.kind.percent(30);
  trial.noise = noise_of_sums(layer.dtype);
  const Tensor x = add_factor(draw, layer, "x", layer.x);
  const i64 depth = TensorDesc(f32, layer.weight).elements() / greater(layer.outputs, 1);
  const Tensor weight = add_factor(draw, layer, "weight", layer.weight, 1 / std::sqrt(static_cast<double>(depth + 1)));
  if (!draw.kind.percent(30)) return {x, weight};

  const HostTensor& host = trial.inputs.back().second;
  Buffer buffer(draw.device, host.desc().bytes());
  buffer.copy_from_host(host.storage().data() + host.start(), buffer.size());
  trial.notes += " a constant weight;";
  return {x, trial.graph.constant("constant", Constant(host.desc(), std::move(buffer)))};
}

Tensor add_layer(Graph& graph, const Layer& layer, const Tensor& x, const Tensor& weight) {
  const ConvOptions& o = layer.options;
  return layer.spatial > 0 ? graph.conv(x, weight, o)
                           : graph.linear(x, weight, {.bias = o.bias, .post = o.post, .tf32 = o.tf32});
}

void forward(Draw& draw, Layer layer) {
  Trial& trial = draw.trial;
  const auto [x, weight] = add_factors(draw, layer);
  Steps steps(draw, layer.dtype, add_layer(trial.graph, layer, x, weight).desc().shape, layer.order);
  if (draw.kind.percent(70))
    layer.options.bias = draw.normal("bias", draw.laid_out(draw.beside(layer.dtype), {layer.outputs}, Use::read));
  const bool accumulates = draw.kind.percent(15);
  if (accumulates) layer.options.post.emplace_back(Op::accumulate, 0.5);
  for (int i = draw.kind.pick({0, 0, 1, 1, 2, 4}); i > 0; --i) layer.options.post.push_back(steps.any());
  steps.finish(add_layer(trial.graph, layer, x, weight), accumulates ? 0 : draw.kind.pick({0, 0, 1, 2}));
  if (accumulates) trial.written.back().second.fill_normal(1);
}

void backward(Draw& draw, Layer layer) {
  Graph& graph = draw.trial.graph;
  const auto [x, weight] = add_factors(draw, layer);
  const Tensor dy = add_factor(draw, layer, "dy", add_layer(graph, layer, x, weight).desc().shape);
  const WeightedGradients all = layer.spatial > 0 ? graph.conv_backward(dy, x, weight, layer.options)
                                                  : graph.linear_backward(dy, x, weight, {.tf32 = layer.options.tf32});
  const int wanted = draw.kind.pick({1, 2, 3, 4, 6, 7, 7, 7});
  int bit = 1;
  for (const auto& [gradient, order] :
       {std::pair(all.x, layer.order), {all.weight, layer.weight_order}, {all.bias, {0}}}) {
    if ((wanted & bit) != 0)
      draw.trial.output(gradient, draw.laid_out(draw.beside(layer.dtype), gradient.desc().shape, order, Use::distinct));
    bit *= 2;
  }
}

}  // namespace

void draw_linear(Draw& draw) { forward(draw, linear_layer(draw)); }
void draw_conv(Draw& draw) { forward(draw, conv_layer(draw, false)); }
void draw_depthwise(Draw& draw) { forward(draw, conv_layer(draw, true)); }
void draw_linear_backward(Draw& draw) { backward(draw, linear_layer(draw)); }
void draw_conv_backward(Draw& draw) { backward(draw, conv_layer(draw, draw.kind.percent(25))); }

void draw_large_filter(Draw& draw) {
  Dice& kind = draw.kind;
  draw.tidy = draw.tidy || kind.percent(80);
  const bool last = kind.percent(40);
  const i64 groups = last ? 8 * kind.between(1, 3) : kind.between(2, 5);
  const i64 multiplier = last ? 1 : kind.pick({1, 1, 2});
  const Dims none;
  Layer layer{.dtype = kind.pick({f16, bf16}),
              .spatial = kind.pick({2, 2, 3}),
              .x = {draw.size.length(3), groups},
              .weight = {groups * multiplier, 1},
              .outputs = groups * multiplier,
              .options = {.padding = none, .padding_after = none, .groups = groups}};
  for (int axis = 0; axis < layer.spatial; ++axis) {
    const bool width = axis == layer.spatial - 1;
    const i64 taps = layer.spatial == 3 ? kind.between(6, 7)
                     : width && last    ? kind.between(13, 15)
                                        : kind.between(17, 23);
    const i64 before = kind.pick<i64>({taps / 2, taps / 2, taps - 1, taps / 2 - 2});
    const i64 unit = width && !last ? kind.pick({2, 4, 8}) : 1;
    layer.x.push_back(round_up(2 + draw.size.length(layer.spatial == 3 ? 4 : width && !last ? 70 : 9), unit));
    layer.weight.push_back(taps);
    layer.options.padding.push_back(before);
    layer.options.padding_after->push_back(greater(taps - 1 - before - kind.pick({0, 0, 1}), 0));
  }
  layer.order = layer.weight_order = row_major(layer.spatial + 2);
  if (last) std::rotate(layer.order.begin() + 1, layer.order.begin() + 2, layer.order.end());
  draw.trial.notes += fmt::format("weight {}, padding {};", to_string(layer.weight), to_string(layer.options.padding));
  kind.percent(75) ? forward(draw, layer) : backward(draw, layer);
}

void draw_long_gradient(Draw& draw) {
  Layer layer{.dtype = any_type(draw), .order = {0, 1}, .weight_order = {0, 1}, .outputs = draw_channels(draw, 24)};
  layer.x = {1024 + draw.size.length(2000), draw_channels(draw, 24)};
  layer.weight = {layer.outputs, layer.x[1]};
  backward(draw, layer);
}

void draw_elementwise(Draw& draw) {
  const DType dtype = any_type(draw);
  Dims shape;
  i64 room = 30000;
  for (i64 d = draw.kind.between(0, Dims::max_rank); d > 0; --d) {
    shape.push_back(draw.size.length_or_none(d <= 2 ? lesser(room, 300) : 3));
    room /= greater(shape[-1], 1);
  }
  draw.trial.noise = noise_of_sums(dtype);
  Steps steps(draw, dtype, shape, draw.kind.permutation(shape.size()));
  Tensor x = draw.normal("x", draw.laid_out(dtype, shape, Use::read), 2);
  if (draw.kind.percent(50)) {
    const Tensor dy = steps.operand();
    const PostOp op = steps.any();
    Graph& graph = draw.trial.graph;
    const auto which = draw.kind.pick({&BinaryGradients::x, &BinaryGradients::other});
    x = op.other ? graph.binary_backward(op.op, dy, x, *op.other, op.a.value_or(1)).*which
                 : graph.unary_backward(op.op, dy, x, op.a, op.b);
  } else {
    x = steps.add_node(x);
  }
  steps.finish(x, draw.kind.between(0, 2));
}

}  // namespace fusium::test

// Graphs of many nodes: attention with its projections, a gated MLP and a ResNet bottleneck. Each is built once and run
// by one `execute`. The flags are those of sdpa.cpp; the bottleneck's layouts are channels_first and channels_last.
#include <fusium/fusium.hpp>

#include "common.hpp"

namespace {

using fusium::Device;
using fusium::DType;
using fusium::Layout;
using fusium::Op;
using fusium::Tensor;

/// A graph with one input, and random weights that are constants: they are packed once, and are not bound.
class Network {
 public:
  Network(const fusium::TensorDesc& input, const Device& device) : x(graph.input("x", input)), device_(device) {}

  Tensor weight(const fusium::Dims& shape) {
    const fusium::TensorDesc desc(x.desc().dtype, shape);
    const float bound =
        shape.size() == 1 ? 0.1F : std::sqrt(3.0F * static_cast<float>(shape[0]) / static_cast<float>(desc.elements()));
    ++weights_;
    return graph.constant("weight " + std::to_string(weights_),
                          fusium::Constant(desc, example::random_buffer(device_, desc, weights_, -bound, bound)));
  }

  example::Result run(const Tensor& y, const std::string& engine) {
    graph.output(y);
    const fusium::Plan plan = graph.build(device_, {.engine = engine});
    const fusium::Buffer x_data = example::random_buffer(device_, x.desc(), 0, -1, 1);
    const fusium::Buffer y_data(device_, y.desc().bytes());
    const fusium::Buffer workspace(device_, plan.workspace_size());
    const double microseconds = example::time_calls(plan, [&] { plan.execute({{x, x_data}, {y, y_data}}, workspace); });
    return {example::engines_of(plan), microseconds, example::read(y_data, y.desc())};
  }

  fusium::Graph graph;
  Tensor x;

 private:
  Device device_;
  unsigned weights_ = 0;
};

constexpr std::int64_t kBatch = 2;
constexpr std::int64_t kLength = 64;
constexpr std::int64_t kWidth = 256;

/// Three kernels. The views between them cost nothing, and the residual is added by the last.
example::Result attention_block(DType dtype, Layout, const Device& device, const std::string& engine) {
  constexpr std::int64_t kHeads = 4;
  Network net({dtype, {kBatch, kLength, kWidth}}, device);
  fusium::Graph& g = net.graph;
  const Tensor projection = net.weight({3 * kWidth, kWidth});
  const Tensor qkv = g.linear(net.x, projection, {.bias = net.weight({3 * kWidth})});
  const Tensor heads = g.permute(g.reshape(qkv, {kBatch, kLength, 3 * kHeads, -1}), {0, 2, 1, 3});
  const auto part = [&](int index) { return g.slice(heads, 1, index * kHeads, (index + 1) * kHeads); };
  const Tensor attended = g.sdpa(part(0), part(1), part(2), {.causal = fusium::Causal::top_left}).o;
  const Tensor joined = g.reshape(g.permute(attended, {0, 2, 1, 3}), {kBatch, kLength, kWidth});
  return net.run(g.binary(Op::add, net.x, g.linear(joined, net.weight({kWidth, kWidth}))), engine);
}

/// Three kernels: the activation, the product and the residual all run inside the linear layers.
example::Result gated_mlp(DType dtype, Layout, const Device& device, const std::string& engine) {
  constexpr std::int64_t kHidden = 704;
  Network net({dtype, {kBatch, kLength, kWidth}}, device);
  fusium::Graph& g = net.graph;
  const Tensor up = g.linear(net.x, net.weight({kHidden, kWidth}));
  const Tensor gate = g.unary(Op::silu, g.linear(net.x, net.weight({kHidden, kWidth})));
  const Tensor hidden = g.binary(Op::mul, gate, up);
  return net.run(g.binary(Op::add, g.linear(hidden, net.weight({kWidth, kHidden})), net.x), engine);
}

/// Three kernels, with the post-ops written as lists this time.
example::Result bottleneck(DType dtype, Layout layout, const Device& device, const std::string& engine) {
  Network net({dtype, {kBatch, kWidth, 14, 14}, layout}, device);
  const auto conv = [&](const Tensor& x, std::int64_t channels, std::int64_t taps, std::vector<fusium::PostOp> post) {
    const Tensor weight = net.weight({channels, x.desc().shape[1], taps, taps});
    return net.graph.conv(x, weight, {.bias = net.weight({channels}), .padding = taps / 2, .post = std::move(post)});
  };
  const Tensor narrow = conv(conv(net.x, 64, 1, {Op::relu}), 64, 3, {Op::relu});
  return net.run(conv(narrow, kWidth, 1, {{Op::add, net.x}, Op::relu}), engine);
}

}  // namespace

int main(int argc, char** argv) {
  const example::Choices<Layout> rows{{"contiguous", Layout::contiguous}};
  const example::Choices<Layout> images{{"channels_first", Layout::channels_first},
                                        {"channels_last", Layout::channels_last}};
  return example::run_all({{"Attention with its projections", attention_block, rows},
                           {"Gated MLP", gated_mlp, rows},
                           {"ResNet bottleneck", bottleneck, images}},
                          argc, argv);
}

#include "graph/nodes/elementwise.hpp"

#include <algorithm>
#include <numeric>

#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium::detail {
namespace {

class ElementwiseNode final : public ChainNode {
 public:
  void lower_with(const Tail& tail, std::vector<Call>& calls) const override {
    lower_elementwise(*inputs[0], tail, calls);
  }

  [[nodiscard]] std::optional<std::vector<Link>> links_after(const Value& value) const override {
    if (value.desc.shape != outputs[0]->desc.shape) return std::nullopt;
    if (&value == inputs[0]) return links;
    if (links[0].form != PostForm::value) return std::nullopt;
    // The value is the right operand: it is scaled first, and then the operation is turned round.
    std::vector<Link> turned;
    if (links[0].a != 1) turned.push_back({.op = Op::linear, .a = links[0].a, .b = -0.0});
    turned.push_back({.op = links[0].op, .a = 1, .other = inputs[0], .reversed = true});
    return turned;
  }
};

std::unique_ptr<ElementwiseNode> make_node(std::string name, const Value& x) {
  auto node = std::make_unique<ElementwiseNode>();
  node->name = std::move(name);
  node->inputs = {&x};
  return node;
}

/// Adds the node that runs `links` on x. The first one's operand and x broadcast against each other.
const Value& add_links(GraphState& graph, std::string name, const Value& x, std::span<const Link> links) {
  auto node = make_node(std::move(name), x);
  const Link& link = links.front();
  if (link.op == Op::accumulate) invalid("{}: accumulate is only a post-op of linear and conv", node->name);
  const Value& other = link.other != nullptr ? *link.other : x;
  const std::optional<Dims> shape = broadcast_shapes(x.desc.shape, other.desc.shape);
  if (!shape) invalid("{}: {} and {} do not broadcast", node->name, x.described(), other.described());
  node->set_links(nullptr, 0, links, *shape);
  return graph.add_node(std::move(node),
                        {x.desc.dtype, *shape, dense_strides_like(*shape, (x.desc.shape == *shape ? x : other).desc)});
}

}  // namespace

void lower_elementwise(const Value& x, const Tail& tail, std::vector<Call>& calls) {
  const TensorDesc& y = tail.result->desc;
  if (y.elements() == 0) return;
  TailOperands operands(x, broadcast_to(x.desc, y.shape), tail);

  std::vector<int> order(y.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater<>(), [&](int d) { return y.strides[d]; });
  for (TensorDesc& desc : operands.descs) desc = permuted(desc, order);

  const OuterLoop loop(operands.descs, y.rank(), 5);
  operands.emit(ElementwiseProblem{.x = operands.descs[0], .y = operands.descs[1], .post = operands.chain()}, loop, {},
                calls);
}

const Value& add_elementwise(GraphState& graph, const Value& x, const Link& link) {
  return add_links(graph, graph.node_name(to_string(link.op)), x, {&link, 1});
}

const Value& add_elementwise_gradient(GraphState& graph, const Value& dy, const Value& x, Link link, PostForm slope) {
  link.form = slope;
  std::vector links{link, Link{.op = Op::mul, .a = 1, .other = &dy, .form = PostForm::chain_rule}};
  if (slope == PostForm::right_slope && link.a != 1) links.push_back({.op = Op::linear, .a = link.a});
  return add_links(graph, graph.node_name(fmt::format("{}_backward", to_string(link.op))), x, links);
}

const Value& add_copy(GraphState& graph, const Value& x) {
  return graph.add_node(make_node(graph.node_name("copy"), x), {x.desc.dtype, x.desc.shape});
}

}  // namespace fusium::detail

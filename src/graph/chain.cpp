#include "graph/chain.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium::detail {
namespace {

bool takes_operand(Op op) { return op >= Op::add && op != Op::accumulate; }

}  // namespace

Link make_link(std::string_view node, const PostOp& post, const Value* other) {
  const OpInfo& info = info_of(post.op);
  if (takes_operand(post.op) != (other != nullptr)) {
    invalid("{}: {} is given {} tensor; expected {}", node, info.name, other != nullptr ? "a" : "no",
            other != nullptr ? "none" : "one");
  }
  if (const int given = post.b ? 2 : post.a ? 1 : 0; given > info.parameters) {
    invalid("{}: {} is given {} parameter(s); expected at most {}", node, info.name, given, info.parameters);
  }
  const Link link{.op = post.op, .a = post.a.value_or(info.a), .b = post.b.value_or(info.b), .other = other};
  if (std::isnan(link.a) || std::isnan(link.b))
    invalid("{}: a parameter of {} is NaN; expected a number", node, info.name);
  if (link.op == Op::hardtanh && link.a > link.b) {
    invalid("{}: hardtanh's lower bound is {}; expected at most its upper bound, {}", node, link.a, link.b);
  }
  if (link.op == Op::softplus && link.a == 0) invalid("{}: softplus divides by its parameter, which is 0", node);
  return link;
}

void check_same_precision(std::string_view node, const Value& value, const Value& first) {
  if ((value.desc.dtype == DType::f64) == (first.desc.dtype == DType::f64)) return;
  invalid("{}: '{}' is {} and '{}' is {}; expected f64 throughout or nowhere", node, value.name,
          to_string(value.desc.dtype), first.name, to_string(first.desc.dtype));
}

void ChainNode::set_links(const Value* bias, int channel_axis, std::span<const Link> post, const Dims& result_shape) {
  if (std::ssize(post) > kMaxPostOps)
    fail(ErrorCode::unsupported, "{}: there are {} post-ops; the limit is {}", name, post.size(), kMaxPostOps);
  if (bias != nullptr) {
    if (bias->desc.shape != Dims{result_shape[channel_axis]}) {
      invalid("{}: the bias is {}; expected ({}), a value for each output channel", name, bias->described(),
              result_shape[channel_axis]);
    }
    links.push_back({.op = Op::add, .a = 1, .other = bias, .bias_axis = channel_axis});
  }
  for (const Link& link : post) {
    if (link.other != nullptr && broadcast_shapes(link.other->desc.shape, result_shape) != result_shape) {
      invalid("{}: the operand of {}, {}, does not broadcast to the result's shape {}", name, to_string(link.op),
              link.other->described(), to_string(result_shape));
    }
    if (link.op != Op::accumulate || link.a != 0) links.push_back(link);
  }
  for (const Link& link : links) {
    if (link.other == nullptr) continue;
    check_same_precision(name, *link.other, *inputs[0]);
    inputs.push_back(link.other);
  }
}

TailOperands::TailOperands(const Value& first, const TensorDesc& first_desc, const Tail& tail) : tail_(tail) {
  const Value& result = *tail.result;
  check_same_precision(tail.name, result, first);
  descs = {first_desc, broadcast_to(result.desc, result.desc.shape)};
  places_ = {first.locate(), result.locate()};
  for (const Link& link : tail.links) {
    if (link.op == Op::accumulate && result.role != Role::output) {
      invalid("{}: accumulate adds to what an output holds, but '{}' is not marked as one", tail.name, result.name);
    }
    const Value* other = link.op == Op::accumulate ? &result : link.other;
    TensorDesc desc = other != nullptr ? other->desc : TensorDesc();
    for (int axis = link.bias_axis; axis < -1; ++axis) {
      desc.shape.push_back(1);
      desc.strides.push_back(0);
    }
    descs.push_back(broadcast_to(desc, result.desc.shape));
    places_.push_back(other != nullptr ? other->locate() : OperandRef());
  }
}

PostChain TailOperands::chain() const {
  PostChain chain;
  chain.reserve(tail_.links.size());
  for (const Link& link : tail_.links) {
    const bool accumulates = link.op == Op::accumulate;
    chain.push_back({.kind = accumulates ? PostKind::add : static_cast<PostKind>(link.op),
                     .a = link.a,
                     .b = link.b,
                     .reversed = link.reversed,
                     .other = descs[2 + chain.size()],
                     .form = link.form});
  }
  return chain;
}

void TailOperands::emit(const Problem& problem, const OuterLoop& loop, std::span<const OperandRef> extra,
                        std::vector<Call>& calls) const {
  for (i64 index = 0; index < loop.count(); ++index) {
    std::vector<OperandRef> operands = places_;
    for (std::size_t i = 0; i < operands.size(); ++i) operands[i].offset += loop.byte_offset(i, index);
    operands.insert(operands.begin() + 2, extra.begin(), extra.end());
    calls.push_back({.node = tail_.name, .problem = problem, .operands = std::move(operands)});
  }
}

}  // namespace fusium::detail

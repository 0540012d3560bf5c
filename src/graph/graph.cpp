#include <algorithm>
#include <fusium/graph.hpp>

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/build.hpp"
#include "graph/nodes/elementwise.hpp"
#include "graph/nodes/merge.hpp"
#include "graph/nodes/quantize.hpp"
#include "graph/nodes/sdpa.hpp"
#include "graph/nodes/store.hpp"
#include "graph/nodes/view.hpp"
#include "graph/nodes/weighted.hpp"
#include "graph/nodes/weighted_backward.hpp"
#include "graph/state.hpp"

namespace fusium {

using detail::Role;
using detail::Value;

Value& detail::GraphState::add_value(std::string name, const TensorDesc& desc, Role role) {
  validate_desc(name, desc);
  return *values.emplace_back(std::make_shared<Value>(
      Value{.name = std::move(name), .desc = desc, .role = role, .index = static_cast<int>(values.size())}));
}

Value& detail::GraphState::add_node(std::unique_ptr<Node> node, const TensorDesc& result) {
  Value& value = add_value(node->name, result);
  node->outputs = {&value};
  nodes.push_back(std::move(node));
  return value;
}

std::string detail::GraphState::node_name(std::string_view kind, const std::string& given) const {
  if (!given.empty()) return given;
  return nodes.empty() ? std::string(kind) : fmt::format("{}_{}", kind, nodes.size());
}

const detail::GraphState& detail::state_of(const Graph& graph) { return *graph.state_; }

Value& Tensor::value() const {
  if (!value_) invalid("a tensor is default-constructed; expected one made by a graph");
  return *value_;
}

const std::string& Tensor::name() const { return value().name; }
const TensorDesc& Tensor::desc() const { return value().desc; }

Graph::Graph() : state_(std::make_unique<detail::GraphState>()) { state_->values.reserve(8); }
Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

Value& Graph::own(const Tensor& tensor) const {
  Value& value = tensor.value();
  if (value.index >= std::ssize(state_->values) || state_->values[value.index] != tensor.value_) {
    invalid("'{}' belongs to another graph", value.name);
  }
  return value;
}

Value& Graph::floating(const Tensor& tensor) const {
  Value& value = own(tensor);
  if (!is_floating(value.desc.dtype))
    invalid("'{}' is {}; expected f16, bf16, f32 or f64", value.name, to_string(value.desc.dtype));
  return value;
}

const Value* Graph::own_if_given(const std::optional<Tensor>& tensor) const { return tensor ? &own(*tensor) : nullptr; }

detail::KvValues Graph::own_kv(const Tensor& data, const std::optional<Quantization>& quantization) const {
  if (!quantization) return {.data = &own(data)};
  return {
      .data = &own(data), .scales = &own(quantization->scales), .zero_points = own_if_given(quantization->zero_points)};
}

Tensor Graph::handle(const Value& value) const { return Tensor(state_->values[value.index]); }

Tensor Graph::input(std::string name, const TensorDesc& desc) {
  return handle(state_->add_value(std::move(name), desc, Role::input));
}

Tensor Graph::constant(std::string name, const Constant& constant) {
  Value& value = state_->add_value(std::move(name), constant.desc(), Role::constant);
  value.constant = constant.store_;
  return handle(value);
}

detail::SdpaValues Graph::own_sdpa(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const SdpaOptions& options) const {
  using enum SdpaProblem::Operand;
  detail::SdpaValues values{};
  const auto take = [&](int operand, const std::optional<Tensor>& tensor) { values[operand] = own_if_given(tensor); };
  const auto take_kv = [&](int first, const detail::KvValues& kv) {
    std::ranges::copy(std::array{kv.data, kv.scales, kv.zero_points}, &values[first]);
  };
  values[kQ] = &own(q);
  take_kv(kK, own_kv(k, options.k_quantization));
  take_kv(kV, own_kv(v, options.v_quantization));
  take(kMask, options.mask);
  take(kScale, options.scale_tensor);
  take(kSlopes, options.alibi);
  take(kSinks, options.sinks);
  take(kQExtents, options.q_offsets ? options.q_offsets : options.q_lengths);
  take(kKvExtents, options.kv_offsets ? options.kv_offsets : options.kv_lengths);
  take(kPageTable, options.page_table);
  take(kSeed, options.seed_tensor);
  return values;
}

SdpaResult Graph::sdpa(const Tensor& q, const Tensor& k, const Tensor& v, const SdpaOptions& options) {
  using enum SdpaProblem::Operand;
  const detail::SdpaValues values = detail::add_sdpa(*state_, own_sdpa(q, k, v, options), options);
  return {.o = handle(*values[kO]), .lse = handle(*values[kLse]), .lse_rest = handle(*values[kLseRest])};
}

SdpaGradients Graph::sdpa_backward(const Tensor& q, const Tensor& k, const Tensor& v, const SdpaResult& forward,
                                   const Tensor& d_o, const SdpaOptions& options, const std::optional<Tensor>& d_lse) {
  using enum SdpaBackwardProblem::Operand;
  detail::SdpaValues values = own_sdpa(q, k, v, options);
  values[SdpaProblem::kO] = &own(forward.o);
  values[SdpaProblem::kLse] = &own(forward.lse);
  values[SdpaProblem::kLseRest] = forward.lse_rest.value_ ? &own(forward.lse_rest) : nullptr;
  values[kDO] = &own(d_o);
  values[kDLse] = own_if_given(d_lse);
  values = detail::add_sdpa_backward(*state_, values, options);
  const auto if_any = [&](const Value* value) {
    return value != nullptr ? std::optional(handle(*value)) : std::nullopt;
  };
  return {.dq = handle(*values[kDQ]),
          .dk = handle(*values[kDK]),
          .dv = handle(*values[kDV]),
          .d_mask = if_any(values[kDMask]),
          .d_sinks = if_any(values[kDSinks])};
}

SdpaResult Graph::merge(const std::vector<SdpaResult>& parts, const std::string& name) {
  std::vector<detail::Attended> values;
  values.reserve(parts.size());
  for (const SdpaResult& part : parts) values.push_back({.o = &own(part.o), .lse = &own(part.lse)});
  const auto [o, lse] = detail::add_merge(*state_, name, values);
  return {.o = handle(*o), .lse = handle(*lse)};
}

void Graph::store(const Tensor& cache, const Tensor& tokens, const Tensor& positions, const StoreOptions& options) {
  detail::add_store(*state_, options.name,
                    {.tokens = &own(tokens),
                     .positions = &own(positions),
                     .page_table = own_if_given(options.page_table),
                     .cache = own_kv(cache, options.quantization)});
}

Quantized Graph::quantize(const Tensor& x, DType dtype, const QuantizeOptions& options) {
  const detail::KvValues kv = detail::add_quantize(*state_, own(x), dtype, options);
  Quantized result{.data = handle(*kv.data), .quantization = {.scales = handle(*kv.scales)}};
  if (kv.zero_points != nullptr) result.quantization.zero_points = handle(*kv.zero_points);
  return result;
}

detail::Link Graph::link(std::string_view node, const PostOp& post) const {
  return detail::make_link(node, post, post.other ? &floating(*post.other) : nullptr);
}

detail::WeightedInputs Graph::weighted(std::string_view node, const Tensor& x, const Tensor& weight,
                                       const std::optional<Tensor>& bias, const std::vector<PostOp>& post) const {
  detail::WeightedInputs inputs{
      .x = floating(x), .weight = floating(weight), .bias = bias ? &floating(*bias) : nullptr, .post = {}};
  for (const PostOp& op : post) inputs.post.push_back(link(node, op));
  return inputs;
}

Tensor Graph::linear(const Tensor& x, const Tensor& weight, const LinearOptions& options) {
  const std::string name = state_->node_name("linear", options.name);
  return handle(detail::add_linear(*state_, name, weighted(name, x, weight, options.bias, options.post), options.tf32));
}

Tensor Graph::conv(const Tensor& x, const Tensor& weight, const ConvOptions& options) {
  const std::string name = state_->node_name("conv", options.name);
  return handle(detail::add_conv(*state_, name, weighted(name, x, weight, options.bias, options.post), options));
}

Tensor Graph::unary(Op op, const Tensor& x, std::optional<double> a, std::optional<double> b) {
  return handle(detail::add_elementwise(*state_, floating(x), link("unary", {op, a, b})));
}

Tensor Graph::binary(Op op, const Tensor& x, const Tensor& other, double alpha) {
  return handle(detail::add_elementwise(*state_, floating(x), link("binary", {op, other, alpha})));
}

WeightedGradients Graph::linear_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                         const LinearOptions& options) {
  const std::string name = state_->node_name("linear_backward", options.name);
  const auto [dx, dweight, dbias] = detail::add_linear_backward(
      *state_, name, floating(dy), weighted(name, x, weight, options.bias, options.post), options.tf32);
  return {.x = handle(*dx), .weight = handle(*dweight), .bias = handle(*dbias)};
}

WeightedGradients Graph::conv_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                       const ConvOptions& options) {
  const std::string name = state_->node_name("conv_backward", options.name);
  const auto [dx, dweight, dbias] = detail::add_conv_backward(
      *state_, name, floating(dy), weighted(name, x, weight, options.bias, options.post), options);
  return {.x = handle(*dx), .weight = handle(*dweight), .bias = handle(*dbias)};
}

Tensor Graph::unary_backward(Op op, const Tensor& dy, const Tensor& x, std::optional<double> a,
                             std::optional<double> b) {
  return handle(detail::add_elementwise_gradient(*state_, floating(dy), floating(x), link("unary_backward", {op, a, b}),
                                                 PostForm::slope));
}

BinaryGradients Graph::binary_backward(Op op, const Tensor& dy, const Tensor& x, const Tensor& other, double alpha) {
  const auto gradient = [&](PostForm slope) {
    return handle(detail::add_elementwise_gradient(*state_, floating(dy), floating(x),
                                                   link("binary_backward", {op, other, alpha}), slope));
  };
  return {.x = gradient(PostForm::slope), .other = gradient(PostForm::right_slope)};
}

Tensor Graph::reshape(const Tensor& x, const Dims& shape) {
  return handle(detail::add_reshape(*state_, own(x), shape));
}
Tensor Graph::permute(const Tensor& x, const Dims& order) {
  return handle(detail::add_permute(*state_, own(x), order));
}

Tensor Graph::slice(const Tensor& x, int dimension, i64 begin, i64 end, i64 step) {
  return handle(detail::add_slice(*state_, own(x), dimension, begin, end, step));
}

void Graph::output(const Tensor& tensor) {
  TensorDesc desc = tensor.desc();
  if (own(tensor).locate().value != &own(tensor))
    desc = {desc.dtype, desc.shape};  // A view is copied out contiguously.
  output(tensor, desc);
}

void Graph::output(const Tensor& tensor, const TensorDesc& desc) {
  Value& value = own(tensor);
  if (value.role == Role::input || value.role == Role::constant)
    invalid("'{}' is an input; expected the result of a node as an output", value.name);
  if (value.stored_into) invalid("'{}' is stored into; expected a view taken after the store as an output", value.name);
  validate_desc(value.name, desc);
  if (desc.shape != value.desc.shape) {
    invalid("output '{}' is given shape {}; expected {}", value.name, to_string(desc.shape),
            to_string(value.desc.shape));
  }
  if (overlaps_itself(desc)) {
    invalid("output '{}' with shape {} and strides {} overlaps itself", value.name, to_string(desc.shape),
            to_string(desc.strides));
  }
  if (value.fixed_layout && desc != value.desc) {
    invalid("output '{}' is given a description of its own after a view was taken of it; mark it as an output first",
            value.name);
  }
  if (value.viewed.value != nullptr && !is_floating(value.desc.dtype)) {
    invalid("output '{}' is a view, which is copied out, and is {}; expected f16, bf16, f32 or f64", value.name,
            to_string(value.desc.dtype));
  }
  if (!is_floating(desc.dtype) && desc.dtype != value.desc.dtype)
    invalid("output '{}' has type {}; expected f16, bf16, f32 or f64", value.name, to_string(desc.dtype));
  if (desc.dtype != value.desc.dtype) {
    const auto reads = [&](const auto& node) { return std::ranges::count(node->inputs, &value) > 0; };
    if (value.fixed_type || std::ranges::any_of(state_->nodes, reads)) {
      invalid("output '{}' is given type {}; expected {}, since {}", value.name, to_string(desc.dtype),
              to_string(value.desc.dtype), value.fixed_type ? "it has no other" : "a node already reads it as that");
    }
  }
  value.desc = desc;
  value.role = Role::output;
}

std::vector<EngineAnswer> Graph::explain(const Device& device, const BuildOptions& options) const {
  return detail::explain(*state_, device, options);
}

Plan Graph::build(const Device& device, const BuildOptions& options) const {
  return Plan(detail::build(*state_, device, options));
}

}  // namespace fusium

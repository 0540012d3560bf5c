#include <algorithm>
#include <fusium/graph.hpp>

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/build.hpp"
#include "graph/nodes/sdpa.hpp"
#include "graph/state.hpp"

namespace fusium {

using detail::Role;
using detail::Value;

Value& detail::GraphState::add_value(std::string name, const TensorDesc& desc, Role role) {
  validate_desc(name, desc);
  return *values.emplace_back(std::make_shared<Value>(
      Value{.name = std::move(name), .desc = desc, .role = role, .index = static_cast<int>(values.size())}));
}

std::string detail::GraphState::node_name(std::string_view kind, const std::string& given) const {
  if (!given.empty()) return given;
  return nodes.empty() ? std::string(kind) : fmt::format("{}_{}", kind, nodes.size());
}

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

Tensor Graph::handle(const Value& value) const { return Tensor(state_->values[value.index]); }

Tensor Graph::input(std::string name, const TensorDesc& desc) {
  return handle(state_->add_value(std::move(name), desc, Role::input));
}

SdpaResult Graph::sdpa(const Tensor& q, const Tensor& k, const Tensor& v, const SdpaOptions& options) {
  const detail::Node& node = detail::add_sdpa(*state_, own(q), own(k), own(v), options);
  return {.o = handle(*node.outputs[0]), .lse = handle(*node.outputs[1])};
}

void Graph::output(const Tensor& tensor) { output(tensor, tensor.desc()); }

void Graph::output(const Tensor& tensor, const TensorDesc& desc) {
  Value& value = own(tensor);
  if (value.role == Role::input) invalid("'{}' is an input; expected the result of a node as an output", value.name);
  validate_desc(value.name, desc);
  if (desc.shape != value.desc.shape) {
    invalid("output '{}' is given shape {}; expected {}", value.name, to_string(desc.shape),
            to_string(value.desc.shape));
  }
  if (overlaps_itself(desc)) {
    invalid("output '{}' with shape {} and strides {} overlaps itself", value.name, to_string(desc.shape),
            to_string(desc.strides));
  }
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

// What a Graph holds: values, and the nodes between them.
#pragma once

#include <fusium/tensor.hpp>
#include <memory>
#include <string>
#include <vector>

#include "core/engine.hpp"

namespace fusium::detail {

enum class Role : u8 { input, constant, intermediate, output };

struct Value;

/// An address: `offset` bytes into a value's memory. No value stands for an absent operand.
struct OperandRef {
  const Value* value = nullptr;
  i64 offset = 0;

  friend bool operator==(const OperandRef&, const OperandRef&) = default;
};

struct Value {
  std::string name;
  TensorDesc desc;
  Role role = Role::intermediate;
  int index = 0;              ///< Its place in GraphState::values.
  bool fixed_type = false;    ///< Whether Graph::output must leave its type alone.
  bool fixed_layout = false;  ///< The same for its strides and alignment, on which a view relies.
  bool stored_into = false;   ///< Whether a node writes in place into this input, or through this view.
  OperandRef viewed{};        ///< For a view, the memory that it shows.
  std::shared_ptr<ConstantStore> constant{};

  /// Where its elements are. A view has memory of its own only if it is an output.
  [[nodiscard]] OperandRef locate(i64 offset = 0) const {
    if (viewed.value == nullptr || role == Role::output) return {.value = this, .offset = offset};
    return {.value = viewed.value, .offset = viewed.offset + offset};
  }

  /// Its name and shape, for errors.
  [[nodiscard]] std::string described() const { return "'" + name + "' " + to_string(desc.shape); }
};

/// One problem for one engine to run.
struct Call {
  std::string node;
  Problem problem;
  std::vector<OperandRef> operands;
};

/// By index, whether a value is an output or something that one depends on.
using Needed = std::vector<bool>;

class Node {
 public:
  virtual ~Node() = default;
  /// Appends the calls that compute the needed outputs; none if they are all empty.
  virtual void lower(const Needed& needed, std::vector<Call>& calls) const = 0;

  std::string name;
  std::vector<const Value*> inputs;
  std::vector<const Value*> outputs;
  bool in_place = false;  ///< Whether it writes into inputs, so that it always runs and no node may move past it.
};

struct GraphState {
  /// Validates the description, and adds a value that has it.
  Value& add_value(std::string name, const TensorDesc& desc, Role role = Role::intermediate);
  /// Adds a node that has one output, which is named after it.
  Value& add_node(std::unique_ptr<Node> node, const TensorDesc& result);
  /// `given`, or else a name made from the kind of node and its place.
  [[nodiscard]] std::string node_name(std::string_view kind, const std::string& given = {}) const;

  std::vector<std::shared_ptr<Value>> values;
  std::vector<std::unique_ptr<Node>> nodes;  ///< In the order of their making, so each follows those it reads.
};

}  // namespace fusium::detail

// Nodes that end in a chain of elementwise steps, into which those that follow them can be fused.
#pragma once

#include <fusium/options.hpp>
#include <span>

#include "graph/outer_loop.hpp"
#include "graph/state.hpp"

namespace fusium::detail {

struct Link {
  Op op;
  double a = 0;
  double b = 0;
  const Value* other = nullptr;
  bool reversed = false;
  int bias_axis = 0;  ///< If negative, `other` is a vector that runs along this dimension of the result.
  PostForm form = PostForm::value;
};

/// Checks that an operation has the operand and the parameters that it takes, and fills in their defaults.
Link make_link(std::string_view node, const PostOp& post, const Value* other);

/// f64 mixes with nothing else.
void check_same_precision(std::string_view node, const Value& value, const Value& first);

/// A chain and where its result goes.
struct Tail {
  std::string name;
  std::vector<Link> links;
  const Value* result = nullptr;
};

class ChainNode : public Node {
 public:
  [[nodiscard]] Tail tail() const { return {.name = name, .links = links, .result = outputs[0]}; }

  void lower(const Needed&, std::vector<Call>& calls) const final { lower_with(tail(), calls); }
  /// Lowers the node with a tail that begins with its own.
  virtual void lower_with(const Tail& tail, std::vector<Call>& calls) const = 0;
  /// If the node can be fused into the producer of `value`, its links as seen from there.
  [[nodiscard]] virtual std::optional<std::vector<Link>> links_after(const Value&) const { return std::nullopt; }

  /// Adds a bias, if there is one, and post-ops, and checks them against the result.
  void set_links(const Value* bias, int channel_axis, std::span<const Link> post, const Dims& result_shape);

  std::vector<Link> links;
};

/// The tensors that a tail walks through side by side: a first one, the result, and each link's operand. Those that are
/// not there are broadcast scalars, so that whatever is done to the dimensions can be done to all.
class TailOperands {
 public:
  TailOperands(const Value& first, const TensorDesc& first_desc, const Tail& tail);

  std::vector<TensorDesc> descs;

  [[nodiscard]] PostChain chain() const;
  /// Appends a call for each turn of the loop, which was made from `descs`. `extra` operands come after the result.
  void emit(const Problem& problem, const OuterLoop& loop, std::span<const OperandRef> extra,
            std::vector<Call>& calls) const;

 private:
  const Tail& tail_;
  std::vector<OperandRef> places_;
};

}  // namespace fusium::detail

#include "graph/lower.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "core/fail.hpp"
#include "graph/chain.hpp"

namespace fusium::detail {
namespace {

/// Places are indices into the graph's nodes.
constexpr int kNowhere = std::numeric_limits<int>::max();

/// What the outputs depend on, and who reads it.
class Uses {
 public:
  explicit Uses(const GraphState& graph) : needed(graph.values.size()), graph_(graph), of_(graph.values.size()) {
    for (const auto& value : graph.values) needed[value->index] = value->role == Role::output;
    if (std::ranges::none_of(graph.nodes, [&](const auto& node) { return needs(*node); }))
      invalid("the graph has no output; mark one with output()");
    int stores = 0;
    for (int place = static_cast<int>(graph.nodes.size()) - 1; place >= 0; --place) {
      const Node& node = *graph.nodes[place];
      if (!needs(node)) continue;
      stores += node.in_place ? 1 : 0;
      for (const Value* output : node.outputs) of_[output->index].stores_after = stores;
      for (const Value* input : node.inputs) {
        needed[input->index] = true;
        Use& use = of_[input->index];
        use.second_read = std::exchange(use.first_read, place);
      }
    }
  }

  [[nodiscard]] bool needs(const Node& node) const {
    return node.in_place || std::ranges::any_of(node.outputs, [&](const Value* value) { return needed[value->index]; });
  }

  /// The node that first reads `value`, if it can continue the chain that makes it, and no store lies between them that
  /// could change what it is computed from.
  [[nodiscard]] const ChainNode* successor(const Value& value) const {
    const Use& use = of_[value.index];
    if (use.first_read == kNowhere) return nullptr;
    const auto* next = dynamic_cast<const ChainNode*>(graph_.nodes[use.first_read].get());
    return next != nullptr && of_[next->outputs[0]->index].stores_after == use.stores_after && next->links_after(value)
               ? next
               : nullptr;
  }

  [[nodiscard]] int second_read(const Value& value) const { return of_[value.index].second_read; }

  /// Whether more than its first reader needs the value.
  [[nodiscard]] bool is_shared(const Value& value) const {
    return value.role != Role::intermediate || second_read(value) != kNowhere;
  }

  /// Whether the kernel that makes a shared value should keep it and go on with its successor. That must not cost a
  /// fusion that saves a whole tensor: of the successor with its other operand, or with the nodes that follow it.
  [[nodiscard]] bool is_worth_keeping(const Value& value, int deadline) const {
    const ChainNode* next = successor(value);
    if (!std::ranges::all_of(next->inputs,
                             [&](const Value* input) { return is_shared(*input) || successor(*input) == nullptr; }))
      return false;
    const Value* last = &value;
    for (; !is_shared(*next->outputs[0]) && successor(*next->outputs[0]) != nullptr; next = successor(*last))
      last = next->outputs[0];
    return of_[last->index].first_read < deadline;
  }

  Needed needed;

 private:
  struct Use {
    int first_read = kNowhere;
    int second_read = kNowhere;
    int stores_after = 0;  ///< How many follow the value's node.
  };

  const GraphState& graph_;
  std::vector<Use> of_;
};

/// A node and those fused into it so far. It runs in the place of the last, by when all its operands exist.
struct Fused {
  const ChainNode* head;
  Tail tail;
  int deadline = kNowhere;  ///< The first place where a value that it keeps is read from memory.
};

/// Extends the tail by its result's successor, if that is possible.
bool absorb(Fused& fused, const ChainNode& next, const Uses& uses) {
  Tail& tail = fused.tail;
  const Value& value = *tail.result;
  std::vector<Link> links = next.links_after(value).value_or(std::vector<Link>());
  const int deadline = lesser(fused.deadline, uses.second_read(value));
  if (uses.is_shared(value)) {
    if (!uses.is_worth_keeping(value, deadline)) return false;
    links.insert(links.begin(), {.op = Op::linear, .other = &value, .form = PostForm::kept});
  }
  if (std::ssize(tail.links) + std::ssize(links) > kMaxPostOps + 1) return false;
  if (std::ranges::count(tail.links, Op::accumulate, &Link::op) > 0) return false;
  tail.name += " + " + next.name;
  tail.links.insert(tail.links.end(), links.begin(), links.end());
  tail.result = next.outputs[0];
  fused.deadline = deadline;
  return true;
}

}  // namespace

std::vector<Call> lower(const GraphState& graph) {
  const Uses uses(graph);
  std::vector<Call> calls;
  std::map<const Node*, Fused> waiting;  // By the node that they end in.
  for (const auto& node : graph.nodes) {
    if (!uses.needs(*node)) continue;
    const auto* chain_node = dynamic_cast<const ChainNode*>(node.get());
    if (chain_node == nullptr) {
      node->lower(uses.needed, calls);
      continue;
    }
    const auto entry = waiting.extract(chain_node);
    Fused fused = entry ? std::move(entry.mapped()) : Fused{.head = chain_node, .tail = chain_node->tail()};
    const ChainNode* next = uses.successor(*fused.tail.result);
    if (next != nullptr && !waiting.contains(next) && absorb(fused, *next, uses)) {
      waiting.emplace(next, std::move(fused));
    } else {
      fused.head->lower_with(fused.tail, calls);
    }
  }
  return calls;
}

}  // namespace fusium::detail

#include "graph/lower.hpp"

#include <algorithm>
#include <map>

#include "core/fail.hpp"
#include "graph/chain.hpp"

namespace fusium::detail {
namespace {

/// What the outputs depend on, and who reads it.
struct Uses {
  explicit Uses(const GraphState& graph)
      : needed(graph.values.size()),
        reads(graph.values.size()),
        reader(graph.values.size()),
        stores_after(graph.values.size()) {
    for (const auto& value : graph.values) needed[value->index] = value->role == Role::output;
    if (std::ranges::none_of(graph.nodes, [&](const auto& node) { return needs(*node); }))
      invalid("the graph has no output; mark one with output()");
    int stores = 0;
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      if (!needs(**node)) continue;
      stores += (*node)->in_place ? 1 : 0;
      for (const Value* output : (*node)->outputs) stores_after[output->index] = stores;
      for (const Value* input : (*node)->inputs) {
        needed[input->index] = true;
        ++reads[input->index];
        reader[input->index] = node->get();
      }
    }
  }

  [[nodiscard]] bool needs(const Node& node) const {
    return node.in_place || std::ranges::any_of(node.outputs, [&](const Value* value) { return needed[value->index]; });
  }

  /// The node that alone reads `value`, if nothing else needs it in memory, and no store lies between them that could
  /// change what it is computed from.
  [[nodiscard]] const ChainNode* sole_reader(const Value& value) const {
    if (value.role == Role::output || reads[value.index] != 1) return nullptr;
    const auto* next = dynamic_cast<const ChainNode*>(reader[value.index]);
    return next != nullptr && stores_after[next->outputs[0]->index] == stores_after[value.index] ? next : nullptr;
  }

  Needed needed;
  std::vector<int> reads;
  std::vector<const Node*> reader;
  std::vector<int> stores_after;  ///< How many follow a value's node.
};

/// A node and those fused into it so far. It runs in the place of the last, by when all its operands exist.
struct Fused {
  const ChainNode* head;
  Tail tail;
};

/// Extends the tail by `next` if that is possible.
bool absorb(Tail& tail, const ChainNode& next) {
  const std::optional<std::vector<Link>> links = next.links_after(*tail.result);
  if (!links || std::ssize(tail.links) + std::ssize(*links) > kMaxPostOps + 1) return false;
  if (std::ranges::count(tail.links, Op::accumulate, &Link::op) > 0) return false;
  tail.name += " + " + next.name;
  tail.links.insert(tail.links.end(), links->begin(), links->end());
  tail.result = next.outputs[0];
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
    const ChainNode* next = uses.sole_reader(*fused.tail.result);
    if (next != nullptr && !waiting.contains(next) && absorb(fused.tail, *next)) {
      waiting.emplace(next, std::move(fused));
    } else {
      fused.head->lower_with(fused.tail, calls);
    }
  }
  return calls;
}

}  // namespace fusium::detail

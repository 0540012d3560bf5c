#include "graph/nodes/merge.hpp"

#include <algorithm>
#include <numeric>

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/nodes/kv_cache.hpp"
#include "graph/outer_loop.hpp"

namespace fusium::detail {
namespace {

/// Its inputs are each part's output and LSE in turn.
class MergeNode final : public Node {
 public:
  void lower(const Needed& needed, std::vector<Call>& calls) const override {
    const bool has_lse = needed[outputs[1]->index];
    if (outputs[has_lse ? 1 : 0]->desc.elements() == 0) return;
    std::vector<const Value*> values{outputs[0], has_lse ? outputs[1] : nullptr};
    values.insert(values.end(), inputs.begin(), inputs.end());

    // Rows are taken in the order in which the result has them in memory.
    const TensorDesc& result = outputs[0]->desc;
    const int leading = result.rank() - 1;
    std::vector<int> order(result.rank());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end() - 1, [&](int a, int b) { return result.strides[a] > result.strides[b]; });
    std::vector<TensorDesc> descs;
    for (const Value* value : values) {
      const bool is_lse = descs.size() % 2 == 1;
      order.back() = is_lse ? -1 : leading;
      const TensorDesc desc = value != nullptr ? value->desc : TensorDesc();
      descs.push_back(permuted(broadcast_to(desc, outputs[is_lse ? 1 : 0]->desc.shape), order));
    }
    const OuterLoop loop(descs, leading, 3);

    const auto part = [&](std::size_t i) {
      return MergeProblem::Part{head_layout(descs[i]), head_layout(descs[i + 1])};
    };
    const Dims& shape = descs[0].shape;
    MergeProblem problem{.dtype = inputs[0]->desc.dtype,
                         .out_dtype = result.dtype,
                         .batch = shape[0],
                         .heads = shape[1],
                         .rows = shape[2],
                         .columns = shape[3],
                         .result = part(0),
                         .has_lse = has_lse};
    for (std::size_t i = MergeProblem::kFirstPart; i < descs.size(); i += 2) problem.parts.push_back(part(i));
    loop.emit(name, problem, values, calls);
  }
};

void check_parts(std::string_view node, std::span<const Attended> parts) {
  if (parts.empty()) invalid("{}: there are no parts; expected at least one", node);
  const Value& first = *parts[0].o;
  check_type(node, "a part", first, {DType::f16, DType::bf16, DType::f32, DType::f64});
  if (first.desc.rank() == 0) invalid("{}: {} has no dimensions; expected (..., head size)", node, first.described());
  if (first.desc.shape[-1] > SdpaProblem::kMaxHeadSize) {
    fail(ErrorCode::unsupported, "{}: '{}' has head size {}; the limit is {}", node, first.name, first.desc.shape[-1],
         SdpaProblem::kMaxHeadSize);
  }
  const Dims rows = subrange(first.desc.shape, 0, first.desc.rank() - 1);
  for (const auto& [o, lse] : parts) {
    if (o->desc.dtype != first.desc.dtype || o->desc.shape != first.desc.shape) {
      invalid("{}: {} is {}; expected the shape and type of {}, which is {}", node, o->described(),
              to_string(o->desc.dtype), first.described(), to_string(first.desc.dtype));
    }
    if (lse->desc.dtype != DType::f32 || lse->desc.shape != rows) {
      invalid("{}: {} is {}; expected {} in f32, an LSE for each row of '{}'", node, lse->described(),
              to_string(lse->desc.dtype), to_string(rows), o->name);
    }
  }
}

/// More parts than a problem holds are first merged in runs, into a type that adds no rounding to speak of.
Attended add_tree(GraphState& graph, const std::string& name, std::span<const Attended> parts, DType dtype) {
  constexpr std::size_t kMost = MergeProblem::kMaxParts;
  if (parts.size() > kMost) {
    std::vector<Attended> merged;
    for (std::size_t first = 0; first < parts.size(); first += kMost) {
      merged.push_back(add_tree(graph, name, parts.subspan(first, lesser(kMost, parts.size() - first)),
                                dtype == DType::f64 ? dtype : DType::f32));
    }
    return add_tree(graph, name, merged, dtype);
  }
  auto node = std::make_unique<MergeNode>();
  node->name = name;
  for (const auto& [o, lse] : parts) node->inputs.insert(node->inputs.end(), {o, lse});
  const TensorDesc& model = parts[0].o->desc;
  const Value& o = graph.add_value(name + ".o", {dtype, model.shape, dense_strides_like(model.shape, model)});
  Value& lse = graph.add_value(name + ".lse", {DType::f32, parts[0].lse->desc.shape});
  lse.fixed_type = true;
  node->outputs = {&o, &lse};
  graph.nodes.push_back(std::move(node));
  return {.o = &o, .lse = &lse};
}

}  // namespace

Attended add_merge(GraphState& graph, const std::string& name, std::span<const Attended> parts) {
  const std::string node = graph.node_name("merge", name);
  check_parts(node, parts);
  return add_tree(graph, node, parts, parts[0].o->desc.dtype);
}

}  // namespace fusium::detail

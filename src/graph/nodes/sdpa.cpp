// The nodes of attention's two passes.
#include "graph/nodes/sdpa.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/nodes/sdpa_calls.hpp"
#include "graph/nodes/zeros.hpp"

namespace fusium::detail {
namespace {

using enum SdpaProblem::Operand;
using Backward = SdpaBackwardProblem;

class AttentionNode : public Node {
 public:
  [[nodiscard]] const SdpaValues& values() const { return values_; }

 protected:
  AttentionNode(const std::string& node, const SdpaValues& values, const SdpaOptions& options)
      : shapes_(node, values, options), values_(values) {
    name = node;
    std::ranges::copy_if(values, std::back_inserter(inputs), [](const Value* value) { return value != nullptr; });
  }

  void add_output(GraphState& graph, int operand, const std::string& suffix, const TensorDesc& desc) {
    Value& value = graph.add_value(name + "." + suffix, desc);
    value.fixed_type = operand != kO;
    outputs.push_back(values_[operand] = &value);
  }

  [[nodiscard]] const SdpaShapes& shapes() const { return shapes_; }
  [[nodiscard]] TensorDesc o_desc() const { return shapes_.by_query(shapes_.common().v_dim); }
  [[nodiscard]] TensorDesc lse_desc() const {
    const Dims shape = o_desc().shape;
    return {DType::f32, subrange(shape, 0, shape.size() - 1)};
  }

 private:
  SdpaShapes shapes_;
  SdpaValues values_;
};

class ForwardNode final : public AttentionNode {
 public:
  ForwardNode(GraphState& graph, const SdpaValues& values, const SdpaOptions& options)
      : AttentionNode(graph.node_name("sdpa", options.name), values, options) {
    add_output(graph, kO, "o", o_desc());
    add_output(graph, kLse, "lse", lse_desc());
    add_output(graph, kLseRest, "lse_rest", lse_desc());
  }

  void lower(const Needed& needed, std::vector<Call>& calls) const override {
    SdpaValues used = values();
    if (!needed[used[kLseRest]->index]) used[kLseRest] = nullptr;
    if (!needed[used[kLse]->index] && used[kLseRest] == nullptr) used[kLse] = nullptr;
    if (used[used[kLse] != nullptr ? kLse : kO]->desc.elements() == 0) return;

    const SdpaCalls loop(shapes(), used);
    SdpaProblem problem = loop.forward();
    if (loop.one_kv_head()) problem.kv_heads = 1;
    const auto at = [&](i64 first_entry) {
      problem.dropout.first_entry = first_entry;
      return problem;
    };
    loop.emit(name, at, calls);
  }
};

class BackwardNode final : public AttentionNode {
 public:
  BackwardNode(GraphState& graph, const SdpaValues& values, const SdpaOptions& options)
      : AttentionNode(graph.node_name("sdpa_backward", options.name), values, options),
        deterministic_(options.deterministic) {
    if (shapes().paged() || values[kKScales] != nullptr || values[kVScales] != nullptr) {
      fail(ErrorCode::unsupported, "{}: K and V are a {} cache, which has no gradient; expected plain tensors", name,
           shapes().paged() ? "paged" : "quantized");
    }
    const DType dtype = shapes().common().dtype;
    const DType wide = dtype == DType::f64 ? dtype : DType::f32;
    check_result(kO, "the output", o_desc(), {dtype, wide});
    check_result(Backward::kDO, "the output's gradient", o_desc(), {dtype});
    check_result(kLse, "the LSE", lse_desc(), {DType::f32});
    check_result(kLseRest, "the LSE's rest", lse_desc(), {DType::f32});
    check_result(Backward::kDLse, "the LSE's gradient", lse_desc(), {DType::f32});

    add_output(graph, Backward::kDQ, "dq", shapes().by_query(shapes().common().head_dim));
    add_output(graph, Backward::kDK, "dk", shapes().by_key(*values[kK]));
    add_output(graph, Backward::kDV, "dv", shapes().by_key(*values[kV]));
    if (const Value* mask = values[kMask]; mask != nullptr && is_floating(mask->desc.dtype))
      add_output(graph, Backward::kDMask, "d_mask", {mask->desc.dtype, mask->desc.shape});
    if (values[kSinks] != nullptr) add_output(graph, Backward::kDSinks, "d_sinks", shapes().by_head(wide));
  }

  void lower(const Needed& needed, std::vector<Call>& calls) const override {
    SdpaValues used = values();
    const std::span gradients = std::span(used).subspan(Backward::kDQ);
    const bool no_rows = shapes().common().batch == 0 || used[kLse]->desc.elements() == 0;
    for (const Value*& gradient : gradients) {
      if (gradient != nullptr && (!needed[gradient->index] || gradient->desc.elements() == 0)) gradient = nullptr;
      if (gradient != nullptr && no_rows) lower_zeros(*gradient, calls);
    }
    if (no_rows || std::ranges::all_of(gradients, [](const Value* gradient) { return gradient == nullptr; })) return;

    const SdpaCalls loop(shapes(), used);
    if (used[Backward::kDMask] != nullptr && loop.shared_by_calls(Backward::kDMask)) {
      fail(ErrorCode::unsupported,
           "{}: the gradient of {} is a sum over batch dimensions that do not merge into one; expand the mask to the "
           "batch, {}, and sum its gradient afterwards",
           name, used[kMask]->described(), to_string(shapes().batch()));
    }
    Backward problem{.forward = loop.forward(),
                     .d_o = loop.head(Backward::kDO).value_or(HeadLayout()),
                     .d_lse = loop.side(Backward::kDLse),
                     .dq = loop.head(Backward::kDQ),
                     .dk = loop.head(Backward::kDK),
                     .dv = loop.head(Backward::kDV),
                     .d_mask = loop.side(Backward::kDMask),
                     .d_sinks = loop.side(Backward::kDSinks),
                     .deterministic = deterministic_};
    const auto at = [&](i64 first_entry) {
      problem.forward.dropout.first_entry = first_entry;
      return problem;
    };
    loop.emit(name, at, calls);
  }

 private:
  /// Checks one of the forward pass's results, or its gradient.
  void check_result(int operand, std::string_view role, const TensorDesc& expected,
                    std::initializer_list<DType> types) const {
    const Value* value = values()[operand];
    if (value == nullptr) return;
    check_type(name, role, *value, types);
    if (value->desc.shape != expected.shape)
      invalid("{}: {} is {}; expected shape {}", name, value->described(), role, to_string(expected.shape));
  }

  bool deterministic_;
};

SdpaValues add(GraphState& graph, std::unique_ptr<AttentionNode> node) {
  const SdpaValues values = node->values();
  graph.nodes.push_back(std::move(node));
  return values;
}

}  // namespace

SdpaValues add_sdpa(GraphState& graph, const SdpaValues& values, const SdpaOptions& options) {
  return add(graph, std::make_unique<ForwardNode>(graph, values, options));
}

SdpaValues add_sdpa_backward(GraphState& graph, const SdpaValues& values, const SdpaOptions& options) {
  return add(graph, std::make_unique<BackwardNode>(graph, values, options));
}

}  // namespace fusium::detail

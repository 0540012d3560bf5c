#include "graph/nodes/sdpa.hpp"

#include <array>
#include <cmath>

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/outer_loop.hpp"

namespace fusium::detail {
namespace {

i64 heads_of(const Value& value) { return value.desc.rank() > 2 ? value.desc.shape[-3] : 1; }
Dims batch_of(const Value& value) { return subrange(value.desc.shape, 0, greater(value.desc.rank() - 3, 0)); }

Dims with_matrices(Dims batch, i64 heads, i64 rows, i64 columns) {
  for (const i64 size : {heads, rows, columns}) batch.push_back(size);
  return batch;
}

HeadLayout head_layout(const TensorDesc& desc) {
  const Dims& strides = desc.strides;
  return {.strides = {.batch = strides[0],
                      .head = strides[1],
                      .row = strides[2],
                      .column = desc.shape[3] > 1 ? strides[3] : 1},
          .alignment = desc.alignment};
}

class SdpaNode final : public Node {
 public:
  SdpaNode(std::string node_name, const Value& q, const Value& k, const Value& v, const SdpaOptions& options)
      : causal_(options.causal) {
    name = std::move(node_name);
    inputs = {&q, &k, &v};
    check_matrices(q, k, v);
    infer_heads(q, k, v);
    infer_batch(q, k, v);
    infer_scale(options, q.desc.shape[-1]);
    for (const i64 size : {TensorDesc(q.desc.dtype, batch_).elements(), heads_, q.desc.shape[-2], k.desc.shape[-2]}) {
      if (size > SdpaProblem::kMaxSize) {
        fail(ErrorCode::unsupported, "{}: a batch, head count or length is {}; the limit is {}", name, size,
             SdpaProblem::kMaxSize);
      }
    }
  }

  [[nodiscard]] TensorDesc output_desc() const {
    const TensorDesc& q = inputs[0]->desc;
    const TensorDesc& v = inputs[2]->desc;
    Dims shape = with_matrices(batch_, heads_, q.shape[-2], v.shape[-1]);
    if (std::max({q.rank(), inputs[1]->desc.rank(), v.rank()}) == 2) shape = subrange(shape, 1, 3);
    return {q.dtype, shape, dense_strides_like(shape, q)};
  }

  void lower(const Needed& needed, std::vector<Call>& calls) const override {
    const bool has_lse = needed[outputs[1]->index];
    if (outputs[has_lse ? 1 : 0]->desc.elements() == 0) return;

    const std::array values{inputs[0], inputs[1], inputs[2], outputs[0], outputs[1]};
    std::array<TensorDesc, 5> descs;
    for (std::size_t i = 0; i < values.size(); ++i) {
      TensorDesc desc = values[i]->desc;
      if (i == SdpaProblem::kLse) {
        desc.shape.push_back(1);
        desc.strides.push_back(0);
      }
      const bool kv = i == SdpaProblem::kK || i == SdpaProblem::kV;
      descs[i] = broadcast_to(desc, with_matrices(batch_, kv ? kv_heads_ : heads_, desc.shape[-2], desc.shape[-1]));
    }

    const OuterLoop loop({descs.data(), has_lse ? 5U : 4U}, batch_.size(), 1);
    if (!has_lse) descs[SdpaProblem::kLse] = TensorDesc(DType::f32, {1, 1, 1, 1});
    const auto& [q, k, v, o, lse] = descs;
    const SdpaProblem problem{
        .dtype = q.dtype,
        .out_dtype = o.dtype,
        .batch = static_cast<int>(q.shape[0]),
        .heads = static_cast<int>(heads_),
        .kv_heads = k.strides[1] == 0 && v.strides[1] == 0 ? 1 : static_cast<int>(kv_heads_),  // Expanded from one.
        .q_len = static_cast<int>(q.shape[2]),
        .kv_len = static_cast<int>(k.shape[2]),
        .head_dim = static_cast<int>(q.shape[3]),
        .v_dim = static_cast<int>(v.shape[3]),
        .q = head_layout(q),
        .k = head_layout(k),
        .v = head_layout(v),
        .o = head_layout(o),
        .lse = head_layout(lse),
        .has_lse = has_lse,
        .causal = causal_,
        .scale = scale_};
    for (i64 index = 0; index < loop.count(); ++index) {
      Call& call = calls.emplace_back(Call{.node = name, .problem = problem, .operands = std::vector<OperandRef>(5)});
      for (int i = 0; i < (has_lse ? 5 : 4); ++i) call.operands[i] = values[i]->locate(loop.byte_offset(i, index));
    }
  }

 private:
  void check_matrices(const Value& q, const Value& k, const Value& v) const {
    for (const Value* value : inputs) {
      if (value->desc.rank() < 2) {
        invalid("{}: {} has too few dimensions; expected (..., length, head size)", name, value->described());
      }
      if (value->desc.dtype != q.desc.dtype) {
        invalid("{}: '{}' is {}; expected {}, the type of '{}'", name, value->name, to_string(value->desc.dtype),
                to_string(q.desc.dtype), q.name);
      }
      if (value->desc.shape[-1] > SdpaProblem::kMaxHeadSize) {
        fail(ErrorCode::unsupported, "{}: '{}' has head size {}; the limit is {}", name, value->name,
             value->desc.shape[-1], SdpaProblem::kMaxHeadSize);
      }
    }
    if (k.desc.shape[-1] != q.desc.shape[-1]) {
      invalid("{}: '{}' has head size {}; expected {}, that of '{}'", name, k.name, k.desc.shape[-1], q.desc.shape[-1],
              q.name);
    }
    if (v.desc.shape[-2] != k.desc.shape[-2]) {
      invalid("{}: '{}' has length {}; expected {}, that of '{}'", name, v.name, v.desc.shape[-2], k.desc.shape[-2],
              k.name);
    }
  }

  void infer_heads(const Value& q, const Value& k, const Value& v) {
    kv_heads_ = heads_of(k) == 1 ? heads_of(v) : heads_of(k);
    if (heads_of(v) != kv_heads_ && heads_of(v) != 1) {
      invalid("{}: '{}' has {} heads; expected {}, as '{}' has, or 1", name, v.name, heads_of(v), kv_heads_, k.name);
    }
    heads_ = heads_of(q) == 1 && kv_heads_ > 0 ? kv_heads_ : heads_of(q);
    if (heads_ > 0 && (kv_heads_ == 0 || heads_ % kv_heads_ != 0)) {
      invalid("{}: '{}' and '{}' have {} heads; expected a divisor of {}, the heads of '{}'", name, k.name, v.name,
              kv_heads_, heads_, q.name);
    }
  }

  void infer_batch(const Value& q, const Value& k, const Value& v) {
    std::optional<Dims> batch = broadcast_shapes(batch_of(q), batch_of(k));
    if (batch) batch = broadcast_shapes(*batch, batch_of(v));
    if (!batch) {
      invalid("{}: the batch dimensions of {}, {} and {} do not broadcast", name, q.described(), k.described(),
              v.described());
    }
    batch_ = *batch;
  }

  void infer_scale(const SdpaOptions& options, i64 head_dim) {
    if (options.invert_scale && options.scale.value_or(0) == 0) {
      invalid("{}: invert_scale divides by scale, which is {}; expected a nonzero number", name,
              options.scale ? "0" : "not given");
    }
    scale_ = options.scale.value_or(1 / std::sqrt(static_cast<double>(greater(head_dim, 1))));
    if (options.invert_scale) scale_ = 1 / scale_;
    if (!(std::abs(scale_) <= 1e38)) {
      invalid("{}: scale is {}; expected a finite number of at most 1e38 in magnitude", name, scale_);
    }
  }

  Dims batch_;
  i64 heads_ = 1;
  i64 kv_heads_ = 1;
  Causal causal_;
  double scale_ = 1;
};

}  // namespace

const Node& add_sdpa(GraphState& graph, const Value& q, const Value& k, const Value& v, const SdpaOptions& options) {
  auto node = std::make_unique<SdpaNode>(graph.node_name("sdpa", options.name), q, k, v, options);
  const TensorDesc desc = node->output_desc();
  const Value& o = graph.add_value(node->name + ".o", desc);
  Value& lse = graph.add_value(node->name + ".lse", {DType::f32, subrange(desc.shape, 0, desc.rank() - 1)});
  lse.fixed_type = true;
  node->outputs = {&o, &lse};
  return *graph.nodes.emplace_back(std::move(node));
}

}  // namespace fusium::detail

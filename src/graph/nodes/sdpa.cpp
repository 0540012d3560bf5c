#include "graph/nodes/sdpa.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/nodes/kv_cache.hpp"
#include "graph/outer_loop.hpp"

namespace fusium::detail {
namespace {

using enum SdpaProblem::Operand;
using Descs = std::array<TensorDesc, kOperands>;

i64 heads_of(const Value& value) { return value.desc.rank() > 2 ? value.desc.shape[-3] : 1; }
Dims batch_of(const Value& value) { return subrange(value.desc.shape, 0, greater(value.desc.rank() - 3, 0)); }

Dims appended(Dims dims, std::initializer_list<i64> more) {
  for (const i64 size : more) dims.push_back(size);
  return dims;
}

/// `desc` with `count` dimensions of size 1 before its last `kept`.
TensorDesc spread(const TensorDesc& desc, int count, int kept = 0) {
  std::vector<int> order(desc.rank());
  std::iota(order.begin(), order.end(), 0);
  order.insert(order.end() - kept, count, -1);
  return permuted(desc, order);
}

class SdpaNode final : public Node {
 public:
  SdpaNode(std::string node_name, const SdpaValues& values, const SdpaOptions& options)
      : values_(values), q_(*values[kQ]), k_(*values[kK]), v_(*values[kV]) {
    name = std::move(node_name);
    std::ranges::copy_if(values, std::back_inserter(inputs), [](const Value* value) { return value != nullptr; });
    check_matrices();
    infer_heads();
    infer_batch(options);
    infer_band(options);
    infer_scale(options);
    check_scores(options);
  }

  [[nodiscard]] TensorDesc output_desc() const {
    Dims shape = appended(out_batch_, {common_.heads, common_.q_len, common_.v_dim});
    if (shape.size() == 3 && std::max({q_.desc.rank(), k_.desc.rank(), v_.desc.rank()}) == 2)
      shape = subrange(shape, 1, 3);
    return {common_.dtype, shape, dense_strides_like(shape, q_.desc)};
  }

  void lower(const Needed& needed, std::vector<Call>& calls) const override {
    SdpaValues values = values_;
    values[kO] = outputs[0];
    values[kLse] = needed[outputs[1]->index] ? outputs[1] : nullptr;
    if (outputs[values[kLse] != nullptr ? 1 : 0]->desc.elements() == 0) return;

    Descs descs;
    for (int i = 0; i < kOperands; ++i) descs[i] = over_batch(i, values[i]);
    const OuterLoop loop(descs, batch_.size(), 1);
    if (values[kPageTable] != nullptr) {
      for (int i = kK; i <= kVZeroPoints; ++i) {
        const bool by_page = values[i] != nullptr && values[i]->desc.rank() == 4 && values[i]->desc.shape[0] > 1;
        descs[i].strides[0] = by_page ? values[i]->desc.strides[0] : 0;
      }
    }

    // A single sequence still has two offsets.
    if (common_.q_packed) descs[kQExtents].strides[0] = values[kQExtents]->desc.strides[0];
    if (common_.kv_packed) descs[kKvExtents].strides[0] = values[kKvExtents]->desc.strides[0];

    const SdpaProblem problem = problem_of(values, descs);
    for (i64 index = 0; index < loop.count(); ++index) {
      Call& call =
          calls.emplace_back(Call{.node = name, .problem = problem, .operands = std::vector<OperandRef>(kOperands)});
      for (int i = 0; i < kOperands; ++i) {
        if (values[i] != nullptr) call.operands[i] = values[i]->locate(loop.byte_offset(i, index));
      }
    }
  }

 private:
  [[nodiscard]] KvValues kv(int first) const { return {values_[first], values_[first + 1], values_[first + 2]}; }
  [[nodiscard]] bool paged() const { return values_[kPageTable] != nullptr; }

  [[nodiscard]] int limited(i64 size) const {
    if (size <= SdpaProblem::kMaxSize) return static_cast<int>(size);
    fail(ErrorCode::unsupported, "{}: a batch, head count or length is {}; the limit is {}", name, size,
         SdpaProblem::kMaxSize);
  }

  /// An operand as (batch..., head, row, column). A pool's pages are left out.
  [[nodiscard]] TensorDesc over_batch(int operand, const Value* value) const {
    const auto as = [&](TensorDesc desc, i64 heads, i64 rows, i64 columns) {
      const int extra = desc.rank() - (operand >= kK && operand <= kVZeroPoints && paged() ? 3 : batch_.size() + 3);
      if (extra > 0) {
        desc.shape = subrange(desc.shape, extra, desc.rank());
        desc.strides = subrange(desc.strides, extra, desc.strides.size());
      }
      return broadcast_to(desc, appended(batch_, {heads, rows, columns}));
    };
    if (value == nullptr) return as({}, 1, 1, 1);
    const TensorDesc& desc = value->desc;
    const SdpaProblem& p = common_;
    switch (operand) {
      case kQ:
      case kO: return as(desc, p.heads, p.q_len, desc.shape[-1]);
      case kLse: return as(spread(desc, 1), p.heads, p.q_len, 1);
      case kK:
      case kV: return as(desc, p.kv_heads, desc.shape[-2], desc.shape[-1]);
      case kMask: return as(desc, p.heads, p.q_len, p.kv_len);
      case kScale: return as({desc.dtype, Dims(), Dims(), desc.alignment}, 1, 1, 1);
      case kSlopes:
      case kSinks: return as(spread(desc, 2), p.heads, 1, 1);
      case kQExtents:
      case kKvExtents: return as(spread(desc, 3), 1, 1, 1);
      case kPageTable: return as(spread(desc, 2, 1), 1, 1, desc.shape[-1]);
      default: return as(desc, p.kv_heads, k_.desc.shape[-2], operand < kV ? k_groups_ : v_groups_);
    }
  }

  [[nodiscard]] SdpaProblem problem_of(const SdpaValues& values, const Descs& descs) const {
    const auto side = [&](int i) { return values[i] != nullptr ? std::optional(side_layout(descs[i])) : std::nullopt; };
    SdpaProblem p = common_;
    p.out_dtype = descs[kO].dtype;
    p.batch = static_cast<int>(descs[kQ].shape[0]);
    const auto expanded = [](const TensorDesc& desc) { return desc.strides[1] == 0; };
    if (std::all_of(&descs[kK], &descs[kVZeroPoints] + 1, expanded)) p.kv_heads = 1;
    p.q = head_layout(descs[kQ]);
    p.o = head_layout(descs[kO]);
    p.lse = head_layout(descs[kLse]);
    p.has_lse = values[kLse] != nullptr;
    p.k = kv_layout(kv(kK), std::span(descs).subspan(kK));
    p.v = kv_layout(kv(kV), std::span(descs).subspan(kV));
    p.v_in_k = !p.k.scales && !p.v.scales && k_.locate() == v_.locate() && descs[kK].strides == descs[kV].strides &&
               p.v_dim <= p.head_dim;
    p.q_extents = side(kQExtents);
    p.kv_extents = side(kKvExtents);
    if (paged()) {
      p.pages = {.table = side_layout(descs[kPageTable]),
                 .size_log2 = std::countr_zero(static_cast<u64>(k_.desc.shape[2])),
                 .pool = static_cast<int>(k_.desc.shape[0])};
    }
    p.device_scale = side(kScale);
    p.slopes = side(kSlopes);
    p.mask = side(kMask);
    p.sinks = side(kSinks);
    return p;
  }

  void check_matrices() {
    for (const Value* value : {&q_, &k_, &v_}) {
      if (value->desc.rank() < 2) {
        invalid("{}: {} has too few dimensions; expected (..., length, head size)", name, value->described());
      }
      if (value->desc.shape[-1] > SdpaProblem::kMaxHeadSize) {
        fail(ErrorCode::unsupported, "{}: '{}' has head size {}; the limit is {}", name, value->name,
             value->desc.shape[-1], SdpaProblem::kMaxHeadSize);
      }
    }
    check_type(name, "the queries", q_, {DType::f16, DType::bf16, DType::f32, DType::f64});
    k_groups_ = check_kv(name, kv(kK), q_.desc.dtype);
    v_groups_ = check_kv(name, kv(kV), q_.desc.dtype);
    if (k_.desc.shape[-1] != q_.desc.shape[-1]) {
      invalid("{}: '{}' has head size {}; expected {}, that of '{}'", name, k_.name, k_.desc.shape[-1],
              q_.desc.shape[-1], q_.name);
    }
    if (v_.desc.shape[-2] != k_.desc.shape[-2]) {
      invalid("{}: '{}' has length {}; expected {}, that of '{}'", name, v_.name, v_.desc.shape[-2], k_.desc.shape[-2],
              k_.name);
    }
    common_.dtype = q_.desc.dtype;
    common_.head_dim = static_cast<int>(q_.desc.shape[-1]);
    common_.v_dim = static_cast<int>(v_.desc.shape[-1]);
    common_.q_len = limited(q_.desc.shape[-2]);
    common_.kv_len = limited(paged() ? check_pages(name, *values_[kPageTable], k_) : k_.desc.shape[-2]);
    if (paged() && batch_of(v_) != batch_of(k_))
      invalid("{}: {} is a pool of pages; expected as many as {} has", name, v_.described(), k_.described());
  }

  void infer_heads() {
    const i64 kv_heads = heads_of(k_) == 1 ? heads_of(v_) : heads_of(k_);
    if (heads_of(v_) != kv_heads && heads_of(v_) != 1) {
      invalid("{}: '{}' has {} heads; expected {}, as '{}' has, or 1", name, v_.name, heads_of(v_), kv_heads, k_.name);
    }
    const i64 heads = heads_of(q_) == 1 && kv_heads > 0 ? kv_heads : heads_of(q_);
    if (heads > 0 && (kv_heads == 0 || heads % kv_heads != 0)) {
      invalid("{}: '{}' and '{}' have {} heads; expected a divisor of {}, the heads of '{}'", name, k_.name, v_.name,
              kv_heads, heads, q_.name);
    }
    common_.heads = limited(heads);
    common_.kv_heads = limited(kv_heads);
  }

  /// The sequences that `offsets` marks out in these tensors.
  [[nodiscard]] Dims packed_batch(const Value& offsets, std::initializer_list<const Value*> tensors) const {
    if (offsets.desc.rank() != 1 || offsets.desc.shape[0] < 2)
      invalid("{}: {} holds offsets; expected (sequences + 1), for at least one sequence", name, offsets.described());
    for (const Value* value : tensors) {
      if (TensorDesc(DType::f32, batch_of(*value)).elements() != 1)
        invalid("{}: {} holds packed sequences; expected (heads, tokens, head size)", name, value->described());
    }
    return {offsets.desc.shape[0] - 1};
  }

  void infer_batch(const SdpaOptions& options) {
    if (options.q_lengths && options.q_offsets)
      invalid("{}: q_lengths and q_offsets are both given; expected one", name);
    if (options.kv_offsets && (options.kv_lengths || paged()))
      invalid("{}: kv_offsets is given beside kv_lengths or page_table; expected one or the other", name);
    common_.q_packed = options.q_offsets.has_value();
    common_.kv_packed = options.kv_offsets.has_value();

    const Value* q_source = common_.q_packed ? values_[kQExtents] : &q_;
    const Value* kv_source = common_.kv_packed ? values_[kKvExtents] : paged() ? values_[kPageTable] : &k_;
    const Dims q_batch = common_.q_packed ? packed_batch(*q_source, {&q_}) : batch_of(q_);
    std::optional<Dims> batch = common_.kv_packed ? packed_batch(*kv_source, {&k_, &v_})
                                : paged()         ? subrange(kv_source->desc.shape, 0, kv_source->desc.rank() - 1)
                                                  : broadcast_shapes(batch_of(k_), batch_of(v_));
    const std::optional<Dims> kv_batch = batch;
    if (batch) batch = broadcast_shapes(q_batch, *batch);
    if (!batch || (common_.q_packed && batch != q_batch) || (common_.kv_packed && batch != kv_batch)) {
      invalid("{}: the batch dimensions of {}, {} and {} do not broadcast", name, q_source->described(),
              kv_source->described(), v_.described());
    }
    batch_ = *batch;
    out_batch_ = common_.q_packed ? batch_of(q_) : batch_;
    common_.batch = limited(TensorDesc(DType::f32, batch_).elements());

    for (const auto& [extents, packed] :
         {std::pair(values_[kQExtents], common_.q_packed), std::pair(values_[kKvExtents], common_.kv_packed)}) {
      if (extents == nullptr) continue;
      check_type(name, packed ? "the offsets" : "the lengths", *extents, {DType::s32, DType::s64});
      if (!packed && extents->desc.elements() != 1)
        check_broadcasts(name, "the lengths", *extents, batch_, "the batch");
    }
  }

  void infer_band(const SdpaOptions& options) {
    const auto side = [&](std::string_view which, std::optional<i64> keys) {
      if (keys.value_or(0) < 0) invalid("{}: the window's {} side is {}; expected at least 0", name, which, *keys);
      const bool bounds = keys && *keys < i64{common_.q_len} + common_.kv_len;
      return bounds ? static_cast<int>(*keys) : Sequences::kUnbounded;
    };
    common_.bottom_right = options.causal == Causal::bottom_right;
    common_.window_left = side("left", options.window.left);
    common_.window_right = side("right", options.window.right);
    if (options.causal != Causal::none) common_.window_right = 0;
  }

  void infer_scale(const SdpaOptions& options) {
    if (const Value* scale = values_[kScale]) {
      if (options.scale) invalid("{}: scale and scale_tensor are both given; expected one", name);
      check_type(name, "the scale", *scale, {DType::f16, DType::bf16, DType::f32, DType::f64});
      if (scale->desc.elements() != 1) invalid("{}: {} is the scale; expected one element", name, scale->described());
      common_.invert_device_scale = options.invert_scale;
      return;
    }
    if (options.invert_scale && options.scale.value_or(0) == 0) {
      invalid("{}: invert_scale divides by scale, which is {}; expected a nonzero number", name,
              options.scale ? "0" : "not given");
    }
    common_.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(greater(common_.head_dim, 1))));
    if (options.invert_scale) common_.scale = 1 / common_.scale;
    if (!(std::abs(common_.scale) <= 1e38)) {
      invalid("{}: scale is {}; expected a finite number of at most 1e38 in magnitude", name, common_.scale);
    }
  }

  void check_scores(const SdpaOptions& options) {
    common_.softcap = options.softcap.value_or(0);
    if (options.softcap && !(common_.softcap >= 1e-6 && common_.softcap <= 1e6))
      invalid("{}: softcap is {}; expected a number from 1e-6 to 1e6", name, common_.softcap);
    if (const Value* mask = values_[kMask]) {
      check_type(name, "the mask", *mask, {DType::boolean, DType::f32, common_.dtype});
      check_broadcasts(name, "the mask", *mask, appended(out_batch_, {common_.heads, common_.q_len, common_.kv_len}),
                       "(..., heads, queries, keys)");
    }
    for (const auto& [value, role] :
         {std::pair(values_[kSlopes], "the slopes"), std::pair(values_[kSinks], "the sinks")}) {
      if (value == nullptr) continue;
      check_type(name, role, *value, {DType::f16, DType::bf16, DType::f32, DType::f64});
      check_broadcasts(name, role, *value, appended(batch_, {common_.heads}), "(..., heads)");
    }
  }

  SdpaValues values_;
  const Value& q_;
  const Value& k_;
  const Value& v_;
  SdpaProblem common_;  ///< All that does not depend on layouts.
  Dims batch_;
  Dims out_batch_;  ///< The same, unless the queries are packed.
  i64 k_groups_ = 1;
  i64 v_groups_ = 1;
};

}  // namespace

const Node& add_sdpa(GraphState& graph, const SdpaValues& values, const SdpaOptions& options) {
  auto node = std::make_unique<SdpaNode>(graph.node_name("sdpa", options.name), values, options);
  const TensorDesc desc = node->output_desc();
  const Value& o = graph.add_value(node->name + ".o", desc);
  Value& lse = graph.add_value(node->name + ".lse", {DType::f32, subrange(desc.shape, 0, desc.rank() - 1)});
  lse.fixed_type = true;
  node->outputs = {&o, &lse};
  return *graph.nodes.emplace_back(std::move(node));
}

}  // namespace fusium::detail

#include "graph/nodes/sdpa_shapes.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium::detail {
namespace {

using enum SdpaProblem::Operand;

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

}  // namespace

SdpaShapes::SdpaShapes(std::string node, const SdpaValues& values, const SdpaOptions& options)
    : name_(std::move(node)), values_(values), q_(*values[kQ]), k_(*values[kK]), v_(*values[kV]) {
  check_matrices();
  infer_heads();
  infer_batch(options);
  infer_band(options);
  infer_scale(options);
  check_scores(options);
  infer_dropout(options);
}

TensorDesc SdpaShapes::dense(Dims shape, const Value& model) const {
  if (shape.size() == 3 && std::max({q_.desc.rank(), k_.desc.rank(), v_.desc.rank()}) == 2)
    shape = subrange(shape, 1, 3);
  return {common_.dtype, shape, dense_strides_like(shape, model.desc)};
}

TensorDesc SdpaShapes::by_query(i64 columns) const {
  return dense(appended(out_batch_, {common_.heads, common_.q_len, columns}), q_);
}

TensorDesc SdpaShapes::by_key(const Value& model) const {
  const Dims batch = common_.kv_packed ? batch_of(model) : batch_;
  return dense(appended(batch, {common_.kv_heads, common_.kv_len, model.desc.shape[-1]}), model);
}

TensorDesc SdpaShapes::by_head(DType dtype) const { return {dtype, appended(batch_, {common_.heads})}; }

TensorDesc SdpaShapes::over_batch(int operand, const Value* value) const {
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
    case kLse:
    case kLseRest: return as(spread(desc, 1), p.heads, p.q_len, 1);
    case kK:
    case kV: return as(desc, p.kv_heads, desc.shape[-2], desc.shape[-1]);
    case kMask: return as(desc, p.heads, p.q_len, p.kv_len);
    case kScale: return as({desc.dtype, Dims(), Dims(), desc.alignment}, 1, 1, 1);
    case kSeed: return as(desc, 1, 1, 2);
    case kSlopes:
    case kSinks: return as(spread(desc, 2), p.heads, 1, 1);
    case kQExtents:
    case kKvExtents: return as(spread(desc, 3), 1, 1, 1);
    case kPageTable: return as(spread(desc, 2, 1), 1, 1, desc.shape[-1]);
    default: return as(desc, p.kv_heads, k_.desc.shape[-2], operand < kV ? k_groups_ : v_groups_);
  }
}

int SdpaShapes::limited(i64 size) const {
  if (size <= SdpaProblem::kMaxSize) return static_cast<int>(size);
  fail(ErrorCode::unsupported, "{}: a batch, head count or length is {}; the limit is {}", name_, size,
       SdpaProblem::kMaxSize);
}

void SdpaShapes::check_matrices() {
  for (const Value* value : {&q_, &k_, &v_}) {
    if (value->desc.rank() < 2) {
      invalid("{}: {} has too few dimensions; expected (..., length, head size)", name_, value->described());
    }
    if (value->desc.shape[-1] > SdpaProblem::kMaxHeadSize) {
      fail(ErrorCode::unsupported, "{}: '{}' has head size {}; the limit is {}", name_, value->name,
           value->desc.shape[-1], SdpaProblem::kMaxHeadSize);
    }
  }
  check_type(name_, "the queries", q_, {DType::f16, DType::bf16, DType::f32, DType::f64});
  k_groups_ = check_kv(name_, kv(kK), q_.desc.dtype);
  v_groups_ = check_kv(name_, kv(kV), q_.desc.dtype);
  if (k_.desc.shape[-1] != q_.desc.shape[-1]) {
    invalid("{}: '{}' has head size {}; expected {}, that of '{}'", name_, k_.name, k_.desc.shape[-1],
            q_.desc.shape[-1], q_.name);
  }
  if (v_.desc.shape[-2] != k_.desc.shape[-2]) {
    invalid("{}: '{}' has length {}; expected {}, that of '{}'", name_, v_.name, v_.desc.shape[-2], k_.desc.shape[-2],
            k_.name);
  }
  common_.dtype = q_.desc.dtype;
  common_.head_dim = static_cast<int>(q_.desc.shape[-1]);
  common_.v_dim = static_cast<int>(v_.desc.shape[-1]);
  common_.q_len = limited(q_.desc.shape[-2]);
  common_.kv_len = limited(paged() ? check_pages(name_, *values_[kPageTable], k_) : k_.desc.shape[-2]);
  if (paged() && batch_of(v_) != batch_of(k_))
    invalid("{}: {} is a pool of pages; expected as many as {} has", name_, v_.described(), k_.described());
}

void SdpaShapes::infer_heads() {
  const i64 kv_heads = heads_of(k_) == 1 ? heads_of(v_) : heads_of(k_);
  if (heads_of(v_) != kv_heads && heads_of(v_) != 1) {
    invalid("{}: '{}' has {} heads; expected {}, as '{}' has, or 1", name_, v_.name, heads_of(v_), kv_heads, k_.name);
  }
  const i64 heads = heads_of(q_) == 1 && kv_heads > 0 ? kv_heads : heads_of(q_);
  if (heads > 0 && (kv_heads == 0 || heads % kv_heads != 0)) {
    invalid("{}: '{}' and '{}' have {} heads; expected a divisor of {}, the heads of '{}'", name_, k_.name, v_.name,
            kv_heads, heads, q_.name);
  }
  common_.heads = limited(heads);
  common_.kv_heads = limited(kv_heads);
}

Dims SdpaShapes::packed_batch(const Value& offsets, std::initializer_list<const Value*> tensors) const {
  if (offsets.desc.rank() != 1 || offsets.desc.shape[0] < 2)
    invalid("{}: {} holds offsets; expected (sequences + 1), for at least one sequence", name_, offsets.described());
  for (const Value* value : tensors) {
    if (TensorDesc(DType::f32, batch_of(*value)).elements() != 1)
      invalid("{}: {} holds packed sequences; expected (heads, tokens, head size)", name_, value->described());
  }
  return {offsets.desc.shape[0] - 1};
}

void SdpaShapes::infer_batch(const SdpaOptions& options) {
  if (options.q_lengths && options.q_offsets)
    invalid("{}: q_lengths and q_offsets are both given; expected one", name_);
  if (options.kv_offsets && (options.kv_lengths || paged()))
    invalid("{}: kv_offsets is given beside kv_lengths or page_table; expected one or the other", name_);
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
    invalid("{}: the batch dimensions of {}, {} and {} do not broadcast", name_, q_source->described(),
            kv_source->described(), v_.described());
  }
  batch_ = *batch;
  validate_desc(name_, {common_.dtype, batch_});
  out_batch_ = common_.q_packed ? batch_of(q_) : batch_;
  common_.batch = limited(TensorDesc(DType::f32, batch_).elements());

  for (const auto& [extents, packed] :
       {std::pair(values_[kQExtents], common_.q_packed), std::pair(values_[kKvExtents], common_.kv_packed)}) {
    if (extents == nullptr) continue;
    check_type(name_, packed ? "the offsets" : "the lengths", *extents, {DType::s32, DType::s64});
    if (!packed && extents->desc.elements() != 1) check_broadcasts(name_, "the lengths", *extents, batch_, "the batch");
  }
}

void SdpaShapes::infer_band(const SdpaOptions& options) {
  const auto side = [&](std::string_view which, std::optional<i64> keys) {
    if (keys.value_or(0) < 0) invalid("{}: the window's {} side is {}; expected at least 0", name_, which, *keys);
    const bool bounds = keys && *keys < i64{common_.q_len} + common_.kv_len;
    return bounds ? static_cast<int>(*keys) : Sequences::kUnbounded;
  };
  common_.bottom_right = options.causal == Causal::bottom_right;
  common_.window_left = side("left", options.window.left);
  common_.window_right = side("right", options.window.right);
  if (options.causal != Causal::none) common_.window_right = 0;
}

void SdpaShapes::infer_scale(const SdpaOptions& options) {
  if (const Value* scale = values_[kScale]) {
    if (options.scale) invalid("{}: scale and scale_tensor are both given; expected one", name_);
    check_type(name_, "the scale", *scale, {DType::f16, DType::bf16, DType::f32, DType::f64});
    if (scale->desc.elements() != 1) invalid("{}: {} is the scale; expected one element", name_, scale->described());
    common_.invert_device_scale = options.invert_scale;
    return;
  }
  if (options.invert_scale && options.scale.value_or(0) == 0) {
    invalid("{}: invert_scale divides by scale, which is {}; expected a nonzero number", name_,
            options.scale ? "0" : "not given");
  }
  common_.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(greater(common_.head_dim, 1))));
  if (options.invert_scale) common_.scale = 1 / common_.scale;
  if (!(std::abs(common_.scale) <= 1e38)) {
    invalid("{}: scale is {}; expected a finite number of at most 1e38 in magnitude", name_, common_.scale);
  }
}

void SdpaShapes::check_scores(const SdpaOptions& options) {
  common_.softcap = options.softcap.value_or(0);
  if (options.softcap && !(common_.softcap >= 1e-6 && common_.softcap <= 1e6))
    invalid("{}: softcap is {}; expected a number from 1e-6 to 1e6", name_, common_.softcap);
  if (const Value* mask = values_[kMask]) {
    check_type(name_, "the mask", *mask, {DType::boolean, DType::f32, common_.dtype});
    check_broadcasts(name_, "the mask", *mask, appended(out_batch_, {common_.heads, common_.q_len, common_.kv_len}),
                     "(..., heads, queries, keys)");
  }
  for (const auto& [value, role] :
       {std::pair(values_[kSlopes], "the slopes"), std::pair(values_[kSinks], "the sinks")}) {
    if (value == nullptr) continue;
    check_type(name_, role, *value, {DType::f16, DType::bf16, DType::f32, DType::f64});
    check_broadcasts(name_, role, *value, appended(batch_, {common_.heads}), "(..., heads)");
  }
}

void SdpaShapes::infer_dropout(const SdpaOptions& options) {
  const double p = options.dropout;
  if (!(p >= 0 && p <= 1)) invalid("{}: dropout is {}; expected a probability, from 0 to 1", name_, p);
  if (const Value* seed = values_[kSeed]) {
    check_type(name_, "the seed", *seed, {DType::s64});
    if (seed->desc.shape != Dims{2})
      invalid("{}: {} is the seed; expected (2): a seed and an offset", name_, seed->described());
  }
  common_.dropout.threshold = static_cast<u32>(std::min(std::ceil(p * 0x1p32), 0x1p32 - 1));
  common_.dropout.gain = p == 1 ? 0 : static_cast<float>(1 / (1 - p));
  common_.dropout.seed = options.seed;
  common_.dropout.offset = options.offset;
}

}  // namespace fusium::detail

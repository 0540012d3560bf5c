#include "graph/nodes/store.hpp"

#include <algorithm>
#include <bit>

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/outer_loop.hpp"

namespace fusium::detail {
namespace {

using enum StoreProblem::Operand;

std::array<const Value*, kOperands> operands_of(const StoreValues& values) {
  return {values.tokens,     values.positions,    values.page_table,
          values.cache.data, values.cache.scales, values.cache.zero_points};
}

int batch_rank(const Value& tokens) { return greater(tokens.desc.rank() - 3, 0); }

/// `leading`, and then `last`.
Dims extended(Dims leading, std::initializer_list<i64> last) {
  for (const i64 size : last) leading.push_back(size);
  return leading;
}

bool one_for_each_token(const StoreValues& values) {
  return values.positions != nullptr && values.positions->desc.rank() > batch_rank(*values.tokens);
}

/// Indices of shape (batch...) or (batch..., columns) as (batch..., 1, 1, columns).
TensorDesc as_columns(TensorDesc desc, bool has_columns) {
  for (int added = has_columns ? 1 : 0; added < 3; ++added) {
    desc.shape.push_back(1);
    desc.strides.push_back(0);
  }
  std::swap(desc.shape[-1], desc.shape[-3]);
  std::swap(desc.strides[-1], desc.strides[-3]);
  return desc;
}

class StoreNode final : public Node {
 public:
  StoreNode(std::string node_name, const StoreValues& values) : values_(values) {
    name = std::move(node_name);
    in_place = true;
    std::ranges::copy_if(operands_of(values), std::back_inserter(inputs), [](const Value* v) { return v != nullptr; });
    check_new_tokens(name, *values.tokens);
    check_cache();
    check_positions();
    if (values.cache.scales != nullptr) infer_fitted();
    for (const Value* target : targets()) check_target(*target);
  }

  [[nodiscard]] std::vector<const Value*> targets() const {
    std::vector<const Value*> written{values_.cache.data};
    if (fitted_[0]) written.push_back(values_.cache.scales);
    if (fitted_[1]) written.push_back(values_.cache.zero_points);
    return written;
  }

  void lower(const Needed&, std::vector<Call>& calls) const override { lower_store(name, values_, fitted_, calls); }

 private:
  [[nodiscard]] Dims batch() const { return subrange(values_.tokens->desc.shape, 0, batch_rank(*values_.tokens)); }

  void check_cache() {
    const Value& tokens = *values_.tokens;
    const Value& cache = *values_.cache.data;
    const Dims& shape = tokens.desc.shape;
    if (const Value* table = values_.page_table) {
      check_pages(name, *table, cache);
      check_broadcasts(name, "the page table", *table, extended(batch(), {table->desc.shape[-1]}), "(batch, pages)");
      if (shape.size() < 3 || cache.desc.shape[1] != shape[-3] || cache.desc.shape[3] != shape[-1]) {
        invalid(
            "{}: {} goes into the pool {}; expected (batch, heads, tokens, head size), with the pool's heads and size",
            name, tokens.described(), cache.described());
      }
    } else {
      Dims expected = shape;
      if (cache.desc.rank() >= 2) expected[-2] = cache.desc.shape[-2];
      if (cache.desc.shape != expected) {
        invalid("{}: {} goes into {}; expected the same shape but for the length", name, tokens.described(),
                cache.described());
      }
      if (expected[-2] > SdpaProblem::kMaxSize)
        fail(ErrorCode::unsupported, "{}: {} is too long; the limit is {}", name, cache.described(),
             SdpaProblem::kMaxSize);
    }
    groups_ = check_kv(name, values_.cache, is_floating(cache.desc.dtype) ? cache.desc.dtype : tokens.desc.dtype);
  }

  void check_positions() const {
    const Value& positions = *values_.positions;
    check_type(name, "the positions", positions, {DType::s32, DType::s64});
    const Dims each = extended(batch(), {values_.tokens->desc.shape[-2]});
    const bool by_token = one_for_each_token(values_);
    const Dims expected = by_token ? each : batch();
    if (broadcast_shapes(positions.desc.shape, expected) != expected ||
        (by_token && positions.desc.shape[-1] != each[-1])) {
      invalid("{}: {} holds the positions of {}; expected {}, for the first tokens, or {}, for all", name,
              positions.described(), values_.tokens->described(), to_string(batch()), to_string(each));
    }
  }

  /// Whether each token has its own. Throws if only some have.
  [[nodiscard]] bool by_token(const Value& side) const {
    Dims full = values_.cache.data->desc.shape;
    full[-1] = groups_;
    if (side.desc.rank() >= 2 && side.desc.elements() == TensorDesc(DType::f32, full).elements()) return true;
    if (side.desc.rank() < 2 || side.desc.shape[-2] == 1) return false;
    invalid("{}: {} varies by token, so it is written; expected {}, for every token, head and group of '{}'", name,
            side.described(), to_string(full), values_.cache.data->name);
  }

  void infer_fitted() {
    const KvValues& cache = values_.cache;
    fitted_ = {by_token(*cache.scales), cache.zero_points != nullptr && by_token(*cache.zero_points)};
    if (fitted_[1] && !fitted_[0]) {
      invalid("{}: the zero points {} vary by token, and the scales {} do not; expected the same shape", name,
              cache.zero_points->described(), cache.scales->described());
    }
  }

  void check_target(const Value& target) const {
    const Value* memory = target.locate().value;
    if (memory->role != Role::input)
      invalid("{}: '{}' is written in place; expected an input of the graph, or a view of one", name, target.name);
    check_writable(name, target);
    const auto shares = [&](const Value* input) { return input->locate().value == memory; };
    if (std::ranges::count_if(inputs, shares) > 1)
      invalid("{}: '{}' is written, and another argument is a part of '{}' too", name, target.name, memory->name);
  }

  StoreValues values_;
  i64 groups_ = 1;
  std::array<bool, 2> fitted_{};
};

}  // namespace

void check_new_tokens(std::string_view node, const Value& tokens) {
  check_type(node, "the tokens", tokens, {DType::f16, DType::bf16, DType::f32, DType::f64});
  const Dims& shape = tokens.desc.shape;
  if (shape.size() < 2)
    invalid("{}: {} has too few dimensions; expected (..., length, head size)", node, tokens.described());
  const i64 batch = TensorDesc(DType::f32, subrange(shape, 0, batch_rank(tokens))).elements();
  if (shape[-1] > SdpaProblem::kMaxHeadSize ||
      std::max({batch, shape.size() > 2 ? shape[-3] : 1, shape[-2]}) > SdpaProblem::kMaxSize) {
    fail(ErrorCode::unsupported, "{}: {} is too large; the limits are {} for the head size and {} for the others", node,
         tokens.described(), SdpaProblem::kMaxHeadSize, SdpaProblem::kMaxSize);
  }
}

NewTokens new_tokens(const TensorDesc& desc) {
  const auto size = [&](int d) { return static_cast<int>(desc.shape[d]); };
  return {head_layout(desc), desc.dtype, size(0), size(1), size(2), size(3)};
}

void check_writable(std::string_view node, const Value& value) {
  const TensorDesc& desc = value.desc;
  if (overlaps_itself(desc))
    invalid("{}: {} is written, but its strides {} overlap", node, value.described(), to_string(desc.strides));
  if (bits_of(desc.dtype) == 4 && !rows_start_on_bytes(desc)) {
    invalid("{}: {} is {} with strides {}; expected rows that start on bytes: a last stride of 1, and even others",
            node, value.described(), to_string(desc.dtype), to_string(desc.strides));
  }
}

void lower_store(const std::string& node, const StoreValues& values, std::array<bool, 2> fitted,
                 std::vector<Call>& calls) {
  const TensorDesc& tokens = values.tokens->desc;
  const TensorDesc& cache = values.cache.data->desc;
  const bool paged = values.page_table != nullptr;
  const i64 capacity = cache.shape[-2] * (paged ? values.page_table->desc.shape[-1] : 1);
  if (tokens.elements() == 0 || capacity == 0) return;

  // Every operand as (batch..., head, row, column). A pool's pages are left out until the batch is one dimension.
  const std::array operands = operands_of(values);
  const Dims batch = subrange(tokens.shape, 0, batch_rank(*values.tokens));
  const i64 heads = tokens.rank() > 2 ? tokens.shape[-3] : 1;
  const i64 groups = groups_of(values.cache);
  std::array<TensorDesc, kOperands> descs;
  std::array<i64, kOperands> page_strides{};
  for (int i = 0; i < kOperands; ++i) {
    TensorDesc desc = operands[i] != nullptr ? operands[i]->desc : TensorDesc();
    if (i == kPositions || i == kPageTable)
      desc = as_columns(desc, i == kPageTable ? paged : one_for_each_token(values));
    if (paged && i >= kCache && desc.rank() == 4) {
      page_strides[i] = desc.shape[0] > 1 ? desc.strides[0] : 0;
      desc = permuted(desc, std::array{1, 2, 3});
    }
    const i64 rows = i >= kCache ? cache.shape[-2] : tokens.shape[-2];
    descs[i] = broadcast_to(desc, extended(batch, {heads, rows, i > kCache ? groups : tokens.shape[-1]}));
  }
  const OuterLoop loop(descs, batch.size(), 1);
  for (int i = kCache; paged && i < kOperands; ++i) descs[i].strides[0] = page_strides[i];

  StoreProblem problem{.source = new_tokens(descs[kNew]),
                       .cache = kv_layout(values.cache, std::span(descs).subspan(kCache)),
                       .capacity = static_cast<int>(capacity),
                       .consecutive = !one_for_each_token(values),
                       .fits_scales = fitted[0],
                       .fits_zero_points = fitted[1]};
  if (values.positions != nullptr) problem.positions = side_layout(descs[kPositions]);
  if (paged) {
    problem.pages = {.table = side_layout(descs[kPageTable]),
                     .size_log2 = std::countr_zero(static_cast<u64>(cache.shape[2])),
                     .pool = static_cast<int>(cache.shape[0])};
  }
  loop.emit(node, problem, operands, calls);
}

void add_store(GraphState& graph, const std::string& name, const StoreValues& values) {
  auto node = std::make_unique<StoreNode>(graph.node_name("store", name), values);
  for (const Value* target : node->targets()) {
    for (const Value* value : {target, target->locate().value}) graph.values[value->index]->stored_into = true;
  }
  graph.nodes.push_back(std::move(node));
}

}  // namespace fusium::detail

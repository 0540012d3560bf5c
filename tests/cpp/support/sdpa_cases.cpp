#include "support/sdpa_cases.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/tensor.hpp"
#include "graph/lower.hpp"

namespace fusium::test {
namespace {

TensorDesc arranged(DType dtype, const Dims& shape, Arrangement arrangement) {
  const i64 heads = shape[1];
  const i64 rows = shape[2];
  const i64 columns = shape[3];
  const auto with_pitch = [&](i64 pitch, i64 step, std::size_t alignment) {
    return TensorDesc(dtype, shape, {heads * rows * pitch, rows * pitch, pitch, step}, alignment);
  };
  switch (arrangement) {
    case Arrangement::bshd: return {dtype, shape, Layout::bshd};
    case Arrangement::packed: {
      const i64 head = round_up(columns, 8);
      return {dtype, shape, {rows * 3 * heads * head, head, 3 * heads * head, 1}};
    }
    case Arrangement::transposed: return {dtype, shape, {heads * rows * columns, rows * columns, 1, rows}};
    case Arrangement::misaligned: return with_pitch(bits_of(dtype) == 4 ? columns | 2 : columns | 1, 1, size_of(dtype));
    case Arrangement::every_other: return with_pitch(2 * columns, 2, 16);
    default: return {dtype, shape};
  }
}

/// `shape` with size 1 in each dimension whose letter in `letters` is not among `spans`.
Dims spanning(Dims shape, std::string_view letters, std::string_view spans) {
  for (int d = 0; d < std::ssize(letters); ++d) {
    if (spans.find(letters[d]) == std::string_view::npos) shape[d] = 1;
  }
  return shape;
}

TensorDesc without_leading_ones(TensorDesc desc) {
  while (desc.rank() > 1 && desc.shape[0] == 1) {
    desc.strides = subrange(desc.strides, 1, desc.rank());
    desc.shape = subrange(desc.shape, 1, desc.rank());
  }
  return desc;
}

/// The first dimension of the tensors whose sequences have these extents.
i64 outer_size(const SdpaCase& c, const std::optional<ExtentsCase>& extents) {
  return extents && extents->packed ? 1 : c.batch;
}

Span span_of(const std::optional<ExtentsCase>& extents, i64 sequence, i64 size) {
  if (!extents) return {.begin = 0, .end = size};
  const i64 begin = extents->packed ? std::clamp<i64>(extents->values[sequence], 0, size) : 0;
  return {.begin = begin, .end = std::clamp(extents->values[sequence + (extents->packed ? 1 : 0)], begin, size)};
}

/// Adds K or V, and its scales and zero points.
void describe_cache(const SdpaCase& c, const std::string& name, i64 columns,
                    const std::optional<QuantizationCase>& quantization, std::map<std::string, TensorDesc>& descs) {
  constexpr i64 kSparePages = 3;
  Dims shape = c.pages ? Dims{c.batch * c.kv_len / c.pages->size + kSparePages, c.kv_heads, c.pages->size, columns}
                       : Dims{outer_size(c, c.keys), c.kv_heads, c.kv_len, columns};
  TensorDesc& desc = descs[name] = arranged(quantization ? quantization->dtype : c.dtype, shape, c.arrangement);
  if (c.arrangement == Arrangement::expanded) desc.strides[0] = desc.strides[1] = 0;
  if (!quantization) return;

  shape = spanning(shape, "bhl", quantization->spans);
  shape[3] = quantization->group == 0 ? 1 : columns / quantization->group;
  descs[name + "_scales"] = without_leading_ones(arranged(quantization->scales, shape, c.arrangement));
  if (quantization->zero_points)
    descs[name + "_zero_points"] = without_leading_ones(arranged(*quantization->zero_points, shape, c.arrangement));
}

const SdpaOptions kTopLeft{.causal = Causal::top_left};
const SdpaOptions kBottomRight{.causal = Causal::bottom_right};

std::vector<SdpaCase> cases_for_every_type() {
  using enum Arrangement;
  using enum Data;
  return {
      {.name = "example", .batch = 2, .heads = 4, .q_len = 128, .head_dim = 128, .lse = false},
      {.name = "one_element", .heads = 1, .q_len = 1, .head_dim = 1},
      {.name = "odd_lengths", .batch = 2, .heads = 3, .q_len = 197, .kv_len = 333, .arrangement = bshd},
      {.name = "top_left", .q_len = 401, .options = kTopLeft, .arrangement = bshd},
      {.name = "top_left_more_keys", .q_len = 100, .kv_len = 300, .options = kTopLeft},
      {.name = "top_left_more_queries", .q_len = 300, .kv_len = 100, .options = kTopLeft},
      {.name = "top_left_one_query", .q_len = 1, .kv_len = 50, .options = kTopLeft},
      {.name = "bottom_right", .q_len = 100, .kv_len = 300, .options = kBottomRight},
      {.name = "rows_without_keys", .q_len = 333, .kv_len = 70, .options = kBottomRight},
      {.name = "few_rows_without_keys", .q_len = 5, .kv_len = 2, .options = kBottomRight},
      {.name = "grouped",
       .batch = 2,
       .heads = 8,
       .kv_heads = 2,
       .q_len = 150,
       .options = kTopLeft,
       .arrangement = bshd},
      {.name = "group_of_seven",
       .batch = 2,
       .heads = 14,
       .kv_heads = 2,
       .q_len = 5,
       .kv_len = 200,
       .options = kBottomRight},
      {.name = "one_kv_head", .heads = 96, .kv_heads = 1, .q_len = 3, .kv_len = 150, .options = kBottomRight},
      {.name = "decode", .batch = 2, .heads = 8, .kv_heads = 2, .q_len = 1, .kv_len = 3001, .head_dim = 128},
      {.name = "decode_three_rows",
       .heads = 1,
       .q_len = 3,
       .kv_len = 2500,
       .options = kBottomRight,
       .arrangement = packed},
      {.name = "split_keys", .heads = 1, .q_len = 40, .kv_len = 5000, .options = kBottomRight, .lse = false},
      {.name = "split_top_left", .heads = 1, .q_len = 1500, .options = kTopLeft},
      {.name = "many_pieces", .batch = 30, .heads = 11, .q_len = 190, .kv_len = 40, .arrangement = bshd},
      {.name = "many_heads_of_128", .batch = 24, .heads = 11, .q_len = 65, .kv_len = 130, .head_dim = 128},
      {.name = "many_heads_of_200", .batch = 24, .heads = 11, .q_len = 65, .kv_len = 70, .head_dim = 200},
      {.name = "many_causal_pieces", .batch = 9, .heads = 16, .kv_heads = 8, .q_len = 270, .options = kTopLeft},
      {.name = "heads_past_65535", .batch = 3, .heads = 23000, .q_len = 2, .kv_len = 3, .head_dim = 8},
      {.name = "packed_qkv", .batch = 2, .q_len = 130, .options = kTopLeft, .arrangement = packed},
      {.name = "transposed", .q_len = 75, .kv_len = 140, .arrangement = transposed},
      {.name = "misaligned", .q_len = 75, .options = kTopLeft, .arrangement = misaligned},
      {.name = "heads_of_36", .batch = 2, .heads = 4, .kv_heads = 2, .q_len = 150, .head_dim = 36, .arrangement = bshd},
      {.name = "misaligned_decode", .q_len = 2, .kv_len = 1300, .head_dim = 61, .arrangement = misaligned},
      {.name = "every_other", .arrangement = every_other},
      {.name = "expanded", .batch = 2, .heads = 4, .arrangement = expanded},
      {.name = "strided_output", .arrangement = strided_output},
      {.name = "f32_output", .q_len = 130, .f32_output = true},
      {.name = "no_batch", .batch = 0},
      {.name = "no_queries", .q_len = 0, .kv_len = 5},
      {.name = "no_keys", .kv_len = 0},
      {.name = "no_head_dim", .head_dim = 0, .v_dim = 16},
      {.name = "no_v_dim", .head_dim = 16, .v_dim = 0},
      {.name = "scale", .options = {.scale = 0.3}},
      {.name = "inverted_scale", .options = {.scale = 5, .invert_scale = true}},
      {.name = "negative_scale", .q_len = 200, .options = {.causal = Causal::top_left, .scale = -0.5}},
      {.name = "zero_scale", .q_len = 200, .options = {.causal = Causal::top_left, .scale = 0}},
      {.name = "rising", .kv_len = 700, .data = rising},
      {.name = "rising_causal", .heads = 1, .q_len = 600, .options = kTopLeft, .data = rising},
      {.name = "needle", .kv_len = 500, .data = needle},
      {.name = "huge_scores", .kv_len = 300, .data = huge},
      {.name = "huge_split_scores", .heads = 1, .q_len = 1, .kv_len = 2222, .data = huge},
      {.name = "very_negative_scores", .kv_len = 300, .data = very_negative},
      {.name = "long_positive_sum", .heads = 1, .q_len = 17, .kv_len = 40000, .data = positive},
      {.name = "nan_head", .kv_len = 300, .data = nan_head},
      {.name = "nan_head_decode", .q_len = 1, .kv_len = 2000, .data = nan_head},
      {.name = "infinite_value", .kv_len = 300, .data = infinite_value},
  };
}

}  // namespace

std::map<std::string, TensorDesc> SdpaCase::inputs() const {
  std::map<std::string, TensorDesc> descs;
  descs["q"] = arranged(dtype, {outer_size(*this, queries), heads, q_len, head_dim}, arrangement);
  describe_cache(*this, "k", head_dim, k_quantization, descs);
  if (!v_in_k) describe_cache(*this, "v", v_dim, v_quantization, descs);
  if (mask) {
    const DType type = mask->type == MaskType::boolean ? DType::boolean
                       : mask->type == MaskType::f32   ? DType::f32
                                                       : dtype;
    const Dims shape = spanning({outer_size(*this, queries), heads, q_len, kv_len}, "bhqk", mask->spans);
    descs["mask"] = without_leading_ones(arranged(type, shape, mask->arrangement));
  }
  if (device_scale) descs["scale"] = {*device_scale, {1}};
  if (alibi) descs["slopes"] = {alibi->dtype, alibi->by_batch ? Dims{batch, heads} : Dims{heads}};
  if (sinks) descs["sinks"] = {sinks->dtype, sinks->by_batch ? Dims{batch, heads} : Dims{heads}};
  if (queries) descs[queries->packed ? "q_offsets" : "q_lengths"] = {queries->dtype, {std::ssize(queries->values)}};
  if (keys) descs[keys->packed ? "kv_offsets" : "kv_lengths"] = {keys->dtype, {std::ssize(keys->values)}};
  if (pages) descs["page_table"] = {pages->dtype, {batch, kv_len / pages->size}};
  if (device_seed) descs["seed"] = {DType::s64, {2}};
  if (backward) {
    const Dims shape = o().shape;
    descs["d_o"] = backward->d_o == Arrangement::expanded ? TensorDesc(dtype, shape, {0, 0, 0, 0})
                                                          : arranged(dtype, shape, backward->d_o.value_or(arrangement));
    if (backward->d_lse) descs["d_lse"] = {DType::f32, subrange(shape, 0, 3)};
  }
  for (const auto& [input, desc] : layouts) descs.at(input) = desc;
  return descs;
}

TensorDesc SdpaCase::o() const {
  return arranged(f32_output ? DType::f32 : dtype, {outer_size(*this, queries), heads, q_len, v_dim},
                  arrangement == Arrangement::strided_output ? Arrangement::misaligned : arrangement);
}

Span SdpaCase::rows_of(i64 sequence) const { return span_of(queries, sequence, q_len); }
Span SdpaCase::keys_of(i64 sequence) const { return span_of(keys, sequence, kv_len); }

SdpaCase::Added SdpaCase::add_to(Graph& graph) const {
  std::map<std::string, Tensor> tensors;
  for (const auto& [input, desc] : inputs()) tensors[input] = graph.input(input, desc);
  const auto find = [&](const std::string& input) {
    return tensors.contains(input) ? std::optional(tensors.at(input)) : std::nullopt;
  };
  const auto quantization = [&](const std::string& input) -> std::optional<Quantization> {
    const std::optional<Tensor> scales = find(input + "_scales");
    if (!scales) return std::nullopt;
    return Quantization{.scales = *scales, .zero_points = find(input + "_zero_points")};
  };

  SdpaOptions all = options;
  if (device_scale) all.scale.reset();
  all.mask = find("mask");
  all.scale_tensor = find("scale");
  all.alibi = find("slopes");
  all.sinks = find("sinks");
  all.q_lengths = find("q_lengths");
  all.kv_lengths = find("kv_lengths");
  all.q_offsets = find("q_offsets");
  all.kv_offsets = find("kv_offsets");
  all.page_table = find("page_table");
  all.seed_tensor = find("seed");
  all.k_quantization = quantization("k");
  all.v_quantization = quantization("v");
  const Tensor v = v_in_k ? graph.slice(tensors.at("k"), 3, 0, v_dim) : tensors.at("v");
  const SdpaResult result = graph.sdpa(tensors.at("q"), tensors.at("k"), v, all);
  return {.inputs = std::move(tensors), .result = result, .v = v, .options = all};
}

std::optional<SdpaProblem> SdpaCase::problem() const {
  Graph graph;
  const SdpaResult result = add_to(graph).result;
  graph.output(result.o, o());
  if (lse) graph.output(result.lse);
  if (lse_rest) graph.output(result.lse_rest);
  const std::vector<detail::Call> calls = detail::lower(detail::state_of(graph));
  return calls.empty() ? std::nullopt : std::optional(std::get<SdpaProblem>(calls.front().problem));
}

std::vector<SdpaCase> sdpa_cases() {
  std::vector<SdpaCase> cases;
  const auto add = [&](SdpaCase c, DType dtype) {
    c.dtype = dtype;
    c.name = fmt::format("{}_{}", c.name, to_string(dtype));
    cases.push_back(c);
  };
  for (const SdpaCase& c : cases_for_every_type()) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) add(c, dtype);
  }
  for (const DType dtype : {DType::f32, DType::bf16}) add({.name = "wide_range", .data = Data::wide_range}, dtype);

  // The 16-bit types differ only in an instruction's name, so they take turns.
  int turn = 0;
  for (const auto& [head_dim, v_dim] : std::vector<std::pair<i64, i64>>{{4, 4},
                                                                        {32, 32},
                                                                        {40, 40},
                                                                        {72, 72},
                                                                        {77, 51},
                                                                        {96, 96},
                                                                        {128, 128},
                                                                        {160, 160},
                                                                        {192, 128},
                                                                        {192, 192},
                                                                        {256, 256},
                                                                        {256, 32},
                                                                        {24, 256}}) {
    const SdpaCase c{.name = fmt::format("head_{}_{}", head_dim, v_dim),
                     .q_len = 140,
                     .kv_len = 270,
                     .head_dim = head_dim,
                     .v_dim = v_dim,
                     .options = kBottomRight,
                     .arrangement = Arrangement::packed};
    add(c, DType::f32);
    add(c, turn++ % 2 == 0 ? DType::f16 : DType::bf16);
  }
  for (const SdpaCase& c : sdpa_option_cases()) add(c, c.dtype);
  return cases;
}

}  // namespace fusium::test

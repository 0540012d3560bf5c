#include "support/sdpa_cases.hpp"

#include <fmt/format.h>

#include <cmath>
#include <limits>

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
    case Arrangement::misaligned: return with_pitch(columns | 1, 1, size_of(dtype));
    case Arrangement::every_other: return with_pitch(2 * columns, 2, 16);
    default: return {dtype, shape};
  }
}

TensorDesc keys(const SdpaCase& c, i64 columns) {
  TensorDesc desc = arranged(c.dtype, {c.batch, c.kv_heads, c.kv_len, columns}, c.arrangement);
  if (c.arrangement == Arrangement::expanded) desc.strides[0] = desc.strides[1] = 0;
  return desc;
}

/// Overwrites column 0, through which alone the tests steer scores.
void set_first_column(HostTensor& tensor, const std::function<double(i64 row)>& value) {
  tensor.transform([&](const Dims& i, double x) { return i[3] == 0 ? value(i[2]) : x; });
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
      {.name = "many_causal_pieces", .batch = 9, .heads = 16, .kv_heads = 8, .q_len = 270, .options = kTopLeft},
      {.name = "heads_past_65535", .batch = 3, .heads = 23000, .q_len = 2, .kv_len = 3, .head_dim = 8},
      {.name = "packed_qkv", .batch = 2, .q_len = 130, .options = kTopLeft, .arrangement = packed},
      {.name = "transposed", .q_len = 75, .kv_len = 140, .arrangement = transposed},
      {.name = "misaligned", .q_len = 75, .options = kTopLeft, .arrangement = misaligned},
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

TensorDesc SdpaCase::q() const { return arranged(dtype, {batch, heads, q_len, head_dim}, arrangement); }
TensorDesc SdpaCase::k() const { return keys(*this, head_dim); }
TensorDesc SdpaCase::v() const { return keys(*this, v_dim); }

TensorDesc SdpaCase::o() const {
  return arranged(f32_output ? DType::f32 : dtype, {batch, heads, q_len, v_dim},
                  arrangement == Arrangement::strided_output ? Arrangement::misaligned : arrangement);
}

void SdpaCase::fill(HostTensor& q, HostTensor& k, HostTensor& v) const {
  q.fill_normal(1, data == Data::peaked ? 3 : data == Data::positive ? 0.01 : 1);
  k.fill_normal(2);
  v.fill_normal(3);
  const double large = dtype == DType::f16 ? 32768 : 131072;
  const auto power = [&](const Dims& i) {
    return std::pow(10, 36.0 * static_cast<double>(i[3]) / static_cast<double>(head_dim - 1) - 18);
  };
  switch (data) {
    case Data::peaked: break;
    case Data::rising:
      set_first_column(q, [](i64) { return 8; });
      set_first_column(k, [](i64 key) { return static_cast<double>(key) / 16; });
      break;
    case Data::needle:
      set_first_column(q, [](i64 row) { return static_cast<double>(4 + row); });
      set_first_column(k, [&](i64 key) { return key == kv_len - 100 ? 24 : 0; });
      break;
    case Data::huge:
    case Data::very_negative:
      q.fill([&](const Dims&) { return data == Data::huge ? large : -large; });
      k.fill([&](const Dims&) { return large; });
      break;
    case Data::positive: v.transform([](const Dims&, double x) { return 1 + std::abs(x); }); break;
    case Data::nan_head:
      q.transform([](const Dims& i, double x) { return i[1] == 1 ? std::numeric_limits<double>::quiet_NaN() : x; });
      break;
    case Data::infinite_value:
      v.transform([](const Dims& i, double x) {
        return i[2] == 200 && i[3] == 5 ? std::numeric_limits<double>::infinity() : x;
      });
      break;
    case Data::wide_range:
      q.transform([&](const Dims& i, double x) { return x * power(i); });
      k.transform([&](const Dims& i, double x) { return x / power(i); });
      v.transform([](const Dims&, double x) { return x * 1e25; });
      break;
  }
}

std::optional<SdpaProblem> SdpaCase::problem() const {
  Graph graph;
  const SdpaResult result = graph.sdpa(graph.input("q", q()), graph.input("k", k()), graph.input("v", v()), options);
  graph.output(result.o, o());
  if (lse) graph.output(result.lse);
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
  return cases;
}

}  // namespace fusium::test

#include "support/sdpa_inputs.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <set>

namespace fusium::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Overwrites column 0, through which alone the tests steer scores.
void set_first_column(HostTensor& tensor, const std::function<double(i64 row)>& value) {
  tensor.transform([&](const Dims& i, double x) { return i[3] == 0 ? value(i[2]) : x; });
}

void shape_data(const SdpaCase& c, HostTensor& q, HostTensor& k, HostTensor& v) {
  const double large = c.dtype == DType::f16 ? 32768 : 131072;
  const auto power = [&](const Dims& i) {
    return std::pow(10, 36.0 * static_cast<double>(i[3]) / static_cast<double>(c.head_dim - 1) - 18);
  };
  switch (c.data) {
    case Data::peaked: break;
    case Data::rising:
      set_first_column(q, [](i64) { return 8; });
      set_first_column(k, [](i64 key) { return static_cast<double>(key) / 16; });
      break;
    case Data::needle:
      set_first_column(q, [](i64 row) { return static_cast<double>(4 + row); });
      set_first_column(k, [&](i64 key) { return key == c.kv_len - 100 ? 24 : 0; });
      break;
    case Data::huge:
    case Data::very_negative:
      q.fill([&](const Dims&) { return c.data == Data::huge ? large : -large; });
      k.fill([&](const Dims&) { return large; });
      break;
    case Data::positive: v.transform([](const Dims&, double x) { return 1 + std::abs(x); }); break;
    case Data::nan_head: q.transform([](const Dims& i, double x) { return i[1] == 1 ? kNan : x; }); break;
    case Data::infinite_value:
      v.transform([](const Dims& i, double x) { return i[2] == 200 && i[3] == 5 ? kInfinity : x; });
      break;
    case Data::wide_range:
      q.transform([&](const Dims& i, double x) { return x * power(i); });
      k.transform([&](const Dims& i, double x) { return x / power(i); });
      v.transform([](const Dims&, double x) { return x * 1e25; });
      break;
  }
}

/// K or V, with values of a deviation near 1. Quantized ones use all of their type, and a few scales are negative.
void fill_cache(SdpaInputs& inputs, const std::string& name, unsigned seed) {
  HostTensor& data = inputs.at(name);
  const DType dtype = data.desc().dtype;
  if (is_floating(dtype)) return data.fill_normal(seed);

  std::mt19937 generator(seed);
  const auto fill_uniform = [&](HostTensor& tensor, double low, double high) {
    tensor.fill([&](const Dims&) { return std::uniform_real_distribution(low, high)(generator); });
  };
  const double low = rounded(-kInfinity, dtype);
  const double high = rounded(kInfinity, dtype);
  const double range = high - low;
  fill_uniform(data, low, high);
  HostTensor& scales = inputs.at(name + "_scales");
  fill_uniform(scales, 2 / range, 4 / range);
  scales.transform([&](const Dims&, double x) { return generator() % 8 == 0 ? -x : x; });

  if (!inputs.contains(name + "_zero_points")) return;
  HostTensor& zero_points = inputs.at(name + "_zero_points");
  const double most = rounded(high - range / 4, zero_points.desc().dtype);
  fill_uniform(zero_points, rounded(most - range / 2, zero_points.desc().dtype), most);
}

bool shows(const SdpaCase& c, Pattern pattern, const Dims& index, std::mt19937& generator) {
  const i64 row = index[2];
  const i64 key = index[3];
  const i64 faced = row + c.kv_len - c.q_len;
  const i64 padding = (index[0] + 1) * c.kv_len / (c.batch + 1) - 7 * index[1];
  const auto document = [&](i64 token) { return static_cast<i64>(std::sqrt(token + 37 * index[0])) / 4; };
  switch (pattern) {
    case Pattern::all: break;
    case Pattern::padding: return key < c.kv_len - padding;
    case Pattern::left_padding: return key >= padding;
    case Pattern::documents: return key <= faced && document(key) == document(faced);
    case Pattern::window: return key <= faced && key > faced - 100;
    case Pattern::blocks: return (index[0] + index[1] + row / 128 + key / 128) % 3 == 0;
    case Pattern::scattered: return generator() % 3 != 0;
    case Pattern::corner: return row < 33 && key < 33;
  }
  return true;
}

double lowest_of(DType dtype) {
  return dtype == DType::f16 ? -65504 : dtype == DType::bf16 ? -0x1.fep127 : std::numeric_limits<float>::lowest();
}

void fill_mask(const SdpaCase& c, const MaskCase& mask, HostTensor& tensor) {
  const DType dtype = tensor.desc().dtype;
  std::mt19937 generator(4);  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<double> bias(0, 2);
  tensor.fill([&](const Dims& own) -> double {
    Dims index{0, 0, 0, 0};
    for (int d = -own.size(); d < 0; ++d) index[d] = own[d];
    const bool shown = shows(c, mask.pattern, index, generator);
    if (dtype == DType::boolean) return shown ? 1 : 0;
    if (!shown) return mask.lowest ? lowest_of(dtype) : -kInfinity;
    return mask.shown == Shown::bias ? bias(generator) : mask.shown == Shown::zero ? 0 : 0.75 * lowest_of(dtype);
  });
  if (dtype != DType::boolean) return;
  for (std::byte& byte : tensor.storage()) {  // Any bit makes a boolean true.
    if (byte == std::byte{1}) byte <<= generator() % 8;
  }
}

/// Shuffled pages. Unused entries are garbage, and stand for the pool's first and last page, which no sequence has.
void fill_page_table(const SdpaCase& c, const PagesCase& pages, HostTensor& table) {
  std::vector<double> numbers(table.desc().elements());
  std::iota(numbers.begin(), numbers.end(), 1);
  std::ranges::shuffle(numbers, std::mt19937(5));  // NOLINT(bugprone-random-generator-seed)
  table.fill([&](const Dims& i) {
    const bool used = i[1] * pages.size < c.keys_of(i[0]).end;
    if (!used || (pages.stray && i[0] == 0 && i[1] < 2)) return i[1] % 2 == 0 ? -1e15 : 1e15;
    return numbers[i[0] * table.desc().shape[1] + i[1]];
  });
}

/// Puts NaN into each row of the named tensors whose first and third index are not among `used`.
void poison(SdpaInputs& inputs, std::initializer_list<std::string> names, const std::set<std::pair<i64, i64>>& used) {
  const Dims shape = inputs.at(*names.begin()).desc().shape;
  for (const std::string& name : names) {
    if (!inputs.contains(name)) continue;
    HostTensor& tensor = inputs.at(name);
    const TensorDesc& desc = tensor.desc();
    if (!is_floating(desc.dtype) || desc.rank() < 4 || desc.shape[0] != shape[0] || desc.shape[2] != shape[2]) continue;
    tensor.transform([&](const Dims& i, double x) { return used.contains({i[0], i[2]}) ? x : kNan; });
  }
}

void poison_outside_sequences(const SdpaCase& c, SdpaInputs& inputs) {
  std::set<std::pair<i64, i64>> rows;
  std::set<std::pair<i64, i64>> slots;
  for (i64 b = 0; b < c.batch; ++b) {
    for (i64 row = c.rows_of(b).begin; row < c.rows_of(b).end; ++row)
      rows.emplace(c.queries && c.queries->packed ? 0 : b, row);
    for (i64 key = c.keys_of(b).begin; key < c.keys_of(b).end; ++key) slots.insert(slot_of(c, inputs, b, key));
  }
  poison(inputs, {"q"}, rows);
  poison(inputs, {"k", "v", "k_scales", "v_scales"}, slots);
}

}  // namespace

SdpaInputs make_inputs(const SdpaCase& c) {
  SdpaInputs inputs;
  for (const auto& [name, desc] : c.inputs()) inputs.emplace(name, desc);
  inputs.at("q").fill_normal(1, c.data == Data::peaked ? 3 : c.data == Data::positive ? 0.01 : 1);
  fill_cache(inputs, "k", 2);
  if (!c.v_in_k) fill_cache(inputs, "v", 3);
  shape_data(c, inputs.at("q"), inputs.at("k"), inputs.at(c.v_in_k ? "k" : "v"));

  const auto fill_by_turns = [&](const std::string& name, const auto& values) {
    std::size_t turn = 0;
    if (inputs.contains(name))
      inputs.at(name).fill([&](const Dims&) { return static_cast<double>(values[turn++ % values.size()]); });
  };
  fill_by_turns("scale", std::array{c.options.scale.value_or(1)});
  fill_by_turns("slopes", std::array{0.25, 0.01, 0.06, 0.0, 0.002});
  fill_by_turns("sinks", std::array{8.0, -3.0, 12.5, -kInfinity, 6.0});
  if (c.queries) fill_by_turns(c.queries->packed ? "q_offsets" : "q_lengths", c.queries->values);
  if (c.keys) fill_by_turns(c.keys->packed ? "kv_offsets" : "kv_lengths", c.keys->values);
  if (c.mask) fill_mask(c, *c.mask, inputs.at("mask"));
  if (c.pages) fill_page_table(c, *c.pages, inputs.at("page_table"));
  if (c.queries || c.keys || c.pages) poison_outside_sequences(c, inputs);
  return inputs;
}

HostBindings bindings_of(const SdpaCase::Added& added, SdpaInputs& inputs) {
  HostBindings bindings;
  for (const auto& [name, tensor] : added.inputs) bindings.emplace_back(tensor, &inputs.at(name));
  return bindings;
}

std::pair<i64, i64> slot_of(const SdpaCase& c, const SdpaInputs& inputs, i64 sequence, i64 key) {
  if (!c.pages) return {c.keys && c.keys->packed ? 0 : sequence, key};
  const auto page = static_cast<i64>(inputs.at("page_table").at({sequence, key / c.pages->size}));
  return {std::clamp<i64>(page, 0, inputs.at("k").desc().shape[0] - 1), key % c.pages->size};
}

}  // namespace fusium::test

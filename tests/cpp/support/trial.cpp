#include "support/trial.hpp"

#include <fmt/format.h>

#include <cmath>

namespace fusium::test {
namespace {

/// Larger numbers come from a mask's lowest value, and say nothing of the errors in the others.
bool is_ordinary(double value) { return std::abs(value) < 3e4; }

}  // namespace

TensorDesc in_whole_bytes(TensorDesc desc) {
  if (bits_of(desc.dtype) != 4) return desc;
  desc.dtype = DType::u8;
  desc.shape[-1] = ceil_div(desc.shape[-1], 2);
  for (int d = 0; d + 1 < desc.rank(); ++d) desc.strides[d] /= 2;
  return desc;
}

double epsilon_of(DType dtype) {
  return dtype == DType::bf16 ? 0x1p-8 : dtype == DType::f16 ? 0x1p-11 : dtype == DType::f32 ? 0x1p-24 : 0x1p-53;
}

Tensor Trial::read(const std::string& name, const TensorDesc& desc) {
  return inputs.emplace_back(graph.input(name, desc), in_whole_bytes(desc)).first;
}

Tensor Trial::read(const std::string& name, const TensorDesc& desc, const std::vector<double>& cycle) {
  const Tensor tensor = read(name, desc);
  std::size_t next = 0;
  inputs.back().second.fill([&](const Dims&) { return cycle[next++ % cycle.size()]; });
  return tensor;
}

Tensor Trial::cache(const std::string& name, const TensorDesc& desc) {
  return written.emplace_back(graph.input(name, desc), in_whole_bytes(desc)).first;
}

void Trial::output(const Tensor& tensor, const std::optional<TensorDesc>& desc) {
  graph.output(tensor, desc.value_or(tensor.desc()));
  written.emplace_back(tensor, in_whole_bytes(tensor.desc()));
}

Results Trial::run_on(const Target& target) {
  auto results = written;
  HostBindings in;
  HostBindings out;
  for (auto& [tensor, host] : inputs) in.emplace_back(tensor, &host);
  for (auto& [tensor, host] : results) out.emplace_back(tensor, &host);
  Results values;
  if (!run(graph, target, in, out)) return values;
  for (const auto& [tensor, host] : results) values.push_back(host.values());
  return values;
}

std::string Trial::described() const {
  std::string text = notes;
  for (const auto* side : {&inputs, &written}) {
    for (const auto& [tensor, host] : *side) {
      const TensorDesc& desc = tensor.desc();
      text += fmt::format("\n  {}: {} {}, strides {}, alignment {}", tensor.name(), to_string(desc.dtype),
                          to_string(desc.shape), to_string(desc.strides), desc.alignment);
    }
  }
  return text;
}

Judge::Judge(Trial& trial) {
  const Results plain = trial.plain_formula ? trial.plain_formula() : Results();
  for (std::vector<double>& values : trial.run_on(reference())) {
    const std::size_t index = expected_.size();
    const Tensor& tensor = trial.written[index].first;
    const double rounding = epsilon_of(tensor.desc().dtype);
    double largest = trial.least_scale;
    double plain_error = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!is_ordinary(values[i]) && !plain.empty()) continue;
      if (std::isfinite(values[i])) largest = std::max(largest, std::abs(values[i]));
      if (plain.empty()) continue;
      plain_error = std::max(plain_error, std::abs(plain[index].at(i) - values[i]) - rounding * std::abs(values[i]));
    }
    const double noise = trial.noise * largest;
    // In 16 bits the plain formula may be worthless, as it is for ALiBi over a long distance.
    EXPECT_TRUE(trial.noise > 1e-4 || plain_error <= 100 * noise)
        << "the plain formula and the reference disagree on " << tensor.name();
    expected_.push_back({.name = tensor.name(),
                         .values = std::move(values),
                         .relative = trial.noise == 0 ? 0 : 2 * rounding + trial.noise,
                         .absolute = noise + std::min(3 * plain_error, 16 * noise)});
  }
}

testing::AssertionResult Judge::accepts(const Results& results) const {
  if (results.size() != expected_.size()) return testing::AssertionFailure() << "the engine refused";
  for (std::size_t index = 0; index < results.size(); ++index) {
    const auto& [name, values, relative, absolute] = expected_[index];
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double value = results[index][i];
      const double allowed = std::isfinite(values[i]) ? relative * std::abs(values[i]) + absolute : 0;
      if (value == values[i] || (std::isnan(value) && std::isnan(values[i])) || std::abs(value - values[i]) <= allowed)
        continue;
      return testing::AssertionFailure() << fmt::format("element {} of {} is {}; expected {} within {}", i, name, value,
                                                        values[i], allowed);
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace fusium::test

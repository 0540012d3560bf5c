#include <gtest/gtest.h>

#include <cmath>
#include <deque>

#include "support/kernels.hpp"
#include "support/run.hpp"

namespace fusium::test {
namespace {

using enum DType;

struct MergeCase {
  std::string name;
  int parts;
  TensorDesc even;  ///< The parts' outputs take turns.
  TensorDesc odd;
  std::optional<TensorDesc> out{};
  bool with_lse = true;
};

/// Rows take turns to be ordinary, very negative, empty in some parts or in all, and NaN.
double lse_at(i64 row, int part, double random) {
  const std::array kinds{
      3 * random,  random - 3e4, part % 2 == 0 ? -HUGE_VAL : random, -HUGE_VAL, part == 0 ? std::nan("") : -HUGE_VAL,
      200.0 * part};
  return kinds[row % kinds.size()];
}

class Merge : public testing::TestWithParam<MergeCase> {
 protected:
  Merge() {
    const MergeCase& c = GetParam();
    const Dims rows(std::span(c.even.shape.begin(), c.even.shape.end() - 1));
    std::vector<SdpaResult> parts;
    for (int part = 0; part < c.parts; ++part) {
      HostTensor& o = hosts_.emplace_back(part % 2 == 0 ? c.even : c.odd);
      HostTensor& lse =
          hosts_.emplace_back(TensorDesc(f32, rows, part % 2 == 0 ? Layout::contiguous : Layout::channels_last));
      o.fill_normal(2 * part);
      lse.fill_normal(2 * part + 1);
      // An LSE of this size is too coarse to be rounded on the way, as it is among many parts.
      const auto kind_of = [&](i64 row) { return c.parts > 16 && row % 6 == 1 ? 0 : row; };
      lse.transform([&](const Dims& at, double random) { return lse_at(kind_of(at[-1]), part, random); });
      o.transform(
          [&](const Dims& at, double value) { return lse_at(at[-2], part, 0) == -HUGE_VAL ? std::nan("") : value; });
      parts.push_back({.o = graph_.input("o", o.desc()), .lse = graph_.input("lse", lse.desc())});
      inputs_.insert(inputs_.end(), {{parts.back().o, &o}, {parts.back().lse, &lse}});
    }
    result_ = graph_.merge(parts);
    graph_.output(result_.o, c.out.value_or(result_.o.desc()));
    if (c.with_lse) graph_.output(result_.lse);
  }

  /// The plain formula in f64: each row's output, and then its LSE.
  [[nodiscard]] std::pair<std::vector<double>, std::vector<double>> exact() const {
    std::vector<double> outputs;
    std::vector<double> lses;
    for_each_index(result_.lse.desc().shape, [&](const Dims& row) {
      double base = -1e300;
      double total = 0;
      for (std::size_t i = 1; i < hosts_.size(); i += 2) base = std::fmax(base, hosts_[i].at(row));
      for (std::size_t i = 1; i < hosts_.size(); i += 2) total += std::exp(hosts_[i].at(row) - base);
      lses.push_back(base + std::log(total));
      Dims at = row;
      for (at.push_back(0); at[-1] < result_.o.desc().shape[-1]; ++at[-1]) {
        double& sum = outputs.emplace_back();
        for (std::size_t i = 1; i < hosts_.size(); i += 2) {
          if (hosts_[i].at(row) != -HUGE_VAL) sum += std::exp(hosts_[i].at(row) - base) / total * hosts_[i - 1].at(at);
        }
      }
    });
    return {outputs, lses};
  }

  void expect_accurate(const Target& target) {
    HostTensor o(result_.o.desc());
    HostTensor lse(result_.lse.desc());
    HostBindings outputs{{result_.o, &o}};
    if (GetParam().with_lse) outputs.emplace_back(result_.lse, &lse);
    ASSERT_EQ(run(graph_, target, inputs_, outputs), target.engine != "sm90");
    if (target.engine == "sm90") return;

    const auto [exact_o, exact_lse] = exact();
    std::vector<double> plain = exact_o;
    for (double& value : plain) value = rounded(value, o.desc().dtype);
    EXPECT_LE(relative_error(o.values(), exact_o), allowed_error(relative_error(plain, exact_o), o.desc().dtype));
    const std::vector<double> lses = lse.values();
    for (std::size_t i = 0; GetParam().with_lse && i < lses.size(); ++i)
      ASSERT_LE(relative_error({lses[i], 1}, {exact_lse[i], 1}), allowed_error(0, f32)) << "row " << i;
  }

  Graph graph_;
  std::deque<HostTensor> hosts_;
  HostBindings inputs_;
  SdpaResult result_;
};

TEST_P(Merge, OnCpu) {
  expect_accurate(reference());
  for_each_cpu_target([&](const Target& target) { expect_accurate(target); });
}

TEST_P(Merge, OnGpu) {
  REQUIRE_GPU();
  for_each_gpu_target([&](const Target& target) { expect_accurate(target); });
}

TEST_P(Merge, KernelsCompileCleanly) { expect_clean_kernels(graph_); }

std::vector<MergeCase> merge_cases() {
  const Dims shape{2, 3, 37, 128};
  return {
      {"one", 1, {f32, {13, 576}}, {}},
      {"two_layouts", 2, {bf16, shape, Layout::bshd}, {bf16, shape}},
      {"into_another_type", 3, {f16, {3, 50, 72}}, {f16, {3, 50, 72}}, TensorDesc(f32, {3, 50, 72}), false},
      {"odd_strides", 5, {f32, {3, 13, 21}, {273, 1, 13}, 4}, {f32, {3, 13, 21}, {0, 23, 1}, 4}},
      {"many_dimensions", 2, {f16, {2, 3, 2, 7, 8}}, {f16, {2, 3, 2, 7, 8}, {8, 16, 48, 96, 1}}},
      {"more_than_a_kernel_takes", 35, {bf16, {2, 13, 16}}, {bf16, {2, 13, 16}}},
      {"batch_past_65535", 2, {f16, {66000, 2, 2}}, {f16, {66000, 2, 2}, Layout::channels_last}},
      {"no_columns", 2, {f32, {13, 0}}, {f32, {13, 0}}},
  };
}

INSTANTIATE_TEST_SUITE_P(Cases, Merge, testing::ValuesIn(merge_cases()), [](const auto& c) { return c.param.name; });

TEST(MergeErrors, NameThePart) {
  Graph g;
  const SdpaResult part{.o = g.input("o", {f16, {2, 8}}), .lse = g.input("lse", {f32, {2}})};
  const auto refuses = [&](const std::vector<SdpaResult>& parts, const std::vector<std::string>& words) {
    return throws([&] { g.merge(parts); }, ErrorCode::invalid_argument, words);
  };
  EXPECT_TRUE(refuses({}, {"no parts"}));
  EXPECT_TRUE(refuses({part, {g.input("wide", {f32, {2, 8}}), part.lse}}, {"'wide' (2, 8) is f32", "'o'"}));
  EXPECT_TRUE(refuses({part, {part.o, g.input("long", {f32, {3}})}}, {"'long' (3)", "(2) in f32"}));
}

}  // namespace
}  // namespace fusium::test

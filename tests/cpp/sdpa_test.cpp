// Every engine against the reference, by the accuracy rule.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "support/run.hpp"
#include "support/sdpa_formula.hpp"

namespace fusium::test {
namespace {

/// Rows of a mask's lowest number are judged apart, since theirs would hide any error in the others.
double lse_error(const std::vector<double>& values, const std::vector<double>& expected) {
  const auto error_among = [&](bool enormous) {
    std::vector<double> some = values;
    std::vector<double> some_expected = expected;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      if ((expected[i] < -3e4) != enormous) some.at(i) = some_expected[i] = 0;
    }
    return relative_error(some, some_expected);
  };
  return std::max(error_among(false), error_among(true));
}

class Sdpa : public testing::TestWithParam<SdpaCase> {
 protected:
  void prepare() {
    expected_ = attend(reference(), TensorDesc(DType::f64, case_.o().shape)).value_or(SdpaOutputs());
    const SdpaOutputs plain = plain_formula(case_, inputs_);
    const double plain_error = relative_error(plain.o, expected_.o);
    const double plain_lse_error = lse_error(plain.lse, expected_.lse);
    const double rough = case_.dtype == DType::f32 ? 1e-5 : case_.dtype == DType::f16 ? 1e-2 : 8e-2;
    ASSERT_LE(plain_error, case_.data == Data::peaked ? rough : 1) << "the plain formula and the reference disagree";
    ASSERT_LE(plain_lse_error, rough) << "the plain formula and the reference disagree";

    allowed_ = allowed_error(plain_error, case_.dtype);
    // LSE is f32 whatever the type, but a 16-bit problem's weights are only as good as rounding them leaves worthwhile.
    // Its scores may be, too, where tanh or dequantization comes before them.
    allowed_lse_ = case_.dtype == DType::f32 ? 3e-6 : 1e-5;
    if (case_.dtype != DType::f32 && (case_.options.softcap || case_.k_quantization))
      allowed_lse_ = std::max(allowed_lse_, allowed_error(plain_lse_error, case_.dtype));
  }

  /// Returns whether the engine accepted.
  bool check(const Target& target) {
    const std::optional<SdpaOutputs> outputs = attend(target, case_.o());
    if (!outputs) return false;
    EXPECT_LE(relative_error(outputs->o, expected_.o), allowed_);
    EXPECT_LE(lse_error(outputs->lse, expected_.lse), allowed_lse_);
    return true;
  }

 private:
  std::optional<SdpaOutputs> attend(const Target& target, const TensorDesc& o_desc) {
    Graph graph;
    const SdpaCase::Added added = case_.add_to(graph);
    const SdpaResult& result = added.result;
    HostTensor o(o_desc);
    HostTensor lse(result.lse.desc());
    HostBindings outputs{{result.o, &o}};
    if (case_.lse) outputs.emplace_back(result.lse, &lse);
    for (const auto& [tensor, host] : outputs) graph.output(tensor, host->desc());
    if (!run(graph, target, bindings_of(added, inputs_), outputs)) return std::nullopt;
    return SdpaOutputs{.o = o.values(), .lse = case_.lse ? lse.values() : std::vector<double>()};
  }

  SdpaCase case_ = GetParam();
  SdpaInputs inputs_ = make_inputs(case_);
  SdpaOutputs expected_;
  double allowed_ = 0;
  double allowed_lse_ = 0;
};

TEST_P(Sdpa, OnCpu) {
  ASSERT_NO_FATAL_FAILURE(prepare());
  for_each_cpu_target([&](const Target& target) { EXPECT_TRUE(check(target)); });
}

TEST_P(Sdpa, OnGpu) {
  REQUIRE_GPU();
  ASSERT_NO_FATAL_FAILURE(prepare());
  for_each_gpu_target([&](const Target& target) { EXPECT_TRUE(check(target) || target.engine == "sm90"); });
}

INSTANTIATE_TEST_SUITE_P(Cases, Sdpa, testing::ValuesIn(sdpa_cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace fusium::test

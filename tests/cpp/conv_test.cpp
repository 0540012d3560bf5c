// Linear layers and convolutions on every engine against the reference, by the accuracy rule.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>

#include "cuda/chain_planning.hpp"
#include "cuda/sm90/conv_tiling.hpp"
#include "graph/lower.hpp"
#include "support/conv_cases.hpp"
#include "support/kernels.hpp"
#include "support/trial.hpp"

namespace fusium::test {
namespace {

void fill_operands(const ConvCase& c, HostTensor& x, HostTensor& weight) {
  const i64 depth = greater(weight.desc().elements() / c.out, 1);
  x.fill_normal(1);
  weight.fill_normal(2, 2 / std::sqrt(static_cast<double>(depth)));
  const auto power = [&](const Dims& i) {
    return std::pow(10, 36.0 * static_cast<double>(i[1]) / static_cast<double>(c.in - 1) - 18);
  };
  const auto in_the_middle = [&](const Dims& index) {
    return std::ranges::equal(index, x.desc().shape, [](i64 i, i64 size) { return i == size / 2; });
  };
  switch (c.values) {
    case Values::normal: break;
    case Values::positive:
      for (HostTensor* tensor : {&x, &weight})
        tensor->transform([](const Dims&, double value) { return std::abs(value); });
      break;
    case Values::wide_range:
      x.transform([&](const Dims& i, double value) { return value * power(i); });
      weight.transform([&](const Dims& i, double value) { return value / power(i); });
      break;
    case Values::one_infinite:
    case Values::one_nan:
      x.transform([&](const Dims& i, double value) {
        using Limits = std::numeric_limits<double>;
        return !in_the_middle(i) ? value : c.values == Values::one_nan ? Limits::quiet_NaN() : Limits::infinity();
      });
      break;
  }
}

class Conv : public testing::TestWithParam<ConvCase> {
 protected:
  void prepare() {
    const ConvGraph plain(case_, nullptr, true);
    for (const Tensor& input : plain.inputs) {
      HostTensor& tensor = inputs_.emplace_back(input.desc());
      tensor.fill_normal(static_cast<unsigned>(inputs_.size()) + 10);
    }
    fill_operands(case_, inputs_[0], inputs_[1]);
    names_.resize(plain.inputs.size());
    std::ranges::transform(plain.inputs, names_.begin(), &Tensor::name);

    expected_ = exact();
    for (const std::vector<double>& values : plain_formula(plain)) {
      allowed_.push_back(allowed_error(relative_error(values, expected_.at(allowed_.size())),
                                       case_.f32_output ? DType::f32 : case_.dtype));
      ASSERT_TRUE(std::isfinite(allowed_.back())) << "the plain formula and the reference disagree about NaN or Inf";
    }
  }

  /// Returns whether the engine accepted.
  bool check(const Target& target) {
    const Results results = evaluate(case_, inputs_, target);
    for (std::size_t i = 0; i < results.size(); ++i)
      EXPECT_LE(relative_error(results[i], expected_.at(i)), allowed_.at(i)) << "output " << i;
    return !results.empty();
  }

 private:
  using Tensors = std::deque<HostTensor>;

  /// Runs the fused graph. `inputs` are those of the stepwise one, among which is what `accumulate` finds in the
  /// output. There are no results if the engine refuses.
  Results evaluate(const ConvCase& c, Tensors& inputs, const Target& target) const {
    const Buffer weight = upload(target.device, inputs[1]);
    const Constant constant(c.weight(), target.device,
                            static_cast<const std::byte*>(weight.data()) + inputs[1].start());
    const ConvGraph fused(c, c.constant ? &constant : nullptr);
    Tensors results;
    HostBindings outputs;
    for (const Tensor& output : fused.outputs) outputs.emplace_back(output, &results.emplace_back(output.desc()));
    HostBindings bindings;
    for (std::size_t i = 0, next = 0; i < inputs.size(); ++i) {
      if (names_[i] == "old") {
        results.back() = inputs[i];
      } else if (const Tensor& tensor = fused.inputs[next++]; i != 1 || !c.constant) {
        bindings.emplace_back(tensor, &inputs[i]);
      }
    }
    EXPECT_EQ(detail::lower(detail::state_of(fused.graph)).size(), results.back().desc().elements() > 0 ? 1U : 0U);
    return run(fused.graph, target, bindings, outputs) ? checked_values(fused, outputs) : Results();
  }

  static Results checked_values(const ConvGraph& graph, const HostBindings& outputs) {
    Results results;
    for (const std::size_t index : graph.checked) results.push_back(outputs[index].second->values());
    return results;
  }

  /// The same numbers, in f64.
  Results exact() {
    ConvCase wide = case_;
    wide.dtype = DType::f64;
    wide.f32_output = false;
    for (PostCase& step : wide.post) step.f32 = false;
    Tensors inputs;
    for (const Tensor& input : ConvGraph(wide, nullptr, true).inputs) {
      const HostTensor& source = inputs_[inputs.size()];
      inputs.emplace_back(input.desc()).fill([&](const Dims& index) { return source.at(index); });
    }
    return evaluate(wide, inputs, reference());
  }

  Results plain_formula(const ConvGraph& plain) const {
    Tensors tensors = inputs_;
    for (int i = 0; i < 2 && case_.options.tf32; ++i) tensors[i].transform(to_tf32);
    HostBindings inputs;
    HostBindings outputs;
    for (const Tensor& input : plain.inputs) inputs.emplace_back(input, &tensors[inputs.size()]);
    for (const Tensor& output : plain.outputs) outputs.emplace_back(output, &tensors.emplace_back(output.desc()));
    run(plain.graph, reference(), inputs, outputs);
    return checked_values(plain, outputs);
  }

  ConvCase case_ = GetParam();
  Tensors inputs_;
  std::vector<std::string> names_;
  Results expected_;
  std::vector<double> allowed_;
};

TEST_P(Conv, OnCpu) {
  prepare();
  for_each_cpu_target([&](const Target& target) { EXPECT_TRUE(check(target)); });
}

TEST_P(Conv, OnGpu) {
  REQUIRE_GPU();
  prepare();
  for_each_gpu_target([&](const Target& target) { EXPECT_TRUE(check(target) || target.engine == "sm90"); });
}

TEST_P(Conv, KernelsCompileCleanly) { expect_clean_kernels(ConvGraph(GetParam()).graph); }

INSTANTIATE_TEST_SUITE_P(Cases, Conv, testing::ValuesIn(conv_cases()), testing::PrintToStringParamName());

class LargeConv : public Conv {};

TEST_P(LargeConv, OnGpu) {
  REQUIRE_GPU();
  prepare();
  const bool banded = GetParam().name.starts_with("banded");
  for_each_gpu_target([&](const Target& target) { EXPECT_TRUE(check(target) || (banded && target.engine == "sm90")); });
}

TEST_P(LargeConv, ReachesItsKernel) {
  const ConvGraph conv(GetParam());
  const Problem problem = detail::lower(detail::state_of(conv.graph)).at(0).problem;
  const bool banded = GetParam().name.starts_with("banded");
  const cuda::Launch last =
      (banded ? cuda::sm80_engine() : cuda::sm90_engine()).plan(problem, cuda::kH100).launches.back();
  const auto stores = [&](cuda::Access access) {
    return last.kernel.type.find(".store = " + cuda::to_source(access)) != std::string::npos;
  };
  if (GetParam().name.starts_with("teams")) {
    using namespace cuda::sm90;
    const auto& layer = std::get<ConvProblem>(problem);
    EXPECT_EQ(choose_tiling(layer, cuda::make_form(layer), Reading::channels_last, cuda::kH100, kNoLimit).teams, 2);
  } else {
    EXPECT_TRUE(banded ? last.kernel.name == "banded"
                       : stores(cuda::Access::mirror_channels_last) || stores(cuda::Access::mirror_channels_first))
        << last.kernel.type;
  }
  expect_clean_kernels(banded ? cuda::sm80_engine() : cuda::sm90_engine(), problem, cuda::kH100);
}

INSTANTIATE_TEST_SUITE_P(Cases, LargeConv, testing::ValuesIn(large_conv_cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace fusium::test

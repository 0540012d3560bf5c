// Attention's gradients on every engine against the reference in f64, by the accuracy rule.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "graph/lower.hpp"
#include "support/kernels.hpp"
#include "support/sdpa_formula.hpp"

namespace fusium::test {
namespace {

/// The backward pass alone, with the wanted gradients as its outputs.
struct BackwardGraph {
  explicit BackwardGraph(const SdpaCase& c) : added(c.add_to(graph)) {
    const std::map<std::string, Tensor>& in = added.inputs;
    forward = {.o = graph.input("o", c.o()), .lse = graph.input("lse", added.result.lse.desc())};
    if (c.lse_rest) forward.lse_rest = graph.input("lse_rest", added.result.lse.desc());
    const SdpaGradients all = graph.sdpa_backward(in.at("q"), in.at("k"), added.v, forward, in.at("d_o"), added.options,
                                                  in.contains("d_lse") ? std::optional(in.at("d_lse")) : std::nullopt);
    const std::map<char, std::optional<Tensor>> by_letter{
        {'q', all.dq}, {'k', all.dk}, {'v', all.dv}, {'m', all.d_mask}, {'s', all.d_sinks}};
    for (const char letter : c.backward.value_or(BackwardCase()).wanted) {
      const std::optional<Tensor>& gradient = by_letter.at(letter);
      if (!gradient) continue;
      // In the awkward arrangements, a gradient is as awkward as its input.
      const std::string input(1, letter);
      const bool awkward = c.arrangement != Arrangement::expanded && in.contains(input);
      graph.output(*gradient, awkward ? in.at(input).desc() : gradient->desc());
      gradients.emplace(letter, *gradient);
    }
  }

  Graph graph;
  SdpaCase::Added added;
  SdpaResult forward;
  std::map<char, Tensor> gradients;
};

/// Both passes. Where the engine has no forward pass for the case, the reference stands in for that.
std::optional<SdpaGradientValues> differentiate(const SdpaCase& c, SdpaInputs& inputs, const Target& target) {
  Graph graph;
  const SdpaCase::Added added = c.add_to(graph);
  HostTensor o(c.o());
  HostTensor lse(added.result.lse.desc());
  HostTensor rest(lse.desc());
  HostBindings results{{added.result.o, &o}, {added.result.lse, &lse}};
  if (c.lse_rest) results.emplace_back(added.result.lse_rest, &rest);
  for (const auto& [tensor, host] : results) graph.output(tensor, host->desc());
  if (!run(graph, target, bindings_of(added, inputs), results))
    run(graph, reference(), bindings_of(added, inputs), results);

  const BackwardGraph backward(c);
  HostBindings read = bindings_of(backward.added, inputs);
  read.insert(read.end(), {{backward.forward.o, &o}, {backward.forward.lse, &lse}});
  if (c.lse_rest) read.emplace_back(backward.forward.lse_rest, &rest);
  std::map<char, HostTensor> gradients;
  HostBindings written;
  for (const auto& [letter, tensor] : backward.gradients)
    written.emplace_back(tensor, &gradients.emplace(letter, tensor.desc()).first->second);
  if (!run(backward.graph, target, read, written)) return std::nullopt;

  SdpaGradientValues values;
  for (const auto& [letter, host] : gradients) values[letter] = host.values();
  return values;
}

SdpaGradientValues exact_gradients(SdpaCase c, const SdpaInputs& inputs) {
  c.dtype = DType::f64;
  c.f32_output = false;
  c.lse_rest = true;
  SdpaInputs wide;
  for (const auto& input : c.inputs()) {
    const HostTensor& narrow = inputs.at(input.first);
    wide.emplace(input).first->second.fill([&](const Dims& index) { return narrow.at(index); });
  }
  return differentiate(c, wide, reference()).value_or(SdpaGradientValues());
}

class SdpaBackward : public testing::TestWithParam<SdpaCase> {
 protected:
  void prepare() {
    expected_ = exact_gradients(case_, inputs_);
    ASSERT_FALSE(expected_.empty());
    const SdpaGradientValues plain = plain_gradients(case_, inputs_);
    const double rough = case_.dtype == DType::f32 ? 1e-5 : case_.dtype == DType::f16 ? 1e-2 : 8e-2;
    for (const auto& [letter, values] : expected_) {
      const double plain_error = relative_error(plain.at(letter), values);
      ASSERT_LE(plain_error, case_.data == Data::peaked ? rough : 1)
          << "the plain formula and the reference disagree on d" << letter;
      allowed_[letter] = allowed_error(plain_error, case_.dtype);
    }
  }

  /// Returns whether the engine accepted.
  bool check(const Target& target) {
    const std::optional<SdpaGradientValues> gradients = differentiate(case_, inputs_, target);
    if (!gradients) return false;
    for (const auto& [letter, values] : expected_)
      EXPECT_LE(relative_error(gradients->at(letter), values), allowed_.at(letter)) << "d" << letter;
    if (case_.options.deterministic) {
      EXPECT_EQ(differentiate(case_, inputs_, target), gradients);
    }
    return true;
  }

 private:
  SdpaCase case_ = GetParam();
  SdpaInputs inputs_ = make_inputs(case_);
  SdpaGradientValues expected_;
  std::map<char, double> allowed_;
};

TEST_P(SdpaBackward, OnCpu) {
  ASSERT_NO_FATAL_FAILURE(prepare());
  for_each_cpu_target([&](const Target& target) { EXPECT_TRUE(check(target)); });
}

TEST_P(SdpaBackward, OnGpu) {
  REQUIRE_GPU();
  ASSERT_NO_FATAL_FAILURE(prepare());
  for_each_gpu_target([&](const Target& target) { EXPECT_TRUE(check(target) || target.engine == "sm90"); });
}

INSTANTIATE_TEST_SUITE_P(Cases, SdpaBackward, testing::ValuesIn(sdpa_backward_cases()),
                         testing::PrintToStringParamName());

TEST(SdpaBackwardSchedule, ManyThreadsShareTheSumsOfFewHeads) {
  SdpaCase c{.name = "", .batch = 2, .heads = 2, .kv_heads = 1, .q_len = 330, .kv_len = 150, .head_dim = 16};
  c.sinks = PerHeadCase();
  c.backward = BackwardCase();
  for (const std::string_view spans : {"k", "hqk", "bqk"}) {
    c.mask = MaskCase{.pattern = Pattern::scattered, .type = MaskType::f32, .spans = spans, .shown = Shown::bias};
    SdpaInputs inputs = make_inputs(c);
    const SdpaGradientValues expected = exact_gradients(c, inputs);
    for (const int threads : {5, 8}) {
      const Target target{.device = Device::cpu({.threads = threads}), .engine = "simd"};
      const SdpaGradientValues gradients = differentiate(c, inputs, target).value_or(SdpaGradientValues());
      for (const auto& [letter, values] : expected)
        EXPECT_LE(relative_error(gradients.at(letter), values), 3e-6) << spans << ", " << threads << ": d" << letter;
    }
  }
}

TEST(SdpaBackwardPlanning, EveryHeadSizeFitsAnA100) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    for (i64 size = 8; size <= 576; size += 8) {
      SdpaCase c{.name = "", .q_len = 200, .kv_len = 200, .head_dim = size, .v_dim = size, .dtype = dtype};
      c.backward = BackwardCase();
      const Problem problem = detail::lower(detail::state_of(BackwardGraph(c).graph)).at(0).problem;
      for (const cuda::Launch& launch : cuda::sm80_engine().plan(problem, cuda::kA100).launches)
        ASSERT_LE(launch.grid.shared_bytes, cuda::kA100.shared_bytes) << size;
    }
  }
}

class SdpaBackwardKernels : public testing::TestWithParam<SdpaCase> {};

TEST_P(SdpaBackwardKernels, CompileCleanly) { expect_clean_kernels(BackwardGraph(GetParam()).graph); }

std::vector<SdpaCase> representative_cases() {
  const std::set<std::string> names{"plain",      "plain_f32", "grouped",        "deterministic",
                                    "head_77_51", "head_256",  "head_576_512",   "bias",
                                    "softcap",    "dropout",   "mask_documents", "everything"};
  std::vector<SdpaCase> cases = sdpa_backward_cases();
  std::erase_if(cases, [&](const SdpaCase& c) { return !names.contains(c.name); });
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Cases, SdpaBackwardKernels, testing::ValuesIn(representative_cases()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace fusium::test

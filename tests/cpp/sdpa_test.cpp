// Every engine against the reference, by the accuracy rule.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/parallel.hpp"
#include "support/run.hpp"
#include "support/sdpa_cases.hpp"

namespace fusium::test {
namespace {

struct Outputs {
  std::vector<double> o;
  std::vector<double> lse;
};

/// One row by the plain formula: sums in f32, and each step's result rounded to the type.
void plain_row(const SdpaCase& c, const double* q, const double* k, const double* v, i64 keys, double* o) {
  double scale = c.options.scale.value_or(1 / std::sqrt(std::max(static_cast<double>(c.head_dim), 1.0)));
  if (c.options.invert_scale) scale = 1 / scale;
  // Where f16 scores overflow the formula has no answer, and so no error to compare with: they are kept in f32 there.
  const DType score_type = c.data == Data::huge || c.data == Data::very_negative ? DType::f32 : c.dtype;
  std::vector<double> weights(keys);
  double max = -std::numeric_limits<double>::infinity();
  for (i64 key = 0; key < keys; ++key) {
    float dot = 0;
    for (i64 d = 0; d < c.head_dim; ++d) dot += static_cast<float>(q[d] * k[key * c.head_dim + d]);
    weights[key] = rounded(rounded(dot, score_type) * scale, score_type);
    max = std::max(max, weights[key]);
  }
  for (double& weight : weights) weight = std::exp(weight - max);
  const double total = std::reduce(weights.begin(), weights.end());
  std::vector<double> sums(c.v_dim);
  for (i64 key = 0; key < keys; ++key) {
    const double weight = rounded(weights[key] / total, c.dtype);
    for (i64 d = 0; d < c.v_dim; ++d) sums[d] += weight * v[key * c.v_dim + d];
  }
  std::ranges::transform(sums, o, [&](double sum) { return rounded(sum, c.dtype); });
}

class Sdpa : public testing::TestWithParam<SdpaCase> {
 protected:
  Sdpa() : case_(GetParam()), q_(case_.q()), k_(case_.k()), v_(case_.v()) {}

  void prepare() {
    case_.fill(q_, k_, v_);
    expected_ = attend(reference(), TensorDesc(DType::f64, case_.o().shape)).value_or(Outputs());
    allowed_ = allowed_error(relative_error(plain_formula(), expected_.o), case_.dtype);
    ASSERT_TRUE(std::isfinite(allowed_)) << "the plain formula and the reference disagree about NaN or Inf";
  }

  /// Returns whether the engine accepted.
  bool check(const Target& target) {
    const std::optional<Outputs> outputs = attend(target, case_.o());
    if (!outputs) return false;
    EXPECT_LE(relative_error(outputs->o, expected_.o), allowed_);
    // LSE is f32 whatever the type, but a 16-bit problem's weights are only as good as rounding them leaves worthwhile.
    EXPECT_LE(relative_error(outputs->lse, expected_.lse), case_.dtype == DType::f32 ? 3e-6 : 1e-5);
    return true;
  }

 private:
  std::optional<Outputs> attend(const Target& target, const TensorDesc& o_desc) {
    Graph graph;
    const HostBindings inputs{
        {graph.input("q", q_.desc()), &q_}, {graph.input("k", k_.desc()), &k_}, {graph.input("v", v_.desc()), &v_}};
    const SdpaResult result = graph.sdpa(inputs[0].first, inputs[1].first, inputs[2].first, case_.options);
    HostTensor o(o_desc);
    HostTensor lse(result.lse.desc());
    HostBindings outputs{{result.o, &o}};
    if (case_.lse) outputs.emplace_back(result.lse, &lse);
    for (const auto& [tensor, host] : outputs) graph.output(tensor, host->desc());
    if (!run(graph, target, inputs, outputs)) return std::nullopt;
    return Outputs{.o = o.values(), .lse = case_.lse ? lse.values() : std::vector<double>()};
  }

  [[nodiscard]] std::vector<double> plain_formula() const {
    const SdpaCase& c = case_;
    const std::vector<double> q = q_.values();
    const std::vector<double> k = k_.values();
    const std::vector<double> v = v_.values();
    std::vector<double> o(c.o().elements());
    parallel_for(c.batch * c.heads * c.q_len, default_threads(), [&](i64 row, int) {
      const i64 first_key = row / c.q_len / (c.heads / c.kv_heads) * c.kv_len;
      const i64 shift = c.options.causal == Causal::none       ? c.kv_len
                        : c.options.causal == Causal::top_left ? 0
                                                               : c.kv_len - c.q_len;
      plain_row(c, q.data() + row * c.head_dim, k.data() + first_key * c.head_dim, v.data() + first_key * c.v_dim,
                std::clamp<i64>(row % c.q_len + shift + 1, 0, c.kv_len), o.data() + row * c.v_dim);
    });
    return o;
  }

  SdpaCase case_;
  HostTensor q_;
  HostTensor k_;
  HostTensor v_;
  Outputs expected_;
  double allowed_ = 0;
};

TEST_P(Sdpa, OnCpu) {
  prepare();
  for_each_cpu_target([&](const Target& target) { EXPECT_TRUE(check(target)); });
}

TEST_P(Sdpa, OnGpu) {
  REQUIRE_GPU();
  prepare();
  for_each_gpu_target([&](const Target& target) { EXPECT_TRUE(check(target) || target.engine == "sm90"); });
}

INSTANTIATE_TEST_SUITE_P(Cases, Sdpa, testing::ValuesIn(sdpa_cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace fusium::test

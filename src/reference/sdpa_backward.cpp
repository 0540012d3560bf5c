#include <cmath>
#include <numeric>
#include <vector>

#include "core/element.hpp"
#include "core/parallel.hpp"
#include "reference/operations.hpp"
#include "reference/sdpa_row.hpp"

namespace fusium::reference {
namespace {

using enum SdpaBackwardProblem::Operand;

/// A gradient's sums in f64. Along a dimension in which the gradient has stride 0, all terms go into one.
class Sums {
 public:
  /// Takes no terms if there is no layout.
  Sums(const std::optional<HeadLayout>& layout, const std::array<i64, 4>& shape) {
    if (!layout) return;
    strides_ = {layout->strides.batch, layout->strides.head, layout->strides.row, layout->strides.column};
    i64 count = 1;
    for (int d = 3; d >= 0; --d) {
      sizes_[d] = strides_[d] == 0 ? 1 : shape[d];
      steps_[d] = strides_[d] == 0 ? 0 : count;
      count *= sizes_[d];
    }
    sums_.resize(count);
  }

  void add(i64 batch, i64 head, i64 row, i64 column, double term) {
    if (!sums_.empty()) sums_[batch * steps_[0] + head * steps_[1] + row * steps_[2] + column * steps_[3]] += term;
  }

  void add(i64 batch, i64 head, i64 row, double factor, const SdpaRow::Columns& terms, int columns) {
    if (sums_.empty()) return;
    double* const sums = sums_.data() + batch * steps_[0] + head * steps_[1] + row * steps_[2];
    for (i64 d = 0, step = steps_[3]; d < columns; ++d) sums[d * step] += factor * terms[d];
  }

  void store(std::byte* data, DType dtype) const {
    for (i64 i = 0; i < std::ssize(sums_); ++i) {
      i64 index = 0;
      for (int d = 0; d < 4; ++d) index += steps_[d] == 0 ? 0 : i / steps_[d] % sizes_[d] * strides_[d];
      store_element(data, dtype, index, sums_[i]);
    }
  }

 private:
  std::array<i64, 4> strides_{}, sizes_{}, steps_{};
  std::vector<double> sums_;
};

class Gradients {
 public:
  Gradients(const SdpaBackwardProblem& problem, SdpaProblem::Operands operands)
      : problem_(problem),
        p_(problem.forward),
        operands_(operands),
        dq_(problem.dq, {p_.batch, p_.heads, p_.q_len, p_.head_dim}),
        dk_(problem.dk, {p_.batch, p_.kv_heads, p_.kv_len, p_.head_dim}),
        dv_(problem.dv, {p_.batch, p_.kv_heads, p_.kv_len, p_.v_dim}),
        d_mask_(problem.d_mask, {p_.batch, p_.heads, p_.q_len, p_.kv_len}),
        d_sinks_(problem.d_sinks, {p_.batch, p_.heads, 1, 1}) {}

  void add_row(i64 batch, i64 head, i64 position) {
    const SdpaRow row(p_, operands_, batch, head, position);
    const double lse = row.read(SdpaProblem::kLse, p_.lse, DType::f32);
    if (!row.exists() || lse == -kInfinity) return;
    const double rest = p_.lse_rest ? row.read(SdpaProblem::kLseRest, *p_.lse_rest) : 0;
    const auto weight_of = [&](double score) { return std::exp(score - lse - rest); };

    SdpaRow::Columns d_o{};
    double delta = problem_.d_lse ? -row.read(kDLse, *problem_.d_lse) : 0;
    for (int d = 0; d < p_.v_dim; ++d) {
      d_o[d] = row.read(kDO, problem_.d_o, p_.dtype, d);
      delta += d_o[d] * row.read(SdpaProblem::kO, p_.o, p_.out_dtype, d);
    }
    d_sinks_.add(row.batch(), head, 0, 0, -delta * weight_of(row.sink()));

    const i64 kv_head = head / p_.group();
    for (i64 key = row.keys().begin; key < row.keys().end; ++key) {
      if (!row.sees(key)) continue;
      const SdpaRow::Score score = row.score(key);
      const double weight = weight_of(score.value);
      const double kept = row.kept(key);
      const double d_weight = kept * std::inner_product(d_o.begin(), d_o.begin() + p_.v_dim, row.v(key).begin(), 0.0);
      dv_.add(row.batch(), kv_head, key, kept * weight, d_o, p_.v_dim);
      const double d_score = weight * (d_weight - delta);
      d_mask_.add(row.batch(), head, position, key, d_score);
      dq_.add(row.batch(), head, position, d_score * score.by_dot, row.k(key), p_.head_dim);
      dk_.add(row.batch(), kv_head, key, d_score * score.by_dot, row.q(), p_.head_dim);
    }
  }

  void store() const {
    dq_.store(operands_[kDQ], p_.dtype);
    dk_.store(operands_[kDK], p_.dtype);
    dv_.store(operands_[kDV], p_.dtype);
    if (problem_.d_mask) d_mask_.store(operands_[kDMask], problem_.d_mask->dtype);
    if (problem_.d_sinks) d_sinks_.store(operands_[kDSinks], problem_.d_sinks->dtype);
  }

 private:
  const SdpaBackwardProblem& problem_;
  const SdpaProblem& p_;
  SdpaProblem::Operands operands_;
  Sums dq_, dk_, dv_, d_mask_, d_sinks_;
};

}  // namespace

void run(const SdpaBackwardProblem& problem, const Arguments& arguments, int threads) {
  const SdpaProblem& p = problem.forward;
  Gradients gradients(problem, arguments.operands);
  // Different KV heads share no sum, unless it is the mask's.
  parallel_for(p.kv_heads, problem.d_mask ? 1 : threads, [&](i64 kv_head, int) {
    for (i64 batch = 0; batch < (p.q_packed ? 1 : p.batch); ++batch) {
      for (i64 head = kv_head * p.group(); head < (kv_head + 1) * p.group(); ++head) {
        for (i64 row = 0; row < p.q_len; ++row) gradients.add_row(batch, head, row);
      }
    }
  });
  gradients.store();
}

}  // namespace fusium::reference

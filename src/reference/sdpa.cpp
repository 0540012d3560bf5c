#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/element.hpp"
#include "core/parallel.hpp"
#include "reference/operations.hpp"

namespace fusium::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool visible(const SdpaProblem& p, i64 query, i64 key) {
  if (p.causal == Causal::top_left) return key <= query;
  if (p.causal == Causal::bottom_right) return p.kv_len - key >= p.q_len - query;
  return true;
}

void attend(const SdpaProblem& p, const Arguments& arguments, i64 batch, i64 head, i64 query) {
  const auto read = [&](SdpaProblem::Operand operand, const HeadLayout& layout, i64 h, i64 row, i64 column) {
    return load_element(arguments.operands[operand], p.dtype,
                        layout.strides.at(batch, h, row) + column * layout.strides.column);
  };
  const i64 kv_head = head / p.group();

  std::array<double, SdpaProblem::kMaxHeadSize> q{};
  for (int d = 0; d < p.head_dim; ++d) q[d] = read(SdpaProblem::kQ, p.q, head, query, d);
  const auto score = [&](i64 key) {
    double dot = 0;
    for (int d = 0; d < p.head_dim; ++d) dot += q[d] * read(SdpaProblem::kK, p.k, kv_head, key, d);
    return dot * p.scale;
  };

  // Scores are computed twice, so that no memory is needed for them.
  double largest = -kInfinity;
  for (i64 key = 0; key < p.kv_len; ++key) {
    if (visible(p, query, key)) largest = std::max(largest, score(key));
  }
  if (largest == -kInfinity) largest = 0;

  double total = 0;
  std::array<double, SdpaProblem::kMaxHeadSize> sums{};
  for (i64 key = 0; key < p.kv_len; ++key) {
    if (!visible(p, query, key)) continue;
    const double weight = std::exp(score(key) - largest);
    total += weight;
    for (int d = 0; d < p.v_dim; ++d) sums[d] += weight * read(SdpaProblem::kV, p.v, kv_head, key, d);
  }

  for (int d = 0; d < p.v_dim; ++d) {
    store_element(arguments.operands[SdpaProblem::kO], p.out_dtype,
                  p.o.strides.at(batch, head, query) + d * p.o.strides.column, total == 0 ? 0 : sums[d] / total);
  }
  if (p.has_lse) {
    store_element(arguments.operands[SdpaProblem::kLse], DType::f32, p.lse.strides.at(batch, head, query),
                  largest + std::log(total));
  }
}

}  // namespace

void run(const SdpaProblem& p, const Arguments& arguments, int threads) {
  parallel_for(i64{p.batch} * p.heads * p.q_len, threads, [&](i64 row, int) {
    attend(p, arguments, row / p.q_len / p.heads, row / p.q_len % p.heads, row % p.q_len);
  });
}

}  // namespace fusium::reference

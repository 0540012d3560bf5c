#include <algorithm>
#include <cmath>

#include "core/element.hpp"
#include "core/parallel.hpp"
#include "reference/operations.hpp"
#include "reference/sdpa_row.hpp"

namespace fusium::reference {
namespace {

using enum SdpaProblem::Operand;

void attend(const SdpaProblem& p, SdpaProblem::Operands operands, const SdpaRow& row) {
  // Scores are computed twice, so that no memory is needed for them.
  double largest = row.sink();
  for (i64 key = row.keys().begin; key < row.keys().end; ++key) {
    if (row.sees(key)) largest = std::max(largest, row.score(key).value);
  }
  if (largest == -kInfinity) largest = 0;

  double total = std::exp(row.sink() - largest);
  SdpaRow::Columns sums{};
  for (i64 key = row.keys().begin; key < row.keys().end; ++key) {
    if (!row.sees(key)) continue;
    const double weight = std::exp(row.score(key).value - largest);
    total += weight;
    const double kept = weight * row.kept(key);
    const SdpaRow::Columns v = row.v(key);
    for (int d = 0; d < p.v_dim; ++d) sums[d] += kept * v[d];
  }

  for (int d = 0; d < p.v_dim; ++d)
    store_element(operands[kO], p.out_dtype, row.index(p.o, d), total == 0 ? 0 : sums[d] / total);
  if (p.has_lse) store_element(operands[kLse], DType::f32, row.index(p.lse), largest + std::log(total));
  if (p.lse_rest) {
    const double lse = row.read(kLse, p.lse, DType::f32);
    store_element(operands[kLseRest], DType::f32, row.index(*p.lse_rest),
                  std::isfinite(lse) ? largest - lse + std::log(total) : 0);
  }
}

}  // namespace

void run(const SdpaProblem& p, const Arguments& arguments, int threads) {
  parallel_for(i64{p.q_packed ? 1 : p.batch} * p.heads * p.q_len, threads, [&](i64 row, int) {
    attend(p, arguments.operands,
           {p, arguments.operands, row / p.q_len / p.heads, row / p.q_len % p.heads, row % p.q_len});
  });
}

}  // namespace fusium::reference

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/element.hpp"
#include "core/parallel.hpp"
#include "reference/operations.hpp"

namespace fusium::reference {

void run(const MergeProblem& p, const Arguments& arguments, int threads) {
  using enum MergeProblem::Operand;
  constexpr double kEmpty = -std::numeric_limits<double>::infinity();
  parallel_for(p.batch * p.heads * p.rows, threads, [&](i64 row, int) {
    const auto at = [&](const HeadLayout& layout, i64 column = 0) {
      return layout.strides.at(row / p.rows / p.heads, row / p.rows % p.heads, row % p.rows) +
             column * layout.strides.column;
    };
    const auto lse = [&](std::size_t i) {
      return load_element(arguments.operands[kFirstPart + 2 * i + 1], DType::f32, at(p.parts[i].lse));
    };
    double largest = kEmpty;
    for (std::size_t i = 0; i < p.parts.size(); ++i) largest = std::max(largest, lse(i));
    double total = 0;
    for (std::size_t i = 0; i < p.parts.size(); ++i) total += lse(i) == kEmpty ? 0 : std::exp(lse(i) - largest);

    for (i64 d = 0; d < p.columns; ++d) {
      double sum = 0;
      for (std::size_t i = 0; i < p.parts.size(); ++i) {
        const double value = load_element(arguments.operands[kFirstPart + 2 * i], p.dtype, at(p.parts[i].o, d));
        if (lse(i) != kEmpty) sum += std::exp(lse(i) - largest) / total * value;
      }
      store_element(arguments.operands[kO], p.out_dtype, at(p.result.o, d), sum);
    }
    if (p.has_lse) store_element(arguments.operands[kLse], DType::f32, at(p.result.lse), largest + std::log(total));
  });
}

}  // namespace fusium::reference

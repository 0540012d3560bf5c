#include "core/sdpa_problem.hpp"

#include <cmath>
#include <limits>
#include <numbers>

namespace fusium {

Visibility SdpaProblem::visibility() const {
  const int diagonal = causal == Causal::none ? kv_len : causal == Causal::top_left ? 0 : kv_len - q_len;
  return {.kv_len = kv_len, .diagonal = diagonal};
}

ScoreScale SdpaProblem::score_scale() const {
  const auto factor = static_cast<float>(std::abs(scale) * std::numbers::log2e);
  if (factor < std::numeric_limits<float>::min()) return {.sign = 0, .log2_factor = 1};
  return {.sign = scale < 0 ? -1.0F : 1.0F, .log2_factor = factor};
}

}  // namespace fusium

#include "core/sdpa_problem.hpp"

#include <cmath>
#include <limits>
#include <numbers>

namespace fusium {

Visibility SdpaProblem::visibility() const {
  return {.rows = {0, q_len},
          .keys = {0, kv_len},
          .diagonal = bottom_right ? kv_len - q_len : 0,
          .left = window_left,
          .right = window_right};
}

Sequences SdpaProblem::sequences(Operands operands) const {
  return {.queries = {.values = bind_indices(q_extents, operands[kQExtents]), .size = q_len, .packed = q_packed},
          .keys = {.values = bind_indices(kv_extents, operands[kKvExtents]), .size = kv_len, .packed = kv_packed},
          .left = window_left,
          .right = window_right,
          .bottom_right = bottom_right};
}

ScoreRules SdpaProblem::score_rules(Operands operands) const {
  Dropout bound = dropout;
  bound.device_seed = bind_indices(device_seed, operands[kSeed]);
  return {.scale = static_cast<float>(scale),
          .device_scale = bind_to(device_scale, operands[kScale]),
          .invert_device_scale = invert_device_scale,
          .softcap = static_cast<float>(softcap),
          .slopes = bind_to(slopes, operands[kSlopes]),
          .mask = bind_to(mask, operands[kMask]),
          .sinks = bind_to(sinks, operands[kSinks]),
          .dropout = bound};
}

ScoreScale SdpaProblem::score_scale() const {
  const auto factor = static_cast<float>(std::abs(scale) * std::numbers::log2e);
  if (factor < std::numeric_limits<float>::min()) return {.sign = 0, .log2_factor = 1};
  return {.sign = scale < 0 ? -1.0F : 1.0F, .log2_factor = factor};
}

}  // namespace fusium

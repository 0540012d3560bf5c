#include "cpu/sdpa_planning.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/instruction_sets.hpp"
#include "cpu/sdpa_kernels.hpp"

namespace fusium::cpu {
namespace {

ScoreUnits choose_units(const SdpaProblem& p, const ScoreRules& rules) {
  if (p.device_scale || p.softcap != 0 || p.slopes || (p.mask && p.mask->dtype != DType::boolean))
    return {.gain = rules.factor()};
  if (rules.scale == 0) return {.q_sign = 0};
  const ScoreScale scale = p.score_scale();
  return {.q_sign = scale.sign, .unit = std::abs(rules.scale), .log2_unit = scale.log2_factor};
}

}  // namespace

SdpaBlocking begin_blocking(const SdpaProblem& p, int lanes) {
  SdpaBlocking b{};
  b.amx = instruction_set().amx && p.dtype == DType::bf16;
  b.panel_rows = (b.amx ? 2 : kMaxVectors) * lanes;
  b.qk_pitch = pitch_for(p.head_dim);
  b.v_pitch = pitch_for(p.v_dim);
  return b;
}

int keys_in_block(const SdpaBlocking& blocking, int bytes, int floats) {
  if (blocking.amx) return kAmxKeys;
  constexpr int kUnit = kMaxBlockKeys / 3;
  return std::clamp(bytes / floats / 4 / kUnit * kUnit, kUnit, kMaxBlockKeys);
}

int choose_threads(const SdpaProblem& p, int threads) {
  constexpr double kWorthThreads = 1e5;  // Fewer multiply-adds are done sooner than other threads can be woken.
  const double rows = static_cast<double>(p.q_len) * p.heads + 2.0 * p.kv_heads;
  return rows * p.batch * p.kv_len * (p.head_dim + p.v_dim) < kWorthThreads ? 1 : threads;
}

SdpaRun begin_run(const SdpaProblem& p, const SdpaBlocking& blocking, SdpaProblem::Operands operands,
                  const MaskScan& scan, MaskSummary* summaries, int threads) {
  const ScoreRules rules = p.score_rules(operands);
  return {.problem = p,
          .blocking = blocking,
          .operands = operands,
          .sequences = p.sequences(operands),
          .rules = rules,
          .units = choose_units(p, rules),
          .summaries = scan.run(rules.mask, summaries, threads),
          .pages = p.page_table(operands),
          .k = p.keys(operands),
          .v = p.values(operands)};
}

}  // namespace fusium::cpu

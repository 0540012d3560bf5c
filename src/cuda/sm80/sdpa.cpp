#include <fmt/format.h>

#include <algorithm>

#include "cuda/kernels/sdpa_sm80_config.hpp"
#include "cuda/sdpa_planning.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {
namespace {

SdpaSm80Config choose_config(const SdpaProblem& p, const GpuInfo& gpu) {
  SdpaSm80Config config{
      .element_bytes = static_cast<int>(size_of(p.dtype)),
      .head_dim = round_up(greater(p.head_dim, 1), 16),
      .v_dim = round_up(greater(p.v_dim, 1), 16),
      .keys = 64,
      .strips = 1,
      .vector_loads = p.q.rows_aligned(16, p.dtype) && p.k.rows_aligned(16, p.dtype) && p.v.rows_aligned(16, p.dtype),
      .store = SdpaStore::elements};

  if (p.dtype == DType::f32) {
    // Split operands and two more sets of accumulators fill the registers sooner.
    config.keys = config.v_dim <= 128 ? 32 : 16;
  } else {
    // A second strip halves the reads of shared memory, if its outputs fit and there are rows enough to fill the GPU.
    const i64 rows = i64{p.q_len} * p.group();
    const bool plenty = rows > 64 && i64{p.batch} * p.kv_heads * ceil_div(rows, 128) >= 2 * i64{gpu.multiprocessors};
    if (plenty && config.v_dim <= 128 && config.head_dim <= 128 && config.vector_loads) config.strips = 2;
    if (config.v_dim * config.strips > 192 || config.head_dim + config.v_dim > 384) config.keys = 32;
  }
  while (config.shared_bytes() > gpu.shared_bytes) config.keys /= 2;
  return config;
}

}  // namespace

Refusal check(const SdpaProblem& problem) { return check_common(problem); }

Program plan(const SdpaProblem& p, const GpuInfo& gpu) {
  SdpaSm80Config c = choose_config(p, gpu);
  const int resident = std::clamp(gpu.shared_bytes / c.shared_bytes(), 1, 2);
  const SdpaSchedule schedule = make_schedule(p, {.rows = c.rows(),
                                                  .row_unit = 64,
                                                  .keys = c.keys,
                                                  .blocks = resident * gpu.multiprocessors,
                                                  .overhead = 128,
                                                  .may_split = c.strips == 1});

  Program program;
  const SdpaDestination destination(p, schedule.splits, program);
  c.store = destination.store();
  program.add({.name = "sdpa_sm80",
               .type = fmt::format(
                   "SdpaSm80<{}, {}, SdpaSm80Config{{.element_bytes = {}, .head_dim = {}, .v_dim = {}, .keys = {}, "
                   ".strips = {}, .vector_loads = {}, .store = SdpaStore({})}}>",
                   to_string(p.dtype), to_string(destination.dtype()), c.element_bytes, c.head_dim, c.v_dim, c.keys,
                   c.strips, c.vector_loads, fmt::underlying(c.store))},
              {.blocks = schedule.count(), .threads = 32 * SdpaSm80Config::kWarps, .shared_bytes = c.shared_bytes()},
              [p, schedule, destination, scale = p.score_scale()](const Arguments& arguments) {
                return SdpaSm80Params{.q = {arguments.operands[SdpaProblem::kQ], p.q.strides, p.head_dim},
                                      .k = {arguments.operands[SdpaProblem::kK], p.k.strides, p.head_dim},
                                      .v = {arguments.operands[SdpaProblem::kV], p.v.strides, p.v_dim},
                                      .schedule = schedule,
                                      .output = destination.bind(arguments),
                                      .scale = scale};
              });
  destination.finish(p, program);
  return program;
}

}  // namespace fusium::cuda::sm80

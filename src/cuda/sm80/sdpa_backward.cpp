#include <fmt/format.h>

#include "core/fail.hpp"
#include "cuda/sdpa_backward_planning.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {

Refusal check(const SdpaBackwardProblem& problem) { return check_common(problem); }

Program plan(const SdpaBackwardProblem& p, const GpuInfo& gpu) {
  const SdpaBackwardSm80Config c = backward_sm80_config(p, gpu);
  if (c.shared_bytes() > gpu.shared_bytes) {
    fail(ErrorCode::unsupported,
         "the backward pass for heads of {} and {} in {} needs {} bytes of shared memory; the GPU has {}",
         p.forward.head_dim, p.forward.v_dim, to_string(p.forward.dtype), c.shared_bytes(), gpu.shared_bytes);
  }
  Program program;
  const BackwardFrame frame(p, gpu, program);
  frame.add_mask_gradient_sm80(gpu, program);
  for (const Kept kept : {Kept::keys, Kept::queries}) {
    const auto side = frame.side(kept, 16 * c.warps, 2 * gpu.multiprocessors);
    if (!side) continue;
    const int slices = ceil_div(greater(c.head_dim, kept == Kept::keys ? c.v_dim : 0), c.slice);
    program.add({.name = "sdpa_backward_sm80",
                 .type = fmt::format("SdpaBackwardSm80<{}, Kept({}), {}>", to_string(p.forward.dtype),
                                     fmt::underlying(kept), source_of(c))},
                {.blocks = side->pieces() * slices, .threads = 32 * c.warps, .shared_bytes = c.shared_bytes()},
                [side = *side](const Arguments& arguments) { return side.bind(arguments); });
  }
  return program;
}

}  // namespace fusium::cuda::sm80

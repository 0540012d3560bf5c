#include <fmt/format.h>

#include "core/fail.hpp"
#include "cuda/sdpa_backward_mma.hpp"
#include "cuda/sdpa_mask_gradient_planning.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {

Refusal check(const SdpaBackwardProblem& problem) { return check_common(problem); }

Program plan(const SdpaBackwardProblem& p, const GpuInfo& gpu) {
  const SdpaProblem& f = p.forward;
  const bool adds_dq = p.dq && (p.dk || p.dv) && !p.deterministic;
  const SdpaBackwardSm80Config keys = mma_config(p, Kept::keys, adds_dq, gpu);
  Program program;
  const BackwardFrame frame(p, adds_dq ? DqSums{DqSums::added, keys.head_dim} : DqSums{}, false, gpu, program);
  add_mma_mask_gradient(frame, gpu, program);
  for (const Kept kept : {Kept::keys, Kept::queries}) {
    const SdpaBackwardSm80Config c = kept == Kept::keys ? keys : mma_config(p, kept, false, gpu);
    if (c.shared_bytes() > gpu.shared_bytes) {
      fail(ErrorCode::unsupported,
           "the backward pass for heads of {} and {} in {} needs {} bytes of shared memory; the GPU has {}", f.head_dim,
           f.v_dim, to_string(f.dtype), c.shared_bytes(), gpu.shared_bytes);
    }
    const int resident = lesser(8 / c.warps, gpu.shared_bytes / c.shared_bytes());
    const auto side =
        BackwardSide::plan(frame, kept, c.kept(), ceil_div(resident * gpu.multiprocessors, c.slices), gpu, program);
    if (!side) continue;
    program.add({.name = "sdpa_backward_sm80",
                 .type = fmt::format("SdpaBackwardSm80<{}, Kept({}), {}>", to_string(f.dtype), fmt::underlying(kept),
                                     source_of(c))},
                {.blocks = side->pieces() * c.slices, .threads = 32 * c.warps, .shared_bytes = c.shared_bytes()},
                [side = *side](const Arguments& arguments) { return side.bind(arguments); });
    side->finish(program);
  }
  frame.finish(program);
  return program;
}

}  // namespace fusium::cuda::sm80

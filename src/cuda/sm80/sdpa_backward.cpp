#include <fmt/format.h>

#include "core/fail.hpp"
#include "cuda/kernels/sdpa_backward_sm80_config.hpp"
#include "cuda/sdpa_mask_gradient_planning.hpp"
#include "cuda/sdpa_planning.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {
namespace {

/// If even this does not fit the GPU's shared memory, nothing does.
SdpaBackwardSm80Config backward_config(const SdpaBackwardProblem& p, Kept kept, bool adds_dq, const GpuInfo& gpu) {
  const SdpaProblem& f = p.forward;
  const bool f32 = f.dtype == DType::f32;
  const bool keys = kept == Kept::keys;
  const auto summed = [&](int slices) {
    const auto slice = [&](int columns) { return round_up(ceil_div(greater(columns, 1), slices), 16); };
    return slice(f.head_dim) + (keys ? slice(f.v_dim) : 0);
  };
  const SdpaFeatures features = features_of(f, false);
  const bool plain = features.bare();
  int slices = 1;
  while (summed(slices) > (plain && !f32 && keys ? 320 : 256)) ++slices;
  SdpaBackwardSm80Config c{.element_bytes = static_cast<int>(size_of(f.dtype)),
                           .head_dim = round_up(greater(f.head_dim, 1), 16 * slices),
                           .v_dim = round_up(greater(f.v_dim, 1), 16 * slices),
                           .slices = slices,
                           .warps = 4,
                           .strips = 1,
                           .streamed = f32 ? 32 : 64,
                           .chunk = (summed(slices) > 128 ? 32 : 64) / (f32 ? 2 : 1),
                           .stages = 2,
                           .adds_dq = adds_dq,
                           .vectors = has_vector_gradients(p) && whole_vectors(f.q, f.head_dim, f.dtype) &&
                                      whole_vectors(f.k, f.head_dim, f.dtype) && whole_vectors(f.v, f.v_dim, f.dtype) &&
                                      whole_vectors(p.d_o, f.v_dim, f.dtype),
                           .features = features};
  // The more keys a block keeps, the less it adds to dQ's sums. A second strip also halves the reads of shared memory.
  if (keys && f.kv_len > 64) {
    if (!f32 && plain && summed(slices) <= 128) {
      c.strips = 2;
      c.chunk = 32;
    } else {
      c.warps = 8;
      if (!f32 && plain && summed(slices) <= 256) c.chunk = 64;
    }
  }
  const auto fits = [&] { return c.shared_bytes() <= gpu.shared_bytes; };
  if (!fits() || (c.warps == 4 && 2 * (c.shared_bytes() + 1024) > gpu.shared_bytes)) c.stages = 1;
  const auto halve_step = [&] { c.chunk = lesser(c.chunk, c.streamed /= 2); };
  if (!fits()) halve_step();
  if (!fits()) c.warps = 4;
  while (!fits() && c.streamed > 16) halve_step();
  while (!fits() && c.warps > 1) c.warps /= 2;
  return c;
}

std::string source_of(const SdpaBackwardSm80Config& c) {
  return fmt::format(
      "SdpaBackwardSm80Config{{.element_bytes = {}, .head_dim = {}, .v_dim = {}, .slices = {}, .warps = {}, "
      ".strips = {}, .streamed = {}, .chunk = {}, .stages = {}, .adds_dq = {}, .vectors = {}, .features = {}}}",
      c.element_bytes, c.head_dim, c.v_dim, c.slices, c.warps, c.strips, c.streamed, c.chunk, c.stages, c.adds_dq,
      c.vectors, cuda::source_of(c.features));
}

}  // namespace

Refusal check(const SdpaBackwardProblem& problem) { return check_common(problem); }

void add_mask_gradient(const BackwardFrame& frame, const GpuInfo& gpu, Program& program) {
  SdpaBackwardSm80Config c = backward_config(frame.problem(), Kept::queries, false, gpu);
  c.streamed = c.chunk;
  c.stages = 1;
  const auto gradient = MaskGradient::plan(frame, c.kept(), c.streamed, 2 * gpu.multiprocessors, program);
  if (!gradient) return;
  program.add({.name = "sdpa_mask_gradient_sm80",
               .type = fmt::format("SdpaMaskGradientSm80<{}, {}, {}>", to_string(frame.problem().forward.dtype),
                                   to_string(gradient->type()), source_of(c))},
              {.blocks = gradient->blocks(),
               .threads = 32 * c.warps,
               .shared_bytes = greater(c.shared_bytes(), gradient->shared_bytes())},
              [gradient = *gradient](const Arguments& arguments) { return gradient.bind(arguments); });
  gradient->finish(program);
}

Program plan(const SdpaBackwardProblem& p, const GpuInfo& gpu) {
  const SdpaProblem& f = p.forward;
  const bool adds_dq = p.dq && (p.dk || p.dv) && !p.deterministic;
  const SdpaBackwardSm80Config keys = backward_config(p, Kept::keys, adds_dq, gpu);
  Program program;
  const BackwardFrame frame(p, adds_dq ? DqSums{DqSums::added, keys.head_dim} : DqSums{}, false, gpu, program);
  add_mask_gradient(frame, gpu, program);
  for (const Kept kept : {Kept::keys, Kept::queries}) {
    const SdpaBackwardSm80Config c = kept == Kept::keys ? keys : backward_config(p, kept, false, gpu);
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

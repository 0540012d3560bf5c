#include "cuda/sdpa_backward_mma.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/sdpa_planning.hpp"

namespace fusium::cuda {
namespace {

/// The columns of gradients that a block keeps in registers.
int summed_columns(const SdpaProblem& f, Kept kept, int slices) {
  const auto slice = [&](int columns) { return round_up(ceil_div(greater(columns, 1), slices), 16); };
  return slice(f.head_dim) + (kept == Kept::keys ? slice(f.v_dim) : 0);
}

SdpaBackwardSm80Config sliced_config(const SdpaBackwardProblem& p, Kept kept, bool adds_dq, int slices,
                                     const GpuInfo& gpu) {
  const SdpaProblem& f = p.forward;
  const bool f32 = f.dtype == DType::f32;
  const bool keys = kept == Kept::keys;
  const int summed = summed_columns(f, kept, slices);
  const SdpaFeatures features = features_of(f, false);
  const bool plain = features.bare();
  SdpaBackwardSm80Config c{.element_bytes = static_cast<int>(size_of(f.dtype)),
                           .head_dim = round_up(greater(f.head_dim, 1), 16 * slices),
                           .v_dim = round_up(greater(f.v_dim, 1), 16 * slices),
                           .slices = slices,
                           .warps = 4,
                           .strips = 1,
                           .streamed = f32 ? 32 : 64,
                           .chunk = (summed > 128 ? 32 : 64) / (f32 ? 2 : 1),
                           .stages = 2,
                           .adds_dq = adds_dq,
                           .vectors = has_vector_gradients(p) && whole_vectors(f.q, f.head_dim, f.dtype) &&
                                      whole_vectors(f.k, f.head_dim, f.dtype) && whole_vectors(f.v, f.v_dim, f.dtype) &&
                                      whole_vectors(p.d_o, f.v_dim, f.dtype),
                           .features = features};
  // The more keys a block keeps, the less it adds to dQ's sums. A second strip also halves the reads of shared memory.
  if (keys && f.kv_len > 64) {
    if (!f32 && plain && summed <= 128) {
      c.strips = 2;
      c.chunk = 32;
    } else {
      c.warps = 8;
      if (!f32 && plain && summed <= 256) c.chunk = 64;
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

}  // namespace

SdpaBackwardSm80Config mma_config(const SdpaBackwardProblem& p, Kept kept, bool adds_dq, const GpuInfo& gpu) {
  const SdpaProblem& f = p.forward;
  const bool roomy = features_of(f, false).bare() && f.dtype != DType::f32 && kept == Kept::keys;
  int slices = 1;
  while (summed_columns(f, kept, slices) > (roomy ? 320 : 256)) ++slices;
  const SdpaBackwardSm80Config fewest = sliced_config(p, kept, adds_dq, slices, gpu);
  if (fewest.shared_bytes() <= gpu.shared_bytes) return fewest;
  // Another slice may need less padding.
  return std::ranges::min(fewest, sliced_config(p, kept, adds_dq, slices + 1, gpu), {},
                          &SdpaBackwardSm80Config::shared_bytes);
}

std::string source_of(const SdpaBackwardSm80Config& c) {
  return fmt::format(
      "SdpaBackwardSm80Config{{.element_bytes = {}, .head_dim = {}, .v_dim = {}, .slices = {}, .warps = {}, "
      ".strips = {}, .streamed = {}, .chunk = {}, .stages = {}, .adds_dq = {}, .vectors = {}, .features = {}}}",
      c.element_bytes, c.head_dim, c.v_dim, c.slices, c.warps, c.strips, c.streamed, c.chunk, c.stages, c.adds_dq,
      c.vectors, source_of(c.features));
}

}  // namespace fusium::cuda

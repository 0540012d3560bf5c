#include <fmt/format.h>

#include "cuda/kernels/sdpa_backward_sm90_config.hpp"
#include "cuda/sdpa_backward_planning.hpp"
#include "cuda/sdpa_planning.hpp"
#include "cuda/sm90/head_maps.hpp"
#include "cuda/sm90/planners.hpp"

namespace fusium::cuda::sm90 {
namespace {

using Config = SdpaBackwardSm90Config;

Config choose_config(const SdpaProblem& p, const GpuInfo& gpu) {
  Config c{.head_dim = round_up(p.head_dim, 16),
           .v_dim = round_up(p.v_dim, 16),
           .kept_stages = 2,
           .stages = 4,
           .features = features_of(p, false)};
  if (c.shared_bytes() > gpu.shared_bytes) c.kept_stages = 1;
  // The steps that are loaded ahead also hide the finding of the next piece.
  c.stages = 8;
  while (c.shared_bytes() > gpu.shared_bytes) --c.stages;
  return c;
}

/// The two tensors of a side.
class SideMaps {
 public:
  SideMaps(const SdpaBackwardProblem& p, Kept side) : queries_(side == Kept::queries) {
    const SdpaProblem& f = p.forward;
    const auto map = [&](const HeadLayout& layout, int columns) {
      return rows_map(f.dtype, layout.strides, {0, columns},
                      {f.batch, queries_ ? f.heads : f.kv_heads, queries_ ? f.q_len : f.kv_len}, Config::kRows);
    };
    shapes_ = {queries_ ? map(f.q, f.head_dim) : map(f.k, f.head_dim),
               queries_ ? map(p.d_o, f.v_dim) : map(f.v, f.v_dim)};
  }

  void bind(const Arguments& arguments, HeadMap (&maps)[2]) const {
    maps[0] = shapes_[0].at(arguments.operands[queries_ ? SdpaProblem::kQ : SdpaProblem::kK]);
    maps[1] =
        shapes_[1].at(queries_ ? arguments.operands[SdpaBackwardProblem::kDO] : arguments.operands[SdpaProblem::kV]);
  }

 private:
  bool queries_;
  std::array<HeadMapShape, 2> shapes_;
};

}  // namespace

Refusal check(const SdpaBackwardProblem& p) {
  const SdpaProblem& f = p.forward;
  if (Refusal refusal = check_common(p)) return refusal;
  if (f.dtype == DType::f32) return "its backward pass takes only f16 and bf16";
  if (std::min({f.q_len, f.kv_len, f.head_dim, f.v_dim}) == 0) return "TMA cannot describe an empty tensor";
  if (const int size = std::max(f.head_dim, f.v_dim); size > 128)
    return fmt::format("the head size is {}, and its limit in the backward pass is 128", size);
  if (!has_vector_rows(p)) return "the rows of its inputs and gradients are not whole, aligned 16 bytes";
  if (Refusal refusal = check_layout("Q", f.q, f.q_len, 1, f.dtype)) return refusal;
  if (Refusal refusal = check_layout("dO", p.d_o, f.q_len, 1, f.dtype)) return refusal;
  if (Refusal refusal = check_layout("K", f.k, f.kv_len, 1, f.dtype)) return refusal;
  return check_layout("V", f.v, f.kv_len, 1, f.dtype);
}

Program plan(const SdpaBackwardProblem& p, const GpuInfo& gpu) {
  const DType dtype = p.forward.dtype;
  Program program;
  const BackwardFrame frame(p, gpu, program);
  for (const Kept kept : {Kept::keys, Kept::queries}) {
    const Config c = choose_config(p.forward, gpu);
    const int consumers =
        (kept == Kept::keys ? p.forward.kv_len : p.forward.q_len) > Config::kRows ? Config::kConsumers : 1;
    const auto side = frame.side(kept, Config::kRows * consumers, gpu.multiprocessors);
    if (!side) continue;
    const bool draws = side->pieces() > gpu.multiprocessors && (c.features.ranged || p.forward.banded());
    const std::size_t tickets = draws ? program.reserve(sizeof(u64)) : 0;
    program.add(
        {.name = "sdpa_backward_sm90",
         .type = fmt::format("SdpaBackwardSm90<{}, Kept({}), SdpaBackwardSm90Config{{.head_dim = {}, .v_dim = {}, "
                             ".kept_stages = {}, .stages = {}, .features = {}}}>",
                             to_string(dtype), fmt::underlying(kept), c.head_dim, c.v_dim, c.kept_stages, c.stages,
                             source_of(c.features)),
         .wgmma = {{dtype, Config::kRows}, {dtype, c.head_dim}, {dtype, c.v_dim}}},
        {.blocks = lesser(side->pieces(), gpu.multiprocessors),
         .threads = 128 * (1 + consumers),
         .shared_bytes = c.shared_bytes()},
        [side = *side, draws, tickets, own = SideMaps(p, kept),
         other = SideMaps(p, kept == Kept::keys ? Kept::queries : Kept::keys)](const Arguments& arguments) {
          SdpaBackwardSm90Params params{.kept = {},
                                        .streamed = {},
                                        .gradients = side.bind(arguments),
                                        .tickets = draws ? arguments.workspace + tickets : nullptr};
          own.bind(arguments, params.kept);
          other.bind(arguments, params.streamed);
          return params;
        });
  }
  return program;
}

}  // namespace fusium::cuda::sm90

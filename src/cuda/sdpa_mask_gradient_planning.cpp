#include "cuda/sdpa_mask_gradient_planning.hpp"

#include <fmt/format.h>

#include "cuda/sdpa_backward_mma.hpp"

namespace fusium::cuda {

std::optional<MaskGradient> MaskGradient::plan(const BackwardFrame& frame, int rows, int keys, int blocks,
                                               Program& program) {
  const std::optional<SideLayout>& layout = frame.problem().d_mask;
  if (!layout) return std::nullopt;
  const SdpaProblem& f = frame.problem().forward;
  MaskGradient result(frame, layout->dtype, keys);
  SdpaMaskGradientParams& params = result.params_;
  params.rows = tiles_of(f, Kept::queries, rows);
  const int row_tiles = f.q_packed ? params.rows.count() : ceil_div(f.q_len, rows);
  const std::array counts{f.q_packed ? 1 : f.batch, f.heads, row_tiles, ceil_div(f.kv_len, keys)};
  const HeadStrides& s = layout->strides;
  const std::array strides{s.batch, s.head, s.row, s.column};
  params.all_repeats = 1;
  int tiles = 1;
  for (int i = 0; i < 4; ++i) {
    params.own[i] = strides[i] != 0 ? counts[i] : 1;
    params.repeats[i] = strides[i] != 0 ? 1 : counts[i];
    tiles *= params.own[i].value;
    params.all_repeats *= params.repeats[i].value;
  }
  if (tiles == 0) return std::nullopt;

  // Enough blocks for a few waves, with a few repeats each.
  params.tiles = tiles;
  params.splits = greater(lesser(3 * blocks / tiles, params.all_repeats / 4), 1);
  params.split_repeats = ceil_div(params.all_repeats, params.splits);
  result.d_mask_ =
      GradientParts(SdpaBackwardProblem::kDMask, s, {counts[0], f.heads, f.q_len, f.kv_len}, params.splits, program);
  return result;
}

SdpaMaskGradientParams MaskGradient::bind(const Arguments& arguments) const {
  SdpaMaskGradientParams bound = params_;
  bound.common = frame_.common(arguments);
  bound.rows.extents = bound.common.sequences.queries;
  bound.d_mask = d_mask_.output(arguments);
  return bound;
}

void MaskGradient::finish(Program& program) const {
  const SdpaBackwardProblem& p = frame_.problem();
  const bool vectors = p.d_mask && p.d_mask->strides.column == 1 &&
                       whole_vectors({p.d_mask->strides, p.d_mask->alignment}, p.forward.kv_len, dtype_);
  GradientParts::join(d_mask_, {}, dtype_, vectors, program);
}

void add_mma_mask_gradient(const BackwardFrame& frame, const GpuInfo& gpu, Program& program) {
  SdpaBackwardSm80Config c = mma_config(frame.problem(), Kept::queries, false, gpu);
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

}  // namespace fusium::cuda

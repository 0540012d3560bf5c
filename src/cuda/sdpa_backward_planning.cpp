#include "cuda/sdpa_backward_planning.hpp"

#include <fmt/format.h>

#include "cuda/sdpa_frame.hpp"

namespace fusium::cuda {
namespace {

using enum SdpaProblem::Operand;
using Backward = SdpaBackwardProblem;

/// Without the extents' addresses, so good only for counting.
SequenceTiles tiles_of(const SdpaProblem& p, Kept side, int rows) {
  const bool queries = side == Kept::queries;
  return {.extents = {.values = {}, .size = queries ? p.q_len : p.kv_len, .packed = queries ? p.q_packed : p.kv_packed},
          .batch = p.batch,
          .rows = rows};
}

bool whole_vectors(const HeadLayout& layout, int columns, DType dtype) {
  return layout.rows_aligned(16, dtype) && columns * size_of(dtype) % 16 == 0;
}

template <class Layout>
GradientOutput output_of(const std::optional<Layout>& layout, std::byte* data, int columns) {
  return layout ? GradientOutput{.data = data, .strides = layout->strides, .columns = columns} : GradientOutput{};
}

}  // namespace

Refusal check_common(const SdpaBackwardProblem& p) {
  if (p.d_mask && (p.forward.q_packed || p.forward.kv_packed))
    return "it has no gradient for the mask of packed sequences";
  const double key_tiles = static_cast<double>(p.forward.batch) * p.forward.kv_heads * ceil_div(p.forward.kv_len, 16);
  if (key_tiles > 1 << 28 && !p.forward.kv_packed) return "it takes at most 2^28 tiles of 16 keys";
  return check_common(p.forward);
}

bool has_vector_rows(const SdpaBackwardProblem& p) {
  const SdpaProblem& f = p.forward;
  const auto fits = [&](const std::optional<HeadLayout>& layout, int columns) {
    return !layout || whole_vectors(*layout, columns, f.dtype);
  };
  return fits(f.q, f.head_dim) && fits(f.k, f.head_dim) && fits(f.v, f.v_dim) && fits(p.d_o, f.v_dim) &&
         fits(p.dq, f.head_dim) && fits(p.dk, f.head_dim) && fits(p.dv, f.v_dim);
}

SdpaBackwardSm80Config backward_sm80_config(const SdpaBackwardProblem& p, const GpuInfo& gpu) {
  const SdpaProblem& f = p.forward;
  const int widest = round_up(std::max({f.head_dim, f.v_dim, 1}), 16);
  const int slice = round_up(ceil_div(widest, ceil_div(widest, f.dtype == DType::f32 ? 96 : 128)), 16);
  const auto padded = [&](int columns) { return round_up(greater(columns, 1), columns > slice ? slice : 16); };
  SdpaBackwardSm80Config c{.element_bytes = static_cast<int>(size_of(f.dtype)),
                           .head_dim = padded(f.head_dim),
                           .v_dim = padded(f.v_dim),
                           .slice = slice,
                           .warps = 4,
                           .streamed = (slice > 64 ? 32 : 64) / (f.dtype == DType::f32 ? 2 : 1),
                           .vectors = has_vector_rows(p),
                           .features = features_of(f, false)};
  while (c.shared_bytes() > gpu.shared_bytes && c.streamed > 16) c.streamed /= 2;
  while (c.shared_bytes() > gpu.shared_bytes && c.warps > 1) c.warps /= 2;
  return c;
}

std::string source_of(const SdpaBackwardSm80Config& c) {
  return fmt::format(
      "SdpaBackwardSm80Config{{.element_bytes = {}, .head_dim = {}, .v_dim = {}, .slice = {}, .warps = {}, .streamed = "
      "{}, "
      ".vectors = {}, .features = {}}}",
      c.element_bytes, c.head_dim, c.v_dim, c.slice, c.warps, c.streamed, c.vectors, source_of(c.features));
}

BackwardFrame::BackwardFrame(const SdpaBackwardProblem& p, const GpuInfo& gpu, Program& program)
    : problem_(p),
      tiles_offset_(program.reserve(i64{p.forward.heads} * tiles_of(p.forward, Kept::queries, TileRows::kRows).count() *
                                    sizeof(TileRows))) {
  add_rows(gpu, program);
  if (p.d_mask) add_mask_gradient(*p.d_mask, gpu, program);
  if (!p.d_sinks) return;
  program.add({.name = "sdpa_rows", .type = fmt::format("SdpaSinks<{}>", to_string(p.d_sinks->dtype))},
              {.blocks = p.forward.batch * p.forward.heads, .threads = 32}, [*this](const Arguments& arguments) {
                return SdpaSinksParams{
                    .common = common(arguments),
                    .lse = {arguments.operands[kLse], problem_.forward.lse.strides, Kind::f32},
                    .d_sinks = output_of(problem_.d_sinks, arguments.operands[Backward::kDSinks], 1)};
              });
}

void BackwardFrame::add_rows(const GpuInfo& gpu, Program& program) const {
  const SdpaProblem& f = problem_.forward;
  const int tiles = tiles_of(f, Kept::queries, TileRows::kRows).count();
  if (tiles == 0) return;
  SdpaCut uncut{};
  uncut.schedule.splits = 1;
  const SdpaFrame scan(f, uncut, gpu, program);
  const bool vectors = whole_vectors(problem_.d_o, f.v_dim, f.dtype) && f.o.rows_aligned(16, f.out_dtype);
  program.add({.name = "sdpa_rows",
               .type = fmt::format("SdpaRows<{}, {}, {}>", to_string(f.dtype), to_string(f.out_dtype), vectors)},
              {.blocks = tiles * f.heads,
               .threads = SdpaRowsParams::kThreads,
               .shared_bytes = SdpaRowsParams::kThreads / 32 * sizeof(TileKeys)},
              [*this, scan](const Arguments& arguments) {
                const SdpaProblem& forward = problem_.forward;
                return SdpaRowsParams{.common = common(arguments),
                                      .summaries = scan.common(arguments).summaries,
                                      .o = {arguments.operands[kO], forward.o.strides, forward.v_dim},
                                      .lse = {arguments.operands[kLse], forward.lse.strides, Kind::f32},
                                      .lse_rest = bind_to(forward.lse_rest, arguments.operands[kLseRest]),
                                      .d_lse = bind_to(problem_.d_lse, arguments.operands[Backward::kDLse])};
              });
}

void BackwardFrame::add_mask_gradient(const SideLayout& d_mask, const GpuInfo& gpu, Program& program) const {
  const SdpaProblem& f = problem_.forward;
  const SdpaBackwardSm80Config c = backward_sm80_config(problem_, gpu);
  const std::array counts{f.batch, f.heads, ceil_div(f.q_len, 16 * c.warps), ceil_div(f.kv_len, c.streamed)};
  const std::array strides{d_mask.strides.batch, d_mask.strides.head, d_mask.strides.row, d_mask.strides.column};
  SdpaMaskGradientParams params{};
  int blocks = 1;
  for (int i = 0; i < 4; ++i) {
    params.own[i] = strides[i] != 0 ? counts[i] : 1;
    params.repeats[i] = strides[i] != 0 ? 1 : counts[i];
    blocks *= params.own[i];
  }
  if (blocks == 0) return;
  program.add(
      {.name = "sdpa_mask_gradient",
       .type = fmt::format("SdpaMaskGradient<{}, {}, {}>", to_string(f.dtype), to_string(d_mask.dtype), source_of(c))},
      {.blocks = blocks,
       .threads = 32 * c.warps,
       .shared_bytes = greater(c.shared_bytes(), 64 * c.warps * (c.streamed + 1))},
      [*this, params](const Arguments& arguments) {
        SdpaMaskGradientParams bound = params;
        bound.common = common(arguments);
        bound.d_mask = output_of(problem_.d_mask, arguments.operands[Backward::kDMask], 1);
        return bound;
      });
}

SdpaBackwardCommon BackwardFrame::common(const Arguments& arguments) const {
  const SdpaProblem& f = problem_.forward;
  const Sequences sequences = f.sequences(arguments.operands);
  return {.sequences = sequences,
          .rules = f.score_rules(arguments.operands),
          .granule_log2 = granule_log2(f.kv_len),
          .heads = f.heads,
          .group = f.group(),
          .tiles = reinterpret_cast<TileRows*>(arguments.workspace + tiles_offset_),
          .numbers = {.extents = sequences.queries, .batch = f.batch, .rows = TileRows::kRows},
          .q = {arguments.operands[kQ], f.q.strides, f.head_dim},
          .k = {arguments.operands[kK], f.k.strides, f.head_dim},
          .v = {arguments.operands[kV], f.v.strides, f.v_dim},
          .d_o = {arguments.operands[Backward::kDO], problem_.d_o.strides, f.v_dim}};
}

std::optional<BackwardFrame::Side> BackwardFrame::side(Kept kept, int rows, int blocks) const {
  const SdpaProblem& f = problem_.forward;
  const SequenceTiles tiles = tiles_of(f, kept, rows);
  if ((kept == Kept::queries ? !problem_.dq : !problem_.dk && !problem_.dv) || tiles.extents.size == 0)
    return std::nullopt;
  Side side;
  side.frame_ = std::make_shared<BackwardFrame>(*this);
  side.kept_ = kept;
  side.rows_ = rows;
  SdpaSchedule& s = side.order_;
  s.batch = tiles.extents.packed ? 1 : f.batch;
  s.streams = kept == Kept::queries ? f.heads : f.kv_heads;
  s.kv_heads = s.streams;
  s.tiles = tiles.count() / s.batch;
  s.tile_rows = 1;
  s.section = f.banded() || f.mask ? lesser(ceil_div(4 * blocks, s.tiles), s.batch * s.streams) : 1;
  s.count = s.batch * s.streams * s.tiles;
  return side;
}

SdpaGradientParams BackwardFrame::Side::bind(const Arguments& arguments) const {
  const SdpaBackwardProblem& p = frame_->problem_;
  const SdpaBackwardCommon common = frame_->common(arguments);
  const bool queries = kept_ == Kept::queries;
  return {.common = common,
          .kept = {.extents = queries ? common.sequences.queries : common.sequences.keys,
                   .batch = p.forward.batch,
                   .rows = rows_},
          .order = order_,
          .first = output_of(queries ? p.dq : p.dk, arguments.operands[queries ? Backward::kDQ : Backward::kDK],
                             p.forward.head_dim),
          .second = output_of(p.dv, arguments.operands[Backward::kDV], p.forward.v_dim)};
}

}  // namespace fusium::cuda

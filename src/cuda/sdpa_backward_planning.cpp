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

template <class Layout>
GradientOutput output_of(const std::optional<Layout>& layout, std::byte* data, int columns) {
  return layout ? GradientOutput{.data = data, .strides = layout->strides, .columns = columns} : GradientOutput{};
}

}  // namespace

Refusal check_common(const SdpaBackwardProblem& p) {
  const double scores = static_cast<double>(p.forward.q_packed ? 1 : p.forward.batch) * p.forward.heads *
                        ceil_div(p.forward.q_len, 16) * ceil_div(p.forward.kv_len, 16);
  if (p.d_mask && scores > 1 << 30) return "it takes at most 2^38 scores if a mask's gradient is wanted";
  const double key_tiles = static_cast<double>(p.forward.batch) * p.forward.kv_heads * ceil_div(p.forward.kv_len, 16);
  if (key_tiles > 1 << 28 && !p.forward.kv_packed) return "it takes at most 2^28 tiles of 16 keys";
  return check_common(p.forward);
}

bool whole_vectors(const HeadLayout& layout, int columns, DType dtype) {
  return layout.rows_aligned(16, dtype) && columns * size_of(dtype) % 16 == 0;
}

bool has_vector_gradients(const SdpaBackwardProblem& p) {
  const auto fits = [&](const std::optional<HeadLayout>& layout, int columns) {
    return !layout || whole_vectors(*layout, columns, p.forward.dtype);
  };
  return fits(p.dq, p.forward.head_dim) && fits(p.dk, p.forward.head_dim) && fits(p.dv, p.forward.v_dim);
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
                           .vectors = has_vector_gradients(p) && whole_vectors(f.q, f.head_dim, f.dtype) &&
                                      whole_vectors(f.k, f.head_dim, f.dtype) && whole_vectors(f.v, f.v_dim, f.dtype) &&
                                      whole_vectors(p.d_o, f.v_dim, f.dtype),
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

i64 BackwardFrame::query_tiles() const {
  return i64{problem_.forward.heads} * tiles_of(problem_.forward, Kept::queries, TileRows::kRows).count();
}

BackwardFrame::BackwardFrame(const SdpaBackwardProblem& p, const GpuInfo& gpu, Program& program, bool relayed)
    : problem_(p),
      relayed_(relayed),
      l2_bytes_(gpu.l2_bytes),
      tiles_offset_(program.reserve(query_tiles() * sizeof(TileRows))),
      drawn_offset_(program.reserve(2 * sizeof(int))) {
  add_rows(gpu, program);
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
                return SdpaRowsParams{
                    .common = common(arguments),
                    .summaries = scan.common(arguments).summaries,
                    .o = {arguments.operands[kO], forward.o.strides, forward.v_dim},
                    .lse = {arguments.operands[kLse], forward.lse.strides, Kind::f32},
                    .lse_rest = bind_to(forward.lse_rest, arguments.operands[kLseRest]),
                    .d_lse = bind_to(problem_.d_lse, arguments.operands[Backward::kDLse]),
                    .dq = relayed_ ? output_of(problem_.dq, arguments.operands[Backward::kDQ], forward.head_dim)
                                   : GradientOutput{}};
              });
}

std::optional<BackwardFrame::MaskGradient> BackwardFrame::mask_gradient(int rows, int keys, int blocks,
                                                                        Program& program) const {
  if (!problem_.d_mask) return std::nullopt;
  const SdpaProblem& f = problem_.forward;
  MaskGradient result;
  SdpaMaskGradientParams& params = result.params_;
  params.rows = tiles_of(f, Kept::queries, rows);
  const int row_tiles = f.q_packed ? params.rows.count() : ceil_div(f.q_len, rows);
  const std::array counts{f.q_packed ? 1 : f.batch, f.heads, row_tiles, ceil_div(f.kv_len, keys)};
  const HeadStrides& s = problem_.d_mask->strides;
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
  result.frame_ = std::make_shared<BackwardFrame>(*this);
  result.layout_ = *problem_.d_mask;
  result.keys_ = keys;
  if (params.splits == 1) return result;
  const auto size = [&](int i, int whole) { return strides[i] != 0 ? whole : 1; };
  const Dims shape{size(0, counts[0]), size(1, f.heads), size(2, f.q_len), size(3, f.kv_len)};
  result.part_ = TensorDesc(DType::f32, shape);
  result.parts_offset_ = program.reserve(params.splits * result.part_.bytes());
  const auto stride = [&](int i) { return strides[i] != 0 ? result.part_.strides[i] : 0; };
  params.d_mask.strides = {stride(0), stride(1), stride(2), stride(3)};
  params.split_stride = result.part_.elements();
  return result;
}

SdpaMaskGradientParams BackwardFrame::MaskGradient::bind(const Arguments& arguments) const {
  SdpaMaskGradientParams bound = params_;
  bound.common = frame_->common(arguments);
  bound.rows.extents = bound.common.sequences.queries;
  bound.d_mask.data = arguments.workspace + parts_offset_;
  if (params_.splits == 1) bound.d_mask = output_of(frame_->problem_.d_mask, arguments.operands[Backward::kDMask], 1);
  return bound;
}

void BackwardFrame::MaskGradient::finish(Program& program) const {
  if (params_.splits == 1) return;
  const auto count = static_cast<int>(part_.elements());
  program.add({.name = "sdpa_mask_join", .type = fmt::format("SdpaMaskJoin<{}>", to_string(layout_.dtype))},
              {.blocks = ceil_div(count, SdpaMaskJoinParams::kThreads), .threads = SdpaMaskJoinParams::kThreads},
              [*this, count](const Arguments& arguments) {
                return SdpaMaskJoinParams{
                    .parts = reinterpret_cast<const float*>(arguments.workspace + parts_offset_),
                    .splits = params_.splits,
                    .count = count,
                    .heads = static_cast<int>(part_.shape[1]),
                    .rows = static_cast<int>(part_.shape[2]),
                    .columns = static_cast<int>(part_.shape[3]),
                    .d_mask = output_of(frame_->problem_.d_mask, arguments.operands[Backward::kDMask], 1)};
              });
}

void BackwardFrame::add_mask_gradient_sm80(const GpuInfo& gpu, Program& program) const {
  const SdpaBackwardSm80Config c = backward_sm80_config(problem_, gpu);
  const auto gradient = mask_gradient(16 * c.warps, c.streamed, 2 * gpu.multiprocessors, program);
  if (!gradient) return;
  program.add({.name = "sdpa_mask_gradient_sm80",
               .type = fmt::format("SdpaMaskGradientSm80<{}, {}, {}>", to_string(problem_.forward.dtype),
                                   to_string(gradient->type()), source_of(c))},
              {.blocks = gradient->blocks(),
               .threads = 32 * c.warps,
               .shared_bytes = greater(c.shared_bytes(), gradient->shared_bytes())},
              [gradient = *gradient](const Arguments& arguments) { return gradient.bind(arguments); });
  gradient->finish(program);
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
          .drawn = reinterpret_cast<int*>(arguments.workspace + drawn_offset_),
          .numbers = {.extents = sequences.queries, .batch = f.batch, .rows = TileRows::kRows},
          .q = {arguments.operands[kQ], f.q.strides, f.head_dim},
          .k = {arguments.operands[kK], f.k.strides, f.head_dim},
          .v = {arguments.operands[kV], f.v.strides, f.v_dim},
          .d_o = {arguments.operands[Backward::kDO], problem_.d_o.strides, f.v_dim}};
}

std::optional<BackwardFrame::Side> BackwardFrame::side(Kept kept, int rows, int blocks) const {
  const SdpaProblem& f = problem_.forward;
  const SequenceTiles tiles = tiles_of(f, kept, rows);
  const bool wanted = kept == Kept::keys ? problem_.dk || problem_.dv || relayed_ : problem_.dq && !relayed_;
  if (!wanted || tiles.extents.size == 0) return std::nullopt;
  Side side;
  side.frame_ = std::make_shared<BackwardFrame>(*this);
  side.kept_ = kept;
  side.rows_ = rows;
  SdpaSchedule& s = side.order_;
  s.batch = tiles.extents.packed ? 1 : f.batch;
  s.streams = kept == Kept::queries ? f.heads : f.kv_heads;
  s.kv_heads = s.streams;
  side.tiles_ = tiles.count() / s.batch;
  s.splits = 1;
  s.tile_rows = 1;
  // A section has several pieces for each block: uneven ones then end together, and a piece starts well after the one
  // whose sums it adds to. If its streams overflow L2, neighbouring tiles start together instead, and share their
  // loads.
  const bool uneven = f.banded() || f.mask;
  i64 section = uneven || relayed_ ? ceil_div((uneven ? 4 : 2) * blocks, side.tiles_) : 1;
  if (relayed_) {
    const i64 fitting = l2_bytes_ / 2 / (i64{f.group()} * f.q_len * (6 * f.head_dim + 2 * f.v_dim));
    if (2 * fitting >= section) {
      section = lesser(section, fitting);
    } else {
      s.splits = lesser(side.tiles_, 4);
    }
  }
  s.section = static_cast<int>(lesser<i64>(section, i64{s.batch} * s.streams));
  s.tiles = ceil_div(side.tiles_, s.splits);
  s.count = s.batch * s.streams * s.tiles * s.splits;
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
          .tiles = tiles_,
          .order = order_,
          .dq = output_of(p.dq, arguments.operands[Backward::kDQ], p.forward.head_dim),
          .dk = output_of(p.dk, arguments.operands[Backward::kDK], p.forward.head_dim),
          .dv = output_of(p.dv, arguments.operands[Backward::kDV], p.forward.v_dim)};
}

}  // namespace fusium::cuda

#include "cuda/sdpa_backward_planning.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "cuda/sdpa_frame.hpp"

namespace fusium::cuda {
namespace {

using enum SdpaProblem::Operand;
using Backward = SdpaBackwardProblem;

MaskSums mask_sums_of(const SdpaBackwardProblem& p, std::byte* data) {
  const HeadStrides strides = p.d_mask.value_or(SideLayout()).strides;
  return {.data = reinterpret_cast<float*>(data),
          .query_tiles = ceil_div(p.forward.q_len, 64),
          .key_tiles = ceil_div(p.forward.kv_len, 64),
          .heads = strides.head != 0 ? p.forward.heads : 1,
          .by_batch = strides.batch != 0};
}

/// Starting and finishing a piece, in steps.
constexpr double kPieceSteps = 1.5;

/// The work on a tile of keys, in steps of 64 queries, if sequences are alike and masks hide nothing.
struct KeyTileSteps {
  double mean;
  double most;
  double links;  ///< The tiles of keys that a query sees, on average.
};

KeyTileSteps steps_of(const SdpaProblem& p, int rows) {
  constexpr int kSamples = 16;
  const int q_len = p.q_packed ? ceil_div(p.q_len, p.batch) : p.q_len;
  const int kv_len = p.kv_packed ? ceil_div(p.kv_len, p.batch) : p.kv_len;
  const Sequences band{
      .queries = {}, .keys = {}, .left = p.window_left, .right = p.window_right, .bottom_right = p.bottom_right};
  const Visibility visibility = band.between({0, q_len}, {0, kv_len});
  double seen = 0;
  for (int i = 0; i < kSamples; ++i) {
    const Range keys = visibility.of(static_cast<int>(i64{q_len} * (2 * i + 1) / (i64{2} * kSamples)));
    const int first = keys.begin / rows;
    seen += ceil_div(keys.end, rows) - first;
  }
  const auto steps = [&](i64 queries) { return static_cast<double>(ceil_div(queries, TileRows::kRows)) * p.group(); };
  return {.mean = steps(q_len) * seen / kSamples / ceil_div(kv_len, rows),
          .most = steps(lesser<i64>(q_len, i64{p.window_left} + p.window_right + rows)),
          .links = seen / kSamples};
}

/// Shares each tile's steps out among several pieces, where tiles of keys alone would leave much of the GPU idle.
int choose_parts(KeyTileSteps steps, int tiles, int blocks) {
  // In steps: writing a piece's sums in f32 and reading them again, and one more launch.
  constexpr double kPart = 2;
  constexpr double kJoin = 1.5;
  const auto length = [&](int parts) {
    const double overhead = kPieceSteps + (parts > 1 ? kPart : 0);
    const double mean = steps.mean / parts + overhead;
    const double longest = std::ceil(steps.most / parts) + overhead;
    // Pieces of equal cost come in whole rounds; unequal ones even out, to within the shortest.
    const double rounds = static_cast<double>(tiles) * parts / blocks;
    const double shortest = greater(2 * mean - longest, overhead);
    return greater(longest, rounds * mean + (std::ceil(rounds) - rounds) * shortest) + (parts > 1 ? kJoin : 0);
  };
  int best = 1;
  for (int parts = 2; i64{tiles} * parts <= i64{8} * blocks; parts *= 2) {
    if (length(parts) < 0.95 * length(best)) best = parts;
  }
  return best;
}

/// For the `streams` of each of `entries`, which have `tiles` each.
GradientOrder choose_order(const SdpaProblem& p, DqSums::Way way, KeyTileSteps steps, int parts, int entries,
                           int streams, int tiles, int blocks, i64 l2_bytes) {
  // Uneven pieces end together if the last section has several for each block.
  const bool uneven = p.banded() || p.mask;
  i64 last = uneven ? ceil_div(3 * blocks, tiles) : 1;
  i64 section = way == DqSums::apart ? last : 1;
  int bundle = 1;
  if (way == DqSums::relayed) {
    // A piece should start well after the one whose sums it adds to. If so many streams overflow L2, neighbouring tiles
    // start together instead, and share their loads.
    section =
        greater<i64>(ceil_div((uneven ? 4 : 2) * blocks, tiles), std::lround(4 * blocks / (steps.most / parts + 2)));
    const i64 fitting = l2_bytes / 2 / (i64{p.group()} * p.q_len * (6 * p.head_dim + 2 * p.v_dim) / parts + 1);
    if (2 * fitting >= section) {
      section = lesser(section, greater<i64>(fitting, 1));
    } else {
      bundle = lesser(tiles, 4);
    }
    last = section;
  }
  const int all = entries * streams;
  const auto early_count = static_cast<int>(greater<i64>(all - last + section / 2, 0) / section);
  const auto early = static_cast<int>(lesser<i64>(section, all));
  const int bundles = ceil_div(tiles, bundle);
  return {.bundle = bundle,
          .early_streams = early,
          .early_bundles = early * bundles,
          .last_streams = all - early_count * early,
          .early_count = early_count,
          .streams = streams,
          .tiles = tiles,
          .count = all * bundles * bundle};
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

SequenceTiles tiles_of(const SdpaProblem& p, Kept side, int rows) {
  const bool queries = side == Kept::queries;
  const int size = queries ? p.q_len : p.kv_len;
  return {.extents = {.values = {}, .size = size, .packed = queries ? p.q_packed : p.kv_packed},
          .batch = p.batch,
          .rows_log2 = std::countr_zero(static_cast<u32>(rows)),
          .per_entry = ceil_div(size, rows)};
}

bool relay_is_slow(const SdpaProblem& p, int rows, int blocks) {
  // In steps: passing a sum on, and zeroing and converting the sums instead, as a share of the work and at least.
  constexpr double kLink = 2;
  constexpr double kShare = 0.25;
  constexpr double kLaunch = 6;
  const KeyTileSteps steps = steps_of(p, rows);
  const double work = tiles_of(p, Kept::keys, rows).count() * (steps.mean + kPieceSteps) * p.kv_heads / blocks;
  return kLink * steps.links > (1 + kShare) * work + kLaunch;
}

std::size_t mask_sums_bytes(const SdpaBackwardProblem& p) {
  const MaskSums sums = mask_sums_of(p, nullptr);
  return sizeof(float) * 64 * 64 * sums.query_tiles.value * sums.key_tiles.value * sums.heads.value *
         (sums.by_batch ? p.forward.batch : 1);
}

i64 BackwardFrame::query_tiles() const {
  return i64{problem_.forward.heads} * tiles_of(problem_.forward, Kept::queries, TileRows::kRows).count();
}

BackwardFrame::BackwardFrame(const SdpaBackwardProblem& p, DqSums dq, bool adds_mask, const GpuInfo& gpu,
                             Program& program)
    : problem_(p),
      dq_(dq),
      tiles_offset_(program.reserve(query_tiles() * sizeof(TileRows))),
      drawn_offset_(program.reserve(2 * sizeof(int))),
      mask_bytes_(adds_mask ? mask_sums_bytes(p) : 0),
      dq_bytes_(query_tiles() * TileRows::kRows * dq.columns * sizeof(float)),
      sums_offset_(program.reserve(mask_bytes_ + dq_bytes_)) {
  add_rows(gpu, program);
  if (!p.d_sinks) return;
  program.add({.name = "sdpa_rows", .type = fmt::format("SdpaSinks<{}>", to_string(p.d_sinks->dtype))},
              {.blocks = p.forward.batch * p.forward.heads, .threads = 32},
              [*this, strides = p.d_sinks->strides](const Arguments& arguments) {
                return SdpaSinksParams{.common = common(arguments),
                                       .lse = {arguments.operands[kLse], problem_.forward.lse.strides, Kind::f32},
                                       .d_sinks = {arguments.operands[Backward::kDSinks], strides, 1, 0}};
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
                                      .d_lse = bind_to(problem_.d_lse, arguments.operands[Backward::kDLse]),
                                      .dq = dq_.way == DqSums::relayed ? dq_output(arguments) : GradientOutput{},
                                      .zeroed = reinterpret_cast<float*>(arguments.workspace + sums_offset_),
                                      .zeroed_vectors = static_cast<i64>(
                                          (mask_bytes_ + (dq_.way == DqSums::added ? dq_bytes_ : 0)) / 16)};
              });
}

void BackwardFrame::finish(Program& program) const {
  if (dq_.way == DqSums::added && query_tiles() > 0) {
    program.add(
        {.name = "sdpa_gradient_sums",
         .type = fmt::format("SdpaDqSums<{}, {}, {}>", to_string(problem_.forward.dtype), dq_.at_once,
                             has_vector_gradients(problem_))},
        {.blocks = static_cast<int>(query_tiles()), .threads = SdpaSumsParams::kThreads},
        [*this](const Arguments& arguments) { return SdpaSumsParams{common(arguments), dq_output(arguments)}; });
  }
  if (mask_bytes_ == 0 || !problem_.d_mask) return;
  HeadStrides transposed = problem_.d_mask->strides;
  std::swap(transposed.row, transposed.column);
  program.add(
      {.name = "sdpa_gradient_sums", .type = fmt::format("SdpaMaskSums<{}>", to_string(problem_.d_mask->dtype))},
      {.blocks = static_cast<int>(mask_bytes_ / (sizeof(float) * 64 * 64)), .threads = SdpaSumsParams::kThreads},
      [*this, transposed](const Arguments& arguments) {
        return SdpaSumsParams{common(arguments),
                              {arguments.operands[Backward::kDMask], transposed, problem_.forward.q_len, 0}};
      });
}

GradientOutput BackwardFrame::dq_output(const Arguments& arguments) const {
  if (!problem_.dq) return {};
  return {arguments.operands[Backward::kDQ], problem_.dq->strides, problem_.forward.head_dim, 0};
}

SdpaBackwardCommon BackwardFrame::common(const Arguments& arguments) const {
  const SdpaProblem& f = problem_.forward;
  const Sequences sequences = f.sequences(arguments.operands);
  SequenceTiles numbers = tiles_of(f, Kept::queries, TileRows::kRows);
  numbers.extents = sequences.queries;
  return {.sequences = sequences,
          .rules = f.score_rules(arguments.operands),
          .granule_log2 = granule_log2(f.kv_len),
          .heads = f.heads,
          .group = f.group(),
          .parts_log2 = 0,
          .tiles = reinterpret_cast<TileRows*>(arguments.workspace + tiles_offset_),
          .head_tiles = numbers.count(),
          .dq_sums = reinterpret_cast<float*>(arguments.workspace + sums_offset_ + mask_bytes_),
          .dq_columns = dq_.columns,
          .ordered = dq_.way == DqSums::relayed,
          .mask_sums = mask_bytes_ > 0 ? mask_sums_of(problem_, arguments.workspace + sums_offset_) : MaskSums{},
          .drawn = reinterpret_cast<int*>(arguments.workspace + drawn_offset_),
          .numbers = numbers,
          .q = {arguments.operands[kQ], f.q.strides, f.head_dim},
          .k = {arguments.operands[kK], f.k.strides, f.head_dim},
          .v = {arguments.operands[kV], f.v.strides, f.v_dim},
          .d_o = {arguments.operands[Backward::kDO], problem_.d_o.strides, f.v_dim}};
}

std::optional<BackwardSide> BackwardSide::plan(const BackwardFrame& frame, Kept kept, int rows, int blocks,
                                               const GpuInfo& gpu, Program& program) {
  const SdpaBackwardProblem& p = frame.problem();
  const SdpaProblem& f = p.forward;
  const SequenceTiles tiles = tiles_of(f, kept, rows);
  const DqSums::Way way = frame.dq().way;
  const bool keys = kept == Kept::keys;
  const bool wanted = keys ? p.dk || p.dv || way != DqSums::apart : p.dq && way == DqSums::apart;
  if (!wanted || tiles.extents.size == 0) return std::nullopt;
  BackwardSide side(frame, kept, rows);
  const KeyTileSteps steps = keys ? steps_of(f, rows) : KeyTileSteps{};
  if (keys) {
    side.parts_ = choose_parts(steps, f.kv_heads * tiles.count(), blocks);
    const auto parts_of = [&](int operand, const std::optional<HeadLayout>& layout, int columns) {
      if (!layout) return GradientParts();
      return GradientParts(operand, layout->strides, {f.batch, f.kv_heads, f.kv_len, columns}, side.parts_, program);
    };
    side.dk_ = parts_of(Backward::kDK, p.dk, f.head_dim);
    side.dv_ = parts_of(Backward::kDV, p.dv, f.v_dim);
  }

  const int entries = tiles.extents.packed ? 1 : f.batch;
  side.order_ = choose_order(f, way, steps, side.parts_, entries, keys ? f.kv_heads * side.parts_ : f.heads,
                             tiles.count() / entries, blocks, gpu.l2_bytes);
  return side;
}

SdpaGradientParams BackwardSide::bind(const Arguments& arguments) const {
  SdpaBackwardCommon common = frame_.common(arguments);
  common.parts_log2 = std::countr_zero(static_cast<u32>(parts_));
  SequenceTiles kept = tiles_;
  kept.extents = kept_ == Kept::queries ? common.sequences.queries : common.sequences.keys;
  return {.common = common,
          .kept = kept,
          .order = order_,
          .dq = frame_.dq_output(arguments),
          .dk = dk_.output(arguments),
          .dv = dv_.output(arguments)};
}

void BackwardSide::finish(Program& program) const {
  GradientParts::join(dk_, dv_, frame_.problem().forward.dtype, has_vector_gradients(frame_.problem()), program);
}

}  // namespace fusium::cuda

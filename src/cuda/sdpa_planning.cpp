#include "cuda/sdpa_planning.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace fusium::cuda {
namespace {

constexpr int kMaxHeadSize = 256;

/// The packing that needs the fewest tiles. Among equals, the widest that has no empty heads: a tile then spans fewer
/// positions, and wastes less on the causal diagonal.
int choose_pack_log2(const SdpaProblem& p, const SdpaTiling& tiling) {
  int best = 0;
  const auto tiles = [&](int log2) {
    return ceil_div(i64{p.q_len} << log2, tiling.rows) * ceil_div(p.group(), 1 << log2);
  };
  for (int log2 = 1; (1 << log2) <= tiling.row_unit && (i64{p.q_len} << log2) <= SdpaProblem::kMaxSize; ++log2) {
    if (tiles(log2) < tiles(best) || (tiles(log2) == tiles(best) && p.group() % (1 << log2) == 0)) best = log2;
  }
  return best;
}

void set_splits(SdpaSchedule& schedule, int splits, const SdpaTiling& tiling) {
  const int visible = greater(schedule.visibility.end(schedule.q_len - 1), 1);
  schedule.split_keys = round_up(ceil_div(visible, splits), tiling.keys);
  schedule.splits = ceil_div(visible, schedule.split_keys);
}

/// Splits the keys where rows alone would leave much of the GPU idle.
void choose_splits(SdpaSchedule& schedule, const SdpaTiling& tiling) {
  set_splits(schedule, 1, tiling);
  if (!tiling.may_split) return;
  const int pieces = schedule.count();
  SdpaSchedule candidate = schedule;
  double shortest = schedule_length(schedule, tiling) * 0.9;  // A split has to earn its workspace.
  for (int rounds = 1; rounds <= 4; ++rounds) {
    const int splits = rounds * tiling.blocks / pieces;
    if (splits < 2) continue;
    set_splits(candidate, splits, tiling);
    if (const double length = schedule_length(candidate, tiling); length < shortest) {
      shortest = length * 0.97;
      schedule = candidate;
    }
  }
}

}  // namespace

Refusal check_common(const SdpaProblem& p) {
  if (p.dtype == DType::f64 || p.out_dtype == DType::f64) return "it has no f64 attention";
  if (has_options(p)) return "it takes no mask, window, lengths, pages, quantization or change to the scores";
  if (const int size = std::max(p.head_dim, p.v_dim); size > kMaxHeadSize) {
    return fmt::format("the head size is {}, and its limit is {}", size, kMaxHeadSize);
  }
  if (static_cast<double>(p.batch) * p.heads * ceil_div(p.q_len, 64) > 1 << 30)
    return "it takes at most 2^30 tiles of 64 rows";
  return std::nullopt;
}

SdpaSchedule make_schedule(const SdpaProblem& p, const SdpaTiling& tiling) {
  SdpaSchedule s{};
  s.visibility = p.visibility();
  s.q_len = p.q_len;
  s.kv_heads = p.kv_heads;
  s.group = p.group();
  s.pack_log2 = choose_pack_log2(p, tiling);
  const int packs = ceil_div(s.group, 1 << s.pack_log2);
  s.streams = p.batch * p.kv_heads * packs;
  s.tile_rows = tiling.rows;
  s.tiles = ceil_div(s.packed_rows(), tiling.rows);
  if (p.banded()) s.first_row = round_up(s.packed_rows(), tiling.row_unit) - s.tiles * tiling.rows;
  // With four rounds of pieces in a section, the short ones fill the gaps between long ones.
  s.section = !p.banded() ? 1 : lesser(ceil_div(4 * tiling.blocks, s.tiles), s.streams);
  choose_splits(s, tiling);
  return s;
}

double schedule_length(const SdpaSchedule& s, const SdpaTiling& tiling) {
  constexpr int kMergeKeys = 256;
  const auto cost = [&](int row) {
    return round_up(lesser(s.key_end_of(row), s.split_keys), tiling.keys) + tiling.overhead;
  };
  const double longest = cost(s.packed_rows() - 1);
  const double shortest = cost(lesser(s.first_row + s.tile_rows, s.packed_rows()) - 1);
  const double mean = (longest + shortest) / 2;
  // Pieces of equal cost come in whole rounds; unequal ones even out, to within the shortest.
  const double rounds = static_cast<double>(s.count()) / tiling.blocks;
  const double whole_rounds = ceil_div(s.count(), tiling.blocks);
  return std::max(longest, rounds * mean + (whole_rounds - rounds) * shortest) + (s.splits > 1 ? kMergeKeys : 0);
}

SdpaDestination::SdpaDestination(const SdpaProblem& p, int splits, Program& program)
    : out_dtype_(p.out_dtype),
      splits_(splits),
      result_{.o = nullptr,
              .lse = nullptr,
              .o_strides = p.o.strides,
              .lse_strides = p.lse.strides,
              .o_split_stride = 0,
              .lse_split_stride = 0,
              .v_dim = p.v_dim} {
  const bool vectors = p.o.rows_aligned(16, p.out_dtype) && p.v_dim * size_of(p.out_dtype) % 16 == 0;
  store_ = splits > 1 ? SdpaStore::parts : vectors ? SdpaStore::vectors : SdpaStore::elements;
  if (splits == 1) return;

  // The splits of one row lie side by side.
  const int columns = round_up(p.v_dim, 4);
  const auto rows_of = [&](i64 pitch) {
    return HeadStrides{.batch = pitch * p.q_len * p.heads, .head = pitch * p.q_len, .row = pitch, .column = 1};
  };
  parts_ = {.o = nullptr,
            .lse = nullptr,
            .o_strides = rows_of(i64{splits} * columns),
            .lse_strides = rows_of(splits),
            .o_split_stride = columns,
            .lse_split_stride = 1,
            .v_dim = columns};
  rows_offset_ = program.reserve(p.batch * parts_.o_strides.batch * sizeof(float));
  softmax_offset_ = program.reserve(p.batch * parts_.lse_strides.batch * sizeof(SoftmaxPart));
}

SdpaOutput SdpaDestination::bind_result(const Arguments& arguments) const {
  SdpaOutput output = result_;
  output.o = arguments.operands[SdpaProblem::kO];
  output.lse = arguments.operands[SdpaProblem::kLse];
  return output;
}

SdpaOutput SdpaDestination::bind(const Arguments& arguments) const {
  if (splits_ == 1) return bind_result(arguments);
  SdpaOutput output = parts_;
  output.o = arguments.workspace + rows_offset_;
  output.lse = arguments.workspace + softmax_offset_;
  return output;
}

void SdpaDestination::finish(const SdpaProblem& p, Program& program) const {
  if (splits_ == 1) return;
  constexpr int kThreads = 32 * kSdpaMergeWarps;
  program.add({.name = "sdpa_merge", .type = fmt::format("SdpaMerge<{}>", to_string(out_dtype_))},
              {.blocks = p.batch * p.heads * p.q_len, .threads = kThreads, .shared_bytes = 16 * kThreads},
              [*this, scale = p.score_scale(), heads = p.heads, q_len = p.q_len](const Arguments& arguments) {
                return SdpaMergeParams{.parts = bind(arguments),
                                       .result = bind_result(arguments),
                                       .scale = scale,
                                       .splits = splits_,
                                       .heads = heads,
                                       .q_len = q_len};
              });
}

}  // namespace fusium::cuda

#include "cuda/sdpa_planning.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace fusium::cuda {
namespace {

/// The packing that needs the fewest tiles. Among equals, the widest that has no empty heads: a tile then spans fewer
/// positions, and wastes less on the causal diagonal.
int choose_pack_log2(const SdpaProblem& p, int q_len, const SdpaTiling& tiling) {
  const int most = lesser(tiling.row_unit, p.mask && p.mask->strides.head != 0 ? 32 : 64);  // A lane reads one head's.
  int best = 0;
  const auto tiles = [&](int log2) {
    return ceil_div(i64{q_len} << log2, tiling.rows) * ceil_div(p.group(), 1 << log2);
  };
  for (int log2 = 1; (1 << log2) <= most && (i64{p.q_len} << log2) <= SdpaProblem::kMaxSize; ++log2) {
    if (tiles(log2) < tiles(best) || (tiles(log2) == tiles(best) && p.group() % (1 << log2) == 0)) best = log2;
  }
  return best;
}

int average_length(int length, bool packed, int batch) { return packed ? ceil_div(length, batch) : length; }

int keys_of_tile(const SdpaSchedule& s, int tile) {
  const Range keys = s.visibility.of(s.positions(s.first_row + tile * s.tile_rows, s.tile_rows));
  return greater(keys.end - keys.begin, 1);
}

int most_keys(const SdpaSchedule& s) {
  return std::max({keys_of_tile(s, 0), keys_of_tile(s, s.tiles / 2), keys_of_tile(s, s.tiles - 1)});
}

void set_splits(SdpaSchedule& s, int splits) {
  s.split_keys = round_up(ceil_div(most_keys(s), splits), s.tile_keys);
  s.splits = ceil_div(most_keys(s), s.split_keys);
  s.count = s.batch * s.streams * s.tiles * s.splits;
}

double length_of(const SdpaSchedule& s, const SdpaTiling& tiling) {
  // Partial rows are written and read again, by a kernel that has to start.
  const int overhead =
      tiling.overhead + (s.splits > 1 ? lesser(s.packed_rows(), s.tile_rows) * tiling.overhead / 48 : 0);
  const auto cost = [&](int tile) {
    return round_up(lesser(keys_of_tile(s, tile), s.split_keys), tiling.keys) + overhead;
  };
  const double longest = greater(cost(s.tiles - 1), cost(s.tiles / 2));
  const double shortest = lesser(cost(0), cost(s.tiles - 1));
  const double mean = (longest + shortest) / 2;
  // Pieces of equal cost come in whole rounds; unequal ones even out, to within the shortest.
  const double rounds = static_cast<double>(s.count) / tiling.blocks;
  const double whole_rounds = ceil_div(s.count, tiling.blocks);
  return std::max(longest, rounds * mean + (whole_rounds - rounds) * shortest) +
         (s.splits > 1 ? 2 * tiling.overhead : 0);
}

/// Splits the keys where rows alone would leave much of the GPU idle.
void choose_splits(SdpaSchedule& schedule, const SdpaTiling& tiling) {
  set_splits(schedule, 1);
  const int pieces = schedule.count;
  SdpaSchedule candidate = schedule;
  double shortest = length_of(schedule, tiling) * 0.9;  // A split has to earn its workspace.
  for (int rounds = 1; rounds <= 4; ++rounds) {
    const int splits = rounds * tiling.blocks / pieces;
    if (splits < 2) continue;
    set_splits(candidate, splits);
    if (const double length = length_of(candidate, tiling); length < shortest) {
      shortest = length * 0.97;
      schedule = candidate;
    }
  }
}

/// Where sequences may differ in length, the most splits that one of them can use. `s` is that of an average one.
int most_splits(const SdpaProblem& p, const SdpaSchedule& s, const SdpaTiling& tiling) {
  constexpr i64 kPartsBytes = 64 << 20;
  const int unsplit = s.count / s.splits;
  if (unsplit >= tiling.blocks * (s.packed_rows() <= 64 ? 8 : 1)) return 1;
  const i64 split_bytes = i64{p.q_packed ? 1 : p.batch} * p.heads * p.q_len * (p.v_dim + 8) * 4;
  const i64 seen = lesser<i64>(p.kv_len, i64{p.window_left} + p.window_right + s.tile_rows);
  return static_cast<int>(greater(std::min<i64>({seen / SdpaShareParams::kFewestKeys, kPartsBytes / split_bytes,
                                                 ceil_div(tiling.blocks, s.streams)}),
                                  1));
}

}  // namespace

Refusal check_common(const SdpaProblem& p) {
  if (p.dtype == DType::f64 || p.out_dtype == DType::f64) return "it has no f64 attention";
  const double tiles =
      p.q_packed ? p.batch + ceil_div(p.q_len, 16) : static_cast<double>(p.batch) * ceil_div(p.q_len, 16);
  if (tiles * p.heads > 1 << 28) return "it takes at most 2^28 tiles of 16 rows";
  return std::nullopt;
}

SdpaFeatures features_of(const SdpaProblem& p, bool stages_mask) {
  constexpr int kShortestScan = 128;  // A shorter mask has too little to skip.
  SdpaFeatures f{};
  f.paged = p.pages.has_value();
  f.softcap = p.softcap != 0;
  f.alibi = p.slopes.has_value();
  f.ranged = f.paged || f.alibi || (p.mask && p.kv_len > kShortestScan) || p.q_extents || p.kv_extents ||
             p.window_left != Sequences::kUnbounded;
  if (p.mask) {
    f.mask = kind_of(p.mask->dtype);
    f.access = !stages_mask || p.mask->strides.column != 1               ? MaskAccess::direct
               : p.mask->rows_aligned(16, p.mask->dtype) && !p.kv_packed ? MaskAccess::aligned
                                                                         : MaskAccess::shifted;
  }
  const bool odd_scale = p.device_scale || p.score_scale().sign != 1;
  f.rescales = f.alibi || (p.mask && f.mask != Kind::boolean) || (odd_scale && !f.softcap);
  return f;
}

KvFormat format_of(const KvLayout& layout, bool paged) {
  const auto same_for_all_keys = [&](const std::optional<SideLayout>& side) {
    return !side || (side->strides.row == 0 && (!paged || side->strides.batch == 0));
  };
  return {.values = kind_of(layout.dtype),
          .scales = layout.scales ? kind_of(layout.scales->dtype) : Kind::f32,
          .zero_points = layout.zero_points ? kind_of(layout.zero_points->dtype) : Kind::u8,
          .has_zero_points = layout.zero_points.has_value(),
          .group = layout.group,
          .by_column = layout.scales && same_for_all_keys(layout.scales) && same_for_all_keys(layout.zero_points)};
}

bool has_whole_chunks(const KvLayout& layout, int columns, bool paged) {
  const auto near = [&](const HeadStrides& s) {
    return std::max({paged ? s.batch : 0, s.row, s.column}) < i64{1} << 29;
  };
  return layout.rows_aligned(16, layout.dtype) && columns * bits_of(layout.dtype) % 128 == 0 && near(layout.strides) &&
         (!layout.scales || near(layout.scales->strides)) && (!layout.zero_points || near(layout.zero_points->strides));
}

SdpaStore store_of(const SdpaProblem& p) {
  const bool vectors = p.o.rows_aligned(16, p.out_dtype) && p.v_dim * size_of(p.out_dtype) % 16 == 0;
  return vectors ? SdpaStore::vectors : SdpaStore::elements;
}

std::string source_of(const SdpaFeatures& f) {
  return fmt::format(
      "{{.ranged = {}, .paged = {}, .access = MaskAccess({}), .mask = Kind({}), .rescales = {}, .softcap = {}, .alibi "
      "= {}}}",
      f.ranged, f.paged, fmt::underlying(f.access), fmt::underlying(f.mask), f.rescales, f.softcap, f.alibi);
}

std::string source_of(const KvFormat& f) {
  return fmt::format(
      "{{.values = Kind({}), .scales = Kind({}), .zero_points = Kind({}), .has_zero_points = {}, .group = {}, "
      ".by_column = {}}}",
      fmt::underlying(f.values), fmt::underlying(f.scales), fmt::underlying(f.zero_points), f.has_zero_points, f.group,
      f.by_column);
}

i64 rows_per_kv_head(const SdpaProblem& p) { return i64{average_length(p.q_len, p.q_packed, p.batch)} * p.group(); }

SdpaCut cut_work(const SdpaProblem& p, const SdpaTiling& tiling) {
  // First as if every sequence were of average length.
  const int q_len = average_length(p.q_len, p.q_packed, p.batch);
  const Sequences band{
      .queries = {}, .keys = {}, .left = p.window_left, .right = p.window_right, .bottom_right = p.bottom_right};
  SdpaSchedule s{};
  s.visibility = band.between({0, q_len}, {0, average_length(p.kv_len, p.kv_packed, p.batch)});
  s.batch = p.batch;
  s.kv_heads = p.kv_heads;
  s.group = p.group();
  s.pack_log2 = choose_pack_log2(p, q_len, tiling);
  s.packs = ceil_div(s.group, 1 << s.pack_log2);
  s.streams = p.kv_heads * s.packs.value;
  s.tile_rows = tiling.rows;
  s.tiles = ceil_div(s.packed_rows(), tiling.rows);
  s.tile_keys = tiling.keys;
  s.key_unit = p.mask ? 16 : 1;
  if (p.banded() && !p.q_packed) s.first_row = round_up(s.packed_rows(), tiling.row_unit) - s.tiles * tiling.rows;
  // With four rounds of pieces in a section, the short ones fill the gaps between long ones.
  s.section = p.banded() || (p.mask && p.mask->strides.row != 0)
                  ? lesser(ceil_div(4 * tiling.blocks, s.tiles), s.batch * s.streams)
                  : 1;
  choose_splits(s, tiling);
  SdpaCut cut{.schedule = s, .length = length_of(s, tiling), .shared_pieces = 0};
  cut.schedule.visibility = p.visibility();

  const bool keys_differ = p.batch > 1 && (p.kv_extents || (p.mask && p.mask->strides.batch != 0));
  const int splits = (keys_differ && features_of(p).ranged) || p.q_packed ? most_splits(p, s, tiling) : 1;
  if (splits > 1 || p.q_packed) {
    const int tiles = p.q_packed ? cut.schedule.packed_rows() / tiling.rows + p.batch : p.batch * s.tiles;
    cut.shared_pieces = tiling.blocks * (tiling.rows <= 16 ? 2 : 4);  // The decoding kernel is slow to start a piece.
    cut.schedule.splits = splits;
    cut.schedule.count = tiles * s.streams + (splits > 1 ? cut.shared_pieces : 0);
  }
  return cut;
}

}  // namespace fusium::cuda

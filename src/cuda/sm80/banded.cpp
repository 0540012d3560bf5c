#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cuda/conv_planning.hpp"
#include "cuda/kernels/banded_config.hpp"
#include "cuda/sides.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {
namespace {

using enum ConvProblem::Dimension;

struct BandedTiling {
  BandedConfig config{};
  int skew = 0;
  std::array<int, 5> segments{};  ///< In a box. The last counts its planes.
  std::array<int, 5> boxes{};
  int plane_warps = 0;
  int table_offset = 0;
  int shared_bytes = 0;
  double cycles = INFINITY;

  [[nodiscard]] int threads() const { return 32 * plane_warps * segments[kChannel]; }
};

/// A box of chunks, before its sizes are made into divisors.
struct BoxShape {
  std::array<int, 5> sizes;
  std::array<int, 5> pitches;  ///< In chunks.
  int line_gap;

  [[nodiscard]] int lines() const { return sizes[kBatch] * sizes[kDepth] * sizes[kHeight] * sizes[kChannel]; }
  [[nodiscard]] int room() const { return sizes[kChannel] * pitches[kChannel]; }
};

/// How a block's threads go through a box.
struct LineSharing {
  int threads = 1;                 ///< On one line.
  double instructions = INFINITY;  ///< Of each.

  /// Finding a line costs more than several items, but fewer than `fewest` threads would not fill the sectors.
  LineSharing(int lines, int line_items, int fewest, int item_instructions, int at_once, int block_threads) {
    constexpr int kLineInstructions = 50;
    for (int count = lesser(fewest, line_items); count <= lesser(line_items, block_threads); count *= 2) {
      const int cost = ceil_div(lines * count, block_threads) *
                       (kLineInstructions + round_up(ceil_div(line_items, count), at_once) * item_instructions);
      if (cost >= instructions) continue;
      instructions = cost;
      threads = count;
    }
  }
};

class BandedSearch {
 public:
  BandedSearch(const ConvProblem& p, bool channels_last, const GpuInfo& gpu) : p_(p), last_(channels_last), gpu_(gpu) {}

  BandedTiling run() {
    const auto& [depth, height, width] = p_.axes;
    BandedTiling t;
    BandedConfig& c = t.config;
    c.channels_last = last_;
    c.store_vector = widest_vector(p_.y, last_ ? kChannel : kWidth, 8);
    // A narrower load needs less skew, which may save a diagonal.
    for (c.load_vector = last_ ? 8 : widest_vector(p_.x, kWidth, 8); c.load_vector >= (last_ ? 8 : 2);
         c.load_vector /= 2) {
      t.skew = last_ ? 0 : -width.before & (c.load_vector - 1);
      c.diagonals = last_ ? width.taps : ceil_div(t.skew + width.span(8), 8);
      if (height.taps == 1) {
        try_segment(t, 1, 7);
        try_segment(t, 1, 12);
        continue;
      }
      try_segment(t, 2, 7);
      if (height.taps > 9) try_segment(t, 2, 4);
      for (int chunks = 4; chunks >= (last_ ? 4 : 2); --chunks) try_segment(t, 4, chunks);
    }
    return best_;
  }

  /// With `halo` the patch, and otherwise the results, whose chunks are twice as large.
  [[nodiscard]] BoxShape shape_of(const BandedTiling& t, bool halo) const {
    const BandedConfig& c = t.config;
    BoxShape box{.sizes = t.segments, .pitches = {}, .line_gap = 0};
    box.sizes[kDepth] += halo ? p_.axes[0].taps - 1 : 0;
    box.sizes[kHeight] = t.segments[kHeight] * c.height + (halo ? table_lines(c) - 1 : 0);
    box.sizes[kWidth] = (t.segments[kWidth] - 1) * c.width + (halo ? c.chunks : c.width);
    const int banks = halo ? 8 : 4;
    const auto at_least = [&](int least, int remainder) { return least + ((remainder - least) & (banks - 1)); };
    // Segment i starts at i times a segment's width, which is odd, modulo the banks.
    int step = c.spaced(c.width) * t.segments[kWidth];
    box.pitches[kHeight] = c.spaced(box.sizes[kWidth] - 1) + 1;
    const int lines = c.height * box.pitches[kHeight];
    box.line_gap = at_least(lines, step) - lines;
    step *= t.segments[kHeight];
    box.pitches[kDepth] =
        at_least(box.sizes[kHeight] * box.pitches[kHeight] + (box.sizes[kHeight] - 1) / c.height * box.line_gap, step);
    box.pitches[kBatch] = at_least(box.sizes[kDepth] * box.pitches[kDepth], step * t.segments[kDepth]);
    box.pitches[kChannel] = at_least(box.sizes[kBatch] * box.pitches[kBatch], greater(banks / box.sizes[kChannel], 1));
    return box;
  }

  [[nodiscard]] LineSharing sharing_of(const BandedTiling& t, const BoxShape& box, bool halo) const {
    const int in_chunk = halo ? 8 / t.config.load_vector : 1;
    return {box.lines(),
            box.sizes[kWidth] * in_chunk,
            last_ ? greater(8 / box.sizes[kChannel], 1) : 2,
            halo ? 12 : 35,
            halo ? 1 : 2,
            t.threads()};
  }

  [[nodiscard]] int plane_words(const BandedConfig& c) const {
    return round_up(p_.axes[0].taps * table_lines(c) * c.line_words(), 4);
  }
  [[nodiscard]] int table_lines(const BandedConfig& c) const { return round_up(p_.axes[1].taps, c.taps_h); }

 private:
  void try_segment(BandedTiling& t, int height, int width) {
    constexpr int kMostMatrices = 20;  // In registers.
    BandedConfig& c = t.config;
    while (height > 1 && height * c.diagonals > kMostMatrices) height /= 2;
    c.height = height;
    c.width = width;
    c.taps_h = p_.axes[1].taps <= 9 ? p_.axes[1].taps : p_.axes[1].taps % 8 > 4 || p_.axes[1].taps % 8 == 0 ? 8 : 4;
    const std::array<int, 5> all{p_.batch(), p_.axes[0].out, ceil_div(p_.axes[1].out, height),
                                 ceil_div(p_.axes[2].out, width * (last_ ? 1 : 8)),
                                 static_cast<int>(p_.y.shape[kChannel]) / (last_ ? 8 : 1)};
    c.skipped = 0;
    c.chunks = width + c.diagonals - 1;
    if (const int before = p_.axes[2].before + t.skew; all[kWidth] == 1 && before >= 0) {
      c.skipped = lesser(before / (last_ ? 1 : 8), c.diagonals - 1);
      c.chunks = lesser(c.chunks, ceil_div(before + p_.axes[2].in, last_ ? 1 : 8)) - c.skipped;
    }
    for (const int warps : {4, 8}) {
      const int most = 16 * warps / (last_ ? lesser(all[kChannel], 2) : 1);
      for (const int w : Sides(all[kWidth], most, 1, 4)) {
        for (const int h : Sides(all[kHeight], most / w, 1, 4)) {
          for (const int d : Sides(all[kDepth], most / w / h, 1, 2)) {
            for (const int n : Sides(all[kBatch], most / w / h / d, 1, 2)) {
              t.plane_warps = ceil_div(n * d * h * w, 16);
              t.segments = {n, d, h, w, lesser(warps / t.plane_warps, all[kChannel])};
              for (int i = 0; i < 5; ++i) t.boxes[i] = ceil_div(all[i], t.segments[i]);
              try_box(t);
            }
          }
        }
      }
    }
  }

  /// Blocks take turns in a multiprocessor, so the units overlap only in part.
  void try_box(BandedTiling& t) {
    const BandedConfig& c = t.config;
    const BoxShape patch = shape_of(t, true);
    const BoxShape results = shape_of(t, false);
    const int lines = p_.axes[0].taps * table_lines(c);
    const int words = t.segments[kChannel] * plane_words(c);
    t.table_offset = 16 * (patch.room() + 1);  // A pair of chunks may end past a line.
    t.shared_bytes = greater(t.table_offset + 4 * words, 32 * results.room());
    if (t.shared_bytes > gpu_.shared_bytes) return;

    const int warps = t.threads() / 32;
    int products = 0;  // Of a line of outputs with a line of taps.
    for (int i = 0; i < c.width; ++i)
      products += greater(lesser(i + c.diagonals, c.skipped + c.chunks) - greater(i, c.skipped), 0);
    const double tensor = 0.85 * round_up(warps, 4) * lines * c.height * products;
    const double moving = (warps > 4 && p_.axes[0].taps == 1 ? 0.35 : 0.3) * warps *
                          (250 + sharing_of(t, patch, true).instructions + sharing_of(t, results, false).instructions);
    const int resident = lesser(gpu_.shared_bytes / t.shared_bytes, 16 / warps);
    double blocks = 1;
    for (const int count : t.boxes) blocks *= count;
    constexpr double kLatency = 2000;
    const double each = std::ceil(blocks / gpu_.multiprocessors);
    t.cycles = each * (tensor + moving) + (3 + std::ceil(each / resident)) * kLatency;
    if (t.cycles < best_.cycles) best_ = t;
  }

  const ConvProblem& p_;
  bool last_;
  const GpuInfo& gpu_;
  BandedTiling best_;
};

ChunkBox chunk_box(const BandedSearch& search, const BandedTiling& t, bool halo) {
  const BoxShape shape = search.shape_of(t, halo);
  const int chunk_bytes = halo ? 16 : 32;
  ChunkBox box{};
  for (int d = 0; d < 5; ++d) {
    box.sizes[d] = d == kWidth ? search.sharing_of(t, shape, halo).threads : shape.sizes[d];
    box.pitches[d] = shape.pitches[d] * chunk_bytes;
  }
  box.parts = shape.lines() * box.sizes[kWidth].value;
  box.line_items = shape.sizes[kWidth] * (halo ? 8 / t.config.load_vector : 1);
  box.line_gap = shape.line_gap * chunk_bytes;
  return box;
}

/// A program that packs the weight.
Program pack_table(const ConvProblem& p, const BandedSearch& search, const BandedTiling& t) {
  const BandedConfig& c = t.config;
  BandedTableParams params{
      .weight = {},
      .table = nullptr,
      .words = static_cast<int>(p.y.shape[kChannel]) / (c.channels_last ? 8 : 1) * search.plane_words(c),
      .plane_words = search.plane_words(c),
      .heights = search.table_lines(c),
      .line_words = c.line_words(),
      .multiplier = p.out_channels(),
      .taps = {p.axes[0].taps, p.axes[1].taps, p.axes[2].taps},
      .skew = t.skew,
      .channels_last = c.channels_last};
  std::ranges::copy(p.weight.strides, params.weight.strides);
  Program program;
  program.add({.name = "banded_table", .type = "BandedTable"},
              {.blocks = ceil_div(params.words, BandedTableParams::kThreads), .threads = BandedTableParams::kThreads},
              [params](const Arguments& arguments) {
                BandedTableParams bound = params;
                bound.weight.data = arguments.operands[ConvProblem::kWeight];
                bound.table = reinterpret_cast<u32*>(arguments.packed_weight);
                return bound;
              });
  program.end_packing(p, fmt::format("banded {} {}", c.channels_last, t.skew), params.words * sizeof(u32));
  return program;
}

}  // namespace

std::optional<Program> plan_banded(const ConvProblem& p, const GpuInfo& gpu) {
  constexpr int kFewestTaps = 20;
  const bool last = p.out_channels() == 1 && widest_vector(p.x, kChannel, 8) == 8;
  const auto is_plain = [](const ConvAxis& axis) { return axis.stride == 1 && axis.dilation == 1 && axis.taps <= 64; };
  if (size_of(p.dtype()) != 2 || p.taps() < kFewestTaps || !std::ranges::all_of(p.axes, is_plain) ||
      p.x.bytes() >= std::size_t{1} << 32 || p.weight.elements() >= 1 << 24 || p.x.elements() == 0 ||
      (last && p.axes[2].taps > 15))
    return std::nullopt;
  BandedSearch search(p, last, gpu);
  const BandedTiling t = search.run();
  // The scalar kernel is bound by its arithmetic or, with few outputs, by that of one thread.
  const double scalar_cycles =
      static_cast<double>(p.y.elements()) * (p.taps() / 80.0 + 0.33) / gpu.multiprocessors + 3000 + 30.0 * p.taps();
  if (t.cycles > scalar_cycles) return std::nullopt;
  const BandedConfig& c = t.config;

  BandedParams<HostChain> params{};
  std::ranges::copy(p.x.strides, params.x_strides);
  params.skew = t.skew;
  std::ranges::copy(t.boxes, params.boxes);
  std::copy_n(t.segments.begin(), 4, params.segments);
  params.plane_warps = t.plane_warps;
  params.patch = chunk_box(search, t, true);
  params.results = chunk_box(search, t, false);
  std::ranges::copy(search.shape_of(t, false).sizes, params.box);
  params.box[last ? kChannel : kWidth] *= 8;
  params.table_lines = search.table_lines(c);
  params.table_bytes = 4 * search.plane_words(c);
  params.table_offset = t.table_offset;

  const std::string chain = chain_type(p.post, [&](const TensorDesc& operand) {
    const bool vectors = widest_vector(operand, last ? kChannel : kWidth, c.store_vector) == c.store_vector;
    if (is_per_channel(operand)) return vectors && last ? Access::channel_pairs : Access::channel;
    return vectors ? Access::vectors : Access::elements;
  });
  Program program = pack_table(p, search, t);
  program.add(
      {.name = "banded",
       .type = fmt::format(
           "Banded<{}, {}, BandedConfig{{.channels_last = {}, .height = {}, .width = {}, "
           ".taps_h = {}, .diagonals = {}, .skipped = {}, .chunks = {}, .load_vector = {}, .store_vector = {}}}, {}>",
           to_string(p.dtype()), to_string(p.y.dtype), c.channels_last, c.height, c.width, c.taps_h, c.diagonals,
           c.skipped, c.chunks, c.load_vector, c.store_vector, chain)},
      {.blocks = t.boxes[0] * t.boxes[1] * t.boxes[2] * t.boxes[3] * t.boxes[4],
       .threads = t.threads(),
       .shared_bytes = t.shared_bytes},
      [params, binder = EpilogueBinder(p, make_form(p))](const Arguments& arguments) {
        BandedParams<HostChain> bound = params;
        bound.table = reinterpret_cast<const u8*>(arguments.packed_weight);
        binder.bind(arguments, bound.output, bound.chain);
        return bound;
      });
  return program;
}

}  // namespace fusium::cuda::sm80

// Cuts a weight's gradient into tasks.
#include <algorithm>

#include "cpu/amx.hpp"
#include "cpu/conv_lines.hpp"
#include "cpu/gradient_method.hpp"

namespace fusium::cpu {
namespace {

constexpr i64 kMostTileRows = 384;        // Unless one filter has more.
constexpr i64 kSharedProducts = 200'000;  // Fewer are not worth threads.

/// A panel of dy stays in L1, except that a large depthwise filter spreads the cost of its halo over a larger box, and
/// that sums are long where that leaves boxes enough for the threads.
i64 box_pixels(const GradientBlocking& b, int threads) {
  constexpr std::size_t kPanelBytes = 16 << 10;
  constexpr i64 kLongSum = 256;  // The pixels that hide the loading and storing of a register tile's sums.
  const auto fitting = static_cast<i64>(kPanelBytes / (b.panel * size_of(b.real)));
  const i64 factor = b.kernels.amx() ? 4 : b.depthwise && b.p.taps() > 9 ? 3 : 1;
  const i64 share = b.p.y.elements() / b.p.y.shape[ConvProblem::kChannel] / (i64{2} * threads);
  return lesser(greater(factor * fitting, lesser(share, kLongSum)), kMostGradientTaps / b.p.taps());
}

double cycles_of(const GradientBlocking& b, const TileGrid& tiles, i64 splits) {
  const ProductKernels& kernels = b.kernels;
  const double vectors = ceil_div(tiles.box[b.lane_dimension()], kernels.lanes);
  const double inputs = lesser<i64>(tiles.box[kInputs], b.p.in_channels());
  const double sums = vectors * inputs * b.p.taps();
  const double input_vectors = b.depthwise ? vectors : inputs / kernels.lanes;
  const double step = kernels.amx() ? cost::kAmxStep / (2 * kAmxSide) : cost::kMultiplyAdd;
  const double calls = b.depthwise || kernels.amx() ? 0 : sums * kernels.lanes / (kernels.tile_rows * b.panel);
  const double box = b.pixels.box_volume() * (sums * step + vectors * cost::kTranspose) + calls * cost::kCall +
                     b.patch.volume() * input_vectors * cost::kTranspose + cost::kTask;
  // The sums of a split go to another core.
  const double task = ceil_div(b.pixels.count(), splits) * box + sums * cost::kTranspose * (splits > 1 ? 5 : 2);
  return rounds_of(tiles.count() * splits, b.threads) * task;
}

/// Large tiles hide the copying of both operands, and many spare the threads from adding up each other's sums.
void choose_tiles(GradientBlocking& b) {
  constexpr i64 kMostBoxes = 1024;  // In one running sum, which keeps its rounding under f32's 3e-6.
  const ConvProblem& p = b.p;
  const i64 boxes = b.pixels.count();
  // With channels first, a vector of groups has nothing to share with the next.
  const i64 widest = b.depthwise       ? (p.y.strides[ConvProblem::kChannel] == 1 ? 256 : b.panel)
                     : b.kernels.amx() ? 512
                                       : 128;
  for (const i64 rows : {kMostTileRows, kMostTileRows / 2, kMostTileRows / 4}) {
    for (i64 columns = widest; columns >= b.panel; columns /= 2) {
      TileGrid tiles{.shape = {p.groups(), p.out_channels(), p.in_channels()},
                     .box = {1, 1, even_piece(p.in_channels(), rows / p.taps(), b.kernels.unit)}};
      tiles.box[b.lane_dimension()] = even_piece(tiles.shape[b.lane_dimension()], columns, b.panel);
      for (const i64 rounds : {0, 1, 2, 3, 4}) {
        const i64 splits = std::clamp(rounds * b.threads / tiles.count(), ceil_div(boxes, kMostBoxes), boxes);
        if (const double cycles = cycles_of(b, tiles, splits); cycles < b.cycles) {
          b.cycles = cycles;
          b.tiles = tiles;
          b.splits = splits;
        }
      }
    }
  }
}

}  // namespace

GradientBlocking::GradientBlocking(const WeightGradientProblem& problem, int most_threads)
    : p(problem.conv),
      bias(problem.bias),
      depthwise(is_depthwise(p)),
      real(sum_type(p.dtype())),
      kernels(product_kernels(p.dtype(), instruction_set().amx && !depthwise && p.taps() <= kMostTileRows)),
      panel(depthwise ? kernels.lanes : kernels.panel),
      pixels(pixel_grid(p, box_pixels(*this, most_threads), 64)),
      patch(p, pixels.box),
      taps(patch.taps(p.weight)),
      threads(p.y.elements() * p.taps() < kSharedProducts / p.in_channels() ? 1 : most_threads) {
  choose_tiles(*this);
}

}  // namespace fusium::cpu

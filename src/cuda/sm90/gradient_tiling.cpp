#include "cuda/sm90/gradient_tiling.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cuda/sm90/conv_tiling.hpp"

namespace fusium::cuda::sm90 {
namespace {

constexpr int kMaxBox = 256;                 // TMA's limit along an axis.
constexpr int kMaxSums = 192;                // In a thread.
constexpr double kLoadedBytesPerCycle = 46;  // From L2, for each multiprocessor.
constexpr int kWastedBytesPerLine = 64;      // With channels first, the rest of its cache lines.
constexpr double kCyclesPerLoad = 40;
constexpr double kCyclesPerBox = 350;  // Of the thread that issues the loads.
constexpr double kCyclesPerIssue = 120;
constexpr double kCyclesPerStage = 60;
constexpr double kCyclesPerFlush = 250;
constexpr double kCyclesPerBlock = 3000;  // Until the first stage is full.
constexpr double kCyclesPerStoredSum = 0.25;

/// The size of the equal pieces that cut `total` into as few as pieces of `most` do.
int even_piece(int total, int most) { return ceil_div(total, ceil_div(total, most)); }

/// A line is 32 to 128 bytes with channels first, and otherwise at least half a step.
std::vector<std::array<int, 3>> candidate_boxes(const ConvForm& form, int step, bool channels_first, int shifts) {
  std::vector<std::array<int, 3>> boxes;
  const auto useful = [&](int axis, int size, int least) { return size <= least || size < 2 * form.axes[axis].out; };
  for (int depth = 1; depth <= (shifts > 1 ? 1 : 8) && useful(0, depth, 1); depth *= 2) {
    for (int height = 1; height <= 32 && useful(1, height, 4); height *= 2) {
      for (int width = height == 1 || channels_first ? step : step / 2;
           width <= (channels_first ? 4 : 8) * step && useful(2, width, 2 * step); width *= 2) {
        const int steps = depth * height * width / step;
        if (steps < 2 || steps > GradientSm90Config::kMaxSteps) continue;
        const int even = round_up(even_piece(row_axes(form, shifts)[1].out, height), ceil_div(2 * step, depth * width));
        boxes.push_back({depth, even, width});
      }
    }
  }
  return boxes;
}

/// Fills `panels` places with the taps of one panel of channels first, or with the channels of one tap.
void shape_tile(GradientTiling& t, const ConvForm& form, int panels, bool taps_first) {
  const auto take = [&](int total) {
    const int piece = even_piece(total, panels);
    panels /= piece;
    return piece;
  };
  const auto axes = row_axes(form, t.config.shifts);
  const int channel_panels = ceil_div(form.channels, t.config.panel);
  if (!taps_first) t.channel_panels = take(channel_panels);
  for (int axis = 2; axis >= 0; --axis) t.taps[axis] = t.config.panel == 16 && axis == 0 ? 1 : take(axes[axis].taps);
  if (taps_first) t.channel_panels = take(channel_panels);
  t.tiles = i64{form.groups} * ceil_div(channel_panels, t.channel_panels) * ceil_div(form.columns, t.config.columns);
  for (int axis = 0; axis < 3; ++axis) t.tiles *= ceil_div(axes[axis].taps, t.taps[axis]);
  if (t.config.shifts > 1) t.tiles *= ceil_div(form.axes[1].taps, t.config.shifts);
}

/// Completes a tiling whose tile and box are set. Its cycles stay infinite if it cannot run.
void estimate(GradientTiling& t, const ConvProblem& p, const ConvForm& form, const GpuInfo& gpu) {
  GradientSm90Config& c = t.config;
  t.boxes = form.batch;
  i64 patch_pixels = 1;
  const auto axes = row_axes(form, c.shifts);
  t.dy_lines = t.box[1] + (c.shifts - 1) * form.axes[1].dilation;
  for (int axis = 0; axis < 3; ++axis) {
    const ConvAxis& a = axes[axis];
    t.sharing[axis] = axis == 2 && c.channels_first()
                          ? TapSharing::contiguous(a, t.taps[2], t.box[2], 16 / t.element_bytes())
                          : TapSharing(a, t.taps[axis], t.box[axis]);
    if (i64{t.sharing[axis].extent - 1} * t.sharing[axis].spacing >= kMaxBox) return;
    patch_pixels *= t.sharing[axis].extent;
    t.boxes *= ceil_div(a.out, t.box[axis]);
  }
  if (patch_pixels * c.panel > gpu.shared_bytes) return;
  t.stages = lesser((gpu.shared_bytes - GradientSm90Config::kBarrierBytes) / (c.planes * t.plane_bytes()),
                    GradientSm90Config::kMaxStages);
  if (t.stages < 2) return;

  // An instruction takes the longer of its arithmetic and of reading its operands from shared memory.
  const int products = c.planes * (c.planes + 1) / 2;
  const int instructions = products * t.steps() * c.strips * GradientSm90Config::kConsumers;
  const double reading_x = c.channels_first() ? 8 + 64.0 / t.element_bytes() * lesser(form.axes[2].stride, 2) : 16;
  const int width = c.shifts * c.columns;
  const double multiplying = instructions * greater(width / 2.0, reading_x + width / 4.0);
  const int lines = t.patches() * t.sharing[0].extent * t.sharing[1].extent * c.panel + t.box[0] * t.box[1] * c.columns;
  const int bytes = t.arriving_bytes() + (c.channels_first() ? lines * kWastedBytesPerLine : 0);
  const double loading = bytes / (c.panel == 16 ? 0.7 * kLoadedBytesPerCycle : kLoadedBytesPerCycle) +
                         c.planes * t.patches() * kCyclesPerLoad;
  // With few stages, the two overlap less.
  const double issuing = kCyclesPerBox + c.planes * t.patches() * kCyclesPerIssue;
  const double stage = std::max({multiplying, loading, issuing}) +
                       lesser(multiplying, loading) / (2 * t.stages * t.stages) + kCyclesPerStage +
                       (c.flushes ? kCyclesPerFlush : 0);
  const double block = kCyclesPerBlock + kCyclesPerStoredSum * GradientSm90Config::kConsumers * 64 * c.strips * width;
  const double sum_bytes = 4.0 * form.groups * form.columns * form.taps() * form.channels;
  for (int waves = 0; waves <= 4; ++waves) {
    const i64 splits = std::clamp<i64>(waves * gpu.multiprocessors / t.tiles, 1, t.boxes);
    const i64 boxes = ceil_div(t.boxes, splits);
    if (!c.flushes && gradient_needs_flushes(p, boxes * t.pixels())) continue;
    const double joining =
        splits == 1 ? 0 : kLaunchCycles + static_cast<double>(splits) * sum_bytes / kMemoryBytesPerCycle;
    const double cycles = static_cast<double>(ceil_div(t.tiles * splits, gpu.multiprocessors)) *
                              (block + static_cast<double>(boxes) * stage) +
                          joining;
    if (cycles >= t.cycles) continue;
    t.cycles = cycles;
    t.splits = static_cast<int>(splits);
  }
}

/// Tries the tiles of one width.
void try_tiles(GradientTiling& best, GradientTiling tile, const std::vector<std::array<int, 3>>& boxes,
               bool channels_first, const ConvProblem& p, const ConvForm& form, const GpuInfo& gpu) {
  GradientSm90Config& c = tile.config;
  const int strip_panels = GradientSm90Config::kConsumers * 64 / c.panel;
  for (c.strips = 1; c.strips * c.shifts * c.columns / 2 * (c.flushes ? 2 : 1) <= kMaxSums &&
                     c.strips * strip_panels <= GradientSm90Config::kMaxPanels;
       ++c.strips) {
    for (const bool taps_first : {true, false}) {
      if (!taps_first && (form.taps() == 1 || form.channels <= c.panel)) break;
      shape_tile(tile, form, c.strips * strip_panels, taps_first);
      if (tile.channel_panels * tile.taps[0] * tile.taps[1] * tile.taps[2] <= (c.strips - 1) * strip_panels) continue;
      for (const auto& box : boxes) {
        GradientTiling t = tile;
        t.box = box;
        if (channels_first) t.config.line_bytes = box[2] * t.element_bytes();
        estimate(t, p, form, gpu);
        if (t.cycles < best.cycles) best = t;
      }
    }
  }
}

bool can_shift(const ConvForm& form) {
  const ConvAxis& height = form.axes[1];
  return form.columns <= 64 && height.taps > 1 && height.stride == 1 && height.dilation <= 8;
}

GradientTiling search(const ConvProblem& p, const ConvForm& form, bool channels_first, const GpuInfo& gpu) {
  const DType dtype = channels_first ? p.dtype() : gradient_operand_type(p);
  const int step = 32 / static_cast<int>(size_of(dtype));
  const auto boxes = candidate_boxes(form, step, channels_first, 1);
  GradientTiling tile{.config = {.panel = form.channels <= 32 ? 32 : 64,
                                 .strips = 1,
                                 .columns = 0,
                                 .shifts = 1,
                                 .planes = channels_first ? 1 : gradient_planes(p),
                                 .flushes = false,
                                 .line_bytes = 0},
                      .dtype = dtype};
  GradientSm90Config& c = tile.config;
  GradientTiling best;
  // Flushing halves the tile, so it is for sums that cannot be cut short enough.
  for (const bool flushes : {false, true}) {
    if (best.stages > 0) break;
    c.flushes = flushes;
    c.shifts = 1;
    for (c.columns = form.columns <= 32 ? 32 : 64;
         c.columns <= 256 && (c.columns == 32 || c.columns < 2 * form.columns); c.columns *= 2)
      try_tiles(best, tile, boxes, channels_first, p, form, gpu);
    if (channels_first || !can_shift(form)) continue;
    c.columns = form.columns <= 32 ? 32 : 64;
    c.shifts = even_piece(form.axes[1].taps, 256 / c.columns);
    try_tiles(best, tile, candidate_boxes(form, step, false, c.shifts), false, p, form, gpu);
  }
  return best;
}

/// A large filter on tiny groups multiplies fewer zeros in panels of 16 channels. The four panels of an instruction
/// must be evenly spaced, so they are neighbouring taps along the width.
GradientTiling search_narrow(const ConvProblem& p, const ConvForm& form, const GpuInfo& gpu) {
  GradientTiling best;
  const ConvAxis& width = form.axes[2];
  if (!can_shift(form) || form.merged == 1 || greater(form.channels, form.columns) > 16 || width.taps < 4 ||
      width.stride > 1 || width.dilation > 1 ||
      2.0 * form.batch * form.groups * form.axes[0].in * form.axes[1].in * width.in * gradient_planes(p) >= 0x1p31)
    return best;
  const int shifts = even_piece(form.axes[1].taps, 16);
  const GradientTiling tile{.config = {.panel = 16,
                                       .strips = 1,
                                       .columns = 16,
                                       .shifts = shifts,
                                       .planes = gradient_planes(p),
                                       .flushes = gradient_planes(p) == 3,
                                       .line_bytes = 0},
                            .dtype = gradient_operand_type(p)};
  try_tiles(best, tile, candidate_boxes(form, 16, false, shifts), false, p, form, gpu);
  return best;
}

}  // namespace

TapSharing::TapSharing(const ConvAxis& axis, int taps, int box)
    : period(axis.stride / std::gcd(axis.stride, axis.dilation)),
      step(axis.dilation / std::gcd(axis.stride, axis.dilation)),
      spacing(axis.stride) {
  if (step > box) period = taps;  // Their pixels would not even overlap.
  patches = lesser(period, taps);
  extent = box + shift(taps - 1);
}

TapSharing TapSharing::contiguous(const ConvAxis& axis, int taps, int box, int aligned) {
  TapSharing sharing;
  sharing.step = axis.dilation;
  const i64 needed = i64{box - 1} * axis.stride + i64{taps - 1} * axis.dilation + aligned;
  // An odd number of 16 bytes spreads eight channels over the banks.
  sharing.extent = static_cast<int>(ceil_div(lesser(needed, kMaxBox), aligned) | 1) * aligned;
  return sharing;
}

std::array<ConvAxis, 3> row_axes(const ConvForm& form, int shifts) {
  const auto& [depth, height, width] = form.axes;
  return {depth, shifts > 1 ? ConvAxis{.in = height.in, .out = height.in} : height, width};
}

std::pair<ConvForm, GradientTiling> choose_gradient_tiling(const ConvProblem& p, const GpuInfo& gpu) {
  const ConvForm form = gradient_form(p);
  std::pair last(form, search(p, form, false, gpu));
  const ConvForm narrow = gradient_form(p, 32);
  if (const GradientTiling t = search_narrow(p, narrow, gpu); t.cycles < last.second.cycles) last = {narrow, t};
  const auto has_lines = [](const TensorDesc& t) {
    return t.shape[ConvProblem::kWidth] > 1 && runs_aligned(t, ConvProblem::kWidth, 16) && has_ordinary_strides(t);
  };
  const bool folded = form.channels != form.merged * p.in_channels();
  if (folded || gradient_planes(p) == 3 || !has_lines(p.x) || !has_lines(p.y)) return last;
  const GradientTiling first = search(p, form, true, gpu);
  const double copying = 2 * kLaunchCycles + gradient_copy_bytes(p, form) / kMemoryBytesPerCycle;
  return first.cycles < last.second.cycles + copying ? std::pair(form, first) : last;
}

}  // namespace fusium::cuda::sm90

// The constants are fitted to about a thousand times of linear layers and 3 x 3 convolutions on an H100.
#include "cuda/sm90/conv_setting.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fusium::cuda::sm90 {
namespace {

constexpr double kStreamedBytesPerCycle = 1930;
constexpr double kL2BytesPerCycle = 54;  // For each multiprocessor, if all of them load.
constexpr double kUnsharedBytesPerCycle = 26;
constexpr double kStagesInStep = 72;
constexpr double kPortBytesPerCycle = 63;  // If few do.
constexpr double kL2Latency = 1850;
constexpr double kMemoryLatency = 1000;  // On top of that, where memory is busy.
constexpr double kStepLatency = 110;  // Of a gathered step, which waits for the one before; and more for each consumer.
constexpr double kStageLatency = 195;  // Of the thread that issues the loads.
constexpr double kEpilogueCycles = 380;
constexpr double kStagedCycles = 11;  // For each column of a strip.
constexpr double kDrainCycles = 4;    // The same, until the last tile's stores have left.
constexpr double kRunCycles = 85;     // Of a mirror.
constexpr double kClusterCycles = 350;

}  // namespace

ConvSetting::ConvSetting(const ConvProblem& p, const ConvForm& form, Reading reading, const GpuInfo& gpu)
    : form(form),
      gpu(gpu),
      element_bytes(static_cast<int>(size_of(p.dtype()))),
      output_bytes(static_cast<int>(size_of(p.y.dtype))),
      transposes(reading == Reading::transposed),
      across(reading == Reading::across && element_bytes == 2),
      picks(reading == Reading::across && !across),
      lines(transposes || picks),
      weight_across(element_bytes == 2 && !lines && FormWeight::lies_across(p, form)),
      math(math_of(p)),
      flush_steps(steps_between_flushes(p, form)),
      steps(form.taps() * ceil_div(form.channels, 32 / element_bytes)),
      width_is_contiguous(p.y.strides[ConvProblem::kWidth] == 1),
      mirror(p.y),
      staging(form.phases[0].value * form.phases[1].value * form.phases[2].value > 1 ? Access::elements
              : is_slab(slab_kind(p.y))                                              ? slab_kind(p.y)
                                                                                     : mirror.kind()),
      has_operand_(std::ranges::any_of(
          p.post, [](const PostStep& step) { return is_binary(step.kind) && !is_per_channel(step.other); })),
      function_cycles_(
          6.0 *
          static_cast<double>(std::ranges::count_if(
              p.post, [](const PostStep& step) { return !is_binary(step.kind) && step.kind > PostKind::leaky_relu; }))),
      x_cycles_(static_cast<double>(p.x.elements() * element_bytes) / kStreamedBytesPerCycle),
      weight_cycles_(static_cast<double>(p.weight.elements() * element_bytes) / kStreamedBytesPerCycle),
      y_cycles_(static_cast<double>(p.y.elements() * output_bytes) / kStreamedBytesPerCycle / 2) {}

double ConvSetting::row_tiles(const ConvTiling& t) const {
  double tiles = ceil_div(form.batch, t.box[0]);
  for (int axis = 0; axis < 3; ++axis) tiles *= ceil_div(form.axes[axis].out, t.box[1 + axis]);
  return tiles;
}

// ldmatrix reads eight rows at once, which share banks if they are strided or run over the end of a line.
double ConvSetting::bank_conflicts(const ConvTiling& t) const {
  const int width = t.box[3];
  return (t.has_halo(2) ? std::gcd(form.axes[2].stride, 8) : 1) *
         (t.extent[3] != width && !across && width % 8 != 0 ? 1 + lesser(6.0 / width, 1) : 1);
}

double ConvSetting::sector_use(const ConvTiling& t) const {
  const bool cut = width_is_contiguous && t.box[3] < form.axes[2].out;
  return cut ? lesser(t.box[3] * form.inner_phases * output_bytes / 64.0, 1) : 1;
}

// Memory serves short runs more slowly, and a weight more than once if several blocks want it at different times.
double ConvSetting::memory_cycles(const ConvTiling& t, int cluster) const {
  const bool cut = width_is_contiguous && t.box[3] < form.axes[2].out;
  return (x_cycles_ + y_cycles_) * (cut ? 1 + 48.0 / (t.box[3] * output_bytes) : 1) +
         weight_cycles_ * (row_tiles(t) > cluster ? 1.3 : 1);
}

double ConvSetting::epilogue_cycles(const ConvTiling& t) const {
  const ConvSm90Config& c = t.config;
  const bool narrow = t.slab_columns * output_bytes < kPanelBytes && !width_is_contiguous && c.columns > t.slab_columns;
  const double direct = (staging == Access::mirror_channels_first ? 44 : 25) * (has_operand_ ? 2 : 1);
  const double storing = is_slab(t.slab)     ? kStagedCycles + (narrow ? 1 : 0)
                         : is_mirror(t.slab) ? (kStagedCycles + 4) * (has_operand_ ? 2 : 1)
                                             : direct;
  return kEpilogueCycles + c.strips * c.columns * (storing / sector_use(t) + function_cycles_);
}

// A tile takes as long as the slowest of the tensor cores, shared memory, L2 and the ring, and then its epilogue.
double ConvSetting::estimate(const ConvTiling& t) const {
  const ConvSm90Config& c = t.config;
  const auto tap_groups = form.taps() / c.patch_taps;
  const auto patch_stages = c.patch_taps / c.stage_taps;
  const auto chunk_steps = c.chunk_bytes / 32;
  const double patches = static_cast<double>(tap_groups) * ceil_div(form.channels, c.chunk_bytes / element_bytes);
  const double stages = patches * patch_stages;
  const double padded_steps = patches * c.patch_taps * chunk_steps;
  const double products = padded_steps * c.strips * t.consumers;
  const double patch_bytes = patches * t.patch_rows() * c.chunk_bytes;
  const double weight_bytes = stages * c.stage_bytes();
  const double rows = row_tiles(t);
  const double tiles = std::ceil(rows / c.cluster) * c.cluster * form.groups * ceil_div(form.columns, c.columns);
  const double waves = std::ceil(tiles / gpu.multiprocessors);
  const double busy = lesser(tiles / gpu.multiprocessors, 1);
  const double memory = memory_cycles(t, c.cluster);

  // Picking is slow for several strips. Short stages show that the blocks of a cluster wait for each other.
  const double tensor =
      std::max(products * c.planes() * c.columns / 2,
               c.gathers ? padded_steps * (kStepLatency + 22 * t.consumers) : stages * kStageLatency) *
      (t.consumers == 1 ? 1.02 : 1) * (picks && c.strips > 1 && c.patch_taps > 1 ? 1.15 : 1) *
      (c.cluster > 1 && c.strips * c.columns * c.planes() < 192 ? 1.07 : 1);
  const double shared = products * (c.planes() * c.columns / 4.0 + 16 * (c.gathers ? bank_conflicts(t) : 1)) +
                        (patch_bytes * (transposes ? 11 : 1) + weight_bytes) / 384;
  // L2 serves dozens of blocks that want the same weights at the same time a little as it serves a cluster.
  const bool popular = form.groups * form.columns <= 256 && rows >= gpu.multiprocessors;
  const double run_bytes = lines ? t.extent[3] * element_bytes : across ? kPanelBytes : c.chunk_bytes;
  // That needs them in step, and they drift apart over a long sum or many waves.
  const double l2_rate = std::lerp(kUnsharedBytesPerCycle, kL2BytesPerCycle, lesser(kStagesInStep / stages, 1)) *
                         (!popular && waves * stages > 8 * kStagesInStep ? 0.85 : 1);
  const double l2 = (patch_bytes * (run_bytes + 24) / run_bytes * kPanelBytes / (kPanelBytes + 24) +
                     weight_bytes / std::max(popular ? 1.4 : 1.0, 1.0 * c.cluster)) /
                    std::min(l2_rate / busy, kPortBytesPerCycle);
  const double ring = (kL2Latency + kMemoryLatency * lesser(memory / (waves * tensor), 1)) *
                      std::max(patches / (greater(t.patch_stages, t.raw_stages) - 0.5), stages / t.weight_stages);
  const double sum = (std::max({tensor, shared, l2, ring}) + (c.gathers ? 0.04 * shared : 0) + 0.03 * l2) *
                     (tap_groups > 1 && !c.gathers ? 1.05 : 1);

  const double run_cycles = is_mirror(t.slab) ? kRunCycles * t.runs : 0;
  const double own_moving =
      200 + std::max(run_cycles / (2 * t.consumers), kDrainCycles * c.strips * c.columns * t.consumers);
  const double epilogue = epilogue_cycles(t) + (t.consumers_move ? own_moving : 0);
  const double moving = t.consumers_move ? 0 : run_cycles;
  // Teams load more for each product, which costs clock speed.
  const double period = t.teams > 1 ? std::max(1.1 * sum, (sum + epilogue) / 2) : std::max(sum + epilogue, moving);
  const double cycles = sum + epilogue + (waves - 1) * period +
                        std::max(moving, kDrainCycles * c.strips * c.columns * t.consumers * busy);
  return std::max(cycles, memory) + 0.36 * std::min(cycles, memory) + kClusterCycles * (c.cluster - 1);
}

double ConvSetting::least(int columns, int strips) const {
  double rows = form.batch;
  for (const ConvAxis& axis : form.axes) rows *= axis.out;
  const double halves = rows / (64 * strips) * form.groups * ceil_div(form.columns, columns) / gpu.multiprocessors;
  const double product = std::max(planes_of(math) * columns / 2.0, planes_of(math) * columns / 4.0 + 16);
  const double cycles = std::max(std::ceil(halves) * strips * product, kStageLatency / 4) * steps + kEpilogueCycles +
                        strips * columns * kStagedCycles;
  const double memory = x_cycles_ + y_cycles_ + weight_cycles_;
  return std::max(cycles, memory) + 0.36 * std::min(cycles, memory);
}

std::array<double, 2> ConvSetting::ranks(const ConvTiling& t, int rows) const {
  const double run_bytes = lines ? t.extent[3] * element_bytes : kPanelBytes;
  const double loads = t.patch_rows() * (1 + 24 / run_bytes) * (transposes ? 0.2 : 0.06);
  const double runs = is_mirror(staging) ? 0.25 * mirror.layout_of(t.box, 128).first.run_count : 0;
  const double work = row_tiles(t) * (rows * (0.6 + 0.2 * bank_conflicts(t) + 0.2 / sector_use(t)) + loads + runs);
  const double traffic = memory_cycles(t, 1);
  return {work, work * traffic * traffic * traffic};
}

}  // namespace fusium::cuda::sm90

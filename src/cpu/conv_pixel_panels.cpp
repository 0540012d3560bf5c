// The direct method's product with the roles changed: a panel is neighbouring pixels, and a row is an output channel.
// With channels first nothing is transposed, and a step may be any tap of any channel, so that few input channels still
// fill the squares of AMX. A panel runs on through the pixels that lie between the lines of a box.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/amx.hpp"
#include "cpu/conv_method.hpp"

namespace fusium::cpu {
namespace {

constexpr i64 kMostProducts = 1024;  ///< In a sum.
constexpr i64 kPanelBytes = 24 << 10;
/// A patch, a task's weights and its sums share L2.
constexpr i64 kBlockBytes = 160 << 10;

ProductKernels panel_kernels(const ConvProblem& p) { return product_kernels(p.dtype(), true); }

i64 depth_of(const ConvProblem& p) { return i64{p.taps()} * p.in_channels(); }

i64 steps_of(const ConvProblem& p, const ProductKernels& kernels) {
  return round_up(ceil_div(depth_of(p), kernels.pairs ? 2 : 1), kernels.unit);
}

class PixelPanels final : public ConvMethod {
 public:
  PixelPanels(const ConvProblem& p, const Blocking& blocking)
      : kernels_(panel_kernels(p)),
        patch_(p, blocking.pixels.box),
        weight_(p.weight),
        channel_stride_(p.x.strides[ConvProblem::kChannel]),
        pitches_{.pixel = 1, .channel = staggered(patch_.pixels())},
        steps_(steps_of(p, kernels_)),
        piece_(even_piece(steps_, kPanelBytes / (kernels_.panel * i64{sizeof(float)}), kernels_.unit)),
        sum_pitch_(staggered(round_up(patch_.span(blocking.pixels.box), kernels_.lanes))),
        // Rows of f32 are read where they lie.
        weight_pitch_(p.dtype() == DType::f32 ? weight_.strides[ConvProblem::kOut] : staggered(steps_)),
        patch_at_(scratch.reserve(p.in_channels() * pitches_.channel + kernels_.panel, sizeof(float))),
        panel_at_(scratch.reserve(piece_ * kernels_.panel, sizeof(float))),
        sums_at_(scratch.reserve(blocking.range * sum_pitch_, sizeof(float))) {
    const Taps taps = patch_.taps(weight_);
    pixel_offsets_ = tap_offsets(taps, p.in_channels(), pitches_);
    for (i64 input = 0; input < p.in_channels(); ++input) {
      for (const Tap& tap : taps.list)
        weight_offsets_.push_back(static_cast<int>(input * weight_.strides[ConvProblem::kIn] + tap.weight));
    }
    for (i64 row = 0; row < blocking.range; ++row)
      rows_.push_back({.x = static_cast<int>(row * weight_pitch_), .sum = static_cast<int>(row * sum_pitch_)});
    if (p.dtype() == DType::f32) return;
    for (int step = 0; step < steps_; ++step) packed_offsets_.push_back(step);
    const i64 outputs = p.y.shape[ConvProblem::kChannel];
    packing = {.format = "rows by " + std::to_string(kernels_.unit) + (kernels_.pairs ? " pairs" : ""),
               .pieces = outputs,
               .elements = (outputs + kernels_.unit - 1) * weight_pitch_};
  }

  void pack(i64 output, Elements weight, Elements packed) const override {
    const i64 per_group = weight_.shape[ConvProblem::kOut];
    const u16* const filter = filter_of(weight, output / per_group, output % per_group).as<u16>();
    std::array<u16, kMostProducts> elements;
    std::ranges::transform(weight_offsets_, elements.begin(), [&](int offset) { return filter[offset]; });
    const Elements row = packed + output * weight_pitch_;
    const auto depth = static_cast<int>(weight_offsets_.size());
    std::memset(row.data, 0, steps_ * sizeof(float));
    if (kernels_.pairs) {
      std::memcpy(row.data, elements.data(), depth * sizeof(u16));
    } else {
      copy({{reinterpret_cast<std::byte*>(elements.data()), weight.dtype}, 0, 1}, {row, 0, 1}, 1, depth);
    }
  }

  void compute(const ConvTask& task, Block& block) const override {
    const Elements patch{task.scratch + patch_at_, DType::f32};
    const Elements panel{task.scratch + panel_at_, DType::f32};
    const Elements sums{task.scratch + sums_at_, DType::f32};
    const i64 inputs = weight_.shape[ConvProblem::kIn];
    set_sums(block, sums, patch_.strides(), sum_pitch_);
    patch_.clear(task.box, patch, inputs * pitches_.channel, task.last_box);
    if (!task.same_input)
      patch_.stage(task.box, task.x + task.group * inputs * channel_stride_, inputs, false, patch, pitches_);

    const bool packed = packing.pieces > 0;
    const Elements weights =
        packed ? task.packed + (task.group * weight_.shape[ConvProblem::kOut] + task.channel) * weight_pitch_
               : filter_of(task.weight, task.group, task.channel);
    const int per_step = kernels_.pairs ? 2 : 1;
    const i64 span = patch_.span(task.box.size);
    const AmxScope scope(kernels_.amx());
    for (i64 pixel = 0; pixel < span; pixel += kernels_.panel) {
      const auto vectors = static_cast<int>(ceil_div(lesser(span - pixel, kernels_.panel), kernels_.lanes));
      for (i64 step = 0; step < steps_; step += piece_) {
        const auto steps = static_cast<int>(lesser(steps_ - step, piece_));
        kernels_.gather(patch.as<float>() + pixel, std::span(pixel_offsets_).subspan(step * per_step), steps, vectors,
                        panel.as<float>());
        kernels_.multiply({.x = weights,
                           .rows = rows_.data(),
                           .row_count = static_cast<int>(task.channels),
                           .offsets = &(packed ? packed_offsets_ : weight_offsets_)[step],
                           .steps = steps,
                           .weights = panel,
                           .sums = sums + pixel,
                           .x_pitch = static_cast<int>(weight_pitch_)},
                          vectors, step > 0, nullptr);
      }
    }
  }

 private:
  [[nodiscard]] Elements filter_of(Elements weight, i64 group, i64 output) const {
    return weight + (group * weight_.strides[ConvProblem::kGroup] + output * weight_.strides[ConvProblem::kOut]);
  }

  ProductKernels kernels_;
  Patch patch_;
  TensorDesc weight_;
  i64 channel_stride_;
  Pitches pitches_;
  i64 steps_;
  i64 piece_;  ///< The steps in a panel.
  i64 sum_pitch_;
  i64 weight_pitch_;
  i64 patch_at_;
  i64 panel_at_;
  i64 sums_at_;
  // For each tap of each input channel.
  std::vector<int> pixel_offsets_;
  std::vector<int> weight_offsets_;
  std::vector<int> packed_offsets_;  ///< For each step.
  std::vector<Row> rows_;
};

double panel_cycles(const ConvProblem& p, const ProductKernels& kernels, const Blocking& b, const Patch& patch,
                    int threads) {
  const int lanes = kernels.lanes;
  const double steps = steps_of(p, kernels);
  const i64 span = patch.span(b.pixels.box);
  const double vectors = ceil_div(span, lanes);
  const double products =
      cost::products(kernels, b.range, span, steps, std::ceil(steps * kernels.panel * 4 / kPanelBytes));
  const double gathering = vectors * steps * (kernels.pairs ? 2 : 1) * cost::kCopy;
  const i64 length = patch.axis(3).length;
  const i64 stride = p.x.strides[ConvProblem::kWidth] * p.axes[2].stride;
  const double staging = p.in_channels() * patch.volume() / length *
                         (ceil_div(length, lanes) * cost::gather(stride, lanes) + cost::kCall / 2) /
                         lesser<double>(b.ranges(), b.rounds(threads));
  const i64 width = b.pixels.box[3];
  const i64 lines = b.pixels.box_volume() / width;
  const double finishing = p.y.strides[ConvProblem::kWidth] == 1
                               ? b.range * (lines * (ceil_div(width, lanes) * cost::kCopy + 8) + cost::kCall)
                               : b.pixels.box_volume() * ceil_div(b.range, lanes) * (cost::kCopy + cost::kTranspose);
  // The first panel waits for the weights.
  const double fetching = b.range * steps * sizeof(float) * 0.15;
  const double packing = p.constant == nullptr && p.dtype() != DType::f32 ? p.weight.elements() * 1.5 : 0;
  return packing / threads + b.rounds(threads) * (products + gathering + staging + finishing + fetching + cost::kTask);
}

Blocking plan_pixel_panels(const ConvProblem& p, int threads) {
  Blocking best;
  if (p.transposed || p.dtype() == DType::f64 || depth_of(p) > kMostProducts) return best;
  // The kernels count a weight's elements in ints.
  if (std::ranges::any_of(p.weight.strides, [](i64 stride) { return std::abs(stride) > 1 << 18; })) return best;
  const ProductKernels kernels = panel_kernels(p);
  constexpr i64 kBlockFloats = kBlockBytes / sizeof(float);
  for (i64 pixels = 2048; pixels >= kernels.panel; pixels /= 2) {
    const Pixels unit{1, 1, 1, p.pointwise() ? kernels.panel : 1};
    Blocking b{.pixels = pixel_grid(p, pixels, 256, unit), .groups = p.groups(), .channels = p.out_channels()};
    const Patch patch(p, b.pixels.box);
    if (patch.volume() * p.in_channels() > kBlockFloats) continue;
    const i64 most = kBlockFloats / greater(patch.span(b.pixels.box), steps_of(p, kernels));
    const i64 share = ceil_div(b.channels, ceil_div<i64>(threads, b.pixels.count() * b.groups));
    b.range = lesser(even_piece(b.channels, std::min<i64>({most, share, 1024}), kernels.tile_rows), b.channels);
    b.cycles = panel_cycles(p, kernels, b, patch, threads);
    if (b.cycles < best.cycles) best = b;
  }
  return best;
}

}  // namespace

const ConvAlgorithm kPixelPanels{.plan = plan_pixel_panels, .make = make_method<PixelPanels>};

}  // namespace fusium::cpu

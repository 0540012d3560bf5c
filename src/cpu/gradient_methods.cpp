// The sums of a weight's gradient, on the forward pass's kernels with the roles changed: the sum runs over the pixels
// of a box, and dy takes the weights' place.
#include <algorithm>
#include <utility>

#include "cpu/amx.hpp"
#include "cpu/conv_lines.hpp"
#include "cpu/gradient_method.hpp"

namespace fusium::cpu {
namespace {

using enum ConvProblem::Dimension;

/// Copies `channels` of a box of dy, from `first` on, to pixels that lie by `strides`.
void stage_dy(const ConvProblem& p, const GradientTask& task, const PixelBox& box, i64 first, i64 channels,
              Elements target, const Pixels& strides) {
  const Pixels from = pixel_strides(p.y);
  const Elements source = task.dy + (dot(box.origin, from) + first * p.y.strides[kChannel]);
  for_each_index({box.size[0], box.size[1], box.size[2], 1}, [&](const Pixels& at) {
    copy({source + dot(at, from), from[kWidth], p.y.strides[kChannel]}, {target + dot(at, strides), strides[kWidth], 1},
         static_cast<int>(box.size[kWidth]), static_cast<int>(channels));
  });
}

/// A row of the register tile is a tap of an input channel.
class DenseGradient final : public GradientMethod {
 public:
  explicit DenseGradient(const GradientBlocking& b)
      : b_(b),
        pitches_(b.p.x.strides[kChannel] == 1 ? Pitches{.pixel = staggered(b.tiles.box[kInputs]), .channel = 1}
                                              : Pitches{.pixel = 1, .channel = staggered(b.patch.pixels())}),
        patch_elements_(greater(b.patch.pixels() * pitches_.pixel, b.tiles.box[kInputs] * pitches_.channel)),
        patch_at_(scratch.reserve(patch_elements_, size_of(b.real))),
        dy_at_(scratch.reserve(b.pixels.box_volume() * b.panel, size_of(b.real))),
        offsets_at_(scratch.reserve(b.pixels.box_volume(), sizeof(int))) {
    for (i64 input = 0; input < b.tiles.box[kInputs]; ++input) {
      for (const Tap& tap : b.taps.list) {
        rows_.push_back({.x = static_cast<int>(tap.pixel * pitches_.pixel + input * pitches_.channel),
                         .sum = static_cast<int>(std::ssize(rows_) * b.panel)});
      }
    }
  }

  void add(const GradientTask& task, i64 first, i64 end) const override {
    for (i64 box = first; box < end; ++box) add_box(task, b_.pixels.at(box));
  }

 private:
  void add_box(const GradientTask& task, const PixelBox& box) const {
    const Elements patch{task.scratch + patch_at_, b_.real};
    const Elements dy{task.scratch + dy_at_, b_.real};
    int* const offsets = reinterpret_cast<int*>(task.scratch + offsets_at_);
    const Pixels within = b_.patch.strides();
    int steps = 0;
    for_each_index(box.size,
                   [&](const Pixels& at) { offsets[steps++] = static_cast<int>(dot(at, within) * pitches_.pixel); });
    b_.patch.clear(box, patch, patch_elements_);
    b_.patch.stage(box, task.x, task.tile.size[kInputs], false, patch, pitches_);
    for (i64 output = 0; output < task.tile.size[kOutputs]; output += b_.panel) {
      const i64 count = lesser(task.tile.size[kOutputs] - output, b_.panel);
      const i64 vectors = ceil_div(count, b_.kernels.lanes);
      stage_dy(b_.p, task, box, output, count, dy, dense_strides(box.size, vectors * b_.kernels.lanes));
      b_.kernels.multiply({.x = patch,
                           .rows = rows_.data(),
                           .row_count = static_cast<int>(task.tile.size[kInputs] * b_.p.taps()),
                           .offsets = offsets,
                           .steps = steps,
                           .weights = dy,
                           .sums = task.sums + output / b_.panel * b_.panel_sums()},
                          static_cast<int>(vectors), true, nullptr);
    }
  }

  const GradientBlocking& b_;
  Pitches pitches_;
  i64 patch_elements_;
  i64 patch_at_;
  i64 dy_at_;
  i64 offsets_at_;
  std::vector<Row> rows_;
};

/// AMX needs the steps of a sum side by side. So the patch is planes of bf16, and the sum runs over all of a plane's
/// pixels, in pairs; dy is zero for those between the lines of the box.
class AmxGradient final : public GradientMethod {
 public:
  explicit AmxGradient(const GradientBlocking& b)
      : b_(b),
        shifted_(b.p.in_channels() <= kAmxSide / 2),
        pitches_{.pixel = 1, .channel = staggered(b.patch.pixels())},
        patch_elements_(std::min({b.tiles.box[kInputs], i64{b.p.in_channels()}, kStagedPlanes}) * pitches_.channel),
        plane_words_(staggered(ceil_div(shifted_ ? b.patch.span(b.pixels.box) : b.patch.pixels(), 2) + kAmxSide)),
        patch_at_(scratch.reserve(patch_elements_, sizeof(float))),
        dy_at_(scratch.reserve(2 * plane_words_ * b.panel, sizeof(float))),
        planes_at_(scratch.reserve(
            (shifted_ ? round_up(b.p.in_channels() * b.p.taps(), kAmxSide) : b.tiles.box[kInputs]) * plane_words_,
            sizeof(float))),
        pairs_at_(scratch.reserve(plane_words_ * b.panel, sizeof(float))) {}

  void add(const GradientTask& task, i64 first, i64 end) const override {
    const AmxScope scope(true);
    for (i64 box = first; box < end; ++box) add_box(task, b_.pixels.at(box));
  }

 private:
  /// The planes that are in f32 at once, on their way to bf16.
  static constexpr i64 kStagedPlanes = 32;

  void add_box(const GradientTask& task, const PixelBox& box) const {
    const Elements planes{task.scratch + planes_at_, DType::bf16};
    const Elements dy{task.scratch + dy_at_, DType::f32};
    const Elements pairs{task.scratch + pairs_at_, DType::f32};
    const auto words = static_cast<int>(round_up(ceil_div(b_.patch.span(box.size), 2), kAmxSide));
    const i64 shifts = shifted_ ? 1 : b_.p.taps();
    Pixels strides = b_.patch.strides();
    for (i64& stride : strides) stride *= b_.panel;
    stage_planes(task, box, planes);
    std::fill_n(dy.as<float>(), b_.panel * words * 2, 0);
    for (i64 output = 0; output < task.tile.size[kOutputs]; output += b_.panel) {
      const i64 count = lesser(task.tile.size[kOutputs] - output, b_.panel);
      stage_dy(b_.p, task, box, output, count, dy, strides);
      copy_pairs({dy, 2 * b_.panel, 1}, b_.panel, {pairs, b_.panel, 1}, words, static_cast<int>(b_.panel));
      for (i64 tap = 0; tap < shifts; ++tap) {
        amx_multiply({.left = (planes + b_.taps.list[tap].pixel).data,
                      .left_pitch = plane_words_,
                      .right = pairs.as<float>(),
                      .right_pitch = b_.panel,
                      .sums = task.sums.as<float>() + output / b_.panel * b_.panel_sums() + tap * b_.panel,
                      .sum_pitch = shifts * b_.panel,
                      .rows = static_cast<int>(task.tile.size[kInputs] * b_.p.taps() / shifts),
                      .steps = words,
                      .columns = static_cast<int>(count),
                      .add = true});
      }
    }
  }

  void stage_planes(const GradientTask& task, const PixelBox& box, Elements planes) const {
    const Elements patch{task.scratch + patch_at_, DType::f32};
    const i64 pitch = 2 * plane_words_;
    const i64 copies = shifted_ ? b_.p.taps() : 1;
    b_.patch.clear(box, patch, patch_elements_);
    for (i64 channel = 0; channel < task.tile.size[kInputs]; channel += kStagedPlanes) {
      const i64 count = lesser(task.tile.size[kInputs] - channel, kStagedPlanes);
      b_.patch.stage(box, task.x + channel * b_.p.x.strides[kChannel], count, false, patch, pitches_);
      for (i64 tap = 0; tap < copies; ++tap) {
        copy({patch + (shifted_ ? b_.taps.list[tap].pixel : 0), pitches_.channel, 1},
             {planes + (channel * copies + tap) * pitch, copies * pitch, 1}, static_cast<int>(count),
             static_cast<int>(shifted_ ? b_.patch.span(box.size) : b_.patch.pixels()));
      }
    }
  }

  const GradientBlocking& b_;
  bool shifted_;  ///< Few input channels would not fill a square, so then each of their taps gets a shifted plane.
  Pitches pitches_;
  i64 patch_elements_;
  i64 plane_words_;
  i64 patch_at_;
  i64 dy_at_;
  i64 planes_at_;
  i64 pairs_at_;
};

/// Channels are across the lanes, and the patch is of pointers as in the forward pass. A bias's is one pixel of ones.
class DepthwiseGradient final : public GradientMethod {
 public:
  explicit DepthwiseGradient(const GradientBlocking& b)
      : b_(b),
        in_place_(reads_in_place(b)),
        staged_(b.p.y.strides[kChannel] == 1 && b.p.taps() <= 9 ? 32 : b.panel),
        pitch_(staggered(staged_)),
        // In place, the patch is one pixel: the padding's zeros, or a bias's ones.
        patch_elements_(in_place_ ? b.tiles.box[kGroups] : b.patch.pixels() * pitch_),
        patch_at_(scratch.reserve(patch_elements_, size_of(b.real))),
        dy_at_(scratch.reserve(in_place_ ? 0 : b.pixels.box_volume() * pitch_, size_of(b.real))),
        pointers_at_(scratch.reserve(b.patch.pixels(), sizeof(void*))),
        lines_at_(scratch.reserve(b.pixels.box_volume() / b.pixels.box[kWidth], sizeof(Row))),
        offsets_(tap_offsets(b.taps, 1, {.pixel = 1, .channel = 0})) {}

  void add(const GradientTask& task, i64 first, i64 end) const override {
    const Elements patch{task.scratch + patch_at_, b_.real};
    if (b_.bias && b_.real == DType::f64) std::fill_n(patch.as<double>(), patch_elements_, 1);
    if (b_.bias && b_.real == DType::f32) std::fill_n(patch.as<float>(), patch_elements_, 1);
    auto* const pointers = reinterpret_cast<const std::byte**>(task.scratch + pointers_at_);
    for (i64 i = 0, count = in_place_ && !b_.bias ? 0 : b_.patch.pixels(); i < count; ++i)
      pointers[i] = (patch + (b_.bias ? 0 : i * pitch_)).data;
    for (i64 box = first; box < end; ++box) add_box(task, b_.pixels.at(box), patch);
  }

 private:
  static bool reads_in_place(const GradientBlocking& b) {
    const ConvProblem& p = b.p;
    // Such pixels crowd into a few sets of L1, which a line would leave before its next vector is read.
    const bool crowded = b.kernels.lanes < 16 && p.y.strides[kWidth] % 256 == 0;
    return (b.bias ? p.dtype() == DType::f32 : points_into_x(p)) && p.y.strides[kChannel] == 1 && !crowded &&
           p.y.bytes() <= std::numeric_limits<int>::max();
  }

  void add_box(const GradientTask& task, const PixelBox& box, Elements patch) const {
    const ConvProblem& p = b_.p;
    const Pixels strides = in_place_ ? pixel_strides(p.y) : dense_strides(box.size, pitch_);
    auto* const lines = reinterpret_cast<Row*>(task.scratch + lines_at_);
    Patch::Outputs outputs = b_.patch.outputs(box, b_.taps.phases[0]);
    const i64 length = std::exchange(outputs.count[kWidth], 1);
    const int line_count = b_.patch.list_rows(outputs, 1, strides, lines);
    const auto multiply = [&](Elements dy, i64 channel, i64 channels) {
      b_.kernels.indirect_gradient[run_along(p, 2) / 2]({.x = {task.scratch + pointers_at_, b_.real},
                                                         .rows = lines,
                                                         .row_count = line_count,
                                                         .offsets = offsets_.data(),
                                                         .steps = p.taps(),
                                                         .weights = task.sums + channel / b_.panel * b_.panel_sums(),
                                                         .sums = dy},
                                                        {.count = static_cast<int>(length),
                                                         .x_step = 1,
                                                         .sum_step = strides[kWidth],
                                                         .run_step = 1,
                                                         .channels = static_cast<int>(channels),
                                                         .weight_step = b_.panel_sums()});
    };
    if (in_place_) {
      if (!b_.bias) {
        b_.patch.point(box, task.x.as<float>(), {}, pixel_strides(p.x), patch.as<float>(),
                       reinterpret_cast<const float**>(task.scratch + pointers_at_));
      }
      return multiply(task.dy + dot(box.origin, strides), 0, task.tile.size[kGroups]);
    }
    const Elements dy{task.scratch + dy_at_, b_.real};
    if (!b_.bias) b_.patch.clear(box, patch, patch_elements_);
    for (i64 channel = 0; channel < task.tile.size[kGroups]; channel += staged_) {
      const i64 channels = lesser(task.tile.size[kGroups] - channel, staged_);
      stage_dy(p, task, box, channel, channels, dy, strides);
      if (!b_.bias) {
        b_.patch.stage(box, task.x + channel * p.x.strides[kChannel], channels, false, patch,
                       {.pixel = pitch_, .channel = 1});
      }
      multiply(dy, channel, channels);
    }
  }

  const GradientBlocking& b_;
  bool in_place_;
  i64 staged_;  ///< The channels that are copied at once. Where they are last, a vector would be a scrap.
  i64 pitch_;
  i64 patch_elements_;
  i64 patch_at_;
  i64 dy_at_;
  i64 pointers_at_;
  i64 lines_at_;
  std::vector<int> offsets_;
};

}  // namespace

std::unique_ptr<GradientMethod> make_gradient_method(const GradientBlocking& blocking) {
  if (blocking.depthwise) return std::make_unique<DepthwiseGradient>(blocking);
  if (blocking.kernels.amx()) return std::make_unique<AmxGradient>(blocking);
  return std::make_unique<DenseGradient>(blocking);
}

}  // namespace fusium::cpu

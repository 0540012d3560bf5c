// Convolutions whose groups have too few output channels to fill a vector: depthwise ones above all. Every lane has an
// input of its own, and the lanes are either output channels of several groups or neighbouring pixels.
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/conv_method.hpp"
#include "cpu/panels.hpp"

namespace fusium::cpu {
namespace {

/// A sum stays in one register throughout; longer ones would lose too many digits.
constexpr i64 kMostSteps = 2048;
constexpr double kPatchBytes = 160 << 10;
constexpr int kMostLanes = 16;
/// Each multiply-add needs a load.
constexpr double kStepCycles = 0.6;

class Lanewise : public ConvMethod {
 public:
  void pack(i64 piece, Elements weight, Elements packed) const final {
    const i64 first = piece * width_;
    packer_.pack(weight, {.first_output = first, .outputs = lesser(width_, outputs_ - first), .width = width_},
                 packed + first * packer_.depth());
  }

 protected:
  Lanewise(const ConvProblem& p, const Blocking& blocking, bool channel_lanes)
      : kernels_(product_kernels(p.dtype(), false)),
        patch_(p, blocking.pixels.box),
        packer_(p, patch_, false),
        type_(sum_type(p.dtype())),
        width_(channel_lanes ? kernels_.lanes : 1),
        outputs_(p.y.shape[ConvProblem::kChannel]),
        per_group_(p.out_channels()),
        channel_stride_(p.x.strides[ConvProblem::kChannel]),
        pitches_{.pixel = width_, .channel = staggered(patch_.pixels() * width_)},
        offsets_(tap_offsets(packer_.taps(), packer_.inputs(), pitches_)),
        planes_at_(scratch.reserve(packer_.inputs() * pitches_.channel, size_of(type_))),
        rows_at_(scratch.reserve(blocking.pixels.box_volume() / blocking.pixels.box[3], sizeof(Row))) {
    packing = {.format = packer_.format("lanes", width_, width_),
               .pieces = ceil_div(outputs_, width_),
               .elements = round_up(outputs_, width_) * packer_.depth()};
  }

  /// For the output channels from `output` on, with a row for each of `starts`.
  [[nodiscard]] Product product_for(const ConvTask& task, const Phase& phase, i64 output, const Patch::Outputs& starts,
                                    Elements sums, const Pixels& strides) const {
    auto* const rows = reinterpret_cast<Row*>(task.scratch + rows_at_);
    const i64 first_step = phase.begin * packer_.inputs();
    return {.x = {task.scratch + planes_at_, type_},
            .rows = rows,
            .row_count = patch_.list_rows(starts, width_, strides, rows),
            .offsets = &offsets_[first_step],
            .steps = static_cast<int>(phase.count * packer_.inputs()),
            .weights = task.packed + (output * packer_.depth() + first_step * width_),
            .sums = sums};
  }

  ProductKernels kernels_;
  Patch patch_;
  PanelPacker packer_;
  DType type_;
  i64 width_;  ///< The output channels that are computed at once.
  i64 outputs_;
  i64 per_group_;
  i64 channel_stride_;
  Pitches pitches_;  ///< Of the planes, of which there is one for each input channel of a group.
  std::vector<int> offsets_;
  i64 planes_at_;
  i64 rows_at_;
};

bool is_depthwise(const ConvProblem& p) { return p.in_channels() == 1 && p.out_channels() == 1; }

/// The most input channels that a range of `outputs` channels reads.
i64 inputs_of(const ConvProblem& p, i64 outputs) {
  const i64 groups = outputs % p.out_channels() == 0 ? outputs / p.out_channels() : outputs / p.out_channels() + 2;
  return lesser(groups, p.groups()) * p.in_channels();
}

class ChannelLanes final : public Lanewise {
 public:
  ChannelLanes(const ConvProblem& p, const Blocking& blocking)
      : Lanewise(p, blocking, true), spreads_(!is_depthwise(p)), staged_pitch_(blocking.chunk) {
    sums_at_ = scratch.reserve(blocking.pixels.box_volume() * round_up(blocking.range, width_), size_of(type_));
    if (spreads_) staged_at_ = scratch.reserve(patch_.pixels() * staged_pitch_, size_of(type_));
    const ConvAxis& across = p.axes[2];
    for (const int run : {3, 5, 7}) {
      if (!p.transposed && across.stride == 1 && across.dilation == 1 && across.taps % run == 0) slide_ = run / 2;
    }
  }

  void compute(const ConvTask& task, Block& block) const override {
    const Elements sums{task.scratch + sums_at_, type_};
    const Pixels strides = dense_strides(task.box.size, round_up(task.channels, width_));
    set_sums(block, sums, strides, 1);
    if (patch_.has_gaps()) std::memset(sums.data, 0, task.box.size[0] * strides[0] * size_of(type_));
    for (i64 channel = 0; channel < task.channels; channel += width_) {
      fill_planes(task, channel);
      for (const Phase& phase : packer_.taps().phases) {
        Patch::Outputs starts = patch_.outputs(task.box, phase);
        const auto count = static_cast<int>(std::exchange(starts.count[3], 1));
        kernels_.slide[slide_](product_for(task, phase, task.channel + channel, starts, sums + channel, strides), count,
                               static_cast<int>(strides[3] * lesser(patch_.axis(3).output_step(), task.box.size[3])));
      }
    }
  }

 private:
  /// Gives each lane the input channels of its own group.
  void fill_planes(const ConvTask& task, i64 channel) const {
    const Elements planes{task.scratch + planes_at_, type_};
    const Elements staged = spreads_ ? Elements{task.scratch + staged_at_, type_} : planes;
    const i64 lanes = lesser(width_, task.channels - channel);
    if (channel == 0 && !task.same_box) patch_.clear(task.box, staged, patch_.pixels() * staged_pitch_);
    if (!spreads_) {
      return patch_.stage(task.box, task.x + (task.channel + channel) * channel_stride_, lanes, false, planes,
                          {width_, 1});
    }
    const i64 inputs = packer_.inputs();
    const auto first_input_of = [&](i64 output) { return (task.channel + output) / per_group_ * inputs; };
    const i64 first = first_input_of(0);
    if (channel == 0) {
      patch_.stage(task.box, task.x + first * channel_stride_, first_input_of(task.channels - 1) + inputs - first,
                   false, staged, {staged_pitch_, 1});
    }
    std::array<int, kMostLanes> sources{};
    for (i64 lane = 0; lane < width_; ++lane) {
      sources[lane] = static_cast<int>(first_input_of(channel + lesser(lane, lanes - 1)) - first);
    }
    for (i64 input = 0; input < inputs; ++input) {
      kernels_.spread(staged + input, staged_pitch_, patch_.pixels(), sources.data(),
                      planes + input * pitches_.channel);
    }
  }

  bool spreads_;
  i64 staged_pitch_;
  int slide_ = 0;
  i64 sums_at_ = 0;
  i64 staged_at_ = 0;
};

/// A plane is taken as one long row, its halo included, so that narrow images fill the vectors too.
class PixelLanes final : public Lanewise {
 public:
  PixelLanes(const ConvProblem& p, const Blocking& blocking) : Lanewise(p, blocking, false) {
    const Pixels& box = blocking.pixels.box;
    const i64 row = patch_.strides()[2];
    const i64 plane = round_up(box[2] * row, kernels_.lanes);
    strides_ = {box[1] * plane, plane, row, 1};
    sums_at_ = scratch.reserve(blocking.range * box[0] * strides_[0], size_of(type_));
  }

  void compute(const ConvTask& task, Block& block) const override {
    const Elements planes{task.scratch + planes_at_, type_};
    const Elements sums{task.scratch + sums_at_, type_};
    const Pixels& size = task.box.size;
    const i64 channel_pitch = size[0] * strides_[0];
    set_sums(block, sums, strides_, channel_pitch);
    const i64 inputs = packer_.inputs();
    if (!task.same_box) patch_.clear(task.box, planes, inputs * pitches_.channel);
    const Patch::Outputs starts{.first = {}, .count = {size[0], size[1], 1, 1}, .pixel = 0};
    const auto vectors = static_cast<int>(ceil_div((size[2] - 1) * strides_[2] + size[3], kernels_.lanes));
    for (i64 channel = 0; channel < task.channels; ++channel) {
      const i64 output = task.channel + channel;
      if (channel == 0 || output % per_group_ == 0) {
        patch_.stage(task.box, task.x + output / per_group_ * inputs * channel_stride_, inputs, false, planes,
                     pitches_);
      }
      kernels_.scale(
          product_for(task, packer_.taps().phases[0], output, starts, sums + channel * channel_pitch, strides_),
          vectors, kernels_.lanes);
    }
  }

 private:
  Pixels strides_{};
  i64 sums_at_ = 0;
};

/// The cheapest of what consider(blocking, patch) makes of ever smaller boxes.
template <class Consider>
Blocking best_box(const ConvProblem& p, int lanes, i64 widest, const Consider& consider) {
  Blocking best;
  if (i64{p.taps()} * p.in_channels() > kMostSteps || p.out_channels() > lanes) return best;
  for (i64 pixels = 4096; pixels >= 16; pixels /= 2) {
    Blocking b{.pixels = pixel_grid(p, pixels, widest), .channels = p.y.shape[ConvProblem::kChannel]};
    consider(b, Patch(p, b.pixels.box));
    if (b.cycles < best.cycles) best = b;
  }
  return best;
}

/// Planes that spill from L1 are read more slowly.
double step_cycles(double plane_bytes) { return kStepCycles * (1 + plane_bytes / kPatchBytes / 2); }

Blocking plan_channel_lanes(const ConvProblem& p, int threads) {
  const int lanes = product_kernels(p.dtype(), false).lanes;
  const auto word = static_cast<double>(size_of(sum_type(p.dtype())));
  return best_box(p, lanes, 64, [&](Blocking& b, const Patch& patch) {
    const bool channels_last = p.y.strides[ConvProblem::kChannel] == 1;
    b.range = lesser(even_piece(b.channels, channels_last ? 64 : 16, kMostLanes), b.channels);
    b.chunk = is_depthwise(p) ? lanes : inputs_of(p, b.range);
    const double pixels = b.pixels.box_volume();
    const double plane_bytes = patch.volume() * p.in_channels() * lanes * word;
    if (greater(plane_bytes, greater(patch.volume() * b.chunk, pixels * b.range) * word) > kPatchBytes) return;
    const double vectors = ceil_div(b.range, lanes);
    const double per_spread = inputs_of(p, lanes) <= lanes + p.in_channels() ? 1.5 : lanes;
    const double staging = is_depthwise(p) ? vectors * cost::stage(p)
                                           : b.chunk * cost::stage(p) / lanes + vectors * p.in_channels() * per_spread;
    double steps = static_cast<double>(p.taps()) * p.in_channels();
    for (int i = 1; i < 4; ++i) steps /= patch.axis(i).output_step();
    const double rows = pixels / b.pixels.box[3];
    const double products = steps * greater(pixels * step_cycles(plane_bytes), rows * 4.5);
    const double finishing = pixels * (channels_last ? cost::kCopy : cost::kTranspose);
    b.cycles = b.rounds(threads) *
               (patch.volume() * staging + vectors * (products + finishing + 2 * rows * cost::kCall) + cost::kTask);
  });
}

Blocking plan_pixel_lanes(const ConvProblem& p, int threads) {
  if (p.transposed) return {};
  const int lanes = product_kernels(p.dtype(), false).lanes;
  const auto word = static_cast<double>(size_of(sum_type(p.dtype())));
  const auto per_vector = [&](i64 stride) {
    return stride == 1 ? cost::kCopy : stride == 2 ? cost::kTranspose : 1.5 * lanes;
  };
  return best_box(p, lanes, 256, [&](Blocking& b, const Patch& patch) {
    const Pixels& box = b.pixels.box;
    const double plane_bytes = patch.volume() * p.in_channels() * word;
    if (plane_bytes > kPatchBytes) return;
    const double vectors = static_cast<double>(box[0] * box[1] * ceil_div(box[2] * patch.strides()[2], lanes));
    b.range = lesser(even_piece(b.channels, static_cast<i64>(4096 / (vectors * lanes)), p.out_channels()), b.channels);
    const bool narrow = box[3] < lanes;
    const double staging =
        patch.volume() / lanes * per_vector(narrow ? 0 : p.x.strides[ConvProblem::kWidth] * p.axes[2].stride);
    // Most loads straddle two vectors' places.
    const double products = vectors * p.taps() * p.in_channels() * 1.4 * step_cycles(plane_bytes);
    const double finishing = vectors * per_vector(narrow ? 0 : p.y.strides[ConvProblem::kWidth]);
    const double rows = static_cast<double>(box[0] * box[1] * box[2]);
    const double per_channel = (staging + rows * 4 + 4 * cost::kCall) * p.in_channels() / p.out_channels() + products +
                               finishing + rows * 8 + cost::kTask / 2;
    b.cycles = b.rounds(threads) * (b.range * per_channel + cost::kTask);
  });
}

}  // namespace

const ConvAlgorithm kChannelLanes{.plan = plan_channel_lanes, .make = make_method<ChannelLanes>};
const ConvAlgorithm kPixelLanes{.plan = plan_pixel_lanes, .make = make_method<PixelLanes>};

}  // namespace fusium::cpu

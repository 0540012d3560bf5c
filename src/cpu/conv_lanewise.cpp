// Convolutions whose groups have too few output channels to fill a vector. Every lane has an
// input of its own, and the lanes are either output channels of several groups or neighbouring pixels.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/conv_lines.hpp"
#include "cpu/panels.hpp"

namespace fusium::cpu {
namespace {

constexpr double kPatchBytes = 160 << 10;
constexpr double kSumBytes = 256 << 10;
constexpr int kMostLanes = 16;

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
        packer_(p, patch_),
        type_(sum_type(p.dtype())),
        width_(channel_lanes ? kernels_.lanes : 1),
        outputs_(p.y.shape[ConvProblem::kChannel]),
        per_group_(p.out_channels()),
        channel_stride_(p.x.strides[ConvProblem::kChannel]),
        pitches_{.pixel = width_, .channel = staggered(patch_.pixels() * width_)},
        offsets_(tap_offsets(packer_.taps(), packer_.inputs(), pitches_)),
        planes_at_(scratch.reserve(packer_.inputs() * pitches_.channel, size_of(type_))),
        rows_at_(
            scratch.reserve(blocking.pixels.box_volume() / blocking.pixels.box[channel_lanes ? 3 : 2], sizeof(Row))),
        kernel_((channel_lanes ? kernels_.vector_weights
                               : kernels_.scalar_weights)[run_along(p, channel_lanes ? 2 : 1) / 2]) {
    packing = {.format = packer_.format("lanes", width_, width_),
               .pieces = ceil_div(outputs_, width_),
               .elements = round_up(outputs_, width_) * packer_.depth()};
  }

  [[nodiscard]] Row* rows_of(const ConvTask& task) const { return reinterpret_cast<Row*>(task.scratch + rows_at_); }

  /// For the output channels from `output` on.
  [[nodiscard]] Product product_for(const ConvTask& task, const Phase& phase, i64 output, int row_count,
                                    Elements sums) const {
    const i64 first_step = phase.begin * packer_.inputs();
    return {.x = {task.scratch + planes_at_, type_},
            .rows = rows_of(task),
            .row_count = row_count,
            .offsets = &offsets_[first_step],
            .steps = static_cast<int>(phase.count * packer_.inputs()),
            .weights = task.packed + (output * packer_.depth() + first_step * width_),
            .sums = sums};
  }

  [[nodiscard]] i64 first_input_of(i64 output) const { return output / per_group_ * packer_.inputs(); }
  /// How many input channels some output channels read.
  [[nodiscard]] i64 inputs_of(i64 output, i64 outputs) const {
    return first_input_of(output + outputs - 1) + packer_.inputs() - first_input_of(output);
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
  ProductKernels::Lanewise::value_type kernel_;
};

/// The most input channels that a vector of output channels reads.
i64 inputs_per_vector(const ConvProblem& p, int lanes) {
  return lesser(lanes / p.out_channels() + (lanes % p.out_channels() == 0 ? 0 : 2), p.groups()) * i64{p.in_channels()};
}

class ChannelLanes final : public Lanewise {
 public:
  ChannelLanes(const ConvProblem& p, const Blocking& blocking)
      : Lanewise(p, blocking, true),
        staged_pitch_(blocking.chunk),
        staged_at_(scratch.reserve(patch_.pixels() * staged_pitch_, size_of(type_))),
        sums_at_(scratch.reserve(blocking.pixels.box_volume() * staggered(round_up(blocking.range, width_)),
                                 size_of(type_))) {}

  void compute(const ConvTask& task, Block& block) const override {
    const Elements sums{task.scratch + sums_at_, type_};
    const Pixels& size = task.box.size;
    const Pixels strides = dense_strides(size, staggered(round_up(task.channels, width_)));
    set_sums(block, sums, strides, 1);
    if (patch_.has_gaps()) std::memset(sums.data, 0, size[0] * strides[0] * size_of(type_));
    patch_.clear(task.box, {task.scratch + staged_at_, type_}, patch_.pixels() * staged_pitch_, task.last_box);
    for (i64 channel = 0; channel < task.channels; channel += width_) {
      fill_planes(task, task.channel + channel, lesser(width_, task.channels - channel));
      for (const Phase& phase : packer_.taps().phases) {
        Patch::Outputs starts = patch_.outputs(task.box, phase);
        const Line line{.count = static_cast<int>(std::exchange(starts.count[3], 1)),
                        .x_step = width_,
                        .sum_step = strides[3] * patch_.axis(3).output_step(),
                        .run_step = 1};
        const int rows = patch_.list_rows(starts, width_, strides, rows_of(task));
        kernel_(product_for(task, phase, task.channel + channel, rows, sums + channel), line);
      }
    }
  }

 private:
  /// Gives each lane the input channels of its own group.
  void fill_planes(const ConvTask& task, i64 output, i64 lanes) const {
    const Matrix staged{{task.scratch + staged_at_, type_}, staged_pitch_, 1};
    const i64 first = first_input_of(output);
    patch_.stage(task.box, task.x + first * channel_stride_, inputs_of(output, lanes), false, staged.start,
                 {staged_pitch_, 1});
    std::array<int, kMostLanes> sources{};
    for (i64 lane = 0; lane < width_; ++lane)
      sources[lane] = static_cast<int>(first_input_of(output + lesser(lane, lanes - 1)) - first);
    kernels_.spread(staged, patch_.pixels(), sources.data(), packer_.inputs(), {task.scratch + planes_at_, type_},
                    pitches_.channel);
  }

  i64 staged_pitch_;
  i64 staged_at_;
  i64 sums_at_;
};

/// Lines go down a plane, so that the taps of a filter's column share their loads. A plane of one row is one line.
class PixelLanes final : public Lanewise {
 public:
  PixelLanes(const ConvProblem& p, const Blocking& blocking)
      : Lanewise(p, blocking, false),
        sums_at_(scratch.reserve(blocking.range * strides_of(blocking.pixels.box)[0] * blocking.pixels.box[0],
                                 size_of(type_))) {}

  void compute(const ConvTask& task, Block& block) const override {
    const Elements planes{task.scratch + planes_at_, type_};
    const Elements sums{task.scratch + sums_at_, type_};
    const Pixels& size = task.box.size;
    const Pixels strides = strides_of(size);
    const i64 channel_pitch = size[0] * strides[0];
    set_sums(block, sums, strides, channel_pitch);
    patch_.clear(task.box, planes, packer_.inputs() * pitches_.channel, task.last_box);

    const i64 vectors = ceil_div(size[3], kernels_.lanes);
    const bool down = patch_.axis(2).length > 1;
    const Line line = down ? Line{static_cast<int>(size[2]), patch_.strides()[2], strides[2], patch_.axis(3).axis.taps}
                           : Line{static_cast<int>(vectors), kernels_.lanes, kernels_.lanes, 1};
    const Patch::Outputs starts{.first = {}, .count = {size[0], size[1], 1, down ? vectors : 1}, .pixel = 0};
    const int rows = patch_.list_rows(starts, 1, strides, rows_of(task), kernels_.lanes);
    for (i64 channel = 0; channel < task.channels; ++channel) {
      const i64 output = task.channel + channel;
      if (channel == 0 || output % per_group_ == 0) {
        patch_.stage(task.box, task.x + first_input_of(output) * channel_stride_, packer_.inputs(), false, planes,
                     pitches_);
      }
      kernel_(product_for(task, packer_.taps().phases[0], output, rows, sums + channel * channel_pitch), line);
    }
  }

 private:
  [[nodiscard]] Pixels strides_of(Pixels size) const {
    size[3] = round_up(size[3], kernels_.lanes);
    return dense_strides(size, 1);
  }

  i64 sums_at_;
};

/// The cheapest of what consider(blocking, patch) makes of ever smaller boxes.
template <class Consider>
Blocking best_box(const ConvProblem& p, int lanes, i64 widest, const Pixels& unit, const Consider& consider) {
  Blocking best;
  if (i64{p.taps()} * p.in_channels() > kMostLineSteps || p.out_channels() > lanes) return best;
  for (i64 pixels = 4096; pixels >= 16; pixels /= 2) {
    Blocking b{.pixels = pixel_grid(p, pixels, widest, unit), .channels = p.y.shape[ConvProblem::kChannel]};
    consider(b, Patch(p, b.pixels.box));
    if (b.cycles < best.cycles) best = b;
  }
  return best;
}

Blocking plan_channel_lanes(const ConvProblem& p, int threads) {
  const int lanes = product_kernels(p.dtype(), false).lanes;
  const auto word = static_cast<double>(size_of(sum_type(p.dtype())));
  return best_box(p, lanes, 2 * kLineTile, {1, 1, 1, 1}, [&](Blocking& b, const Patch& patch) {
    const bool channels_last = p.y.strides[ConvProblem::kChannel] == 1;
    b.chunk = inputs_per_vector(p, lanes);
    const double pixels = b.pixels.box_volume();
    const double plane_bytes = patch.volume() * p.in_channels() * lanes * word;
    if (greater(plane_bytes, patch.volume() * b.chunk * word) > kPatchBytes / (pixels > 64 ? 2 : 1)) return;
    // Where channels are last, the more of them a task has, the longer the runs that it reads and writes.
    const i64 share = ceil_div(b.channels, ceil_div<i64>(threads, b.pixels.count()));
    const i64 most = channels_last ? lesser(share, static_cast<i64>(kSumBytes / (pixels * word))) : 1;
    b.range = lesser(even_piece(b.channels, most, kMostLanes), b.channels);
    const double per_spread = b.chunk <= lanes + p.in_channels() ? 1.5 : lanes;
    const double staging = b.chunk * cost::stage(p, lanes) / lanes + p.in_channels() * per_spread;
    double steps = static_cast<double>(p.taps()) * p.in_channels();
    for (int i = 1; i < 4; ++i) steps /= patch.axis(i).output_step();
    const double width = b.pixels.box[3];
    const double row = line_cycles(steps, width, run_along(p, 2), 0.5, plane_bytes) + 2 * cost::kCall +
                       width * (cost::kCopy + (channels_last ? cost::kCall * lanes / 4 / b.range : cost::kTranspose));
    b.cycles = b.rounds(threads) *
               (ceil_div(b.range, lanes) * (patch.volume() * staging + pixels / width * row) + cost::kTask);
  });
}

Blocking plan_pixel_lanes(const ConvProblem& p, int threads) {
  if (p.transposed) return {};
  const int lanes = product_kernels(p.dtype(), false).lanes;
  const auto word = static_cast<double>(size_of(sum_type(p.dtype())));
  const i64 height = p.axes[1].taps > 1 ? kLineTile : 1;
  return best_box(p, lanes, 128, {1, 1, height, lanes}, [&](Blocking& b, const Patch& patch) {
    const Pixels& box = b.pixels.box;
    const double plane_bytes = patch.volume() * p.in_channels() * word;
    if (plane_bytes > kPatchBytes) return;
    const double rows = static_cast<double>(box[0] * box[1] * box[2]);
    const double across = ceil_div(box[3], lanes);
    b.range =
        lesser(even_piece(b.channels, static_cast<i64>(4096 / (rows * across * lanes)), p.out_channels()), b.channels);
    const bool narrow = box[3] < lanes;
    const double staging =
        patch.volume() / lanes * cost::gather(narrow ? 0 : p.x.strides[ConvProblem::kWidth] * p.axes[2].stride, lanes) +
        patch.volume() / patch.axis(3).length * 4 + 4 * cost::kCall;
    // Most loads are not aligned, and take twice as long.
    const double count = patch.axis(2).length > 1 ? box[2] : across;
    const double products =
        rows * across / count * line_cycles(p.taps() * p.in_channels(), count, run_along(p, 1), 1, plane_bytes);
    const double finishing =
        rows * (across * cost::gather(narrow ? 0 : p.y.strides[ConvProblem::kWidth], lanes) + 8) + 4 * cost::kCall;
    b.cycles = b.rounds(threads) *
               (b.range * (staging * p.in_channels() / p.out_channels() + products + finishing) + cost::kTask);
  });
}

}  // namespace

const ConvAlgorithm kChannelLanes{.plan = plan_channel_lanes, .make = make_method<ChannelLanes>};
const ConvAlgorithm kPixelLanes{.plan = plan_pixel_lanes, .make = make_method<PixelLanes>};

}  // namespace fusium::cpu

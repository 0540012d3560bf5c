// Depthwise convolution with channels across the lanes. A small filter does too little with each input to pay for a
// patch, so here the patch holds only pointers, which serve all of a task's channels. They point into x if its pixels
// are rows of f32, and otherwise into a plain copy of the inputs.
#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/conv_lines.hpp"
#include "cpu/panels.hpp"

namespace fusium::cpu {
namespace {

class Depthwise final : public ConvMethod {
 public:
  Depthwise(const ConvProblem& p, const Blocking& blocking)
      : kernels_(product_kernels(p.dtype(), false)),
        patch_(p, blocking.pixels.box),
        packer_(p, patch_),
        channels_(p.groups()),
        x_strides_(pixel_strides(p.x)),
        y_strides_(pixel_strides(p.y)),
        channel_stride_(p.x.strides[ConvProblem::kChannel]),
        in_place_(points_into_x(p)),
        fetches_(in_place_ && p.x.bytes() + p.y.bytes() > cost::kCacheBytes * (instruction_set().amx ? 1 : 2)),
        pitch_(staggered(round_up(blocking.range, kernels_.lanes))),
        offsets_(tap_offsets(packer_.taps(), 1, {.pixel = 1, .channel = 0})),
        run_(run_along(p, 2)) {
    writes_y = y_takes_sums(p) && !patch_.has_gaps();
    const i64 pixels = blocking.pixels.box_volume();
    copy_at_ = scratch.reserve(in_place_ ? 0 : PixelBox{{}, patch_.most_inputs()}.volume() * pitch_, sizeof(float));
    zeros_at_ = scratch.reserve(pitch_, sizeof(float));
    pointers_at_ = scratch.reserve(patch_.pixels(), sizeof(float*));
    rows_at_ = scratch.reserve(pixels / blocking.pixels.box[3], sizeof(Row));
    sums_at_ = scratch.reserve(writes_y ? 0 : pixels * pitch_, sizeof(float));
    packing = {.format = packer_.format("lanes", kernels_.lanes, kernels_.lanes),
               .pieces = ceil_div(channels_, kernels_.lanes),
               .elements = round_up(channels_, kernels_.lanes) * packer_.depth()};
  }

  void pack(i64 piece, Elements weight, Elements packed) const override {
    const Panel panel = PanelGrid{1, channels_, kernels_.lanes, kernels_.lanes}.at(piece);
    packer_.pack(weight, panel, packed + panel.first_output * packer_.depth());
  }

  void compute(const ConvTask& task, Block& block) const override {
    const Elements sums = writes_y ? task.y + (dot(task.box.origin, y_strides_) + task.channel)
                                   : Elements{task.scratch + sums_at_, DType::f32};
    const Pixels strides = writes_y ? y_strides_ : dense_strides(task.box.size, pitch_);
    set_sums(block, sums, strides, 1);
    if (patch_.has_gaps()) std::memset(sums.data, 0, task.box.size[0] * strides[0] * sizeof(float));
    if (in_place_ || !task.last_box || task.last_box->origin != task.box.origin) point(task);
    if (!in_place_) copy_inputs(task);

    // Where whole lines of x follow each other, each line of outputs fetches what the next one adds to its inputs.
    const ConvAxis& down = patch_.axis(2).axis;
    const bool streams = fetches_ && task.channels == x_strides_[3] && !patch_.axis(2).transposed &&
                         task.box.size[3] == patch_.axis(3).axis.out;
    const i64 next_line = down.source(static_cast<int>(task.box.origin[2]), down.taps - 1) + 1;
    const std::byte* const next =
        (task.x + dot({task.box.origin[0], task.box.origin[1], next_line, 0}, x_strides_)).data;
    const i64 vector_bytes = task.channels * 4 / ceil_div(task.channels, kernels_.lanes);
    const i64 next_bytes = streams ? lesser(down.stride * patch_.axis(3).axis.stride, 4) * vector_bytes : 0;

    auto* const rows = reinterpret_cast<Row*>(task.scratch + rows_at_);
    for (const Phase& phase : packer_.taps().phases) {
      Patch::Outputs starts = patch_.outputs(task.box, phase);
      const Line line{.count = static_cast<int>(std::exchange(starts.count[3], 1)),
                      .x_step = 1,
                      .sum_step = strides[3] * patch_.axis(3).output_step(),
                      .run_step = 1,
                      .channels = static_cast<int>(task.channels),
                      .weight_step = packer_.depth() * kernels_.lanes,
                      .next = next,
                      .next_step = next_bytes * run_ / phase.count};
      kernels_.indirect[run_ / 2](
          {.x = {task.scratch + pointers_at_, DType::f32},
           .rows = rows,
           .row_count = patch_.list_rows(starts, 1, strides, rows),
           .offsets = &offsets_[phase.begin],
           .steps = phase.count,
           .weights = task.packed + (task.channel * packer_.depth() + i64{phase.begin} * kernels_.lanes),
           .sums = sums},
          line);
    }
  }

 private:
  void point(const ConvTask& task) const {
    auto* const zeros = reinterpret_cast<float*>(task.scratch + zeros_at_);
    auto* const pointers = reinterpret_cast<const float**>(task.scratch + pointers_at_);
    std::fill_n(zeros, pitch_, 0.0F);
    if (in_place_) return patch_.point(task.box, task.x.as<float>() + task.channel, {}, x_strides_, zeros, pointers);
    const PixelBox inputs = patch_.inputs(task.box);
    patch_.point(task.box, reinterpret_cast<float*>(task.scratch + copy_at_), inputs.origin,
                 dense_strides(inputs.size, pitch_), zeros, pointers);
  }

  void copy_inputs(const ConvTask& task) const {
    auto [origin, size] = patch_.inputs(task.box);
    const Pixels to = dense_strides(size, pitch_);
    // Lines that follow each other are one, which fills the squares of a transposition.
    i64 length = std::exchange(size[3], 1);
    for (int d = 2; d >= 0 && (size[d] == 1 || x_strides_[d] == length * x_strides_[3]); --d)
      length *= std::exchange(size[d], 1);
    const Elements source = task.x + (dot(origin, x_strides_) + task.channel * channel_stride_);
    const Elements target{task.scratch + copy_at_, DType::f32};
    if (length == 0) return;
    for_each_index(size, [&](const Pixels& at) {
      copy({source + dot(at, x_strides_), x_strides_[3], channel_stride_}, {target + dot(at, to), pitch_, 1},
           static_cast<int>(length), static_cast<int>(task.channels));
    });
  }

  ProductKernels kernels_;
  Patch patch_;
  PanelPacker packer_;
  i64 channels_;
  Pixels x_strides_;
  Pixels y_strides_;
  i64 channel_stride_;
  bool in_place_;
  bool fetches_;
  i64 pitch_;  ///< Of the copy and of the sums.
  std::vector<int> offsets_;
  int run_;
  i64 copy_at_ = 0;
  i64 zeros_at_ = 0;
  i64 pointers_at_ = 0;
  i64 rows_at_ = 0;
  i64 sums_at_ = 0;
};

Blocking plan_depthwise(const ConvProblem& p, int threads) {
  constexpr double kMostFloats = 48 << 10;  // In the copy and the sums, which have to stay in L2.
  Blocking best;
  if (!is_depthwise(p) || p.dtype() == DType::f64 || p.taps() > kMostLineSteps) return best;
  const int lanes = product_kernels(p.dtype(), false).lanes;
  const bool in_place = points_into_x(p);
  const bool channels_last = p.x.strides[ConvProblem::kChannel] == 1;
  const double finishing = (y_takes_sums(p) && p.post.empty() ? 0 : cost::kCopy) +
                           (p.y.strides[ConvProblem::kChannel] == 1 ? 0 : cost::kTranspose);
  for (i64 pixels = 1024; pixels >= 16; pixels /= 2) {
    Blocking b{.pixels = pixel_grid(p, pixels, 128), .channels = p.groups()};
    const Patch patch(p, b.pixels.box);
    const double outputs = b.pixels.box_volume();
    const double inputs = PixelBox{{}, patch.most_inputs()}.volume();
    const auto fitting = static_cast<i64>(kMostFloats / (outputs + (in_place ? 0 : inputs)));
    if (fitting < 16 || patch.volume() > kMostFloats) continue;
    double steps = p.taps();
    for (int i = 1; i < 4; ++i) steps /= patch.axis(i).output_step();
    const double width = b.pixels.box[3];
    for (i64 most = channels_last ? fitting : lesser<i64>(fitting, 32); most >= 16; most = lesser(most, b.range) / 2) {
      b.range = lesser(even_piece(b.channels, most, 16), b.channels);
      // Each piece of a pixel begins with a wait for memory.
      const double waiting = channels_last && b.range < b.channels ? cost::kCall / 2 : 0;
      const double vector = outputs / width * line_cycles(steps, width, run_along(p, 2), 1, 0) + outputs * finishing +
                            inputs * (in_place        ? 0.5
                                      : channels_last ? cost::kCopy
                                                      : cost::kTranspose);
      const double task = ceil_div(b.range, lanes) * vector + patch.volume() + (inputs + outputs) * waiting;
      b.cycles = b.rounds(threads) * (task + cost::kTask);
      if (b.cycles < best.cycles) best = b;
    }
  }
  return best;
}

}  // namespace

const ConvAlgorithm kDepthwise{.plan = plan_depthwise, .make = make_method<Depthwise>};

}  // namespace fusium::cpu

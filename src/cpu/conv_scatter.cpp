// A transposed convolution with too few output channels to fill a vector. Each input pixel is multiplied by all taps at
// once, as a linear layer with a column for each tap of each channel, and those products are added to their outputs.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/conv_method.hpp"
#include "cpu/panels.hpp"

namespace fusium::cpu {
namespace {

constexpr i64 kMostColumns = 1024;
constexpr i64 kScatteredSteps = 384;  ///< Summed in registers.
constexpr i64 kScatteredPixels = 48;  ///< Multiplied at once, so that their products stay in L1.
constexpr double kCanvasFloats = 96 << 10;

ProductKernels scatter_kernels(const ConvProblem& p) {
  return product_kernels(p.dtype(), p.in_channels() % 2 == 0 && !instruction_set().amx);
}

/// How far an input's last tap lies from its first. Sums are kept for that margin around a box.
Pixels reach_of(const ConvProblem& p) {
  return {0, p.axes[0].span(1) - 1, p.axes[1].span(1) - 1, p.axes[2].span(1) - 1};
}

class Scatter final : public ConvMethod {
 public:
  Scatter(const ConvProblem& p, const Blocking& blocking)
      : kernels_(scatter_kernels(p)),
        axes_{ConvAxis{.in = p.batch(), .out = p.batch()}, p.axes[0], p.axes[1], p.axes[2]},
        reach_(reach_of(p)),
        weight_(p.weight),
        x_strides_(pixel_strides(p.x)),
        x_channel_(p.x.strides[ConvProblem::kChannel]),
        words_(p.in_channels() / (kernels_.pairs ? 2 : 1)),
        panels_{p.groups(), i64{p.taps()} * p.out_channels(), kernels_.lanes, kernels_.panel},
        steps_(words_) {
    Pixels canvas = blocking.pixels.box;
    for (int d = 0; d < 4; ++d) canvas[d] += 2 * reach_[d];
    const bool last = p.y.strides[ConvProblem::kChannel] == 1;
    const i64 pixels = PixelBox{{}, canvas}.volume();
    strides_ = dense_strides(canvas, last ? p.out_channels() : 1);
    channel_stride_ = last ? 1 : pixels;
    sum_bytes_ = pixels * p.out_channels() * sizeof(float);
    const Dims& from = p.weight.strides;
    for_each_index({p.out_channels(), p.axes[0].taps, p.axes[1].taps, p.axes[2].taps}, [&](const Pixels& at) {
      Column column{.weight = at[0] * from[ConvProblem::kOut], .sum = at[0] * channel_stride_};
      for (int d = 1; d < 4; ++d) {
        column.weight += at[d] * from[d + 1];
        column.sum += at[d] * axes_[d].dilation * strides_[d];
      }
      columns_.push_back(column);
    });
    std::iota(steps_.begin(), steps_.end(), 0);
    for (i64 i = 0; i < kScatteredPixels; ++i)
      rows_[i] = {.x = static_cast<int>(i * staggered(words_)), .sum = static_cast<int>(i * kernels_.panel)};
    line_at_ = scratch.reserve(kScatteredPixels * staggered(words_), sizeof(float));
    products_at_ = scratch.reserve(kScatteredPixels * kernels_.panel, sizeof(float));
    sums_at_ = scratch.reserve(sum_bytes_, 1);
    packing = {.format = "taps by " + std::to_string(kernels_.panel) + (kernels_.pairs ? " pairs" : ""),
               .pieces = panels_.count(),
               .elements = panels_.total_width() * words_};
  }

  void pack(i64 piece, Elements weight, Elements packed) const override {
    const Panel panel = panels_.at(piece);
    const Elements filters = weight + panel.first_output / panels_.outputs * weight_.strides[ConvProblem::kGroup];
    const Elements target = packed + panels_.start(panel) * words_;
    std::memset(target.data, 0, panel.width * words_ * sizeof(float));
    for (i64 i = 0; i < panel.outputs; ++i) {
      copy_words(filters + columns_[panel.first_output % panels_.outputs + i].weight, 0,
                 weight_.strides[ConvProblem::kIn], {target + i, 0, panel.width}, 1);
    }
  }

  void compute(const ConvTask& task, Block& block) const override {
    const Elements sums{task.scratch + sums_at_, DType::f32};
    std::memset(sums.data, 0, sum_bytes_);
    set_sums(block, sums + dot(reach_, strides_), strides_, channel_stride_);
    PixelBox inputs{};
    for (int d = 0; d < 4; ++d) {
      const ConvAxis& axis = axes_[d];
      const i64 first = task.box.origin[d] + axis.before;
      inputs.origin[d] = ceil_div(greater(first - reach_[d], 0), axis.stride);
      inputs.size[d] =
          lesser<i64>(ceil_div(greater(first + task.box.size[d], 0), axis.stride), axis.in) - inputs.origin[d];
    }
    const Elements x = task.x + task.group * weight_.shape[ConvProblem::kIn] * x_channel_;
    const Pixels& size = inputs.size;
    for_each_index({size[0], size[1], size[2], ceil_div(size[3], kScatteredPixels)}, [&](Pixels at) {
      at[3] *= kScatteredPixels;
      const auto count = static_cast<int>(lesser(size[3] - at[3], kScatteredPixels));
      i64 corner = 0;
      for (int d = 0; d < 4; ++d) {
        at[d] += inputs.origin[d];
        corner += (axes_[d].source(static_cast<int>(at[d]), 0) - task.box.origin[d] + reach_[d]) * strides_[d];
      }
      add_pixels(task, x + dot(at, x_strides_), count, sums.as<float>() + corner);
    });
  }

 private:
  /// Where one tap of one output channel lies in a group's weights, and in the sums from the first tap on.
  struct Column {
    i64 weight;
    i64 sum;
  };

  /// All input channels of some rows.
  void copy_words(Elements from, i64 row_stride, i64 channel_stride, const Matrix& to, int rows) const {
    const auto words = static_cast<int>(words_);
    if (kernels_.pairs) return copy_pairs({from, row_stride, 2 * channel_stride}, channel_stride, to, rows, words);
    copy({from, row_stride, channel_stride}, to, rows, words);
  }

  /// For neighbours along the width.
  void add_pixels(const ConvTask& task, Elements x, int count, float* sums) const {
    const Elements line{task.scratch + line_at_, DType::f32};
    const Elements products{task.scratch + products_at_, DType::f32};
    copy_words(x, x_strides_[3], x_channel_, {line, staggered(words_), 1}, count);
    const i64 sum_step = axes_[3].stride * strides_[3];
    const i64 pitch = kernels_.panel;
    for (i64 first = 0; first < panels_.outputs; first += kernels_.panel) {
      const Panel panel = panels_.at(task.group, first);
      for (i64 step = 0; step < words_; step += kScatteredSteps) {
        kernels_.multiply({.x = line,
                           .rows = rows_.data(),
                           .row_count = count,
                           .offsets = &steps_[step],
                           .steps = static_cast<int>(lesser(words_ - step, kScatteredSteps)),
                           .weights = task.packed + (panels_.start(panel) * words_ + step * panel.width),
                           .sums = products},
                          static_cast<int>(panel.width) / kernels_.lanes, step > 0, nullptr);
      }
      for (i64 column = 0; column < panel.outputs; ++column) {
        float* const target = sums + columns_[first + column].sum;
        const float* const source = products.as<float>() + column;
#pragma GCC unroll 4
        for (i64 i = 0; i < count; ++i) target[i * sum_step] += source[i * pitch];
      }
    }
  }

  ProductKernels kernels_;
  std::array<ConvAxis, 4> axes_;
  Pixels reach_;
  TensorDesc weight_;
  Pixels x_strides_;
  i64 x_channel_;
  i64 words_;  ///< Of a pixel.
  PanelGrid panels_;
  std::vector<int> steps_;
  std::vector<Column> columns_;
  std::array<Row, kScatteredPixels> rows_{};
  Pixels strides_{};  ///< Of the sums.
  i64 channel_stride_ = 0;
  i64 sum_bytes_ = 0;
  i64 line_at_ = 0;
  i64 products_at_ = 0;
  i64 sums_at_ = 0;
};

Blocking plan_scatter(const ConvProblem& p, int threads) {
  Blocking best;
  const ProductKernels kernels = scatter_kernels(p);
  const i64 columns = i64{p.taps()} * p.out_channels();
  if (!p.transposed || p.dtype() == DType::f64 || p.out_channels() >= kernels.lanes || columns > kMostColumns ||
      p.in_channels() > 8 * kScatteredSteps)
    return best;
  const Pixels reach = reach_of(p);
  const int words = p.in_channels() / (kernels.pairs ? 2 : 1);
  for (i64 pixels = 1 << 14; pixels >= 64; pixels /= 2) {
    Blocking b{.pixels = pixel_grid(p, pixels, 256),
               .groups = p.groups(),
               .channels = p.out_channels(),
               .range = p.out_channels()};
    const Pixels& box = b.pixels.box;
    double canvas = static_cast<double>(box[0]) * p.out_channels();
    std::array<double, 4> inputs{};
    for (int d = 1; d < 4; ++d) {
      canvas *= static_cast<double>(box[d] + 2 * reach[d]);
      inputs[d] = lesser<i64>(ceil_div(box[d] + reach[d], p.axes[d - 1].stride), p.axes[d - 1].in);
    }
    if (canvas > kCanvasFloats) continue;
    const double line = cost::products(kernels, inputs[3], columns, words, ceil_div(words, kScatteredSteps)) +
                        inputs[3] * ceil_div(words, kernels.lanes) * cost::stage(p, kernels.lanes) +
                        columns * (2.2 * inputs[3] + 8) + 4 * cost::kCall;
    const double finishing = b.pixels.box_volume() * p.out_channels() / 4.0 + canvas / kernels.lanes;
    b.cycles = b.rounds(threads) * (box[0] * inputs[1] * inputs[2] * line + finishing + cost::kTask) +
               (p.constant == nullptr ? 3.0 * p.weight.elements() / threads : 0);
    if (b.cycles < best.cycles) best = b;
  }
  return best;
}

}  // namespace

const ConvAlgorithm kScatter{.plan = plan_scatter, .make = make_method<Scatter>};

}  // namespace fusium::cpu

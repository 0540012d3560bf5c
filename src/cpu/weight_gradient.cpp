// The gradients of a weight and of a bias, on the forward pass's kernels with the roles changed: the sum runs over the
// pixels of a box, dy takes the weights' place, and a row is a tap of an input channel.
#include <algorithm>
#include <cstring>

#include "core/parallel.hpp"
#include "cpu/conv_method.hpp"
#include "cpu/planners.hpp"

namespace fusium::cpu {
namespace {

using enum ConvProblem::Dimension;
using enum ConvProblem::Operand;

/// A tile of the gradient is some groups, output channels and input channels, with all their taps.
using TileGrid = Grid<3>;
enum TileDimension : u8 { kGroups, kOutputs, kInputs };

/// Times the pixels in a box. The kernels count a patch's elements and a tile's sums in ints.
constexpr int kMostTaps = 1 << 22;

template <class Real>
void add_to(Elements sums, Elements part, i64 count) {
  Real* __restrict const target = sums.as<Real>();
  const Real* __restrict const source = part.as<Real>();
  for (i64 i = 0; i < count; ++i) target[i] += source[i];
}

/// A task sums one tile over one of `splits` runs of boxes. Its sums are (panel, input channel, tap, lane). A panel is
/// of output channels or, if the problem is depthwise, one vector of groups.
class WeightGradientStep final : public Step {
 public:
  WeightGradientStep(const WeightGradientProblem& problem, int threads)
      : p_(problem.conv),
        bias_(problem.bias),
        depthwise_(p_.in_channels() == 1 && p_.out_channels() == 1),
        real_(sum_type(p_.dtype())),
        kernels_(product_kernels(p_.dtype(), false)),
        panel_(depthwise_ ? kernels_.lanes : kernels_.panel),
        pixels_(pixel_grid(p_, box_pixels(), 64)),
        patch_(p_, pixels_.box),
        taps_(patch_.taps(p_.weight)),
        threads_(p_.y.elements() * p_.taps() < kWorthThreads / p_.in_channels() ? 1 : threads) {
    choose_tiles();
    const i64 inputs = tiles_.box[kInputs];
    pitches_ = depthwise_                    ? Pitches{.pixel = panel_, .channel = 1}
               : p_.x.strides[kChannel] == 1 ? Pitches{.pixel = staggered(inputs), .channel = 1}
                                             : Pitches{.pixel = 1, .channel = staggered(patch_.pixels())};
    patch_elements_ = greater(patch_.pixels() * pitches_.pixel, inputs * pitches_.channel);
    panel_sums_ = inputs * p_.taps() * panel_;
    tile_sums_ = ceil_div(tiles_.box[depthwise_ ? kGroups : kOutputs], panel_) * panel_sums_;
    list_rows();

    ScratchLayout layout;
    patch_at_ = layout.reserve(patch_elements_, size_of(real_));
    dy_at_ = layout.reserve(pixels_.box_volume() * panel_, size_of(real_));
    offsets_at_ = layout.reserve(pixels_.box_volume(), sizeof(int));
    line_sums_at_ = layout.reserve(depthwise_ ? panel_sums_ : 0, size_of(real_));
    sums_at_ = layout.reserve(splits_ == 1 ? tile_sums_ : 0, size_of(real_));
    thread_bytes_ = layout.bytes();
  }

  [[nodiscard]] std::size_t workspace_size() const override {
    return threads_ * thread_bytes_ + (splits_ > 1 ? tiles_.count() * splits_ * tile_sums_ * size_of(real_) : 0);
  }

  void run(const Arguments& arguments) const override {
    const auto part = [&](i64 tile, i64 split) {
      return Elements{arguments.workspace + threads_ * thread_bytes_, real_} + (tile * splits_ + split) * tile_sums_;
    };
    parallel_for(splits_ * tiles_.count(), threads_, [&](i64 task, int worker) {
      const i64 index = task % tiles_.count();
      const i64 split = task / tiles_.count();
      const TileGrid::Box tile = tiles_.at(index);
      std::byte* const scratch = arguments.workspace + worker * thread_bytes_;
      const Elements sums = splits_ > 1 ? part(index, split) : Elements{scratch + sums_at_, real_};
      std::memset(sums.data, 0, tile_sums_ * size_of(real_));
      std::memset(scratch, 0, offsets_at_);  // Lanes past the last channel are multiplied too.
      if (bias_) fill_with_ones({scratch + patch_at_, real_});
      for (i64 box = pixels_.count() * split / splits_; box < pixels_.count() * (split + 1) / splits_; ++box)
        add_box(arguments, tile, pixels_.at(box), scratch, sums);
      if (splits_ == 1) write(arguments, tile, sums);
    });
    if (splits_ == 1) return;
    parallel_for(tiles_.count(), threads_, [&](i64 index, int) {
      for (i64 split = 1; split < splits_; ++split) add(part(index, 0), part(index, split), tile_sums_);
      write(arguments, tiles_.at(index), part(index, 0));
    });
  }

 private:
  static constexpr std::size_t kPanelBytes = 16 << 10;
  static constexpr std::size_t kMostLines = 3 * kPanelBytes / 16;  ///< A vector has at least 16 bytes.
  static constexpr i64 kWorthThreads = 200'000;                    ///< Multiply-adds.

  /// Taps that read neighbouring pixels of the patch, which the depthwise kernel takes together.
  struct TapLine {
    Row first;
    int count;
  };

  /// A panel of dy stays in L1, except that a large depthwise filter spreads the cost of its halo over a larger box.
  [[nodiscard]] i64 box_pixels() const {
    const auto fitting = static_cast<i64>(kPanelBytes / (panel_ * size_of(real_)));
    return lesser((depthwise_ && p_.taps() > 9 ? 3 : 1) * fitting, kMostTaps / p_.taps());
  }

  void choose_tiles() {
    // Enough rows and columns to hide the copying of both operands, and sums that stay in L2.
    constexpr i64 kRows = 384;
    constexpr i64 kColumns = 128;
    constexpr i64 kMostBoxes = 1024;  // In one running sum, which keeps its rounding under f32's 3e-6.
    tiles_ = {
        .shape = {p_.groups(), p_.out_channels(), p_.in_channels()},
        .box = {depthwise_ ? even_piece(p_.groups(), 256, panel_) : 1, even_piece(p_.out_channels(), kColumns, panel_),
                even_piece(p_.in_channels(), kRows / p_.taps())}};
    // With channels first, a vector of groups has nothing to share with the next.
    if (depthwise_ && p_.y.strides[kChannel] != 1) tiles_.box[kGroups] = panel_;
    const i64 wanted = threads_ == 1 ? 1 : ceil_div(8 * i64{threads_}, tiles_.count());
    splits_ = greater(lesser(wanted, pixels_.count()), ceil_div(pixels_.count(), kMostBoxes));
  }

  void list_rows() {
    std::ranges::sort(taps_.list, {}, &Tap::pixel);
    for (i64 input = 0; input < tiles_.box[kInputs]; ++input) {
      for (const Tap& tap : taps_.list) {
        rows_.push_back({.x = static_cast<int>(tap.pixel * pitches_.pixel + input * pitches_.channel),
                         .sum = static_cast<int>(std::ssize(rows_) * panel_)});
      }
    }
    for (std::size_t i = 0; i < rows_.size() && depthwise_; ++i) {
      if (i == 0 || rows_[i].x != rows_[i - 1].x + panel_) lines_.push_back({.first = rows_[i], .count = 0});
      ++lines_.back().count;
    }
  }

  void add(Elements sums, Elements part, i64 count) const {
    (real_ == DType::f64 ? add_to<double> : add_to<float>)(sums, part, count);
  }

  void fill_with_ones(Elements patch) const {
    if (real_ == DType::f64) {
      std::fill_n(patch.as<double>(), patch_elements_, 1);
    } else {
      std::fill_n(patch.as<float>(), patch_elements_, 1);
    }
  }

  void stage_x(const Arguments& arguments, const PixelBox& box, i64 first, i64 channels, Elements patch) const {
    if (bias_) return;
    patch_.stage(box, Elements{arguments.operands[kX], p_.dtype()} + first * p_.x.strides[kChannel], channels, false,
                 patch, pitches_);
  }

  void add_box(const Arguments& arguments, const TileGrid::Box& tile, const PixelBox& box, std::byte* scratch,
               Elements sums) const {
    const Elements patch{scratch + patch_at_, real_};
    const Elements dy{scratch + dy_at_, real_};
    int* const offsets = reinterpret_cast<int*>(scratch + offsets_at_);
    const PixelGrid lines{.shape = box.size, .box = {1, 1, 1, box.size[kWidth]}};
    std::array<i64, kMostLines> line_starts;  // In dy.
    for (i64 line = 0; line < lines.count(); ++line) {
      const Pixels place = lines.at(line).origin;
      i64 pixel = 0;
      line_starts[line] = 0;
      for (int d = 0; d < 4; ++d) {
        pixel += place[d] * patch_strides_[d];
        line_starts[line] += (box.origin[d] + place[d]) * p_.y.strides[d];
      }
      for (i64 i = 0; i < box.size[kWidth]; ++i)
        offsets[line * box.size[kWidth] + i] = static_cast<int>((pixel + i) * pitches_.pixel);
    }

    if (!bias_) patch_.clear(box, patch, patch_elements_);
    if (!depthwise_)
      stage_x(arguments, box, tile.origin[kGroups] * p_.in_channels() + tile.origin[kInputs], tile.size[kInputs],
              patch);
    const i64 first_output = tile.origin[kGroups] * p_.out_channels() + tile.origin[kOutputs];
    const i64 outputs = tile.size[depthwise_ ? kGroups : kOutputs];
    for (i64 output = 0; output < outputs; output += panel_, sums = sums + panel_sums_) {
      const i64 count = lesser(outputs - output, panel_);
      const i64 width = round_up(count, kernels_.lanes);
      const Elements source =
          Elements{arguments.operands[kY], p_.dtype()} + (first_output + output) * p_.y.strides[kChannel];
      for (i64 line = 0; line < lines.count(); ++line) {
        copy({source + line_starts[line], p_.y.strides[kWidth], p_.y.strides[kChannel]},
             {dy + line * box.size[kWidth] * width, width, 1}, static_cast<int>(box.size[kWidth]),
             static_cast<int>(count));
      }
      Product product{.x = patch,
                      .rows = rows_.data(),
                      .row_count = static_cast<int>(tile.size[kInputs] * p_.taps()),
                      .offsets = offsets,
                      .steps = static_cast<int>(box.volume()),
                      .weights = dy,
                      .sums = sums};
      if (!depthwise_) {
        kernels_.multiply(product, static_cast<int>(width / kernels_.lanes), true, dy.data);
        continue;
      }
      stage_x(arguments, box, first_output + output, count, patch);
      product.row_count = 1;
      product.sums = {scratch + line_sums_at_, real_};
      for (const TapLine& line : lines_) {
        product.rows = &line.first;
        kernels_.vector_weights[0](product, {.count = line.count, .x_step = panel_, .sum_step = panel_, .run_step = 1});
      }
      add(sums, product.sums, panel_sums_);
    }
  }

  void write(const Arguments& arguments, const TileGrid::Box& tile, Elements sums) const {
    const Dims& strides = p_.weight.strides;
    const i64 lane_stride = strides[depthwise_ ? ConvProblem::kGroup : ConvProblem::kOut];
    const Elements corner =
        Elements{arguments.operands[kWeight], p_.weight.dtype} +
        (tile.origin[kGroups] * strides[ConvProblem::kGroup] + tile.origin[kOutputs] * strides[ConvProblem::kOut] +
         tile.origin[kInputs] * strides[ConvProblem::kIn]);
    const i64 outputs = tile.size[depthwise_ ? kGroups : kOutputs];
    for (i64 output = 0; output < outputs; output += panel_, sums = sums + panel_sums_) {
      for (i64 tap = 0; tap < p_.taps(); ++tap) {
        copy({sums + tap * panel_, p_.taps() * panel_, 1},
             {corner + (output * lane_stride + taps_.list[tap].weight), strides[ConvProblem::kIn], lane_stride},
             static_cast<int>(tile.size[kInputs]), static_cast<int>(lesser(outputs - output, panel_)));
      }
    }
  }

  ConvProblem p_;
  bool bias_;
  bool depthwise_;
  DType real_;
  ProductKernels kernels_;
  i64 panel_;
  PixelGrid pixels_;
  Patch patch_;
  Pixels patch_strides_ = patch_.strides();
  Taps taps_;
  int threads_;
  TileGrid tiles_{};
  i64 splits_ = 1;
  Pitches pitches_{};
  std::vector<Row> rows_;
  std::vector<TapLine> lines_;
  i64 patch_elements_ = 0;
  i64 panel_sums_ = 0;
  i64 tile_sums_ = 0;
  // Places in a thread's scratch.
  i64 patch_at_ = 0;
  i64 dy_at_ = 0;
  i64 offsets_at_ = 0;
  i64 line_sums_at_ = 0;
  i64 sums_at_ = 0;
  i64 thread_bytes_ = 0;
};

}  // namespace

Refusal check(const WeightGradientProblem& problem) {
  if (problem.conv.taps() > kMostTaps) return "it has more than 2^22 taps";
  return std::nullopt;
}

std::unique_ptr<Step> prepare(const WeightGradientProblem& problem, int threads) {
  return std::make_unique<WeightGradientStep>(problem, threads);
}

}  // namespace fusium::cpu

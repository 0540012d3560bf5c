// The gradients of a weight and of a bias, on the forward pass's kernels with the roles changed: the sum runs over the
// pixels of a box, dy takes the weights' place, and a row is a tap of an input channel.
//
// A depthwise problem has its channels across the lanes instead, and a patch of pointers as in its forward pass.
//
// AMX needs the steps of a sum side by side. There the patch is planes of bf16, and the sum runs over all of a plane's
// pixels, in pairs; dy is zero for those between the lines of the box.
#include <algorithm>
#include <cstring>
#include <optional>
#include <tuple>
#include <utility>

#include "core/parallel.hpp"
#include "cpu/amx.hpp"
#include "cpu/conv_lines.hpp"
#include "cpu/instruction_sets.hpp"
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

/// Whether a depthwise problem is read where it lies.
bool reads_in_place(const WeightGradientProblem& problem, int lanes) {
  const ConvProblem& p = problem.conv;
  // Such pixels crowd into a few sets of L1, which a line would leave before its next vector is read.
  const bool crowded = lanes < 16 && p.y.strides[kWidth] % 256 == 0;
  return (problem.bias ? p.dtype() == DType::f32 : points_into_x(p)) && p.y.strides[kChannel] == 1 && !crowded &&
         p.y.bytes() <= std::numeric_limits<int>::max();
}

/// A task sums one tile over one of `splits` runs of boxes. Its sums are (panel, input channel, tap, lane). A panel is
/// of output channels or, if the problem is depthwise, one vector of groups.
class WeightGradientStep final : public Step {
 public:
  WeightGradientStep(const WeightGradientProblem& problem, int threads)
      : p_(problem.conv),
        bias_(problem.bias),
        depthwise_(is_depthwise(p_)),
        real_(sum_type(p_.dtype())),
        kernels_(product_kernels(p_.dtype(), instruction_set().amx && !depthwise_ && p_.taps() <= kMostRows)),
        panel_(depthwise_ ? kernels_.lanes : kernels_.panel),
        in_place_(depthwise_ && reads_in_place(problem, kernels_.lanes)),
        staged_(depthwise_ && p_.y.strides[kChannel] == 1 && p_.taps() <= 9 ? 32 : panel_),
        pixels_(pixel_grid(p_, box_pixels(threads), 64)),
        patch_(p_, pixels_.box),
        taps_(patch_.taps(p_.weight)),
        threads_(p_.y.elements() * p_.taps() < kWorthThreads / p_.in_channels() ? 1 : threads) {
    choose_tiles();
    const i64 inputs = tiles_.box[kInputs];
    const bool amx = kernels_.amx();
    pitches_ = depthwise_                            ? Pitches{.pixel = staggered(staged_), .channel = 1}
               : p_.x.strides[kChannel] == 1 && !amx ? Pitches{.pixel = staggered(inputs), .channel = 1}
                                                     : Pitches{.pixel = 1, .channel = staggered(patch_.pixels())};
    // In place, the patch is one pixel: the padding's zeros, or a bias's ones.
    patch_elements_ =
        in_place_
            ? tiles_.box[kGroups]
            : greater(patch_.pixels() * pitches_.pixel,
                      (amx ? std::min({inputs, i64{p_.in_channels()}, kStagedPlanes}) : inputs) * pitches_.channel);
    const i64 plane = plane_for_each_tap() ? patch_.span(pixels_.box) : patch_.pixels();
    plane_words_ = amx ? staggered(ceil_div(plane, 2) + kAmxSide) : 0;
    panel_sums_ = inputs * p_.taps() * panel_;
    tile_sums_ = ceil_div(tiles_.box[lane_dimension()], panel_) * panel_sums_;
    list_rows();

    ScratchLayout layout;
    patch_at_ = layout.reserve(patch_elements_, size_of(real_));
    const i64 dy_pixels = in_place_ ? 0 : amx ? 2 * plane_words_ : pixels_.box_volume();
    dy_at_ = layout.reserve(dy_pixels * staggered(staged_), size_of(real_));
    planes_at_ = layout.reserve(
        (plane_for_each_tap() ? round_up(p_.in_channels() * p_.taps(), kAmxSide) : inputs) * plane_words_,
        sizeof(float));
    dy_pairs_at_ = layout.reserve(plane_words_ * panel_, sizeof(float));
    offsets_at_ = layout.reserve(pixels_.box_volume(), sizeof(int));
    pointers_at_ = layout.reserve(depthwise_ ? patch_.pixels() : 0, sizeof(void*));
    lines_at_ = layout.reserve(depthwise_ ? pixels_.box_volume() / pixels_.box[kWidth] : 0, sizeof(Row));
    sums_at_ = layout.reserve(splits_ == 1 ? tile_sums_ : 0, size_of(real_));
    thread_bytes_ = layout.bytes();
  }

  [[nodiscard]] double cycles() const { return cycles_; }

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
      if (depthwise_ && (bias_ || !in_place_)) point_into_patch(scratch);
      const AmxScope scope(kernels_.amx());
      const auto add_box = depthwise_ ? &WeightGradientStep::add_depthwise_box : &WeightGradientStep::add_dense_box;
      for (i64 box = pixels_.count() * split / splits_; box < pixels_.count() * (split + 1) / splits_; ++box)
        (this->*add_box)(arguments, tile, pixels_.at(box), scratch, sums);
      if (splits_ == 1) write(arguments, tile, sums);
    });
    if (splits_ == 1) return;
    // Few tiles would leave threads idle, so the splits are added up for a few rows of a panel at a time.
    const Grid<3> pieces{.shape = {tiles_.count(), tiles_.box[lane_dimension()], tiles_.box[kInputs]},
                         .box = {1, panel_, p_.taps() == 1 ? 64 : 16}};
    parallel_for(pieces.count(), threads_, [&](i64 task, int) {
      const auto [index, output, input] = pieces.at(task).origin;
      TileGrid::Box piece = tiles_.at(index);
      for (const auto& [d, first, most] :
           {std::tuple(lane_dimension(), output, panel_), std::tuple(kInputs, input, pieces.box[2])}) {
        piece.origin[d] += first;
        piece.size[d] = lesser(piece.size[d] - first, most);
        if (piece.size[d] <= 0) return;
      }
      const i64 start = output / panel_ * panel_sums_ + input * p_.taps() * panel_;
      for (i64 split = 1; split < splits_; ++split)
        add(part(index, 0) + start, part(index, split) + start, piece.size[kInputs] * p_.taps() * panel_);
      write(arguments, piece, part(index, 0) + start);
    });
  }

 private:
  static constexpr std::size_t kPanelBytes = 16 << 10;
  static constexpr std::size_t kMostLines = 3 * kPanelBytes / 16;  ///< A vector has at least 16 bytes.
  static constexpr i64 kWorthThreads = 200'000;                    ///< Multiply-adds.

  static constexpr i64 kMostRows = 384;  ///< In a tile, unless one filter has more.
  /// For AMX: the planes that are in f32 at once, on their way to bf16.
  static constexpr i64 kStagedPlanes = 32;

  /// The pixels that hide the loading and storing of a register tile's sums.
  static constexpr i64 kLongSum = 256;

  /// A panel of dy stays in L1, except that a large depthwise filter spreads the cost of its halo over a larger box,
  /// and that sums are long where that leaves boxes enough for the threads.
  [[nodiscard]] i64 box_pixels(int threads) const {
    const auto fitting = static_cast<i64>(kPanelBytes / (panel_ * size_of(real_)));
    const i64 factor = kernels_.amx() ? 4 : depthwise_ && p_.taps() > 9 ? 3 : 1;
    const i64 share = p_.y.elements() / p_.y.shape[kChannel] / (2 * threads);
    return lesser(greater(factor * fitting, lesser(share, kLongSum)), kMostTaps / p_.taps());
  }

  [[nodiscard]] TileDimension lane_dimension() const { return depthwise_ ? kGroups : kOutputs; }

  /// Large tiles hide the copying of both operands, and many spare the threads from adding up each other's sums.
  void choose_tiles() {
    constexpr i64 kMostBoxes = 1024;  // In one running sum, which keeps its rounding under f32's 3e-6.
    const i64 boxes = pixels_.count();
    // With channels first, a vector of groups has nothing to share with the next.
    const i64 widest = depthwise_ ? (p_.y.strides[kChannel] == 1 ? 256 : panel_) : kernels_.amx() ? 512 : 128;
    for (const i64 rows : {kMostRows, kMostRows / 2, kMostRows / 4}) {
      for (i64 columns = widest; columns >= panel_; columns /= 2) {
        TileGrid tiles{.shape = {p_.groups(), p_.out_channels(), p_.in_channels()},
                       .box = {1, 1, even_piece(p_.in_channels(), rows / p_.taps(), kernels_.unit)}};
        tiles.box[lane_dimension()] = even_piece(tiles.shape[lane_dimension()], columns, panel_);
        for (const i64 rounds : {0, 1, 2, 3, 4}) {
          const i64 splits = std::clamp(rounds * threads_ / tiles.count(), ceil_div(boxes, kMostBoxes), boxes);
          if (const double cycles = cycles_of(tiles, splits); cycles < cycles_) {
            cycles_ = cycles;
            tiles_ = tiles;
            splits_ = splits;
          }
        }
      }
    }
  }

  [[nodiscard]] double cycles_of(const TileGrid& tiles, i64 splits) const {
    const double vectors = ceil_div(tiles.box[lane_dimension()], kernels_.lanes);
    const double inputs = lesser<i64>(tiles.box[kInputs], p_.in_channels());
    const double sums = vectors * inputs * p_.taps();
    const double input_vectors = depthwise_ ? vectors : inputs / kernels_.lanes;
    const double step = kernels_.amx() ? cost::kAmxStep / (2 * kAmxSide) : cost::kMultiplyAdd;
    const double calls = depthwise_ || kernels_.amx() ? 0 : sums * kernels_.lanes / (kernels_.tile_rows * panel_);
    const double box = pixels_.box_volume() * (sums * step + vectors * cost::kTranspose) + calls * cost::kCall +
                       patch_.volume() * input_vectors * cost::kTranspose + cost::kTask;
    // The sums of a split go to another core.
    const double task = ceil_div(pixels_.count(), splits) * box + sums * cost::kTranspose * (splits > 1 ? 5 : 2);
    return rounds_of(tiles.count() * splits, threads_) * task;
  }

  void list_rows() {
    if (depthwise_) {
      tap_pixels_ = tap_offsets(taps_, 1, {.pixel = 1, .channel = 0});
      return;
    }
    for (i64 input = 0; input < tiles_.box[kInputs] && !kernels_.amx(); ++input) {
      for (const Tap& tap : taps_.list) {
        rows_.push_back({.x = static_cast<int>(tap.pixel * pitches_.pixel + input * pitches_.channel),
                         .sum = static_cast<int>(std::ssize(rows_) * panel_)});
      }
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

  /// Few input channels would not fill the squares of AMX, so then each of their taps gets a shifted plane.
  [[nodiscard]] bool plane_for_each_tap() const { return p_.in_channels() <= kAmxSide / 2; }

  /// Converts the patch of a tile's inputs to planes of bf16.
  void stage_planes(const Arguments& arguments, const PixelBox& box, i64 first, i64 channels, Elements patch,
                    Elements planes) const {
    const i64 pitch = 2 * plane_words_;
    if (plane_for_each_tap()) {
      stage_x(arguments, box, first, channels, patch);
      for (i64 tap = 0; tap < p_.taps(); ++tap) {
        copy({patch + taps_.list[tap].pixel, pitches_.channel, 1}, {planes + tap * pitch, p_.taps() * pitch, 1},
             static_cast<int>(channels), static_cast<int>(patch_.span(box.size)));
      }
      return;
    }
    for (i64 channel = 0; channel < channels; channel += kStagedPlanes) {
      const i64 count = lesser(channels - channel, kStagedPlanes);
      stage_x(arguments, box, first + channel, count, patch);
      copy({patch, pitches_.channel, 1}, {planes + channel * pitch, pitch, 1}, static_cast<int>(count),
           static_cast<int>(patch_.pixels()));
    }
  }

  /// Where a line of a box begins.
  struct LineStart {
    i64 dy;
    i64 pixel;  ///< In the patch.
  };

  std::span<const LineStart> list_lines(const PixelBox& box, LineStart* starts) const {
    const Pixels strides = pixel_strides(p_.y);
    LineStart* end = starts;
    for_each_index({box.size[0], box.size[1], box.size[2], 1}, [&](const Pixels& at) {
      *end++ = {.dy = dot(box.origin, strides) + dot(at, strides), .pixel = dot(at, patch_strides_)};
    });
    return {starts, end};
  }

  /// Copies `channels` channels of dy from `first` on, to pixels that are `pitch` apart.
  void stage_dy(const Arguments& arguments, std::span<const LineStart> starts, i64 length, i64 first, i64 channels,
                Elements target, i64 pitch) const {
    const Elements source = Elements{arguments.operands[kY], p_.dtype()} + first * p_.y.strides[kChannel];
    for (i64 line = 0; line < std::ssize(starts); ++line) {
      copy({source + starts[line].dy, p_.y.strides[kWidth], p_.y.strides[kChannel]},
           {target + (kernels_.amx() ? starts[line].pixel : line * length) * pitch, pitch, 1}, static_cast<int>(length),
           static_cast<int>(channels));
    }
  }

  /// These pointers serve every box.
  void point_into_patch(std::byte* scratch) const {
    auto* const pointers = reinterpret_cast<const std::byte**>(scratch + pointers_at_);
    const i64 step = bias_ ? 0 : pitches_.pixel * static_cast<i64>(size_of(real_));
    for (i64 i = 0, count = patch_.pixels(); i < count; ++i) pointers[i] = scratch + patch_at_ + i * step;
  }

  void add_depthwise_box(const Arguments& arguments, const TileGrid::Box& tile, const PixelBox& box, std::byte* scratch,
                         Elements sums) const {
    const Elements patch{scratch + patch_at_, real_};
    const Pixels strides = in_place_ ? pixel_strides(p_.y) : dense_strides(box.size, pitches_.pixel);
    auto* const lines = reinterpret_cast<Row*>(scratch + lines_at_);
    Patch::Outputs outputs = patch_.outputs(box, taps_.phases[0]);
    const i64 length = std::exchange(outputs.count[kWidth], 1);
    const int line_count = patch_.list_rows(outputs, 1, strides, lines);
    const auto multiply = [&](Elements dy, i64 channel, i64 channels) {
      kernels_.indirect_gradient[run_along(p_, 2) / 2]({.x = {scratch + pointers_at_, real_},
                                                        .rows = lines,
                                                        .row_count = line_count,
                                                        .offsets = tap_pixels_.data(),
                                                        .steps = p_.taps(),
                                                        .weights = sums + channel / panel_ * panel_sums_,
                                                        .sums = dy},
                                                       {.count = static_cast<int>(length),
                                                        .x_step = 1,
                                                        .sum_step = strides[kWidth],
                                                        .run_step = 1,
                                                        .channels = static_cast<int>(channels),
                                                        .weight_step = panel_sums_});
    };
    const i64 first = tile.origin[kGroups];
    if (in_place_) {
      if (!bias_)
        patch_.point(box, reinterpret_cast<const float*>(arguments.operands[kX]) + first, {}, pixel_strides(p_.x),
                     patch.as<float>(), reinterpret_cast<const float**>(scratch + pointers_at_));
      return multiply(Elements{arguments.operands[kY], real_} + (dot(box.origin, strides) + first), 0,
                      tile.size[kGroups]);
    }
    const Elements dy{scratch + dy_at_, real_};
    std::array<LineStart, kMostLines> room;
    const std::span<const LineStart> starts = list_lines(box, room.data());
    if (!bias_) patch_.clear(box, patch, patch_elements_);
    for (i64 channel = 0; channel < tile.size[kGroups]; channel += staged_) {
      const i64 channels = lesser(tile.size[kGroups] - channel, staged_);
      stage_dy(arguments, starts, length, first + channel, channels, dy, pitches_.pixel);
      stage_x(arguments, box, first + channel, channels, patch);
      multiply(dy, channel, channels);
    }
  }

  void add_dense_box(const Arguments& arguments, const TileGrid::Box& tile, const PixelBox& box, std::byte* scratch,
                     Elements sums) const {
    const Elements patch{scratch + patch_at_, real_};
    const Elements dy{scratch + dy_at_, real_};
    const bool amx = kernels_.amx();
    const i64 length = box.size[kWidth];
    std::array<LineStart, kMostLines> room;
    const std::span<const LineStart> starts = list_lines(box, room.data());
    int* const offsets = reinterpret_cast<int*>(scratch + offsets_at_);
    for (i64 line = 0; line < std::ssize(starts); ++line) {
      for (i64 i = 0; i < length; ++i)
        offsets[line * length + i] = static_cast<int>((starts[line].pixel + i) * pitches_.pixel);
    }

    patch_.clear(box, patch, patch_elements_);
    const i64 first_input = tile.origin[kGroups] * p_.in_channels() + tile.origin[kInputs];
    const i64 words = round_up(ceil_div(patch_.span(box.size), 2), kAmxSide);
    if (amx) {
      stage_planes(arguments, box, first_input, tile.size[kInputs], patch, {scratch + planes_at_, DType::bf16});
      std::memset(dy.data, 0, 2 * words * panel_ * sizeof(float));
    } else {
      stage_x(arguments, box, first_input, tile.size[kInputs], patch);
    }
    const i64 first_output = tile.origin[kGroups] * p_.out_channels() + tile.origin[kOutputs];
    for (i64 output = 0; output < tile.size[kOutputs]; output += panel_, sums = sums + panel_sums_) {
      const i64 count = lesser(tile.size[kOutputs] - output, panel_);
      const i64 width = amx ? panel_ : round_up(count, kernels_.lanes);
      stage_dy(arguments, starts, length, first_output + output, count, dy, width);
      if (amx) {
        add_on_amx(scratch, tile.size[kInputs], words, count, sums);
        continue;
      }
      kernels_.multiply({.x = patch,
                         .rows = rows_.data(),
                         .row_count = static_cast<int>(tile.size[kInputs] * p_.taps()),
                         .offsets = offsets,
                         .steps = static_cast<int>(box.volume()),
                         .weights = dy,
                         .sums = sums},
                        static_cast<int>(width / kernels_.lanes), true, nullptr);
    }
  }

  void add_on_amx(std::byte* scratch, i64 inputs, i64 words, i64 outputs, Elements sums) const {
    const Elements pairs{scratch + dy_pairs_at_, real_};
    copy_pairs({{scratch + dy_at_, real_}, 2 * panel_, 1}, panel_, {pairs, panel_, 1}, static_cast<int>(words),
               static_cast<int>(panel_));
    const i64 shifts = plane_for_each_tap() ? 1 : p_.taps();
    for (i64 tap = 0; tap < shifts; ++tap) {
      amx_multiply({.left = (Elements{scratch + planes_at_, DType::bf16} + taps_.list[tap].pixel).data,
                    .left_pitch = plane_words_,
                    .right = pairs.as<float>(),
                    .right_pitch = panel_,
                    .sums = sums.as<float>() + tap * panel_,
                    .sum_pitch = shifts * panel_,
                    .rows = static_cast<int>(inputs * p_.taps() / shifts),
                    .steps = static_cast<int>(words),
                    .columns = static_cast<int>(outputs),
                    .add = true});
    }
  }

  void write(const Arguments& arguments, const TileGrid::Box& tile, Elements sums) const {
    const Dims& strides = p_.weight.strides;
    const i64 lane_stride = strides[depthwise_ ? ConvProblem::kGroup : ConvProblem::kOut];
    const Elements corner =
        Elements{arguments.operands[kWeight], p_.weight.dtype} +
        (tile.origin[kGroups] * strides[ConvProblem::kGroup] + tile.origin[kOutputs] * strides[ConvProblem::kOut] +
         tile.origin[kInputs] * strides[ConvProblem::kIn]);
    const i64 outputs = tile.size[lane_dimension()];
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
  bool in_place_;
  i64 staged_;  ///< The channels of dy that are copied at once. Where they are last, a vector would be a scrap.
  PixelGrid pixels_;
  Patch patch_;
  Pixels patch_strides_ = patch_.strides();
  Taps taps_;
  int threads_;
  TileGrid tiles_{};
  i64 splits_ = 1;
  double cycles_ = Blocking().cycles;
  Pitches pitches_{};
  std::vector<Row> rows_;
  std::vector<int> tap_pixels_;  ///< In place of rows_, if the problem is depthwise.
  i64 patch_elements_ = 0;
  i64 plane_words_ = 0;
  i64 panel_sums_ = 0;
  i64 tile_sums_ = 0;
  // Places in a thread's scratch.
  i64 patch_at_ = 0;
  i64 dy_at_ = 0;
  i64 planes_at_ = 0;
  i64 dy_pairs_at_ = 0;
  i64 offsets_at_ = 0;
  i64 pointers_at_ = 0;
  i64 lines_at_ = 0;
  i64 sums_at_ = 0;
  i64 thread_bytes_ = 0;
};

/// Where the pixels are one axis and there is one tap, the gradient is a linear layer too: of dy transposed, with x
/// transposed as its weight. That needs no transposition of the result, but cannot split the sum among threads.
std::optional<ConvProblem> as_linear(const WeightGradientProblem& problem) {
  constexpr i64 kMostPixels = 1 << 16;
  const ConvProblem& p = problem.conv;
  const i64 pixels = p.y.shape[kWidth];
  if (problem.bias || !p.pointwise() || p.groups() > 1 || pixels > kMostPixels ||
      p.y.elements() != pixels * p.out_channels())
    return std::nullopt;
  const i64 rows = p.out_channels();
  const i64 columns = p.in_channels();
  const Dims& dw = p.weight.strides;
  ConvProblem linear{.x = p.y, .y = p.weight, .weight = p.x};
  linear.x.shape = {1, 1, 1, rows, pixels};
  linear.x.strides = {0, 0, 0, p.y.strides[kChannel], p.y.strides[kWidth]};
  linear.y.shape = {1, 1, 1, rows, columns};
  linear.y.strides = {0, 0, 0, dw[ConvProblem::kOut], dw[ConvProblem::kIn]};
  linear.weight.shape = {1, columns, 1, 1, 1, pixels};
  linear.weight.strides = {0, p.x.strides[kChannel], 0, 0, 0, p.x.strides[kWidth]};
  linear.axes[2].in = linear.axes[2].out = p.out_channels();
  return linear;
}

class LinearGradientStep final : public Step {
 public:
  explicit LinearGradientStep(std::unique_ptr<Step> linear) : linear_(std::move(linear)) {}

  [[nodiscard]] std::size_t workspace_size() const override { return linear_->workspace_size(); }

  void run(const Arguments& arguments) const override {
    const std::array operands{arguments.operands[kY], arguments.operands[kWeight], arguments.operands[kX]};
    linear_->run({.operands = operands, .workspace = arguments.workspace});
  }

 private:
  std::unique_ptr<Step> linear_;
};

}  // namespace

Refusal check(const WeightGradientProblem& problem) {
  if (problem.conv.taps() > kMostTaps) return "it has more than 2^22 taps";
  return std::nullopt;
}

std::unique_ptr<Step> prepare(const WeightGradientProblem& problem, int threads) {
  auto step = std::make_unique<WeightGradientStep>(problem, threads);
  if (const std::optional<ConvProblem> linear = as_linear(problem)) {
    if (choose_method(*linear, threads).blocking.cycles < step->cycles() * (threads > 2 ? 1 : 1.1))
      return std::make_unique<LinearGradientStep>(prepare(*linear, threads));
  }
  return step;
}

}  // namespace fusium::cpu

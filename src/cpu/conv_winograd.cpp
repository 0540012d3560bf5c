// 3x3 convolution with a quarter of the multiplications, as 36 matrix products between transformed inputs and filters.
// Taps in depth join the input channels in those products' sums.
#include <cmath>
#include <utility>

#include "cpu/conv_method.hpp"
#include "cpu/panels.hpp"
#include "cpu/winograd_kernels.hpp"

namespace fusium::cpu {
namespace {

/// The output transform magnifies the sums' rounding errors, so those are kept shorter than in the direct method.
constexpr i64 kMostSteps = 128;
constexpr i64 kMostDepth = 4096;
constexpr int kMostDepthTaps = 7;
/// The channels that are staged at once, on their way to the transform.
constexpr i64 kChunk = 32;
constexpr double kL2Bytes = 400 << 10;
constexpr double kMostInputBytes = 2 << 20;
constexpr i64 kSumBytes = 128 << 10;

Pixels whole_tiles(Pixels box) {
  for (const int d : {2, 3}) box[d] = round_up(box[d], kWinogradTile);
  return box;
}

i64 tiles_in_plane(const Pixels& box) { return ceil_div(box[2], kWinogradTile) * ceil_div(box[3], kWinogradTile); }

/// Transformed filters are four times the weight. With few boxes, they had better never leave the cache.
bool packs_ahead(const ConvProblem& p, const Blocking& blocking) {
  return p.constant != nullptr || blocking.pixels.count() > 2;
}

class Winograd final : public ConvMethod {
 public:
  Winograd(const ConvProblem& p, const Blocking& blocking)
      : kernels_(product_kernels(p.dtype(), false)),
        transforms_(winograd_kernels()),
        patch_(p, whole_tiles(blocking.pixels.box)),
        packer_(p, patch_, false),
        direct_(make_unpacked_direct(p, blocking)),
        outputs_(p.out_channels()),
        depth_(packer_.depth() / 9),
        chunk_(round_up(blocking.chunk, kernels_.lanes)),
        channel_stride_(p.x.strides[ConvProblem::kChannel]),
        planes_(patch_.pixels() / patch_.strides()[1]),
        tile_pitch_(staggered(round_up(packer_.inputs(), kernels_.lanes))),
        plane_pitch_(tiles_in_plane(blocking.pixels.box) * tile_pitch_),
        point_pitch_(staggered(planes_ * plane_pitch_)) {
    const Pixels& box = blocking.pixels.box;
    const i64 tiles = box[0] * box[1] * tiles_in_plane(box);
    patch_at_ = scratch.reserve(patch_.pixels() * chunk_, sizeof(float));
    inputs_at_ = scratch.reserve(kWinogradPoints * point_pitch_, sizeof(float));
    products_at_ = scratch.reserve(kWinogradPoints * staggered(tiles * kernels_.panel), sizeof(float));
    sums_at_ = scratch.reserve(blocking.pixels.box_volume() * round_up(blocking.range, kernels_.lanes), sizeof(float));
    rows_at_ = scratch.reserve(tiles, sizeof(Row));
    direct_at_ = scratch.reserve(direct_->scratch.bytes(), 1);
    if (packs_ahead(p, blocking)) {
      packing = {.format = packer_.format("Winograd panels", kernels_.panel, kernels_.lanes),
                 .pieces = p.groups() * ceil_div(outputs_, kernels_.panel),
                 .elements = panel_start(p.groups(), 0)};
    } else {
      panel_at_ = scratch.reserve(kWinogradPoints * filter_pitch(kernels_.panel), sizeof(float));
    }
    for (i64 step = 0; step < depth_; ++step) {
      const i64 plane = packer_.taps().list[step % p.axes[0].taps * 9].pixel / patch_.strides()[1];
      offsets_.push_back(static_cast<int>(plane * plane_pitch_ + step / p.axes[0].taps));
    }
  }

  void pack(i64 piece, Elements weight, Elements packed) const override {
    const i64 panels = ceil_div(outputs_, kernels_.panel);
    const i64 group = piece / panels;
    const i64 output = piece % panels * kernels_.panel;
    pack_panel(weight, panel_at(group, output), packed.as<float>() + panel_start(group, output));
  }

  void compute(const ConvTask& task, Block& block) const override {
    if (!task.same_input) transform_inputs(task);
    const Pixels& size = task.box.size;
    const Pixels strides = dense_strides(size, round_up(task.channels, kernels_.lanes));
    set_sums(block, {task.scratch + sums_at_, DType::f32}, strides, 1);
    const i64 tiles = tiles_in_plane(size);
    for (i64 channel = 0; channel < task.channels; channel += kernels_.panel) {
      const PanelPacker::Panel panel = panel_at(task.group, task.channel + channel);
      Points products = multiply(task, panel, panel_start(task.group, task.channel + channel));
      for (i64 plane = 0; plane < size[0] * size[1]; ++plane, products.data += tiles * panel.width) {
        const Image target{floats(task, sums_at_) + plane * strides[1] + channel, strides[2], strides[3]};
        if (!transforms_.outputs(products, static_cast<int>(size[2]), static_cast<int>(size[3]),
                                 static_cast<int>(panel.width), target)) {
          return compute_directly(task, block);
        }
      }
    }
  }

 private:
  static float* floats(const ConvTask& task, i64 offset) { return reinterpret_cast<float*>(task.scratch + offset); }
  static Elements elements(float* data) { return {reinterpret_cast<std::byte*>(data), DType::f32}; }

  [[nodiscard]] PanelPacker::Panel panel_at(i64 group, i64 output) const {
    const i64 count = lesser(outputs_ - output, kernels_.panel);
    return {.first_output = group * outputs_ + output, .outputs = count, .width = round_up(count, kernels_.lanes)};
  }

  /// An odd number of rows, so that the points of a filter fall into different sets of L1.
  [[nodiscard]] i64 filter_pitch(i64 width) const { return (depth_ | 1) * width; }

  [[nodiscard]] i64 panel_start(i64 group, i64 output) const {
    return kWinogradPoints * filter_pitch(group * round_up(outputs_, kernels_.lanes) + output);
  }

  void pack_panel(Elements weight, const PanelPacker::Panel& panel, float* target) const {
    alignas(64) std::array<float, kMostDepthTaps * 9 * 64> filters;
    const Phase& phase = packer_.taps().phases[0];
    const i64 most = std::ssize(filters) / (phase.count * panel.width);
    const int per_input = phase.count / 9;
    for (i64 input = 0; input < packer_.inputs(); input += most) {
      const i64 inputs = lesser(most, packer_.inputs() - input);
      packer_.pack(weight, panel, phase, input, inputs, elements(filters.data()));
      transforms_.filters(filters.data(), static_cast<int>(inputs * per_input), static_cast<int>(panel.width),
                          {target + input * per_input * panel.width, filter_pitch(panel.width), panel.width});
    }
  }

  void transform_inputs(const ConvTask& task) const {
    float* const patch = floats(task, patch_at_);
    const Pixels strides = patch_.strides();
    if (!task.same_box) patch_.clear(task.box, elements(patch), patch_.pixels() * chunk_);
    for (i64 input = 0; input < packer_.inputs(); input += chunk_) {
      const i64 inputs = lesser(chunk_, packer_.inputs() - input);
      patch_.stage(task.box, task.x + (task.group * packer_.inputs() + input) * channel_stride_, inputs, false,
                   elements(patch), {chunk_, 1});
      for (i64 plane = 0; plane < planes_; ++plane) {
        transforms_.inputs({patch + plane * strides[1] * chunk_, strides[2] * chunk_, chunk_},
                           static_cast<int>(task.box.size[2]), static_cast<int>(task.box.size[3]),
                           static_cast<int>(inputs),
                           {floats(task, inputs_at_) + plane * plane_pitch_ + input, point_pitch_, tile_pitch_});
      }
    }
  }

  [[nodiscard]] Points multiply(const ConvTask& task, const PanelPacker::Panel& panel, i64 start) const {
    const bool packed = task.packed.data != nullptr;
    float* const filters = packed ? task.packed.as<float>() + start : floats(task, panel_at_);
    if (!packed) pack_panel(task.weight, panel, filters);

    const Pixels& size = task.box.size;
    const i64 tiles = tiles_in_plane(size);
    auto* const rows = reinterpret_cast<Row*>(task.scratch + rows_at_);
    int count = 0;
    for (i64 plane = 0; plane < size[0] * size[1]; ++plane) {
      const i64 first = (plane / size[1] * patch_.axis(1).length + plane % size[1]) * plane_pitch_;
      for (i64 tile = 0; tile < tiles; ++tile, ++count) {
        rows[count] = {.x = static_cast<int>(first + tile * tile_pitch_), .sum = static_cast<int>(count * panel.width)};
      }
    }

    const Points products{floats(task, products_at_), staggered(count * panel.width), panel.width};
    const i64 most = even_piece(depth_, kMostSteps);
    for (int point = 0; point < kWinogradPoints; ++point) {
      for (i64 step = 0; step < depth_; step += most) {
        const i64 steps = lesser(most, depth_ - step);
        const Elements weights = elements(filters + point * filter_pitch(panel.width) + step * panel.width);
        kernels_.multiply({.x = elements(floats(task, inputs_at_) + point * point_pitch_),
                           .rows = rows,
                           .row_count = count,
                           .offsets = &offsets_[step],
                           .steps = static_cast<int>(steps),
                           .weights = weights,
                           .sums = elements(products.data + point * products.point_pitch)},
                          static_cast<int>(panel.width) / kernels_.lanes, step > 0,
                          (weights + steps * panel.width).data);
      }
    }
    return products;
  }

  /// The transforms spread a NaN or an Inf over its whole tile, and can overflow where the result does not.
  void compute_directly(ConvTask task, Block& block) const {
    task.same_box = task.same_input = false;
    task.packed.data = nullptr;
    task.scratch += direct_at_;
    direct_->compute(task, block);
  }

  ProductKernels kernels_;
  WinogradKernels transforms_;
  Patch patch_;
  PanelPacker packer_;
  std::unique_ptr<ConvMethod> direct_;
  i64 outputs_;
  i64 depth_;  ///< The steps in each point's sums.
  i64 chunk_;
  i64 channel_stride_;
  i64 planes_;  ///< In the patch, over batch and depth.
  i64 tile_pitch_;
  i64 plane_pitch_;
  i64 point_pitch_;
  std::vector<int> offsets_;
  i64 patch_at_ = 0;
  i64 inputs_at_ = 0;
  i64 products_at_ = 0;
  i64 sums_at_ = 0;
  i64 rows_at_ = 0;
  i64 direct_at_ = 0;
  i64 panel_at_ = 0;
};

Blocking plan(const ConvProblem& p, int threads) {
  const auto fits = [](const ConvAxis& axis) { return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1; };
  const double depth = static_cast<double>(p.in_channels()) * p.axes[0].taps;
  Blocking best;
  if (p.dtype() == DType::f64 || p.transposed || !fits(p.axes[1]) || !fits(p.axes[2]) ||
      p.axes[0].taps > kMostDepthTaps || depth > kMostDepth) {
    return best;
  }
  const ProductKernels kernels = product_kernels(p.dtype(), false);
  constexpr double kTransform = 100;  // Of one tile's vector.
  const double input_vectors = ceil_div(p.in_channels(), kernels.lanes);
  for (const int wanted : {96, 64, 48, 32, 24, 16, 12, 6}) {
    for (const int deep : {1, 4}) {
      if (deep > 1 && (p.axes[0].taps == 1 || wanted < 4 * deep)) continue;
      Blocking b{.pixels = pixel_grid(p, wanted * 16, 64, {1, deep, kWinogradTile, kWinogradTile}),
                 .groups = p.groups(),
                 .channels = p.out_channels(),
                 .chunk = lesser(kChunk, p.in_channels())};
      const Pixels& box = b.pixels.box;
      const Patch patch(p, whole_tiles(box));
      const double tiles = static_cast<double>(box[0] * box[1] * tiles_in_plane(box));
      const double input_tiles = patch.volume() / patch.strides()[1] * tiles_in_plane(box);
      const double input_bytes = input_tiles * kWinogradPoints * p.in_channels() * sizeof(float);
      if (input_bytes > kMostInputBytes) continue;
      const i64 share = ceil_div(b.channels, ceil_div<i64>(threads, b.pixels.count() * b.groups));
      b.range =
          lesser(even_piece(b.channels, lesser<i64>(share, kSumBytes / (b.pixels.box_volume() * 4)), kernels.panel),
                 b.channels);

      const double vectors = ceil_div(b.range, kernels.lanes);
      const double calls = std::ceil(tiles / kernels.tile_rows) * ceil_div(b.range, kernels.panel) * kWinogradPoints;
      const double products =
          depth * greater(tiles * vectors * kWinogradPoints * cost::kMultiplyAdd, calls * cost::kLatency) +
          calls * std::ceil(depth / kMostSteps) * cost::kCall;
      const double bytes = depth * vectors * kWinogradPoints * kernels.lanes * sizeof(float);
      const double packing = depth * vectors * (kTransform + 9 * 2 * cost::kTranspose);
      const double multiplying =
          packs_ahead(p, b) ? cost::streaming(products, bytes, bytes * b.ranges() * b.groups) : products + packing;
      const double inputs = input_vectors *
                            (input_tiles * kTransform + patch.volume() * cost::stage(p, kernels.lanes)) /
                            lesser<double>(b.ranges(), b.rounds(threads));
      const double outputs = vectors * (tiles * kTransform + b.pixels.box_volume() * cost::kCopy);
      b.cycles =
          b.rounds(threads) * (greater(products + filters, depth * vectors * filter_bytes * cost::kMemoryByte / 2) +
                               inputs + outputs + cost::kTask);
      if (p.constant == nullptr && packs_ahead(p, b)) {
        b.cycles += depth * vectors * b.ranges() * b.groups * (kTransform + filter_bytes * cost::kMemoryByte) / threads;
      }
      if (b.cycles < best.cycles) best = b;
    }
  }
  return best;
}

}  // namespace

const ConvAlgorithm kWinograd{.plan = plan, .make = make_method<Winograd>};

}  // namespace fusium::cpu

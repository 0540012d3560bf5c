// Convolution with fewer multiplications, as a matrix product for each point between transformed inputs and filters.
// Square tiles save three quarters of a 3x3 filter's. Tiles along the width alone save up to 9 in 16 of any filter's,
// whatever its stride and dilation: its taps go in pieces of four, each a tile further on than the one before.
//
// A patch is a stack of images that are transformed one by one: planes, or for tiles along the width rows. The taps
// that choose between images, and the pieces, join the input channels in the products' sums.
#include <algorithm>
#include <cmath>

#include "cpu/conv_method.hpp"
#include "cpu/panels.hpp"
#include "cpu/winograd_kernels.hpp"

namespace fusium::cpu {
namespace {

/// The output transform magnifies the sums' rounding errors, so those are kept shorter than in the direct method.
constexpr i64 kMostSteps = 128;
constexpr i64 kMostDepth = 4096;
constexpr int kMostTaps = 128;
constexpr int kWidestPanel = 64;
/// The channels that are staged at once, on their way to the transform.
constexpr i64 kChunk = 32;
constexpr double kMostInputBytes = 2 << 20;
constexpr i64 kSumBytes = 128 << 10;

struct Tiling {
  Tiling(const ConvProblem& p, bool is_square) : square(is_square) {
    const PatchAxis across(p.axes[2], false, 1);
    spacing = p.axes[2].dilation * i64{across.period} / p.axes[2].stride;
    reach = (p.axes[2].taps - 1) / across.period;
    pieces = reach / kWinogradTile + 1;
  }

  [[nodiscard]] Pixels tile() const { return {1, 1, square ? kWinogradTile : 1, kWinogradTile * spacing}; }
  /// How many images the outputs of a box are along each axis.
  [[nodiscard]] Pixels images(const Pixels& box) const { return {box[0], box[1], square ? 1 : box[2], 1}; }
  [[nodiscard]] i64 image_height(const Pixels& box) const { return square ? box[2] : 1; }
  [[nodiscard]] i64 image_pixels(const Patch& patch) const { return patch.strides()[square ? 1 : 2]; }
  /// The width whose tiles the outputs of a box read.
  [[nodiscard]] i64 input_width(const Pixels& box) const { return box[3] + (pieces - 1) * tile()[3]; }
  [[nodiscard]] i64 tiles(const Pixels& box, i64 width) const {
    return ceil_div(image_height(box), kWinogradTile) * ceil_div(width, tile()[3]) * spacing;
  }
  [[nodiscard]] i64 output_tiles(const Pixels& box) const {
    return box[0] * box[1] * images(box)[2] * tiles(box, box[3]);
  }

  /// One that holds whole tiles, and whole pieces of the filter.
  [[nodiscard]] Patch patch(const ConvProblem& p, Pixels box) const {
    for (const int d : {2, 3}) box[d] = round_up(box[d], tile()[d]);
    if (!square) box[3] += (pieces * kWinogradTile - 1 - reach) * spacing;
    return {p, box};
  }

  bool square;
  i64 spacing;  ///< Between the taps that share a row of the patch.
  i64 reach;    ///< How many of them follow the first.
  i64 pieces;
};

/// Transformed filters are up to four times the weight. With few boxes they had better never leave the cache, and they
/// must not swell the workspace far beyond the operands.
bool packs_ahead(const ConvProblem& p, const Blocking& blocking) {
  return p.constant != nullptr ||
         (blocking.pixels.count() > 2 && p.weight.elements() <= p.x.elements() + p.y.elements());
}

/// How many of a strided patch's segments lie side by side in a vector, and so share their transforms: all, or one.
i64 segments_in_vector(const ConvProblem& p, const Patch& patch, int lanes) {
  return patch.segments() * p.in_channels() <= lanes ? patch.segments() : 1;
}

class Winograd final : public ConvMethod {
 public:
  Winograd(const ConvProblem& p, const Blocking& blocking, bool square)
      : kernels_(product_kernels(p.dtype(), false)),
        transforms_(winograd_kernels(square)),
        tiling_(p, square),
        patch_(tiling_.patch(p, blocking.pixels.box)),
        packer_(p, patch_),
        panels_{p.groups(), p.out_channels(), kernels_.lanes, kernels_.panel},
        direct_(make_unpacked_direct(p, blocking)),
        chunk_(round_up(blocking.chunk, kernels_.lanes)),
        channel_stride_(p.x.strides[ConvProblem::kChannel]),
        stacked_pixels_(patch_.pixels() / segments_in_vector(p, patch_, kernels_.lanes)),
        images_(stacked_pixels_ / tiling_.image_pixels(patch_)),
        tile_pitch_(staggered(round_up(packer_.inputs(), kernels_.lanes))),
        image_pitch_(tiling_.tiles(blocking.pixels.box, tiling_.input_width(blocking.pixels.box)) * tile_pitch_),
        point_pitch_(staggered(images_ * image_pitch_)) {
    cut_filter();
    const i64 tiles = tiling_.output_tiles(blocking.pixels.box);
    patch_at_ = scratch.reserve(stacked_pixels_ * chunk_, sizeof(float));
    inputs_at_ = scratch.reserve(transforms_.points * point_pitch_, sizeof(float));
    products_at_ = scratch.reserve(transforms_.points * staggered(tiles * kernels_.panel), sizeof(float));
    sums_at_ = scratch.reserve(blocking.pixels.box_volume() * round_up(blocking.range, kernels_.lanes), sizeof(float));
    starts_at_ = scratch.reserve(tiles, sizeof(Row));
    rows_at_ = scratch.reserve(tiles, sizeof(Row));
    direct_at_ = scratch.reserve(direct_->scratch.bytes(), 1);
    if (packs_ahead(p, blocking)) {
      const std::string name =
          square ? "Winograd squares" : "Winograd lines of period " + std::to_string(patch_.axis(3).period);
      packing = {.format = packer_.format(name, kernels_.panel, kernels_.lanes),
                 .pieces = panels_.count(),
                 .elements = panels_.total_width() * panel_rows()};
    } else {
      panel_at_ = scratch.reserve(panels_.at(0).width * panel_rows(), sizeof(float));
    }
  }

  void pack(i64 piece, Elements weight, Elements packed) const override {
    const Panel panel = panels_.at(piece);
    pack_panel(weight, panel, packed.as<float>() + panels_.start(panel) * panel_rows());
  }

  void compute(const ConvTask& task, Block& block) const override {
    if (!task.same_input) transform_inputs(task);
    const Pixels& size = task.box.size;
    const Pixels strides = dense_strides(size, round_up(task.channels, kernels_.lanes));
    set_sums(block, {task.scratch + sums_at_, DType::f32}, strides, 1);
    auto* const first = reinterpret_cast<Row*>(task.scratch + starts_at_);
    const std::span starts(
        first, patch_.list_rows({.first = {}, .count = tiling_.images(size), .pixel = 0}, 1, strides, first));
    const i64 tiles = tiling_.tiles(size, size[3]);
    for (i64 channel = 0; channel < task.channels; channel += kernels_.panel) {
      const Panel panel = panels_.at(task.group, task.channel + channel);
      Points products = multiply(task, panel, starts, tiles);
      for (const Row& start : starts) {
        const Image target{floats(task, sums_at_) + start.sum + channel,
                           strides[2],
                           strides[3],
                           tiling_.image_height(size),
                           size[3],
                           tiling_.spacing};
        if (!transforms_.outputs(products, panel.width, target)) return compute_directly(task, block);
        products.data += tiles * panel.width;
      }
    }
  }

 private:
  /// Some taps that are transformed together.
  struct Piece {
    i64 offset;               ///< Of its tile in the transformed inputs.
    std::array<int, 9> taps;  ///< Negative where the filter has ended.
  };

  static float* floats(const ConvTask& task, i64 offset) { return reinterpret_cast<float*>(task.scratch + offset); }
  static Elements elements(float* data) { return {reinterpret_cast<std::byte*>(data), DType::f32}; }

  /// An odd number, so that the points of a filter fall into different sets of L1.
  [[nodiscard]] i64 point_rows() const { return std::ssize(offsets_) | 1; }
  [[nodiscard]] i64 panel_rows() const { return transforms_.points * point_rows(); }

  /// The pieces' order follows from the taps and the period alone, so any plan can use the packed form.
  void cut_filter() {
    const i64 image_pixels = tiling_.image_pixels(patch_);
    const i64 row_pixels = patch_.strides()[2];
    for (int index = 0; const Tap& tap : packer_.taps().list) {
      const i64 pixel = tap.pixel % image_pixels;
      const i64 column = pixel % row_pixels / tiling_.spacing;
      const i64 slot = pixel / row_pixels * 3 + column % kWinogradTile;
      const i64 offset = tap.pixel / stacked_pixels_ * packer_.inputs() +
                         tap.pixel % stacked_pixels_ / image_pixels * image_pitch_ +
                         column / kWinogradTile * tiling_.spacing * tile_pitch_;
      auto piece = std::ranges::find(pieces_, offset, &Piece::offset);
      if (piece == pieces_.end()) {
        piece = pieces_.insert(piece, {.offset = offset, .taps = {}});
        piece->taps.fill(-1);
      }
      piece->taps[slot] = index++;
    }
    for (i64 input = 0; input < packer_.inputs(); ++input) {
      for (const Piece& piece : pieces_) offsets_.push_back(static_cast<int>(piece.offset + input));
    }
  }

  void pack_panel(Elements weight, const Panel& panel, float* target) const {
    static constexpr std::array<float, kWidestPanel> kZeros{};
    alignas(64) std::array<float, i64{kMostTaps} * kWidestPanel> filters;
    const Phase& phase = packer_.taps().phases[0];
    const i64 most = std::ssize(filters) / (phase.count * panel.width);
    for (i64 input = 0; input < packer_.inputs(); ++input) {
      if (input % most == 0) {
        packer_.pack(weight, panel, phase, input, lesser(most, packer_.inputs() - input), elements(filters.data()));
      }
      const float* const filter = &filters[input % most * phase.count * panel.width];
      for (const Piece& piece : pieces_) {
        std::array<const float*, 9> taps{};
        for (int i = 0; i < transforms_.taps; ++i)
          taps[i] = piece.taps[i] < 0 ? kZeros.data() : filter + piece.taps[i] * panel.width;
        transforms_.filter(taps.data(), panel.width, {target, point_rows() * panel.width, panel.width});
        target += panel.width;
      }
    }
  }

  void transform_inputs(const ConvTask& task) const {
    float* const patch = floats(task, patch_at_);
    patch_.clear(task.box, elements(patch), stacked_pixels_ * chunk_, task.last_box);
    for (i64 input = 0; input < packer_.inputs(); input += chunk_) {
      const i64 inputs = lesser(chunk_, packer_.inputs() - input);
      patch_.stage(task.box, task.x + (task.group * packer_.inputs() + input) * channel_stride_, inputs, false,
                   elements(patch), {chunk_, 1, stacked_pixels_ < patch_.pixels() ? inputs : 0});
      Image source{patch,
                   patch_.strides()[2] * chunk_,
                   chunk_,
                   tiling_.image_height(task.box.size),
                   tiling_.input_width(task.box.size),
                   tiling_.spacing};
      const i64 image_floats = tiling_.image_pixels(patch_) * chunk_;
      for (i64 image = 0; image < images_; ++image, source.data += image_floats) {
        transforms_.inputs(source, inputs,
                           {floats(task, inputs_at_) + image * image_pitch_ + input, point_pitch_, tile_pitch_});
      }
    }
  }

  /// For the images that begin at `starts`, which have `tiles` tiles each.
  [[nodiscard]] Points multiply(const ConvTask& task, const Panel& panel, std::span<const Row> starts,
                                i64 tiles) const {
    const bool packed = task.packed.data != nullptr;
    float* const filters =
        packed ? task.packed.as<float>() + panels_.start(panel) * panel_rows() : floats(task, panel_at_);
    if (!packed) pack_panel(task.weight, panel, filters);

    auto* const rows = reinterpret_cast<Row*>(task.scratch + rows_at_);
    int count = 0;
    for (const Row& start : starts) {
      const i64 first = start.x / tiling_.image_pixels(patch_) * image_pitch_;
      for (i64 tile = 0; tile < tiles; ++tile, ++count) {
        rows[count] = {.x = static_cast<int>(first + tile * tile_pitch_), .sum = static_cast<int>(count * panel.width)};
      }
    }

    const Points products{floats(task, products_at_), staggered(count * panel.width), panel.width};
    const i64 depth = std::ssize(offsets_);
    const i64 most = even_piece(depth, kMostSteps);
    for (int point = 0; point < transforms_.points; ++point) {
      for (i64 step = 0; step < depth; step += most) {
        const i64 steps = lesser(most, depth - step);
        const Elements weights = elements(filters + (point * point_rows() + step) * panel.width);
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
    task.last_box.reset();
    task.same_input = false;
    task.packed.data = nullptr;
    task.scratch += direct_at_;
    direct_->compute(task, block);
  }

  ProductKernels kernels_;
  WinogradKernels transforms_;
  Tiling tiling_;
  Patch patch_;
  PanelPacker packer_;
  PanelGrid panels_;
  std::unique_ptr<ConvMethod> direct_;
  i64 chunk_;
  i64 channel_stride_;
  i64 stacked_pixels_;
  i64 images_;
  i64 tile_pitch_;
  i64 image_pitch_;
  i64 point_pitch_;
  std::vector<Piece> pieces_;
  std::vector<int> offsets_;
  i64 patch_at_ = 0;
  i64 inputs_at_ = 0;
  i64 products_at_ = 0;
  i64 sums_at_ = 0;
  i64 starts_at_ = 0;
  i64 rows_at_ = 0;
  i64 direct_at_ = 0;
  i64 panel_at_ = 0;
};

/// Infinite if the transformed inputs would be too large.
double cycles_of(const ConvProblem& p, const Tiling& tiling, const Blocking& b, int threads) {
  const ProductKernels kernels = product_kernels(p.dtype(), false);
  const double points = winograd_kernels(tiling.square).points;
  const Pixels& box = b.pixels.box;
  const Patch patch = tiling.patch(p, box);
  const PatchAxis& across = patch.axis(3);
  const double pieces = tiling.square ? p.axes[0].taps : p.taps() / across.axis.taps * across.period * tiling.pieces;
  const double depth = pieces * p.in_channels();
  const double input_vectors = ceil_div(p.in_channels(), kernels.lanes);
  const double input_tiles = patch.volume() / segments_in_vector(p, patch, kernels.lanes) / tiling.image_pixels(patch) *
                             tiling.tiles(box, tiling.input_width(box));
  const double vector_bytes = kernels.lanes * sizeof(float);
  const double input_bytes = input_tiles * points * input_vectors * vector_bytes;
  if (input_bytes > kMostInputBytes || depth > kMostDepth || across.segments != across.period) return Blocking().cycles;

  const double transform = points * 4;  // Of one tile's vector.
  const double tiles = tiling.output_tiles(box);
  const double vectors = ceil_div(b.range, kernels.lanes);
  const double calls = std::ceil(tiles / kernels.tile_rows) * ceil_div(b.range, kernels.panel) * points;
  const double products = depth * greater(tiles * vectors * points * cost::kMultiplyAdd, calls * cost::kLatency) +
                          calls * std::ceil(depth / kMostSteps) * cost::kCall;
  const double bytes = depth * vectors * points * vector_bytes;
  const double packing = depth * vectors * (transform + p.taps() / pieces * 2 * cost::kTranspose);
  const double multiplying =
      packs_ahead(p, b) ? cost::streaming(products, bytes, bytes * b.ranges() * b.groups, threads) : products + packing;
  // Fewer channels than lanes are staged one by one.
  const double staging =
      p.in_channels() < kernels.lanes ? cost::gather(0, p.in_channels()) : cost::stage(p, kernels.lanes);
  const double inputs = input_vectors * (input_tiles * transform + patch.volume() * staging) /
                        lesser<double>(b.ranges(), b.rounds(threads));
  const double outputs = vectors * tiles * transform + cost::finish(p, b, kernels.lanes);
  // The more transformed inputs there are, the further from the core they lie.
  const double slowdown = 1.05 + 0.1 * input_bytes / kMostInputBytes;
  const double repacking = p.constant == nullptr && packs_ahead(p, b) ? 2 * packing * b.ranges() * b.groups : 0;
  return repacking / threads + b.rounds(threads) * ((multiplying + inputs) * slowdown + outputs + 2 * cost::kTask);
}

/// The method spends about a third of f32's allowance for error, which leaves none for a post-op that multiplies it.
bool magnifies_errors(const PostStep& step) {
  using enum PostKind;
  return step.kind == exp || step.kind == log || step.kind == sqrt || step.kind == square ||
         (step.kind == div && step.reversed);
}

template <bool kSquare>
Blocking plan(const ConvProblem& p, int threads) {
  const auto plain = [](const ConvAxis& axis) { return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1; };
  const Tiling tiling(p, kSquare);
  Blocking best;
  if (p.dtype() == DType::f64 || p.transposed || p.taps() > kMostTaps) return best;
  if (p.dtype() == DType::f32 && std::ranges::any_of(p.post, magnifies_errors)) return best;
  if (kSquare ? !plain(p.axes[1]) || !plain(p.axes[2]) : tiling.reach < 2 || tiling.spacing > p.axes[2].out)
    return best;
  const int panel = product_kernels(p.dtype(), false).panel;
  for (const i64 pixels : {1536, 1024, 768, 512, 384, 256, 192, 96}) {
    // Neighbours in depth, and for lines in height, share transformed images.
    for (const i64 shared : {1, 4, 8}) {
      Pixels unit = tiling.tile();
      unit[kSquare ? 1 : 2] = shared;
      if (shared > 1 && p.axes[kSquare ? 0 : 1].taps == 1) break;
      Blocking b{.pixels = pixel_grid(p, pixels, 128, unit),
                 .groups = p.groups(),
                 .channels = p.out_channels(),
                 .chunk = lesser(kChunk, p.in_channels())};
      const i64 share = ceil_div(b.channels, ceil_div<i64>(threads, b.pixels.count() * b.groups));
      b.range = lesser(even_piece(b.channels, lesser<i64>(share, kSumBytes / (b.pixels.box_volume() * 4)), panel),
                       b.channels);
      b.cycles = cycles_of(p, tiling, b, threads);
      if (b.cycles < best.cycles) best = b;
    }
  }
  return best;
}

}  // namespace

const ConvAlgorithm kWinogradSquares{.plan = plan<true>, .make = make_method<Winograd, true>};
const ConvAlgorithm kWinogradLines{.plan = plan<false>, .make = make_method<Winograd, false>};

}  // namespace fusium::cpu

// A linear layer with so few rows that reading the weight is all its cost. The weight is read once, where it lies and
// in its own type, as dot products along K.
#include "cpu/conv_method.hpp"

namespace fusium::cpu {
namespace {

/// All of x, which each thread converts for itself, has to stay in cache.
constexpr i64 kMostElements = 1 << 18;

class FewRows final : public ConvMethod {
 public:
  FewRows(const ConvProblem& p, const Blocking& blocking)
      : patch_(p, blocking.pixels.box),
        depth_(p.in_channels()),
        weight_stride_(p.weight.strides[ConvProblem::kOut]),
        x_at_(scratch.reserve(patch_.pixels() * staggered(depth_), sizeof(float))),
        sums_at_(scratch.reserve(patch_.pixels() * blocking.range, sizeof(float))) {}

  void pack(i64, Elements, Elements) const override {}

  void compute(const ConvTask& task, Block& block) const override {
    const Matrix x{{task.scratch + x_at_, DType::f32}, staggered(depth_), 1};
    const Matrix sums{{task.scratch + sums_at_, DType::f32}, task.channels, 1};
    if (!task.same_input) patch_.stage(task.box, task.x, depth_, false, x.start, {x.row_stride, 1});
    dot_products(x, static_cast<int>(task.box.volume()),
                 {task.weight + task.channel * weight_stride_, weight_stride_, 1}, static_cast<int>(task.channels),
                 depth_, sums);
    set_sums(block, sums.start, dense_strides(task.box.size, task.channels), 1);
  }

 private:
  Patch patch_;
  int depth_;
  i64 weight_stride_;
  i64 x_at_;
  i64 sums_at_;
};

Blocking plan(const ConvProblem& p, int threads) {
  if (!p.pointwise() || p.groups() > 1 || p.dtype() == DType::f64 || p.weight.strides[ConvProblem::kIn] != 1 ||
      p.in_channels() > kMostElements) {
    return {};
  }
  Blocking b{.pixels = pixel_grid(p, lesser<i64>(kMostElements / p.in_channels(), 16), 0),
             .channels = p.out_channels()};
  b.range = lesser(even_piece(b.channels, lesser<i64>(b.channels / (4 * threads), 192), 12), b.channels);
  const double rows = b.pixels.box_volume();
  const int lanes = product_kernels(p.dtype(), false).lanes;
  const double vectors = ceil_div(p.in_channels(), lanes);
  // Each sum ends with adding up a vector's lanes, the tiles load more than the matrix kernel's do, and each tile
  // widens 16-bit weights anew.
  const double per_product = cost::kMultiplyAdd * (p.dtype() == DType::f32 ? 1.2 : 1.5);
  const double products = b.range * rows * (vectors * per_product + 6);
  const double bytes = static_cast<double>(b.range * size_of(p.dtype())) * p.in_channels();
  const double staging = rows * vectors * cost::stage(p, lanes) / lesser<double>(b.ranges(), b.rounds(threads));
  b.cycles = b.rounds(threads) * (cost::streaming(products, bytes, bytes * b.ranges()) + staging + cost::kTask);
  return b;
}

}  // namespace

const ConvAlgorithm kFewRows{.plan = plan, .make = make_method<FewRows>};

}  // namespace fusium::cpu

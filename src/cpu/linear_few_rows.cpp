// A linear layer with so few rows that reading the weight is all its cost. The weight is read once, where it lies and
// in its own type, along K or along N.
#include <algorithm>
#include <functional>

#include "cpu/conv_method.hpp"

namespace fusium::cpu {
namespace {

/// All of x, which each thread converts for itself, has to stay in cache.
constexpr i64 kMostElements = 1 << 18;
/// Along N, a sum is not split among lanes, and would lose digits if it did not start again after this many steps.
constexpr int kPieceAlongN = 512;
/// In a task. Fewer take less time than starting it does.
constexpr i64 kLeastProducts = 1 << 16;

bool along_k(const ConvProblem& p) { return p.weight.strides[ConvProblem::kIn] == 1; }

bool sums_in_y(const ConvProblem& p) {
  return !along_k(p) && can_sum_in_y(p, p.out_channels(), 16) &&
         p.y.elements() == p.y.shape[ConvProblem::kWidth] * p.out_channels();
}

class FewRows final : public ConvMethod {
 public:
  FewRows(const ConvProblem& p, const Blocking& blocking)
      : patch_(p, blocking.pixels.box),
        depth_(p.in_channels()),
        output_stride_(p.weight.strides[ConvProblem::kOut]),
        input_stride_(p.weight.strides[ConvProblem::kIn]),
        y_strides_(pixel_strides(p.y)),
        sum_pitch_(staggered(round_up(blocking.range, 16))),
        x_at_(scratch.reserve(patch_.pixels() * staggered(depth_), sizeof(float))),
        piece_(along_k(p) ? depth_ : lesser(depth_, kPieceAlongN)),
        sums_at_(scratch.reserve(sums_in_y(p) ? 0 : patch_.pixels() * sum_pitch_, sizeof(float))),
        part_at_(scratch.reserve(piece_ == depth_ ? 0 : patch_.pixels() * sum_pitch_, sizeof(float))) {
    writes_y = sums_in_y(p);
  }

  void pack(i64, Elements, Elements) const override {}

  void compute(const ConvTask& task, Block& block) const override {
    const Matrix x{{task.scratch + x_at_, DType::f32}, staggered(depth_), 1};
    const Matrix sums = writes_y ? Matrix{task.y + (dot(task.box.origin, y_strides_) + task.channel), y_strides_[3], 1}
                                 : Matrix{{task.scratch + sums_at_, DType::f32}, sum_pitch_, 1};
    if (!task.same_input) patch_.stage(task.box, task.x, depth_, false, x.start, {x.row_stride, 1});
    const Matrix part{{task.scratch + part_at_, DType::f32}, sum_pitch_, 1};
    const auto rows = static_cast<int>(task.box.volume());
    for (int first = 0; first < depth_; first += piece_) {
      dot_products(
          {x.start + first, x.row_stride, 1}, rows,
          {task.weight + (task.channel * output_stride_ + first * input_stride_), output_stride_, input_stride_},
          static_cast<int>(task.channels), lesser(piece_, depth_ - first), first == 0 ? sums : part);
      for (int row = 0; row < rows && first > 0; ++row) {
        float* const total = sums.start.as<float>() + row * sums.row_stride;
        std::transform(total, total + task.channels, part.start.as<float>() + row * sum_pitch_, total, std::plus<>());
      }
    }
    set_sums(block, sums.start, dense_strides(task.box.size, sums.row_stride), 1);
  }

 private:
  Patch patch_;
  int depth_;
  i64 output_stride_;
  i64 input_stride_;
  Pixels y_strides_;
  i64 sum_pitch_;
  i64 x_at_;
  int piece_;
  i64 sums_at_;
  i64 part_at_;
};

Blocking plan(const ConvProblem& p, int threads) {
  const bool along_n = !along_k(p);
  if (!p.pointwise() || p.groups() > 1 || p.dtype() == DType::f64 ||
      (along_n && p.weight.strides[ConvProblem::kOut] != 1) || p.in_channels() > kMostElements) {
    return {};
  }
  Blocking b{.pixels = pixel_grid(p, lesser<i64>(kMostElements / p.in_channels(), 16), 0),
             .channels = p.out_channels()};
  const double rows = b.pixels.box_volume();
  const int lanes = product_kernels(p.dtype(), false).lanes;
  const double vectors = ceil_div(p.in_channels(), lanes);
  double products = 0;
  if (along_n) {
    // Long runs of the weight stream best, but sums that are added to have to stay in L1.
    const i64 share = ceil_div(b.channels, ceil_div<i64>(threads, b.pixels.count()));
    const i64 fitting = 4096 / (p.in_channels() > 4 ? b.pixels.box_volume() : 1);
    b.range = lesser(even_piece(b.channels, lesser(share, fitting), 32), b.channels);
    const double passes = ceil_div(p.in_channels(), 4);
    products = rows * (ceil_div(b.range, lanes) * (p.in_channels() * cost::kMultiplyAdd * 1.3 + passes) +
                       passes * cost::kCall / 2);
  } else {
    const i64 least =
        lesser(ceil_div<i64>(b.channels, threads), kLeastProducts / (p.in_channels() * b.pixels.box_volume()));
    const i64 most = lesser<i64>(b.channels / (4 * threads), 192);
    b.range = lesser(even_piece(b.channels, greater(round_up(least, 24), most), 24), b.channels);
    // Each sum ends with adding up a vector's lanes, the tiles load more than the matrix kernel's do, and each tile
    // widens 16-bit weights anew.
    products = b.range * rows * (vectors * cost::kMultiplyAdd * (p.dtype() == DType::f32 ? 1.2 : 1.5) + 6);
  }
  const double bytes = static_cast<double>(b.range * size_of(p.dtype())) * p.in_channels();
  const double staging = rows * vectors * cost::stage(p, lanes) / lesser<double>(b.ranges(), b.rounds(threads));
  const double filled = static_cast<double>(b.channels) / (b.range * b.ranges());  // The last range is shorter.
  b.cycles = b.rounds(threads) * (filled * cost::streaming(products, bytes, bytes * b.ranges(), threads) + staging +
                                  cost::finish(p, b, lanes) + cost::kTask);
  return b;
}

}  // namespace

const ConvAlgorithm kFewRows{.plan = plan, .make = make_method<FewRows>};

}  // namespace fusium::cpu

#include <numeric>

#include "core/element.hpp"
#include "core/parallel.hpp"
#include "reference/operations.hpp"

namespace fusium::reference {
namespace {

using enum ConvProblem::Operand;

/// The input that `tap` joins to `output`, or -1.
i64 input_of(const ConvAxis& axis, bool transposed, i64 output, i64 tap) {
  i64 input = output * axis.stride + tap * axis.dilation - axis.before;
  if (transposed) {
    input = (output + axis.before - tap * axis.dilation) / axis.stride;
    if (input * axis.stride + tap * axis.dilation - axis.before != output) return -1;
  }
  return input >= 0 && input < axis.in ? input : -1;
}

/// Elements `stride` apart.
struct Line {
  const std::byte* data;
  i64 first;
  i64 stride;
};

double dot(DType dtype, const Line& a, const Line& b, i64 count) {
  constexpr i64 kPiece = 64;
  std::array<double, kPiece> left;
  std::array<double, kPiece> right;
  double sum = 0;
  for (i64 done = 0; done < count; done += kPiece) {
    const i64 size = lesser(count - done, kPiece);
    load_elements(a.data, dtype, a.first + done * a.stride, a.stride, std::span(left).first(size));
    load_elements(b.data, dtype, b.first + done * b.stride, b.stride, std::span(right).first(size));
    sum = std::inner_product(left.begin(), left.begin() + size, right.begin(), sum);
  }
  return sum;
}

double convolve(const ConvProblem& p, const Arguments& arguments, const Index& output) {
  const i64 group = output[4] / p.out_channels();
  Index x{output[0], 0, 0, 0, group * p.in_channels()};
  Index w{group, output[4] % p.out_channels()};
  const auto reaches_input = [&](int axis) {
    x[1 + axis] = input_of(p.axes[axis], p.transposed, output[1 + axis], w[2 + axis]);
    return x[1 + axis] >= 0;
  };
  double sum = 0;
  for (w[2] = 0; w[2] < p.axes[0].taps; ++w[2]) {
    if (!reaches_input(0)) continue;
    for (w[3] = 0; w[3] < p.axes[1].taps; ++w[3]) {
      if (!reaches_input(1)) continue;
      for (w[4] = 0; w[4] < p.axes[2].taps; ++w[4]) {
        if (!reaches_input(2)) continue;
        sum += dot(p.dtype(), {arguments.operands[kX], offset_of(p.x, x), p.x.strides[4]},
                   {arguments.operands[kWeight], offset_of(p.weight, w), p.weight.strides[5]}, p.in_channels());
      }
    }
  }
  return sum;
}

double correlate(const WeightGradientProblem& problem, const Arguments& arguments, const Index& w) {
  const ConvProblem& p = problem.conv;
  const DType dtype = p.dtype();
  const std::byte* const x_data = arguments.operands[kX];
  const std::byte* const y_data = arguments.operands[kY];
  const i64 x_stride = p.x.strides[3];
  const i64 y_stride = p.y.strides[3];
  const ConvAxis width = p.axes[2];
  double sum = 0;
  for (i64 line = 0; line < p.y.shape[0] * p.axes[0].out * p.axes[1].out; ++line) {
    const Index y{line / p.axes[1].out / p.axes[0].out, line / p.axes[1].out % p.axes[0].out, line % p.axes[1].out, 0,
                  w[0] * p.out_channels() + w[1]};
    const Index x{y[0], input_of(p.axes[0], false, y[1], w[2]), input_of(p.axes[1], false, y[2], w[3]), 0,
                  w[0] * p.in_channels() + w[5]};
    if (x[1] < 0 || x[2] < 0) continue;
    const i64 x_start = offset_of(p.x, x);
    const i64 y_start = offset_of(p.y, y);
    for (i64 output = 0; output < width.out; ++output) {
      const i64 input = input_of(width, false, output, w[4]);
      if (input < 0) continue;
      sum += load_element(y_data, dtype, y_start + output * y_stride) *
             (problem.bias ? 1 : load_element(x_data, dtype, x_start + input * x_stride));
    }
  }
  return sum;
}

}  // namespace

void run(const ConvProblem& p, const Arguments& arguments, int threads) {
  for_each_output(p.y, arguments.operands[kY], p.post, arguments.operands.subspan(kFirstOther), threads,
                  [&](const Index& index) { return convolve(p, arguments, index); });
}

void run(const WeightGradientProblem& p, const Arguments& arguments, int threads) {
  const TensorDesc& weight = p.conv.weight;
  parallel_for(weight.elements(), threads, [&](i64 element, int) {
    Index index{};
    for (int d = 5; d >= 0; element /= weight.shape[d--]) index[d] = element % weight.shape[d];
    store_element(arguments.operands[kWeight], weight.dtype, offset_of(weight, index), correlate(p, arguments, index));
  });
}

}  // namespace fusium::reference

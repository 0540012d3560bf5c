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

double convolve(const ConvProblem& p, const Arguments& arguments, const Index& output) {
  const i64 group = output[4] / p.out_channels();
  double sum = 0;
  for (i64 tap = 0; tap < p.taps(); ++tap) {
    Index x{output[0], 0, 0, 0, group * p.in_channels()};
    const Index w{group, output[4] % p.out_channels(), tap / p.axes[2].taps / p.axes[1].taps,
                  tap / p.axes[2].taps % p.axes[1].taps, tap % p.axes[2].taps};
    for (int axis = 0; axis < 3; ++axis)
      x[1 + axis] = input_of(p.axes[axis], p.transposed, output[1 + axis], w[2 + axis]);
    if (x[1] < 0 || x[2] < 0 || x[3] < 0) continue;
    const i64 x_start = offset_of(p.x, x);
    const i64 w_start = offset_of(p.weight, w);
    for (i64 c = 0; c < p.in_channels(); ++c) {
      sum += load_element(arguments.operands[kX], p.dtype(), x_start + c * p.x.strides[4]) *
             load_element(arguments.operands[kWeight], p.dtype(), w_start + c * p.weight.strides[5]);
    }
  }
  return sum;
}

double correlate(const WeightGradientProblem& problem, const Arguments& arguments, const Index& w) {
  const ConvProblem& p = problem.conv;
  double sum = 0;
  for (i64 pixel = 0; pixel < p.y.elements() / p.y.shape[4]; ++pixel) {
    Index y{pixel, 0, 0, 0, w[0] * p.out_channels() + w[1]};
    Index x{0, 0, 0, 0, w[0] * p.in_channels() + w[5]};
    for (int axis = 2; axis >= 0; y[0] /= p.axes[axis--].out) {
      y[1 + axis] = y[0] % p.axes[axis].out;
      x[1 + axis] = input_of(p.axes[axis], false, y[1 + axis], w[2 + axis]);
    }
    x[0] = y[0];
    if (x[1] < 0 || x[2] < 0 || x[3] < 0) continue;
    sum += load_element(arguments.operands[kY], p.dtype(), offset_of(p.y, y)) *
           (problem.bias ? 1 : load_element(arguments.operands[kX], p.dtype(), offset_of(p.x, x)));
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

#include "cpu/product_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dot_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/microkernel-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

constexpr int kDotRows = 4;
constexpr int kDotOutputs = 3;
/// This much of three rows of weights stays in L1 for the next rows of x.
constexpr int kDotDepth = 1024;

/// Adds to the sums. Meanwhile it fetches the same length of each row of weights from `next` on.
template <int kRows, int kOutputs, class T>
HWY_NOINLINE void dot_tile(const float* x, i64 x_pitch, const T* weight, i64 weight_pitch, const T* next, int depth,
                           float* sums, i64 sum_pitch) {
  Tile<kRows, kOutputs> tile;
  const auto step = [&](int k, const auto& load_at) FUSIUM_LAMBDA {
    Vec weights[kOutputs];
    FUSIUM_UNROLL
    for (int output = 0; output < kOutputs; ++output) weights[output] = load_at(weight + output * weight_pitch + k);
    FUSIUM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Vec input = load_at(x + row * x_pitch + k);
      keep_in_register(input);
      FUSIUM_UNROLL
      for (int output = 0; output < kOutputs; ++output) {
        tile.sums[row][output] = hn::MulAdd(input, weights[output], tile.sums[row][output]);
      }
    }
  };
  constexpr int kLine = 64 / sizeof(T);
  int k = 0;
  for (; k + kLine <= depth; k += kLine) {
    FUSIUM_UNROLL
    for (int output = 0; output < kOutputs; ++output) prefetch(next + output * weight_pitch + k, 1);
    FUSIUM_UNROLL
    for (int i = 0; i < kLine; i += kLanes) step(k + i, [](const auto* at) FUSIUM_LAMBDA { return load(at); });
  }
  for (; k < depth; k += kLanes) {
    step(k, [&]<class U>(const U* at) FUSIUM_LAMBDA { return load_first(at, depth - k); });
  }
  tile.for_each([&](int row, int output)
                    FUSIUM_LAMBDA { sums[row * sum_pitch + output] += hn::ReduceSum(kF, tile.sums[row][output]); });
}

void dots(const Matrix& x, int rows, const Matrix& weight, int outputs, int depth, const Matrix& sums) {
  for (int row = 0; row < rows; ++row) std::fill_n(sums.start.as<float>() + row * sums.row_stride, outputs, 0.0F);
  with_element_type(weight.start.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    const auto columns = [&]<int kOutputs>(int output) FUSIUM_LAMBDA {
      const T* const first = weight.start.as<T>() + output * weight.row_stride;
      for (int k = 0; k < depth; k += kDotDepth) {
        const T* const next = k + kDotDepth < depth ? first + k + kDotDepth : first + kOutputs * weight.row_stride;
        cover<kDotRows>(0, rows, [&]<int kRows>(int row) FUSIUM_LAMBDA {
          dot_tile<kRows, kOutputs>(x.start.as<float>() + row * x.row_stride + k, x.row_stride, first + k,
                                    weight.row_stride, next, lesser(kDotDepth, depth - k),
                                    sums.start.as<float>() + row * sums.row_stride + output, sums.row_stride);
        });
      }
    };
    int output = 0;
    for (; output + kDotOutputs <= outputs; output += kDotOutputs) columns.template operator()<kDotOutputs>(output);
    for (; output < outputs; ++output) columns.template operator()<1>(output);
  });
}

/// Adds kSteps rows of weights, scaled, to each of kRows rows of sums; or without `add`, sets them to that.
template <int kRows, int kSteps, class T>
HWY_NOINLINE void scaled_rows_tile(const float* x, i64 x_pitch, const T* weight, i64 weight_pitch, int outputs,
                                   float* sums, i64 sum_pitch, bool add) {
  Vec factors[kRows][kSteps];
  for (int row = 0; row < kRows; ++row) {
    for (int step = 0; step < kSteps; ++step) factors[row][step] = splat(x[row * x_pitch + step]);
  }
  const auto vector_at = [&](i64 output, const auto& load_at) FUSIUM_LAMBDA {
    Vec weights[kSteps];
    FUSIUM_UNROLL
    for (int step = 0; step < kSteps; ++step) weights[step] = load_at(weight + step * weight_pitch + output);
    FUSIUM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Vec sum = hn::Mul(factors[row][0], weights[0]);
      FUSIUM_UNROLL
      for (int step = 1; step < kSteps; ++step) sum = hn::MulAdd(factors[row][step], weights[step], sum);
      float* const at = sums + row * sum_pitch + output;
      store(add ? hn::Add(load(at), sum) : sum, at);
    }
  };
  int output = 0;
  for (; output + kLanes <= outputs; output += kLanes) {
    FUSIUM_UNROLL
    for (int step = kSteps; step < 2 * kSteps; ++step) prefetch(weight + step * weight_pitch + output, 1);
    vector_at(output, [](const T* at) FUSIUM_LAMBDA { return load(at); });
  }
  if (output < outputs) vector_at(output, [&](const T* at) FUSIUM_LAMBDA { return load_first(at, outputs - output); });
}

void scaled_rows(const Matrix& x, int rows, const Matrix& weight, int outputs, int depth, const Matrix& sums) {
  with_element_type(weight.start.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    cover<4>(0, depth, [&]<int kSteps>(int step) FUSIUM_LAMBDA {
      cover<2>(0, rows, [&]<int kRows>(int row) FUSIUM_LAMBDA {
        scaled_rows_tile<kRows, kSteps>(x.start.as<float>() + row * x.row_stride + step, x.row_stride,
                                        weight.start.as<T>() + step * weight.column_stride, weight.column_stride,
                                        outputs, sums.start.as<float>() + row * sums.row_stride, sums.row_stride,
                                        step > 0);
      });
    });
  });
}

void multiply_in_place(const Matrix& x, int rows, const Matrix& weight, int outputs, int depth, const Matrix& sums) {
  (weight.column_stride == 1 ? dots : scaled_rows)(x, rows, weight, outputs, depth, sums);
}

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(multiply_in_place);
void dot_products(const Matrix& x, int rows, const Matrix& weight, int outputs, int depth, const Matrix& sums) {
  FUSIUM_DISPATCH(multiply_in_place)(x, rows, weight, outputs, depth, sums);
}

}  // namespace fusium::cpu
#endif

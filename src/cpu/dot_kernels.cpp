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

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(dots);
void dot_products(const Matrix& x, int rows, const Matrix& weight, int outputs, int depth, const Matrix& sums) {
  HWY_DYNAMIC_DISPATCH(dots)(x, rows, weight, outputs, depth, sums);
}

}  // namespace fusium::cpu
#endif

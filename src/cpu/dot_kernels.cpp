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

/// For one row of x. They share the adding up of their lanes.
constexpr int kLoneOutputs = lesser(kLanes, 8);

/// Lane i of the result is the sum of the lanes of parts[i]. Each step halves kWidth, the lanes that make up a sum.
template <int kCount, int kWidth = kLanes>
HWY_INLINE Vec add_lanes(const Vec (&parts)[kCount]) {
  static_assert(kCount <= kWidth);
  if constexpr (kWidth == 1) {
    return parts[0];
  } else {
    Vec halves[ceil_div(kCount, 2)];
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const Vec second = parts[lesser(i + 1, kCount - 1)];
      halves[i / 2] = hn::Add(hn::ConcatEven(kF, second, parts[i]), hn::ConcatOdd(kF, second, parts[i]));
    }
    return add_lanes<ceil_div(kCount, 2), kWidth / 2>(halves);
  }
}

/// Sets the sums, or with `add` adds to them. Meanwhile it fetches the same length of each row of weights from `next`
/// on.
template <int kRows, int kOutputs, class T>
HWY_NOINLINE void dot_tile(const float* x, i64 x_pitch, const T* weight, i64 weight_pitch, const T* next, int depth,
                           float* sums, i64 sum_pitch, bool add) {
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
  FUSIUM_UNROLL
  for (int row = 0; row < kRows; ++row) {
    float* const at = sums + row * sum_pitch;
    const Vec totals = add_lanes(tile.sums[row]);
    store(add ? hn::Add(load(at, 1, kOutputs), totals) : totals, at, 1, kOutputs);
  }
}

/// One short row of x has nothing to share among the rows of weights, so they are read one after the other, in the
/// order that the caches fetch best.
template <class T>
HWY_NOINLINE void lone_row_tile(const float* x, const T* weight, i64 weight_pitch, i64 depth, float* sums) {
  const i64 whole = depth / kLanes * kLanes;
  const auto rest = static_cast<int>(depth - whole);
  const Vec last = load_first(x + whole, rest);
  Vec parts[kLoneOutputs];
  FUSIUM_UNROLL
  for (int output = 0; output < kLoneOutputs; ++output, weight += weight_pitch) {
    Vec even = hn::Zero(kF);
    Vec odd = hn::Zero(kF);
    i64 k = 0;
    for (; k + kLanes < whole; k += 2 * kLanes) {
      even = hn::MulAdd(load(x + k), load(weight + k), even);
      odd = hn::MulAdd(load(x + k + kLanes), load(weight + k + kLanes), odd);
    }
    if (k < whole) even = hn::MulAdd(load(x + k), load(weight + k), even);
    if (rest > 0) odd = hn::MulAdd(last, load_first(weight + whole, rest), odd);
    parts[output] = hn::Add(even, odd);
  }
  store(add_lanes(parts), sums, 1, kLoneOutputs);
}

void dots(const Matrix& x, int rows, const Matrix& weight, int outputs, int depth, const Matrix& sums) {
  with_element_type(weight.start.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    const auto columns = [&]<int kOutputs>(int output) FUSIUM_LAMBDA {
      const T* const first = weight.start.as<T>() + output * weight.row_stride;
      for (int k = 0; k < depth; k += kDotDepth) {
        const T* const next = k + kDotDepth < depth ? first + k + kDotDepth : first + kOutputs * weight.row_stride;
        cover<kDotRows>(0, rows, [&]<int kRows>(int row) FUSIUM_LAMBDA {
          dot_tile<kRows, kOutputs>(x.start.as<float>() + row * x.row_stride + k, x.row_stride, first + k,
                                    weight.row_stride, next, lesser(kDotDepth, depth - k),
                                    sums.start.as<float>() + row * sums.row_stride + output, sums.row_stride, k > 0);
        });
      }
    };
    int output = 0;
    for (; rows == 1 && depth <= kDotDepth && output + kLoneOutputs <= outputs; output += kLoneOutputs)
      lone_row_tile(x.start.as<float>(), weight.start.as<T>() + output * weight.row_stride, weight.row_stride, depth,
                    sums.start.as<float>() + output);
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

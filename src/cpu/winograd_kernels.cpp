#include "cpu/winograd_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/winograd_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

// The points are 0, a, -a, b, -b and infinity. These magnify rounding errors 4.8 times, where 1 and 2 would 10.8 times.
constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kAA = kA * kA;
constexpr float kBB = kB * kB;

using Value = Bundle<1>;
template <std::size_t kSize>
using Line = std::array<Value, kSize>;

HWY_INLINE Line<6> transform(const Line<6>& d, std::integral_constant<int, 6>) {
  const Value even_a = fma(d[2], -kBB, d[4]);
  const Value odd_a = fma(d[1], -kBB, d[3]);
  const Value even_b = fma(d[2], -kAA, d[4]);
  const Value odd_b = fma(d[1], -kAA, d[3]);
  return {fma(fma(d[0], -kBB, d[2]), -kAA, even_a),
          fma(odd_a, kA, even_a),
          fma(odd_a, -kA, even_a),
          fma(odd_b, kB, even_b),
          fma(odd_b, -kB, even_b),
          fma(odd_a, -kAA, fma(d[3], -kBB, d[5]))};
}

HWY_INLINE Line<6> transform(const Line<3>& g, std::integral_constant<int, 6>) {
  constexpr float kScaleA = 1 / (2 * kAA * (kAA - kBB));
  constexpr float kScaleB = 1 / (2 * kBB * (kBB - kAA));
  const Value even_a = fma(g[2], kAA, g[0]);
  const Value even_b = fma(g[2], kBB, g[0]);
  return {g[0] * (1 / (kAA * kBB)),        fma(g[1], kA, even_a) * kScaleA,  fma(g[1], -kA, even_a) * kScaleA,
          fma(g[1], kB, even_b) * kScaleB, fma(g[1], -kB, even_b) * kScaleB, g[2]};
}

HWY_INLINE Line<4> transform(const Line<6>& m, std::integral_constant<int, 4>) {
  const Value sum_a = m[1] + m[2];
  const Value sum_b = m[3] + m[4];
  const Value difference_a = m[1] - m[2];
  const Value difference_b = m[3] - m[4];
  return {m[0] + sum_a + sum_b, fma(difference_a, kA, difference_b * kB), fma(sum_a, kAA, sum_b * kBB),
          fma(difference_a, kAA * kA, fma(difference_b, kBB * kB, m[5]))};
}

/// Transforms the rows of a square and then its columns. The two sizes say which transform it is.
template <int kFrom, int kTo, class Write>
HWY_INLINE void transform_square(const float* source, i64 row_pitch, i64 pitch, const Write& write) {
  constexpr std::integral_constant<int, kTo> kSize;
  std::array<Line<kTo>, kFrom> rows;
#pragma GCC unroll 1
  for (int row = 0; row < kFrom; ++row, source += row_pitch) {
    Line<kFrom> line;
    FUSIUM_UNROLL
    for (int i = 0; i < kFrom; ++i) line[i] = load(source + i * pitch);
    const Line<kTo> result = transform(line, kSize);
    FUSIUM_UNROLL
    for (int i = 0; i < kTo; ++i) rows[row][i] = result[i][0];
  }
#pragma GCC unroll 1
  for (int column = 0; column < kTo; ++column) {
    Line<kFrom> line;
    FUSIUM_UNROLL
    for (int i = 0; i < kFrom; ++i) line[i] = rows[i][column][0];
    const Line<kTo> result = transform(line, kSize);
    FUSIUM_UNROLL
    for (int i = 0; i < kTo; ++i) write(i, column, result[i][0]);
  }
}

template <int kFrom>
HWY_INLINE void transform_to_points(const float* source, i64 row_pitch, i64 pitch, int channels, Points& target) {
  for (int channel = 0; channel < channels; channel += kLanes) {
    transform_square<kFrom, 6>(source + channel, row_pitch, pitch, [&](int row, int column, Vec value) FUSIUM_LAMBDA {
      store(value, target.data + (column * 6 + row) * target.point_pitch + channel);
    });
  }
  target.data += target.tile_pitch;
}

void inputs(Image patch, int height, int width, int channels, Points target) {
  for (int y = 0; y < height; y += kWinogradTile) {
    for (int x = 0; x < width; x += kWinogradTile) {
      transform_to_points<6>(patch.data + y * patch.row_pitch + x * patch.pixel_pitch, patch.row_pitch,
                             patch.pixel_pitch, channels, target);
    }
  }
}

void filters(const float* filters, int count, int channels, Points target) {
  for (int i = 0; i < count; ++i)
    transform_to_points<3>(filters + i * 9 * channels, 3 * channels, channels, channels, target);
}

bool outputs(Points products, int height, int width, int channels, Image target) {
  auto poison = hn::Zero(kF);  // A finite value less itself has no bits set.
  for (int y = 0; y < height; y += kWinogradTile) {
    for (int x = 0; x < width; x += kWinogradTile, products.data += products.tile_pitch) {
      float* const corner = target.data + y * target.row_pitch + x * target.pixel_pitch;
      for (int channel = 0; channel < channels; channel += kLanes) {
        // The points lie column by column, so the square comes out turned.
        transform_square<6, kWinogradTile>(
            products.data + channel, 6 * products.point_pitch, products.point_pitch,
            [&](int column, int row, Vec value) FUSIUM_LAMBDA {
              if (y + row >= height || x + column >= width) return;
              poison = hn::Or(poison, hn::Sub(value, value));
              store(value, corner + row * target.row_pitch + column * target.pixel_pitch + channel);
            });
      }
    }
  }
  return hn::AllFalse(kF, hn::IsNaN(poison));
}

WinogradKernels kernels() { return {.inputs = inputs, .filters = filters, .outputs = outputs}; }

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(kernels);
WinogradKernels winograd_kernels() { return HWY_DYNAMIC_DISPATCH(kernels)(); }

}  // namespace fusium::cpu
#endif

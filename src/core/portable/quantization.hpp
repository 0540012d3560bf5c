// How numbers become integers. No inexact product feeds a sum, where a compiler could fuse the two, so all devices
// write the same bytes.
#pragma once

#include "core/portable/side_tensor.hpp"

namespace fusium {

FUSIUM_PORTABLE u32 bits_of_float(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return __builtin_bit_cast(u32, value);
#endif
}

/// The least and the greatest of zero and some numbers. They are compared by their bits, so a NaN is never lost and
/// integer instructions can reduce them in any order.
struct Extremes {
  u32 low = 0x80000000;
  int high = 0;

  FUSIUM_PORTABLE void include(Extremes other) {
    low = greater(low, other.low);
    high = greater(high, other.high);
  }
  FUSIUM_PORTABLE void include(float value) { include({bits_of_float(value), static_cast<int>(bits_of_float(value))}); }
  [[nodiscard]] FUSIUM_PORTABLE bool finite() const { return low < 0xff800000 && high < 0x7f800000; }
};

/// The integers from `lowest` to `highest`.
struct Levels {
  float lowest;
  float highest;

  /// Those of s32 are cut down to the ones that data can have.
  static FUSIUM_PORTABLE constexpr Levels of(Kind kind) {
    if (kind == Kind::u4) return {0, 15};
    if (kind == Kind::s4) return {-8, 7};
    return {kind == Kind::u8 ? 0.0F : -128.0F, kind == Kind::s8 ? 127.0F : 255.0F};
  }
  [[nodiscard]] FUSIUM_PORTABLE Levels within(Levels other) const {
    return {greater(lowest, other.lowest), lesser(highest, other.highest)};
  }
};

/// Rounds to nearest, ties to even, and saturates. NaN counts as zero.
FUSIUM_PORTABLE int quantize(float value, float inverse_scale, float zero_point, Levels levels) {
  const float product = value * inverse_scale;
  const float steps = product == product ? product : 0;  // NOLINT(misc-redundant-expression)
  const float bounded = lesser(greater(steps, levels.lowest - zero_point), levels.highest - zero_point);
  return static_cast<int>(FUSIUM_MATH(rintf)(bounded) + zero_point);
}

/// The least scale with which `data`, around one of `zero_points`, reaches both extremes; NaN unless they are finite.
/// A side that no zero point leaves a level for is given up.
FUSIUM_PORTABLE float least_scale(Extremes extremes, Levels data, Levels zero_points) {
  if (!extremes.finite()) return float_from_bits(0x7fc00000);
  const float above = data.highest - zero_points.lowest;
  const float below = zero_points.highest - data.lowest;
  const float height = above > 0 ? float_from_bits(extremes.high) : 0;
  const float depth = below > 0 ? float_from_bits(extremes.low & 0x7fffffff) : 0;
  const float steps = data.highest - data.lowest;
  float scale = (height + depth) / steps;
  if (scale == infinity()) scale = (height / 2 + depth / 2) / (steps / 2);
  if (above > 0 && above < steps) scale = greater(scale, height / above);
  if (below > 0 && below < steps) scale = greater(scale, depth / below);
  return scale;
}

/// The bits of a scale in f16, bf16 or f32. It is rounded up, so that nothing is clipped and nothing but 0 becomes 0,
/// to a number that has an inverse. It saturates.
FUSIUM_PORTABLE u32 encode_scale(float scale, Kind kind) {
  const bool is_nan = bits_of_float(scale) > 0x7f800000;
  const u32 bits = scale == 0 ? 0 : greater(bits_of_float(scale), 0x00800000);
  if (kind == Kind::f32) return bits;
  if (kind == Kind::bf16) return is_nan ? 0x7fc0 : lesser((bits + 0xffff) >> 16, 0x7f7f);
  if (scale < 0x1p-14F) return static_cast<u32>(FUSIUM_MATH(ceilf)(scale * 0x1p24F));
  return is_nan ? 0x7e00 : lesser(((bits + 0x1fff) >> 13) - (112 << 10), 0x7bff);
}

FUSIUM_PORTABLE float decode_scale(u32 bits, Kind kind) {
  return kind == Kind::f16 ? float_from_f16(static_cast<u16>(bits))
                           : float_from_bits(kind == Kind::bf16 ? bits << 16 : bits);
}

/// The one of `zero_points` that puts the lower extreme nearest to the lowest level.
FUSIUM_PORTABLE int best_zero_point(Extremes extremes, float inverse_scale, Levels data, Levels zero_points) {
  return quantize(-float_from_bits(extremes.low), inverse_scale, data.lowest, zero_points);
}

}  // namespace fusium

// Tensors whose type is known only at run time: masks, scales, zero points and the like.
#pragma once

#include "core/portable/prelude.hpp"

namespace fusium {

/// fusium::DType, for code that cannot include the public headers.
enum class Kind : u8 { f16, bf16, f32, f64, boolean, u8, s8, u4, s4, s32, s64 };

FUSIUM_PORTABLE constexpr bool is_floating(Kind kind) { return kind <= Kind::f64; }

FUSIUM_PORTABLE constexpr int bits_of(Kind kind) {
  if (kind == Kind::u4 || kind == Kind::s4) return 4;
  if (kind == Kind::f64 || kind == Kind::s64) return 64;
  return kind == Kind::f32 || kind == Kind::s32 ? 32 : is_floating(kind) ? 16 : 8;
}

/// The strides of a (batch, head, row, column) tensor, in elements.
struct HeadStrides {
  i64 batch;
  i64 head;
  i64 row;
  i64 column;

  [[nodiscard]] FUSIUM_PORTABLE i64 at(i64 b, i64 h, i64 r) const { return b * batch + h * head + r * row; }
};

FUSIUM_PORTABLE float float_from_bits(u32 bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

FUSIUM_PORTABLE float infinity() { return float_from_bits(0x7f800000); }

FUSIUM_PORTABLE float float_from_f16(u16 bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const float magnitude = float_from_bits((bits & 0x7fffU) << 13) * 0x1p112F;
  const float value = magnitude < 0x1p16F ? magnitude : float_from_bits(bits << 13 | 0x7f800000);
  return bits >> 15 != 0 ? -value : value;
#endif
}

/// Element `index` of an array. Of two 4-bit elements in a byte, the even one is the low nibble.
FUSIUM_PORTABLE float read_element(const void* data, Kind kind, i64 index) {
  if (kind == Kind::f16) return float_from_f16(static_cast<const u16*>(data)[index]);
  if (kind == Kind::bf16) return float_from_bits(u32{static_cast<const u16*>(data)[index]} << 16);
  if (kind == Kind::f32) return static_cast<const float*>(data)[index];
  if (kind == Kind::f64) return static_cast<float>(static_cast<const double*>(data)[index]);
  if (kind == Kind::s32) return static_cast<float>(static_cast<const int*>(data)[index]);
  if (bits_of(kind) == 8) {
    const int byte = static_cast<const u8*>(data)[index];
    return static_cast<float>(kind == Kind::s8 ? (byte ^ 128) - 128 : byte);
  }
  const int nibble = static_cast<const u8*>(data)[index >> 1] >> (index & 1) * 4 & 15;
  return static_cast<float>(kind == Kind::s4 ? (nibble ^ 8) - 8 : nibble);
}

struct SideTensor {
  const void* data;  ///< Null if the option is not in use.
  HeadStrides strides;
  Kind kind;

  [[nodiscard]] FUSIUM_PORTABLE float read(i64 index) const { return read_element(data, kind, index); }
  [[nodiscard]] FUSIUM_PORTABLE float at(i64 b, i64 h, i64 row = 0, i64 column = 0) const {
    return read(strides.at(b, h, row) + column * strides.column);
  }
};

/// A (batch, column) tensor of s32 or s64 from the device's memory. No value in it is trusted.
struct IndexTensor {
  const void* data;  ///< Null if the option is not in use.
  i64 batch_stride;
  i64 column_stride;
  bool wide;  ///< s64.

  [[nodiscard]] FUSIUM_PORTABLE const void* address(i64 b, i64 column) const {
    return static_cast<const int*>(data) + (b * batch_stride + column * column_stride) * (wide ? 2 : 1);
  }
  [[nodiscard]] FUSIUM_PORTABLE i64 at(i64 b, i64 column = 0) const {
    return wide ? *static_cast<const i64*>(address(b, column)) : *static_cast<const int*>(address(b, column));
  }
  [[nodiscard]] FUSIUM_PORTABLE int clamped(i64 b, i64 column, int low, int high) const {
    return static_cast<int>(lesser<i64>(greater(at(b, column), low), high));
  }
};

}  // namespace fusium

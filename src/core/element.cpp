#include "core/element.hpp"

#include <hwy/base.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace fusium {
namespace {

i64 saturated(double value, DType dtype) {
  const bool is_signed = dtype != DType::u4 && dtype != DType::u8;
  const double span = std::exp2(lesser(bits_of(dtype), 53) - (is_signed ? 1 : 0));
  return std::isnan(value) ? 0 : std::llrint(std::clamp(value, is_signed ? -span : 0, span - 1));
}

/// The compiler's conversion may be a slow call, which normal numbers can do without.
HWY_INLINE float widen_f16(u16 bits) {
  const int exponent = bits >> 10 & 31;
  if (exponent == 0 || exponent == 31) return static_cast<float>(std::bit_cast<_Float16>(bits));
  return std::bit_cast<float>((bits & 0x8000U) << 16 | (((bits & 0x7FFFU) << 13) + ((127 - 15) << 23)));
}

HWY_INLINE double load_as(const void* data, DType dtype, i64 index) {
  switch (dtype) {
    case DType::f16: return widen_f16(static_cast<const u16*>(data)[index]);
    case DType::bf16: return hwy::F32FromBF16(static_cast<const hwy::bfloat16_t*>(data)[index]);
    case DType::f32: return static_cast<const float*>(data)[index];
    case DType::boolean: return static_cast<const u8*>(data)[index] != 0 ? 1 : 0;
    case DType::u8: return static_cast<const u8*>(data)[index];
    case DType::s8: return static_cast<const std::int8_t*>(data)[index];
    case DType::u4: return static_cast<const u8*>(data)[index / 2] >> index % 2 * 4 & 15;
    case DType::s4:
      return static_cast<std::int8_t>(static_cast<const u8*>(data)[index / 2] << (4 - index % 2 * 4)) >> 4;
    case DType::s32: return static_cast<const int*>(data)[index];
    case DType::s64: return static_cast<double>(static_cast<const i64*>(data)[index]);
    case DType::f64: break;
  }
  return static_cast<const double*>(data)[index];
}

}  // namespace

double load_element(const void* data, DType dtype, i64 index) { return load_as(data, dtype, index); }

void load_elements(const void* data, DType dtype, i64 first, i64 stride, std::span<double> values) {
  const auto load_all = [&](DType type) __attribute__((always_inline)) {
    for (i64 i = 0; i < std::ssize(values); ++i) values[i] = load_as(data, type, first + i * stride);
  };
  // The usual types each get a loop without the switch.
  if (dtype == DType::f32) return load_all(DType::f32);
  if (dtype == DType::bf16) return load_all(DType::bf16);
  if (dtype == DType::f16) return load_all(DType::f16);
  load_all(dtype);
}

void store_element(void* data, DType dtype, i64 index, double value) {
  switch (dtype) {
    case DType::f16: static_cast<_Float16*>(data)[index] = static_cast<_Float16>(value); break;
    case DType::bf16: static_cast<hwy::bfloat16_t*>(data)[index] = hwy::BF16FromF64(value); break;
    case DType::f32: static_cast<float*>(data)[index] = static_cast<float>(value); break;
    case DType::f64: static_cast<double*>(data)[index] = value; break;
    case DType::boolean: static_cast<u8*>(data)[index] = value != 0 ? 1 : 0; break;
    case DType::u8:
    case DType::s8: static_cast<u8*>(data)[index] = static_cast<u8>(saturated(value, dtype)); break;
    case DType::u4:
    case DType::s4: {
      u8& byte = static_cast<u8*>(data)[index / 2];
      const i64 shift = index % 2 * 4;
      byte = static_cast<u8>((byte & ~(15 << shift)) | (saturated(value, dtype) & 15) << shift);
      break;
    }
    case DType::s32: static_cast<int*>(data)[index] = static_cast<int>(saturated(value, dtype)); break;
    case DType::s64: static_cast<i64*>(data)[index] = saturated(value, dtype); break;
  }
}

void convert(const void* source, DType source_type, void* target, DType target_type, std::size_t count) {
  for (i64 i = 0; i < static_cast<i64>(count); ++i) {
    store_element(target, target_type, i, load_element(source, source_type, i));
  }
}

}  // namespace fusium

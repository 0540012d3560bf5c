// Vectors of f32, and how the other types get in and out of them. Like every -inl file, it is compiled once for each
// instruction set.
#if defined(FUSIUM_CPU_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SIMD_INL
#undef FUSIUM_CPU_SIMD_INL
#else
#define FUSIUM_CPU_SIMD_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <fusium/tensor.hpp>
#include <limits>
#include <type_traits>

#include "core/portable/prelude.hpp"
#include "cpu/instruction_sets.hpp"

#define FUSIUM_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using f16 = hwy::float16_t;
using bf16 = hwy::bfloat16_t;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Vec = hn::Vec<Floats>;
constexpr Floats kF;
constexpr Words kU;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(kF));
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vec splat(float value) { return hn::Set(kF, value); }

/// Calls body(T{}) with the element type T that `dtype` names, which is not f64.
template <class Body>
HWY_INLINE void with_element_type(DType dtype, const Body& body) {
  if (dtype == DType::f32) return body(float{});
  if (dtype == DType::f16) return body(f16{});
  body(bf16{});
}

/// Where the processor cannot convert f16, Highway's stand-in loses Inf and NaN. The compiler's does not.
template <class T>
constexpr bool kByCompiler = std::is_same_v<T, f16> && (HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128);

template <class T>
HWY_INLINE Vec widen(hn::Vec<hn::Rebind<T, Floats>> elements) {
  if constexpr (std::is_same_v<T, float>) {
    return elements;
  } else if constexpr (kByCompiler<T>) {
    _Float16 from[kLanes];
    float to[kLanes];
    hwy::CopyBytes<sizeof(from)>(&elements, from);
    std::ranges::copy(from, to);
    return hn::LoadU(kF, to);
  } else {
    return hn::PromoteTo(kF, elements);
  }
}

template <class T>
HWY_INLINE hn::Vec<hn::Rebind<T, Floats>> narrow(Vec values) {
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else if constexpr (kByCompiler<T>) {
    float from[kLanes];
    T to[kLanes];
    hn::StoreU(values, kF, from);
    std::ranges::transform(from, to, [](float x) { return std::bit_cast<T>(static_cast<_Float16>(x)); });
    return hn::LoadU(hn::Rebind<T, Floats>(), to);
  } else {
    return hn::DemoteTo(hn::Rebind<T, Floats>(), values);
  }
}

template <class T>
HWY_INLINE Vec load(const T* source) {
  return widen<T>(hn::LoadU(hn::Rebind<T, Floats>(), source));
}

template <class T>
HWY_INLINE void store(Vec values, T* target) {
  hn::StoreU(narrow<T>(values), hn::Rebind<T, Floats>(), target);
}

/// At most `count` elements, and zeros in the rest.
template <class T>
HWY_INLINE Vec load_first(const T* source, int count) {
  return widen<T>(hn::LoadN(hn::Rebind<T, Floats>(), source, count));
}

/// Stops the compiler from loading a vector again for each instruction that uses it.
template <class V>
HWY_INLINE void keep_in_register([[maybe_unused]] V& vector) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_EMU128 && !HWY_COMPILER_CLANG
  asm("" : "+v"(vector.raw));
#endif
}

/// Whether part of a vector is loaded and stored as fast as a whole one.
constexpr bool kHasMasks = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;

/// The first `count` lanes from elements `stride` apart, and zeros in the rest.
template <class T>
HWY_INLINE Vec load(const T* source, i64 stride, int count) {
  if (HWY_LIKELY(stride == 1 && count >= kLanes)) return load(source);
  if (kHasMasks && stride == 1) return load_first(source, greater(count, 0));
  T elements[kLanes] = {};
  for (int i = 0; i < lesser(count, kLanes); ++i) elements[i] = source[i * stride];
  return load(elements);
}

template <class T>
HWY_INLINE void store(Vec values, T* target, i64 stride, int count) {
  if (HWY_LIKELY(stride == 1 && count >= kLanes)) return store(values, target);
  if (kHasMasks && stride == 1) return hn::StoreN(narrow<T>(values), hn::Rebind<T, Floats>(), target, count);
  T elements[kLanes];
  store(values, elements);
  for (int i = 0; i < lesser(count, kLanes); ++i) target[i * stride] = elements[i];
}

/// Converts `count` elements to f32, and pads them with zeros to whole vectors.
template <class T>
HWY_INLINE void load_row(const T* source, i64 stride, int count, float* HWY_RESTRICT target) {
  int i = 0;
  if (stride == 1) {
    for (; i + kLanes <= count; i += kLanes) store(load(source + i), target + i);
  }
  for (; i < count; i += kLanes) store(load(source + i * stride, stride, count - i), target + i);
}

/// Starts bringing `bytes` into L2. Any address is harmless.
HWY_INLINE void prefetch(const void* start, i64 bytes) {
  for (i64 offset = 0; offset < bytes; offset += 64)
    __builtin_prefetch(static_cast<const std::byte*>(start) + offset, 0, 2);
}

/// Transposes a square of kLanes vectors.
HWY_INLINE void transpose(Vec (&rows)[kLanes]) {
  // AVX2 interleaves only within halves. There the halves change places first, and each set of four rows goes on alone.
  constexpr int kSet = kLanes == 8 ? 4 : kLanes;
  FUSIUM_UNROLL
  for (int i = 0; i < kLanes - kSet; ++i) {
    const Vec lower = hn::ConcatLowerLower(kF, rows[i + kSet], rows[i]);
    rows[i + kSet] = hn::ConcatUpperUpper(kF, rows[i + kSet], rows[i]);
    rows[i] = lower;
  }
  FUSIUM_UNROLL
  for (int round = 1; round < kSet; round *= 2) {
    Vec mixed[kLanes];
    FUSIUM_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const int first = i + i / (kSet / 2) * (kSet / 2);
      const Vec a = rows[first];
      const Vec b = rows[first + kSet / 2];
      mixed[2 * i] = kSet == kLanes ? hn::InterleaveWholeLower(kF, a, b) : hn::InterleaveLower(kF, a, b);
      mixed[2 * i + 1] = kSet == kLanes ? hn::InterleaveWholeUpper(kF, a, b) : hn::InterleaveUpper(kF, a, b);
    }
    FUSIUM_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// The element types, named as to_string(DType) names them.
#pragma once

#include "cuda/kernels/ptx.cuh"

namespace fusium::cuda {

enum class f16 : u16 {};
enum class bf16 : u16 {};
using f32 = float;
using f64 = double;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Selection : Identity<A> {};
template <class A, class B>
struct Selection<false, A, B> : Identity<B> {};
template <bool kFirst, class A, class B>
using Select = typename Selection<kFirst, A, B>::Type;

/// What sums of T are kept in.
template <class T>
using Accumulator = Select<kSame<T, f64>, f64, f32>;

/// Two numbers rounded to a 16-bit type, the first in the low half.
template <class T>
FUSIUM_DEVICE u32 pack(float first, float second) {
  u32 pair;
  if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    static_assert(kSame<T, bf16>);
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <class T>
FUSIUM_DEVICE float unpack(u32 pair, int which) {
  if constexpr (kSame<T, bf16>) {
    return __uint_as_float(which == 0 ? pair << 16 : pair & 0xffff0000);
  } else {
    float halves[2];
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(halves[0]), "=f"(halves[1])
        : "r"(pair));
    return which == 0 ? halves[0] : halves[1];
  }
}

/// Element i of those that a word holds.
template <Kind kKind>
FUSIUM_DEVICE float element_of(u32 word, int i) {
  if constexpr (kKind == Kind::f16 || kKind == Kind::bf16) {
    return unpack<Select<kKind == Kind::f16, f16, bf16>>(word, i);
  } else if constexpr (kKind == Kind::f32) {
    return __uint_as_float(word);
  } else {
    constexpr int kBits = bits_of(kKind);
    using Integer = Select<kKind == Kind::u8 || kKind == Kind::u4, u32, int>;
    return static_cast<float>(static_cast<Integer>(word << (32 - kBits - kBits * i)) >> (32 - kBits));
  }
}

template <class T>
FUSIUM_DEVICE Accumulator<T> widen(T value) {
  if constexpr (sizeof(T) == 2) {
    return unpack<T>(static_cast<u16>(value), 0);
  } else {
    return value;
  }
}

template <class T, class Wide>
FUSIUM_DEVICE T narrow(Wide value) {
  if constexpr (sizeof(T) == 2) {
    return static_cast<T>(static_cast<u16>(pack<T>(static_cast<float>(value), 0)));
  } else {
    return static_cast<T>(value);
  }
}

}  // namespace fusium::cuda

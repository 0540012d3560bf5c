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

template <class T, class Wide>
FUSIUM_DEVICE T narrow(Wide value) {
  if constexpr (sizeof(T) == 2) {
    return static_cast<T>(static_cast<u16>(pack<T>(static_cast<float>(value), 0)));
  } else {
    return static_cast<T>(value);
  }
}

}  // namespace fusium::cuda

// Headers under portable/ are compiled for the host and, by NVRTC, for the GPU. NVRTC has no standard library, so they
// include only each other.
#pragma once

#ifdef __CUDACC__
#define FUSIUM_PORTABLE __host__ __device__ __forceinline__
#define FUSIUM_UNROLL _Pragma("unroll")
#define FUSIUM_MATH(name) name
#else
#define FUSIUM_PORTABLE inline __attribute__((always_inline))
#define FUSIUM_UNROLL _Pragma("GCC unroll 32")
#define FUSIUM_MATH(name) __builtin_##name
#endif

namespace fusium {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long;
using i64 = long;
static_assert(sizeof(i64) == 8, "Fusium needs an LP64 platform");

constexpr float kLog2E = 1.44269504088896340736F;
constexpr float kLn2 = 0.69314718055994530942F;

template <class T>
struct Identity {
  using Type = T;
};
/// A parameter of this type takes no part in deduction, so that ceil_div(some_i64, 8) compiles.
template <class T>
using Same = typename Identity<T>::Type;

template <class T>
FUSIUM_PORTABLE constexpr T lesser(T a, Same<T> b) {
  return b < a ? b : a;
}

template <class T>
FUSIUM_PORTABLE constexpr T greater(T a, Same<T> b) {
  return a < b ? b : a;
}

template <class T>
FUSIUM_PORTABLE constexpr T ceil_div(T value, Same<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FUSIUM_PORTABLE constexpr T round_up(T value, Same<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The places of a word's lowest and highest set bits, of which it has at least one, and their number.
#ifdef __CUDA_ARCH__
FUSIUM_PORTABLE int lowest_bit(u32 word) { return __ffs(static_cast<int>(word)) - 1; }
FUSIUM_PORTABLE int highest_bit(u32 word) { return 31 - __clz(static_cast<int>(word)); }
FUSIUM_PORTABLE int count_bits(u32 word) { return __popc(word); }
#else
FUSIUM_PORTABLE int lowest_bit(u32 word) { return __builtin_ctz(word); }
FUSIUM_PORTABLE int highest_bit(u32 word) { return 31 - __builtin_clz(word); }
FUSIUM_PORTABLE int count_bits(u32 word) { return __builtin_popcount(word); }
#endif

}  // namespace fusium

// f32 as the exact sum of three bf16, which keeps its whole range of exponents. A product is then six of bf16, and
// drops about 2^-24 of itself.
#pragma once

#include "cuda/kernels/mma.cuh"

namespace fusium::cuda {

struct PlanePair {
  int a;
  int b;
};

/// Tensor cores truncate as they add, so the small products come first, while the sum is small too.
FUSIUM_DEVICE constexpr PlanePair plane_product(int index) {
  constexpr PlanePair kOrder[] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};
  return kOrder[index];
}
constexpr int kPlaneProducts = 6;

/// Fewer planes take only the last of those products. Two, with three products, are more than TF32 promises.
FUSIUM_DEVICE constexpr int first_plane_product(int planes) { return kPlaneProducts - planes * (planes + 1) / 2; }

/// Two numbers as kPlanes pairs, the largest first. All parts have the number's sign. Unless kFinite, an infinity ends
/// up in the last, which meets only the other factor's first, and so no zero that the factor itself is not.
template <bool kFinite, int kPlanes>
FUSIUM_DEVICE void split_planes(float even, float odd, u32 (&planes)[kPlanes]) {
  FUSIUM_UNROLL
  for (int plane = 0; plane < kPlanes; ++plane) {
    const bool clamps = !kFinite && plane < kPlanes - 1;
    const u32 first = __float_as_uint(clamps ? clamp_to_finite(even) : even);
    const u32 second = __float_as_uint(clamps ? clamp_to_finite(odd) : odd);
    planes[plane] = __byte_perm(first, second, 0x7632);
    even -= __uint_as_float(first & 0xffff0000);
    odd -= __uint_as_float(second & 0xffff0000);
  }
}

/// The same for many, as floats or as their bits.
template <bool kFinite, class Number, int kCount>
FUSIUM_DEVICE void split_strip(const Number (&numbers)[kCount], u32 (&planes)[3][kCount / 2]) {
  const auto at = [&](int i) { return kSame<Number, u32> ? __uint_as_float(numbers[i]) : numbers[i]; };
  FUSIUM_UNROLL
  for (int i = 0; i < kCount / 2; ++i) {
    u32 pairs[3];
    split_planes<kFinite>(at(2 * i), at(2 * i + 1), pairs);
    FUSIUM_UNROLL
    for (int plane = 0; plane < 3; ++plane) planes[plane][i] = pairs[plane];
  }
}

/// Splits four f32 into planes that are kPlaneBytes apart in shared memory.
template <int kPlaneBytes>
FUSIUM_DEVICE void store_planes(u32 first, const u32* words) {
  u32 planes[3][2];
  split_strip<false>({words[0], words[1], words[2], words[3]}, planes);
  FUSIUM_UNROLL
  for (int plane = 0; plane < 3; ++plane)
    shared_at<uint2>(first + plane * kPlaneBytes) = {planes[plane][0], planes[plane][1]};
}

}  // namespace fusium::cuda

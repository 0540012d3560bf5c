// The register tile that every matrix product on the CPU is made of.
#if defined(FUSIUM_CPU_MICROKERNEL_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_MICROKERNEL_INL
#undef FUSIUM_CPU_MICROKERNEL_INL
#else
#define FUSIUM_CPU_MICROKERNEL_INL
#endif

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// Three quarters of the registers accumulate; the rest hold one step's operands.
constexpr int kAccumulators = HWY_REGISTERS * 3 / 4;

/// The most rows that a tile of kVectors may have. More than 12 would run out of address registers.
template <int kVectors>
constexpr int kMaxRows = lesser(kAccumulators / kVectors, 12);

/// Whether the processor multiplies pairs of bf16 at the rate of single floats.
constexpr bool kHasPairs = HWY_NATIVE_DOT_BF16;

/// How the 32 bits of an operand are read. Pairs of bf16, two steps of the sum with the first in the low half, travel
/// in floats' clothing, so that the code that moves operands serves both.
enum class Words32 : u8 { floats, pairs };

template <Words32 kKind, class V>
HWY_INLINE V multiply_add(V a, V b, V sum) {
  if constexpr (kKind == Words32::floats) {
    return hn::MulAdd(a, b, sum);
  } else {
    static_assert(kKind != Words32::pairs || kHasPairs);
    const hn::Repartition<bf16, Floats> halves;
    Vec unused = hn::Zero(kF);  // The native instruction needs no second sum.
    return hn::ReorderWidenMulAccumulate(kF, hn::BitCast(halves, a), hn::BitCast(halves, b), sum, unused);
  }
}

/// Rounds two vectors to bf16 and joins them lane by lane. A NaN that has a full payload may become zero.
HWY_INLINE Vec make_pairs(Vec first, Vec second) {
  const auto half_ulp = hn::Set(kU, 0x8000);
  const auto low = hn::ShiftRight<16>(hn::Add(hn::BitCast(kU, first), half_ulp));
  return hn::BitCast(kF, hn::OrAnd(low, hn::Add(hn::BitCast(kU, second), half_ulp), hn::Set(kU, 0xffff0000)));
}

/// Calls body(row, vector), unrolled.
template <int kRows, int kVectors, class Body>
HWY_INLINE void for_each_pair(const Body& body) {
  FUSIUM_UNROLL
  for (int row = 0; row < kRows; ++row) {
    FUSIUM_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) body(row, vector);
  }
}

template <int kRows, int kVectors, Words32 kKind = Words32::floats, class Real = float>
struct Tile {
  using Tag = hn::ScalableTag<Real>;
  hn::Vec<Tag> sums[kRows][kVectors];

  HWY_INLINE Tile() {
    for_each([&](int row, int vector) FUSIUM_LAMBDA { sums[row][vector] = hn::Zero(Tag()); });
  }

  template <class Body>
  HWY_INLINE void for_each(const Body& body) const {
    for_each_pair<kRows, kVectors>(body);
  }

  /// Adds scalar_of(row) times the vectors from `b` on.
  template <class Scalar, class B>
  HWY_INLINE void add_step(const Scalar& scalar_of, const B* b) {
    hn::Vec<Tag> columns[kVectors];
    FUSIUM_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      if constexpr (std::is_same_v<B, Real>) {
        columns[vector] = hn::LoadU(Tag(), b + vector * hn::MaxLanes(Tag()));
      } else {
        columns[vector] = load(b + vector * kLanes);
      }
    }
    FUSIUM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto scalar = hn::Set(Tag(), scalar_of(row));
      FUSIUM_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] = multiply_add<kKind>(scalar, columns[vector], sums[row][vector]);
      }
    }
  }

  /// Adds, for each step s, a[row * a_row + s * a_step] times the vectors from b[s * b_step] on.
  template <class B>
  HWY_INLINE void accumulate(const float* a, i64 a_row, i64 a_step, const B* b, i64 b_step, int steps) {
#pragma GCC unroll 4
    for (int step = 0; step < steps; ++step, a += a_step, b += b_step) {
      add_step([&](int row) FUSIUM_LAMBDA { return a[row * a_row]; }, b);
    }
  }
};

/// Covers [begin, end) with calls of body<size>(first): as many as fit of kSize, and then of smaller powers of two.
template <int kSize, class Body>
HWY_INLINE void cover(int begin, int end, const Body& body) {
  for (; begin + kSize <= end; begin += kSize) body.template operator()<kSize>(begin);
  if constexpr (kSize > 1) cover<(kSize > 4 ? 4 : kSize > 2 ? 2 : 1)>(begin, end, body);
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

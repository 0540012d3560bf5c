// Turns the 8- or 4-bit integers of a quantized cache into T, without the conversion unit, which would be too slow: an
// integer put into the low bits of a power of two's mantissa is that power plus itself, and the zero point takes the
// power off again.
#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/sdpa_params.hpp"

namespace fusium::cuda {

/// Two 16-bit numbers, with arithmetic in their own type.
template <class T>
struct Pair {
  u32 bits;

  FUSIUM_DEVICE Pair operator-(Pair other) const { return multiply_add(other, {kSame<T, f16> ? 0xbc00bc00 : 0xbf80bf80}, *this); }
  FUSIUM_DEVICE Pair operator*(Pair other) const { return multiply_add(*this, other, {0x80008000}); }

 private:
  static FUSIUM_DEVICE Pair multiply_add(Pair a, Pair b, Pair c) {
    if constexpr (kSame<T, f16>) {
      asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c.bits) : "r"(a.bits), "r"(b.bits));
    } else {
      asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c.bits) : "r"(a.bits), "r"(b.bits));
    }
    return c;
  }
};

struct alignas(8) WideFactors {
  float scale;
  float zero;
};

template <class T, KvFormat F>
class Dequantizer {
  static constexpr int kBits = F.bits();
  static constexpr u32 kSign = F.values == Kind::s8 || F.values == Kind::s4 ? 1 << (kBits - 1) : 0;
  static constexpr int kZeroBits = F.has_zero_points ? bits_of(F.zero_points) : 0;

  /// Whether T holds the scale and the difference exactly, so that its own product is the rounded f32 one.
  static constexpr bool kPaired = kSame<T, f16>    ? F.scales == Kind::f16 && kZeroBits <= 8
                                  : kSame<T, bf16> ? F.scales == Kind::bf16 && kBits == 4 && kZeroBits <= 4
                                                   : false;
  static constexpr float kOffset = (!kPaired ? 0x1p23F : kSame<T, f16> ? 1024 : 128) + kSign;

 public:
  static constexpr int kInHalf = 16 / kBits;  ///< The elements in half a word.

  /// A group's scale and zero point, ready for use.
  using Factors = Select<kPaired, u32, WideFactors>;

  /// The same on their way from global memory. Nothing waits for them before ready().
  struct Pending {
    u32 scale = 0;
    u32 zero = 0;
    u32 nibble = 0;

    /// Unless `wanted`, every element becomes 0.
    FUSIUM_DEVICE void load(const KvTensor& kv, TokenPlace place, int head, int group, bool wanted) {
      const auto index_in = [&](const SideTensor& t) {
        return t.strides.at(place.outer, head, place.row) + group * t.strides.column;
      };
      constexpr int kScaleBytes = bits_of(F.scales) / 8;
      scale = zero = 0;
      load_global<kScaleBytes>(&scale, static_cast<const u8*>(kv.scales.data) + index_in(kv.scales) * kScaleBytes, wanted);
      if constexpr (F.has_zero_points) {
        const i64 index = index_in(kv.zero_points);
        nibble = kZeroBits == 4 ? index & 1 : 0;
        load_global<ceil_div(kZeroBits, 8)>(
            &zero, static_cast<const u8*>(kv.zero_points.data) + (kZeroBits == 4 ? index >> 1 : index * (kZeroBits / 8)), wanted);
      }
    }

    FUSIUM_DEVICE Factors ready() const {
      const float offset = F.has_zero_points ? kOffset + element_of<F.zero_points>(zero, nibble) : kOffset;
      if constexpr (kPaired) {
        return scale | pack<T>(0, offset);
      } else {
        return {element_of<F.scales>(scale, 0), offset};
      }
    }
  };

  /// Element i of each half of `word`, as a pair of T.
  static FUSIUM_DEVICE u32 pair(u32 word, int i, Factors low, Factors high) {
    if constexpr (kPaired) {
      constexpr u32 kBoth = 0x10001;
      const u32 stored = select_bits(word >> kBits * i, ((1 << kBits) - 1) * kBoth, ((kSame<T, f16> ? 0x6400 : 0x4300) | kSign) * kBoth);
      return dequantize(Pair<T>{stored}, Pair<T>{__byte_perm(low, high, 0x7632)}, Pair<T>{__byte_perm(low, high, 0x5410)}).bits;
    } else {
      return pack<T>(element(word, i, low), element(word, kInHalf + i, high));
    }
  }

  /// All elements of `word` in order, as words of T. factors_of(i) are element i's.
  template <class FactorsOf>
  static FUSIUM_DEVICE void in_order(u32 word, FactorsOf factors_of, u32* result) {
    FUSIUM_UNROLL
    for (int i = 0; i < (kPaired ? kInHalf : 2 * kInHalf); i += 2) {
      if constexpr (kPaired) {
        const u32 even = pair(word, i, factors_of(i), factors_of(kInHalf + i));
        const u32 odd = pair(word, i + 1, factors_of(i + 1), factors_of(kInHalf + i + 1));
        result[i / 2] = __byte_perm(even, odd, 0x5410);
        result[(kInHalf + i) / 2] = __byte_perm(even, odd, 0x7632);
      } else if constexpr (kSame<T, f32>) {
        result[i] = __float_as_uint(element(word, i, factors_of(i)));
        result[i + 1] = __float_as_uint(element(word, i + 1, factors_of(i + 1)));
      } else {
        result[i / 2] = pack<T>(element(word, i, factors_of(i)), element(word, i + 1, factors_of(i + 1)));
      }
    }
  }

 private:
  /// (word & mask) ^ flip. Written so, it takes two instructions, since each can hold only one constant.
  static FUSIUM_DEVICE u32 select_bits(u32 word, u32 mask, u32 flip) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flip));
    return word;
  }

  static FUSIUM_DEVICE float element(u32 word, int i, WideFactors factors) {
    constexpr u32 kEach = 0x01010101;
    const u32 bytes = kBits == 8 ? word ^ kSign * kEach : select_bits(word >> i % 2 * 4, 15 * kEach, kSign * kEach);
    const float stored = __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440 + i * kBits / 8));
    return dequantize(stored, factors.zero, factors.scale);
  }
};

}  // namespace fusium::cuda

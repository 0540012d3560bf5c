// Turns the 8- or 4-bit integers of a quantized cache into T, without the conversion unit, which would be too slow: an
// integer put into the low bits of a power of two's mantissa is that power plus itself, and the zero point takes the
// power off again.
#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/head_tokens.cuh"
#include "cuda/kernels/sdpa_params.hpp"

namespace fusium::cuda {

/// Two 16-bit numbers, with arithmetic in their own type.
template <class T>
struct Pair {
  u32 bits;

  FUSIUM_DEVICE Pair operator-(Pair other) const {
    return multiply_add(other, {kSame<T, f16> ? 0xbc00bc00 : 0xbf80bf80}, *this);
  }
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

/// The bit whose flipping makes a signed integer an unsigned one, greater by as much.
FUSIUM_DEVICE constexpr u32 sign_of(Kind kind) { return kind == Kind::s8 ? 128 : kind == Kind::s4 ? 8 : 0; }

template <class T, KvFormat F>
class Dequantizer {
  static constexpr int kBits = F.bits();
  static constexpr u32 kSign = sign_of(F.values);
  static constexpr int kZeroBits = F.has_zero_points ? bits_of(F.zero_points) : 0;

  /// Whether T holds the scale and the difference exactly, so that its own product is the rounded f32 one.
  static constexpr bool kPaired = kSame<T, f16>    ? F.scales == Kind::f16 && kZeroBits <= 8
                                  : kSame<T, bf16> ? F.scales == Kind::bf16 && kBits == 4 && kZeroBits <= 4
                                                   : false;
  static constexpr u32 kPower = kSame<T, f16> ? 0x6400 : 0x4300;  ///< 1024 or 128, whose last bit counts 1.
  static constexpr float kOffset = (!kPaired ? 0x1p23F : kSame<T, f16> ? 1024 : 128) + kSign;

 public:
  static constexpr int kInHalf = 16 / kBits;  ///< The elements in half a word.

  /// A group's scale and zero point, ready for use.
  using Factors = Select<kPaired, u32, WideFactors>;

  /// The same on their way from global memory. Nothing waits for them before ready().
  struct Pending {
    u32 scale = 0;
    u32 zero = 0;
    u32 shift = 0;

    FUSIUM_DEVICE Factors ready() const {
      if constexpr (kPaired) {
        // As the elements, the zero point goes into the mantissa of the power.
        constexpr u32 kZeroSign = F.has_zero_points ? sign_of(F.zero_points) : 0;
        if constexpr (kSign >= kZeroSign) {
          const u32 point = F.has_zero_points ? select_bits(zero >> shift, (1 << kZeroBits) - 1, kZeroSign) : 0;
          return scale + ((point + kPower + kSign - kZeroSign) << 16);
        }
        return scale | pack<T>(0, offset());
      } else {
        return {element_of<F.scales>(scale, 0), offset()};
      }
    }

   private:
    FUSIUM_DEVICE float offset() const {
      return F.has_zero_points ? kOffset + element_of<F.zero_points>(zero >> shift, 0) : kOffset;
    }
  };

  /// One head's scales and zero points, from `first_group` on.
  template <bool kPaged>
  class Source {
   public:
    FUSIUM_DEVICE Source(const KvTensor& kv, int batch, int head, int first_group = 0)
        : scales_(kv.scales, batch, head, first_group), zero_points_(kv.zero_points, batch, head, first_group) {}

    /// Unless `wanted`, every element becomes 0.
    FUSIUM_DEVICE Pending load(TokenPlace place, int group, bool wanted) const {
      Pending pending;
      load_global<bits_of(F.scales) / 8>(&pending.scale, reinterpret_cast<const void*>(scales_.at(place, group)),
                                         wanted);
      if constexpr (F.has_zero_points) {
        const u64 address = zero_points_.at(place, group);
        pending.shift = kZeroBits == 4 ? address % 2 * 4 : 0;
        load_global<ceil_div(kZeroBits, 8)>(
            &pending.zero, reinterpret_cast<const void*>(kZeroBits == 4 ? address / 2 : address), wanted);
      }
      return pending;
    }

   private:
    HeadTokens<kPaged, bits_of(F.scales)> scales_;
    HeadTokens<kPaged, kZeroBits, kZeroBits == 4> zero_points_;
  };

  /// Element i of each half of `word`, as a pair of T.
  static FUSIUM_DEVICE u32 pair(u32 word, int i, Factors low, Factors high) {
    if constexpr (kPaired) {
      return paired(word >> kBits * i, low, high);
    } else {
      return pack<T>(element(word, i, low), element(word, kInHalf + i, high));
    }
  }

  /// All elements of `word` in order, as words of T. factors_of(i) are element i's.
  template <class FactorsOf>
  static FUSIUM_DEVICE void in_order(u32 word, FactorsOf factors_of, u32* result) {
    FUSIUM_UNROLL
    for (int i = 0; i < 2 * kInHalf; i += 2) {
      if constexpr (kPaired) {
        const int byte = i * kBits / 8;
        result[i / 2] =
            paired(__byte_perm(word, word >> kBits, 0x400 + byte * 0x101), factors_of(i), factors_of(i + 1));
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

  /// Of the lowest element of each half of `word`.
  static FUSIUM_DEVICE u32 paired(u32 word, u32 low, u32 high) {
    constexpr u32 kBoth = 0x10001;
    const Pair<T> stored{select_bits(word, ((1 << kBits) - 1) * kBoth, (kPower | kSign) * kBoth)};
    return dequantize(stored, Pair<T>{__byte_perm(low, high, 0x7632)}, Pair<T>{__byte_perm(low, high, 0x5410)}).bits;
  }

  static FUSIUM_DEVICE float element(u32 word, int i, WideFactors factors) {
    constexpr u32 kEach = 0x01010101;
    const u32 bytes = kBits == 8 ? word ^ kSign * kEach : select_bits(word >> i % 2 * 4, 15 * kEach, kSign * kEach);
    const float stored = __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440 + i * kBits / 8));
    return dequantize(stored, factors.zero, factors.scale);
  }
};

}  // namespace fusium::cuda

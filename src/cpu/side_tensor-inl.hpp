// Reads tensors whose type is known only at run time, as f32.
#if defined(FUSIUM_CPU_SIDE_TENSOR_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SIDE_TENSOR_INL
#undef FUSIUM_CPU_SIDE_TENSOR_INL
#else
#define FUSIUM_CPU_SIDE_TENSOR_INL
#endif

#include "core/portable/side_tensor.hpp"
#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// Calls body<kind>() if `kind` is one of those listed.
template <Kind... kKinds, class Body>
HWY_INLINE void with_kind(Kind kind, const Body& body) {
  ((kind == kKinds ? body.template operator()<kKinds>() : void()), ...);
}

/// Turns 4-bit elements into floats without a conversion. Each lane gets a copy of its byte and keeps its own nibble,
/// under an exponent at which the nibble's lowest bit counts 1. The lane then holds the element plus offset().
template <Kind kKind>
class Nibbles {
 public:
  HWY_INLINE Nibbles()
      : bytes_(hn::ShiftRight<1>(hn::Iota(kU, 0))),
        mask_(by_turns(0x0f, 0xf0)),
        offset_(by_turns(std::bit_cast<u32>(0x1p23F) | kSign, std::bit_cast<u32>(0x1p19F) | kSign << 4)) {}

  /// From element `index` on, which is even.
  [[nodiscard]] HWY_INLINE Vec load(const void* data, i64 index) const {
    using Word = hwy::UnsignedFromSize<kLanes / 2>;
    Word word = 0;
    hwy::CopyBytes<sizeof(word)>(static_cast<const u8*>(data) + (index >> 1), &word);
    const auto copies = hn::BitCast(kU, hn::Set(hn::Repartition<Word, Floats>(), word));
    return hn::BitCast(kF, hn::Xor(hn::And(hn::TableLookupBytes(copies, bytes_), mask_), offset_));
  }
  [[nodiscard]] HWY_INLINE Vec offset() const { return hn::BitCast(kF, offset_); }

 private:
  static HWY_INLINE hn::Vec<Words> by_turns(u32 even, u32 odd) {
    return hn::OddEven(hn::Set(kU, odd), hn::Set(kU, even));
  }

  static constexpr u32 kSign = kKind == Kind::s4 ? 8 : 0;  ///< Flipping it adds 8.
  hn::Vec<Words> bytes_;
  hn::Vec<Words> mask_;
  hn::Vec<Words> offset_;
};

/// The same for whole bytes or more, which have no offset.
template <Kind kKind>
class WholeElements {
 public:
  [[nodiscard]] HWY_INLINE Vec load(const void* data, i64 index) const {
    if constexpr (is_floating(kKind)) {
      using T = std::conditional_t<kKind == Kind::f32, float, std::conditional_t<kKind == Kind::f16, f16, bf16>>;
      return HWY_NAMESPACE::load(static_cast<const T*>(data) + index);
    } else if constexpr (kKind == Kind::s32) {
      return hn::ConvertTo(kF, hn::LoadU(kIntegers, static_cast<const int*>(data) + index));
    } else {
      using T = std::conditional_t<kKind == Kind::s8, std::int8_t, u8>;
      const auto bytes = hn::LoadU(hn::Rebind<T, Floats>(), static_cast<const T*>(data) + index);
      return hn::ConvertTo(kF, hn::PromoteTo(kIntegers, bytes));
    }
  }
  [[nodiscard]] HWY_INLINE Vec offset() const { return splat(-0.0F); }

 private:
  static constexpr hn::RebindToSigned<Floats> kIntegers{};
};

template <Kind kKind>
using Elements = std::conditional_t<bits_of(kKind) == 4, Nibbles<kKind>, WholeElements<kKind>>;

/// Converts `count` elements, `stride` apart.
template <Kind kKind>
HWY_INLINE void read_run(const void* data, i64 start, i64 stride, int count, float* HWY_RESTRICT target) {
  int i = 0;
  if (stride == 1 && (bits_of(kKind) > 4 || start % 2 == 0)) {
    const Elements<kKind> elements;
    for (; i + kLanes <= count; i += kLanes) {
      const Vec values = elements.load(data, start + i);
      store(bits_of(kKind) == 4 ? hn::Sub(values, elements.offset()) : values, target + i);
    }
  }
#pragma GCC unroll 1
  for (; i < count; ++i) target[i] = read_element(data, kKind, start + i * stride);
}

/// Converts `rows` x `columns` elements from `start` on into one dense array, and pads it to whole vectors with zeros.
HWY_NOINLINE inline void read_elements(const SideTensor& tensor, i64 start, int rows, int columns, float* target) {
  i64 stride = tensor.strides.column;
  const i64 row_stride = tensor.strides.row;
  if (rows * columns % kLanes != 0) store(hn::Zero(kF), target + rows * columns / kLanes * kLanes);
  if (columns == 1 || row_stride == columns * stride) {
    if (columns == 1) stride = row_stride;
    columns *= rows;
    rows = 1;
  }
  const Kind kind = tensor.kind == Kind::boolean ? Kind::u8 : tensor.kind;
  with_kind<Kind::f16, Kind::bf16, Kind::f32, Kind::u8, Kind::s8, Kind::u4, Kind::s4, Kind::s32>(
      kind, [&]<Kind kKind>() FUSIUM_LAMBDA {
        for (int row = 0; row < rows; ++row)
          read_run<kKind>(tensor.data, start + row * row_stride, stride, columns, target + row * columns);
      });
}

/// Starts bringing such elements into L2, if their rows are contiguous.
HWY_INLINE void prefetch_elements(const SideTensor& tensor, i64 start, int rows, int columns) {
  const int bits = bits_of(tensor.kind);
  const std::byte* first = static_cast<const std::byte*>(tensor.data) + (start * bits >> 3);
  const i64 pitch = tensor.strides.row * bits >> 3;
  const i64 bytes = (columns * bits + 7) >> 3;
  if (pitch <= bytes) return prefetch(first, (rows - 1) * pitch + bytes);
  for (int row = 0; row < rows; ++row) prefetch(first + row * pitch, bytes);
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// Reads tensors whose type is known only at run time, as f32.
#if defined(FUSIUM_CPU_SIDE_TENSOR_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SIDE_TENSOR_INL
#undef FUSIUM_CPU_SIDE_TENSOR_INL
#else
#define FUSIUM_CPU_SIDE_TENSOR_INL
#endif

#include <utility>

#include "core/portable/side_tensor.hpp"
#include "cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

constexpr hn::RebindToSigned<Floats> kI;

/// Calls body<value>() if `value` is one of those listed.
template <auto... kValues, class Value, class Body>
HWY_INLINE void with_one_of(Value value, const Body& body) {
  ((value == kValues ? body.template operator()<kValues>() : void()), ...);
}

/// Has the compiler finish a step for the whole bundle before the next, rather than one vector's chain after another.
template <int kCount>
HWY_INLINE Bundle<kCount> in_step(Bundle<kCount> bundle) {
  FUSIUM_UNROLL
  for (Vec& part : bundle.parts) keep_in_register(part);
  return bundle;
}

/// The integers of 4 or 8 bits that are converted at once.
constexpr int kBatch = 32;
constexpr int kBatchVectors = kBatch / kLanes;

/// What convert_batches adds to each element, to make it unsigned.
constexpr float excess_of(Kind kind) { return kind == Kind::s8 ? 128 : kind == Kind::s4 ? 8 : 0; }

/// Each block of 16 bytes in a vector gets a copy of 16 elements, from which its lanes pick their own. That keeps to
/// shuffles within blocks, which are the cheap ones.
template <Kind kKind, int kBatches>
HWY_INLINE Bundle<kBatches * kBatchVectors> convert_batches(const std::byte* source) {
  const hn::Repartition<u8, Floats> bytes;
  const auto block_at = [&](int index) FUSIUM_LAMBDA {
    const auto block = hn::LoadDup128(bytes, reinterpret_cast<const u8*>(source) + 16 * index);
    return excess_of(kKind) == 0 ? block : hn::Xor(block, hn::Set(bytes, kKind == Kind::s4 ? 0x88 : 0x80));
  };
  hn::Vec<decltype(bytes)> blocks[2 * kBatches];
  FUSIUM_UNROLL
  for (int i = 0; i < 2 * kBatches; i += 2) {
    if constexpr (bits_of(kKind) == 8) {
      blocks[i] = block_at(i);
      blocks[i + 1] = block_at(i + 1);
    } else {
      const auto even = hn::And(block_at(i / 2), hn::Set(bytes, 15));
      const auto odd = hn::ShiftRight<4>(block_at(i / 2));
      blocks[i] = hn::InterleaveLower(bytes, even, odd);
      blocks[i + 1] = hn::InterleaveUpper(bytes, even, odd);
    }
  }
  using Result = Bundle<kBatches * kBatchVectors>;
  const Result picked = in_step(Result::of([&](int v) FUSIUM_LAMBDA {
    const auto picks = hn::Iota(kU, 0x80808000 + v * kLanes % 16);  // A set top bit picks zero.
    return hn::BitCast(kF, hn::TableLookupBytesOr0(blocks[v * kLanes / 16], picks));
  }));
  return in_step(Result::of([&](int v) FUSIUM_LAMBDA { return hn::ConvertTo(kF, hn::BitCast(kI, picked[v])); }));
}

/// Converts `count` elements, `stride` apart.
template <Kind kKind>
HWY_INLINE void read_run(const void* data, i64 start, i64 stride, int count, float* HWY_RESTRICT target) {
  int i = 0;
  if constexpr (is_floating(kKind)) {
    using T = std::conditional_t<kKind == Kind::f32, float, std::conditional_t<kKind == Kind::f16, f16, bf16>>;
    for (; stride == 1 && i + kLanes <= count; i += kLanes)
      store(load(static_cast<const T*>(data) + start + i), target + i);
  } else if constexpr (kKind == Kind::s32) {
    for (; stride == 1 && i + kLanes <= count; i += kLanes)
      store(hn::ConvertTo(kF, hn::LoadU(kI, static_cast<const int*>(data) + start + i)), target + i);
  } else if (stride == 1 && start * bits_of(kKind) % 8 == 0) {
    for (; i + kBatch <= count; i += kBatch) {
      const auto* const source = static_cast<const std::byte*>(data) + ((start + i) * bits_of(kKind) >> 3);
      const auto values = convert_batches<kKind, 1>(source) - excess_of(kKind);
      FUSIUM_UNROLL
      for (int v = 0; v < kBatchVectors; ++v) store(values[v], target + i + v * kLanes);
    }
  }
#pragma GCC unroll 1
  for (; i < count; ++i) target[i] = read_element(data, kKind, start + i * stride);
}

template <int kBytes>
HWY_INLINE void gather_rows(const std::byte* source, i64 pitch, int rows, std::byte* target) {
  for (int row = 0; row < rows; ++row) hwy::CopyBytes<kBytes>(source + row * pitch, target + row * kBytes);
}

/// Converts `rows` x `columns` elements from `start` on into one dense array, and pads it to whole vectors with zeros.
HWY_NOINLINE inline void read_elements(const SideTensor& tensor, i64 start, int rows, int columns, float* target) {
  const void* data = tensor.data;
  i64 stride = columns == 1 ? 1 : tensor.strides.column;
  const i64 row_stride = tensor.strides.row;
  if (rows * columns % kLanes != 0) store(hn::Zero(kF), target + rows * columns / kLanes * kLanes);

  // Rows shorter than a vector, as a token's scales are, are brought together first.
  constexpr int kShortRow = 16;
  constexpr int kMaxGatheredRows = 256;
  std::byte gathered[kMaxGatheredRows * kShortRow];
  const int bits = bits_of(tensor.kind);
  bool dense = rows == 1 || row_stride == columns * stride;
  const auto row_bits = static_cast<unsigned>(columns * bits);
  if (!dense && stride == 1 && rows <= kMaxGatheredRows && std::has_single_bit(row_bits) && row_bits <= 8 * kShortRow &&
      ((start | row_stride | columns) * bits) % 8 == 0) {
    const std::byte* const source = static_cast<const std::byte*>(data) + (start * bits >> 3);
    with_one_of<8, 16, 32, 64, 128>(columns * bits, [&]<int kBits>() FUSIUM_LAMBDA {
      gather_rows<kBits / 8>(source, row_stride * bits >> 3, rows, gathered);
    });
    data = gathered;
    start = 0;
    dense = true;
  }
  if (dense) columns *= std::exchange(rows, 1);
  with_one_of<Kind::f16, Kind::bf16, Kind::f32, Kind::u8, Kind::s8, Kind::u4, Kind::s4, Kind::s32>(
      tensor.kind == Kind::boolean ? Kind::u8 : tensor.kind, [&]<Kind kKind>() FUSIUM_LAMBDA {
        for (int row = 0; row < rows; ++row)
          read_run<kKind>(data, start + row * row_stride, stride, columns, target + row * columns);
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

// Brings K and V to the kernels, from whatever layout, pages and quantization they have.
#if defined(FUSIUM_CPU_SDPA_CACHE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_CACHE_INL
#undef FUSIUM_CPU_SDPA_CACHE_INL
#else
#define FUSIUM_CPU_SDPA_CACHE_INL
#endif

#include "cpu/sdpa_common-inl.hpp"
#include "cpu/side_tensor-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// The shared formula is compiled for no instruction set, so it gets the compiler's vectors instead of Highway's.
HWY_INLINE Vec dequantized(Vec stored, Vec zero_point, Vec scale) {
  using Plain [[gnu::vector_size(sizeof(Vec))]] = float;
  return __builtin_bit_cast(Vec, dequantize(__builtin_bit_cast(Plain, stored), __builtin_bit_cast(Plain, zero_point),
                                            __builtin_bit_cast(Plain, scale)));
}

/// One sequence and head of K or of V.
class CacheReader {
 public:
  CacheReader(const KvTensor& tensor, const PageTable& pages, int batch, int head)
      : tensor_(tensor),
        pages_(pages),
        batch_(batch),
        head_(head),
        groups_(tensor.columns / tensor.group),
        bits_(bits_of(tensor.values.kind)) {}

  /// Whether its rows are whole vectors of floating-point numbers.
  [[nodiscard]] bool readable_in_place() const { return !quantized() && contiguous() && tensor_.columns % kLanes == 0; }

  /// The bytes of a row, or 0 unless it is contiguous.
  [[nodiscard]] int row_bytes() const { return contiguous() ? tensor_.columns * bits_ / 8 : 0; }

  [[nodiscard]] i64 head_pitch() const { return tensor_.values.strides.head * bits_ >> 3; }

  /// Where each of these keys' rows begins.
  HWY_INLINE void locate_rows(Range keys, const std::byte** rows) const {
    const i64 pitch = tensor_.values.strides.row * bits_ >> 3;
    for_each_stretch(keys, [&](TokenPlace place, int first, int count) FUSIUM_LAMBDA {
      const std::byte* row = row_at(place);
      for (int i = 0; i < count; ++i, row += pitch) rows[first + i] = row;
    });
  }

  /// Converts at most a block of rows to f32, and pads each with zeros to whole vectors.
  HWY_NOINLINE void convert(Range keys, float* target, i64 pitch) const {
    if (tensor_.columns == 0) return;
    if (has_vector_groups()) {
      return with_one_of<Kind::u8, Kind::s8, Kind::u4, Kind::s4>(tensor_.values.kind, [&]<Kind kKind>() FUSIUM_LAMBDA {
        if (tensor_.group % kBatch == 0) return convert_by_group<kKind, kBatchVectors>(keys, target, pitch);
        convert_by_group<kKind, 1>(keys, target, pitch);
      });
    }
    for_each_stretch(keys, [&](TokenPlace place, int first, int count) FUSIUM_LAMBDA {
      if (quantized()) return convert_by_column(place, count, target + first * pitch, pitch);
      convert_plain(place, count, target + first * pitch, pitch);
    });
  }

  /// The same in bf16, as pair_columns leaves them.
  HWY_NOINLINE void convert_to_column_pairs(Range keys, float* target, i64 pitch) const {
    const int count = keys.end - keys.begin;
    const int columns = tensor_.columns;
    if (!holds_bf16()) {
      convert(keys, target, pitch);
      return pair_columns(target, pitch, count, columns);
    }
    const hn::Repartition<bf16, Floats> halves;
    const std::byte* rows[kMaxBlockKeys];
    locate_rows(keys, rows);
    for (int key = 0; key < count; ++key, target += pitch) {
      if (key + kRowsAhead < count) HWY_NAMESPACE::prefetch(rows[key + kRowsAhead], row_bytes());
      const auto* const row = reinterpret_cast<const bf16*>(rows[key]);
      int i = 0;
      for (; i + 2 * kLanes <= columns; i += 2 * kLanes)
        store(hn::BitCast(kF, hn::LoadU(halves, row + i)), target + i / 2);
      if (i < columns) store(hn::BitCast(kF, hn::LoadN(halves, row + i, kLanes)), target + i / 2);
    }
  }

  /// And as pair_rows leaves them. The target has room for the rows unpaired.
  HWY_NOINLINE void convert_to_row_pairs(Range keys, float* target, i64 pitch) const {
    const int count = keys.end - keys.begin;
    if (!holds_bf16()) {
      convert(keys, target, pitch);
      return pair_rows(target, pitch, count, tensor_.columns, target, pitch);
    }
    const std::byte* rows[kMaxBlockKeys];
    locate_rows(keys, rows);
    const auto row_of = [&](int key) FUSIUM_LAMBDA {
      if (key + kRowsAhead < count) HWY_NAMESPACE::prefetch(rows[key + kRowsAhead], row_bytes());
      return reinterpret_cast<const bf16*>(rows[key]);
    };
    pair_rows(row_of, count, tensor_.columns, target, pitch);
  }

  /// Starts bringing these keys' scales and zero points into L2, for this head and the `heads` - 1 after it.
  HWY_INLINE void prefetch_factors(Range keys, int heads) const {
    if (!quantized()) return;
    for_each_stretch(keys, [&](TokenPlace place, int, int count) FUSIUM_LAMBDA {
      for (const SideTensor* side : {&tensor_.scales, &tensor_.zero_points}) {
        if (side->data == nullptr) continue;
        const i64 head_stride = side->strides.head;
        const bool adjoin = head_stride <= groups_;
        for (int head = 0; head < (adjoin ? 1 : heads); ++head)
          prefetch_elements(*side, start_of(*side, place) + head * head_stride, count,
                            adjoin ? groups_ * heads : groups_);
      }
    });
  }

 private:
  static constexpr int kMaxGroups = SdpaProblem::kMaxHeadSize / kBatch;  ///< For convert_by_group.
  static constexpr int kRowsAhead = 8;
  /// Room for a row's floats, and for a vector stored at their end.
  static constexpr int kRowRoom = SdpaProblem::kMaxHeadSize + kLanes;

  [[nodiscard]] bool quantized() const { return tensor_.scales.data != nullptr; }
  [[nodiscard]] bool holds_bf16() const { return readable_in_place() && tensor_.values.kind == Kind::bf16; }
  [[nodiscard]] bool contiguous() const { return tensor_.values.strides.column == 1; }
  [[nodiscard]] bool has_vector_groups() const {
    return quantized() && contiguous() && tensor_.columns % kBatch == 0 && tensor_.group % kLanes == 0 &&
           groups_ <= kMaxGroups;
  }
  [[nodiscard]] i64 start_of(const SideTensor& side, TokenPlace place) const {
    return side.strides.at(place.outer, head_, place.row);
  }
  [[nodiscard]] const std::byte* row_at(TokenPlace place) const {
    return static_cast<const std::byte*>(tensor_.values.data) + (start_of(tensor_.values, place) * bits_ >> 3);
  }

  /// Calls body(place, index among `keys`, count) for each stretch of them that lies in one page.
  template <class Body>
  HWY_INLINE void for_each_stretch(Range keys, const Body& body) const {
    const int page = pages_.pages.data != nullptr ? 1 << pages_.size_log2 : Sequences::kUnbounded;
    for (int key = keys.begin; key < keys.end;) {
      const TokenPlace place = pages_.locate(batch_, key);
      const int count = lesser(keys.end - key, page - place.row);
      body(place, key - keys.begin, count);
      key += count;
    }
  }

  HWY_INLINE void convert_plain(TokenPlace place, int count, float* target, i64 pitch) const {
    const HeadStrides strides = tensor_.values.strides;
    const int columns = tensor_.columns;
    with_element_type(static_cast<DType>(tensor_.values.kind), [&]<class T>(T) FUSIUM_LAMBDA {
      const T* const source = static_cast<const T*>(tensor_.values.data) + start_of(tensor_.values, place);
      if (strides.row == 1 && strides.column > 1) {  // Transposed in memory.
        for (int row = 0; row < count; row += kLanes) {
          for (int column = 0; column < columns; column += kLanes) {
            Vec square[kLanes];
            for (int i = 0; i < kLanes; ++i)
              square[i] = load(source + row + (column + i) * strides.column, 1, column + i < columns ? count - row : 0);
            transpose(square);
            for (int i = 0; i < lesser(kLanes, count - row); ++i) store(square[i], target + (row + i) * pitch + column);
          }
        }
        return;
      }
      for (int row = 0; row < count; ++row) {
        if (row + kRowsAhead < count)
          HWY_NAMESPACE::prefetch(source + (row + kRowsAhead) * strides.row, columns * sizeof(T));
        load_row(source + row * strides.row, strides.column, columns, target + row * pitch);
      }
    });
  }

  /// The scales or zero points of `rows` tokens, for each of their groups.
  HWY_INLINE void read_factors(const SideTensor& side, TokenPlace place, int rows, float* target) const {
    if (side.data != nullptr) return read_elements(side, start_of(side, place), rows, groups_, target);
    for (int i = 0; i < rows * groups_; i += kLanes) store(hn::Zero(kF), target + i);
  }

  /// For groups that are multiples of kSpan vectors. A value is one multiply-add away from its group's origin, the
  /// value of a stored 0.
  template <Kind kKind, int kSpan>
  HWY_NOINLINE void convert_by_group(Range keys, float* HWY_RESTRICT target, i64 pitch) const {
    constexpr int kRoom = kMaxBlockKeys * kMaxGroups + kLanes;
    const i64 count = keys.end - keys.begin;
    const i64 groups = groups_;
    HWY_ALIGN float scales[kRoom];
    HWY_ALIGN float origins[kRoom];
    const std::byte* rows[kMaxBlockKeys];
    locate_rows(keys, rows);
    for_each_stretch(keys, [&](TokenPlace place, int first, int size) FUSIUM_LAMBDA {
      read_factors(tensor_.scales, place, size, scales + first * groups);
      read_factors(tensor_.zero_points, place, size, origins + first * groups);
    });
    for (int i = 0; i < count * groups; i += kLanes)
      store(dequantized(splat(-excess_of(kKind)), load(origins + i), load(scales + i)), origins + i);

    cover<greater(8 / kBatchVectors, 1)>(0, tensor_.columns / kBatch, [&]<int kBatches>(int first) FUSIUM_LAMBDA {
      using Values = Bundle<kBatches * kBatchVectors>;
      i64 group_of[kBatches * kBatchVectors / kSpan];
      for (int i = 0; i < std::ssize(group_of); ++i)
        group_of[i] = (first * kBatch + i * kSpan * kLanes) / tensor_.group;
      const i64 column = i64{first} * kBatch;
      for (i64 row = 0; row < count; ++row) {
        const auto spread = [&](const float* factors) FUSIUM_LAMBDA {
          return Values::of([&](int v) FUSIUM_LAMBDA { return splat(factors[row * groups + group_of[v / kSpan]]); });
        };
        const Values stored = convert_batches<kKind, kBatches>(rows[row] + column * bits_of(kKind) / 8);
        const Values values = in_step(fma(stored, spread(scales), spread(origins)));
        FUSIUM_UNROLL
        for (int v = 0; v < kBatches * kBatchVectors; ++v) store(values[v], target + row * pitch + column + v * kLanes);
      }
    });
  }

  /// One token's scales or zero points, for each of its columns.
  HWY_INLINE void spread_factors(const SideTensor& side, TokenPlace place, float* target) const {
    const int group = tensor_.group;
    if (group == 1) return read_factors(side, place, 1, target);
    HWY_ALIGN float factors[kRowRoom];
    read_factors(side, place, 1, factors);
    for (int g = 0; g < groups_; ++g) {
      for (int i = 0; i < group; i += kLanes) store(splat(factors[g]), target + g * group + i);
    }
    store(hn::Zero(kF), target + tensor_.columns);
  }

  /// For any groups and strides.
  HWY_NOINLINE void convert_by_column(TokenPlace place, int count, float* target, i64 pitch) const {
    HWY_ALIGN float scales[kRowRoom];
    HWY_ALIGN float zero_points[kRowRoom];
    const int columns = tensor_.columns;
    for (int row = 0; row < count; ++row, ++place.row, target += pitch) {
      if (row == 0 || tensor_.scales.strides.row != 0) spread_factors(tensor_.scales, place, scales);
      if (row == 0 || tensor_.zero_points.strides.row != 0) spread_factors(tensor_.zero_points, place, zero_points);
      read_elements(tensor_.values, start_of(tensor_.values, place), 1, columns, target);
      for (int i = 0; i < columns; i += kLanes)
        store(dequantized(load(target + i), load(zero_points + i), load(scales + i)), target + i);
    }
  }

  const KvTensor& tensor_;
  const PageTable& pages_;
  int batch_;
  int head_;
  int groups_;
  int bits_;
};

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

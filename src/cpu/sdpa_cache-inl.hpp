// Brings K and V to the kernels, from whatever layout, pages and quantization they have.
#if defined(FUSIUM_CPU_SDPA_CACHE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_CACHE_INL
#undef FUSIUM_CPU_SDPA_CACHE_INL
#else
#define FUSIUM_CPU_SDPA_CACHE_INL
#endif

#include "cpu/sdpa_run.hpp"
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
  CacheReader(const SdpaRun& run, const SdpaTask& task, const KvTensor& tensor)
      : tensor_(tensor),
        pages_(run.pages),
        batch_(task.batch),
        head_(task.kv_head),
        groups_(tensor.columns / tensor.group) {}

  /// Whether its rows are whole vectors of floating-point numbers.
  [[nodiscard]] bool readable_in_place() const { return !quantized() && whole_vectors(); }

  template <class T>
  HWY_INLINE void locate_rows(Range keys, const T** rows) const {
    const i64 stride = tensor_.values.strides.row;
    for_each_stretch(keys, [&](TokenPlace place, int first, int count) FUSIUM_LAMBDA {
      const T* const start = static_cast<const T*>(tensor_.values.data) + start_of(tensor_.values, place);
      for (int i = 0; i < count; ++i) rows[first + i] = start + i * stride;
    });
  }

  /// Converts these keys' rows to f32, and pads each with zeros to whole vectors.
  HWY_NOINLINE void convert(Range keys, float* target, i64 pitch) const {
    if (tensor_.columns == 0) return;
    for_each_stretch(keys, [&](TokenPlace place, int first, int count) FUSIUM_LAMBDA {
      float* const rows = target + first * pitch;
      if (!quantized()) return convert_plain(place, count, rows, pitch);
      if (!whole_vectors() || tensor_.group % kLanes != 0) return convert_by_column(place, count, rows, pitch);
      with_kind<Kind::u8, Kind::s8, Kind::u4, Kind::s4>(
          tensor_.values.kind, [&]<Kind kKind>() FUSIUM_LAMBDA { convert_by_group<kKind>(place, count, rows, pitch); });
    });
  }

  /// Starts bringing all that these keys need into L2.
  HWY_NOINLINE void prefetch(Range keys) const {
    for_each_stretch(keys, [&](TokenPlace place, int, int count) FUSIUM_LAMBDA {
      prefetch_elements(tensor_.values, start_of(tensor_.values, place), count, tensor_.columns);
      for (const SideTensor* side : {&tensor_.scales, &tensor_.zero_points}) {
        if (side->data != nullptr) prefetch_elements(*side, start_of(*side, place), count, groups_);
      }
    });
  }

 private:
  /// Scales or zero points, converted at once.
  static constexpr int kFactors = 1024;
  static_assert(kFactors >= SdpaProblem::kMaxHeadSize + kLanes);

  [[nodiscard]] bool quantized() const { return tensor_.scales.data != nullptr; }
  [[nodiscard]] bool whole_vectors() const {
    return tensor_.values.strides.column == 1 && tensor_.columns % kLanes == 0;
  }
  [[nodiscard]] i64 start_of(const SideTensor& side, TokenPlace place) const {
    return side.strides.at(place.outer, head_, place.row);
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
        if (row + 8 < count) HWY_NAMESPACE::prefetch(source + (row + 8) * strides.row, columns * sizeof(T));
        load_row(source + row * strides.row, strides.column, columns, target + row * pitch);
      }
    });
  }

  /// The scales or zero points of `rows` tokens, for each of their groups.
  HWY_INLINE void read_factors(const SideTensor& side, TokenPlace place, int rows, float* target) const {
    if (side.data != nullptr) return read_elements(side, start_of(side, place), rows, groups_, target);
    for (int i = 0; i < rows * groups_; i += kLanes) store(hn::Zero(kF), target + i);
  }

  /// For groups of whole vectors.
  template <Kind kKind>
  HWY_NOINLINE void convert_by_group(TokenPlace place, int count, float* HWY_RESTRICT target, i64 pitch) const {
    const Elements<kKind> elements;
    const SideTensor values = tensor_.values;
    const int columns = tensor_.columns;
    const int group = tensor_.group;
    HWY_ALIGN float scales[kFactors];
    HWY_ALIGN float zero_points[kFactors];
    while (count > 0) {
      const int rows = count * groups_ <= kFactors ? count : kFactors / groups_;
      read_factors(tensor_.scales, place, rows, scales);
      read_factors(tensor_.zero_points, place, rows, zero_points);
      i64 start = start_of(values, place);
      for (int row = 0, factor = 0; row < rows; ++row, start += values.strides.row, target += pitch) {
        const u8* const source = static_cast<const u8*>(values.data) + (start * bits_of(kKind) >> 3);
        for (int first = 0; first < columns; first += group, ++factor) {
          const Vec zero_point = hn::Add(splat(zero_points[factor]), elements.offset());
          const Vec scale = splat(scales[factor]);
          const auto step = [&](i64 column) FUSIUM_LAMBDA {
            store(dequantized(elements.load(source, column), zero_point, scale), target + column);
          };
          i64 column = first;
          for (; column + 4 * kLanes <= first + group; column += 4 * kLanes) {
            FUSIUM_UNROLL
            for (int i = 0; i < 4; ++i) step(column + i * kLanes);
          }
          for (; column < first + group; column += kLanes) step(column);
        }
      }
      place.row += rows;
      count -= rows;
    }
  }

  /// One token's scales or zero points, for each of its columns.
  HWY_INLINE void spread_factors(const SideTensor& side, TokenPlace place, float* target) const {
    const int group = tensor_.group;
    if (group == 1) return read_factors(side, place, 1, target);
    HWY_ALIGN float factors[kFactors];
    read_factors(side, place, 1, factors);
    for (int g = 0; g < groups_; ++g) {
      for (int i = 0; i < group; i += kLanes) store(splat(factors[g]), target + g * group + i);
    }
    store(hn::Zero(kF), target + tensor_.columns);
  }

  /// For any groups and strides.
  HWY_NOINLINE void convert_by_column(TokenPlace place, int count, float* target, i64 pitch) const {
    HWY_ALIGN float scales[kFactors];
    HWY_ALIGN float zero_points[kFactors];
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
};

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

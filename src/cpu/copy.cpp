#include "cpu/copy.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/copy.cpp"
#include <hwy/foreach_target.h>

#include <cstring>
#include <utility>

#include "cpu/microkernel-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct PlainSource {
  const T* data;

  [[nodiscard]] HWY_INLINE Vec whole(i64 offset) const { return load(data + offset); }
  [[nodiscard]] HWY_INLINE Vec part(i64 offset, i64 stride, int count) const {
    if (stride == 1) return load_first(data + offset, count);
    // The second load starts one element early, so that it ends on the last one wanted.
    if (stride == 2 && count == kLanes)
      return hn::ConcatEven(kF, hn::DupOdd(whole(offset + kLanes - 1)), whole(offset));
    if (kHasMasks && stride == 2) {
      const int span = 2 * count - 1;
      return hn::ConcatEven(kF, load_first(data + offset + kLanes, greater(span - kLanes, 0)),
                            load_first(data + offset, span));
    }
    return load(data + offset, stride, count);
  }
};

template <class T>
struct PairSource {
  PlainSource<T> halves;
  i64 partner;

  [[nodiscard]] HWY_INLINE Vec whole(i64 offset) const {
    return make_pairs(halves.whole(offset), halves.whole(offset + partner));
  }
  [[nodiscard]] HWY_INLINE Vec part(i64 offset, i64 stride, int count) const {
    if constexpr (std::is_same_v<T, bf16>) {
      if (partner == 1 && stride == 2)
        return hn::BitCast(kF, hn::LoadN(hn::Repartition<bf16, Floats>(), halves.data + offset, 2 * count));
    }
    return make_pairs(halves.part(offset, stride, count), halves.part(offset + partner, stride, count));
  }
};

/// Calls body(first) for vectors that cover `count` elements, at least kLanes. The last overlaps the one before it.
template <class Body>
HWY_INLINE void for_each_vector(int count, const Body& body) {
#pragma GCC unroll 2
  for (int first = 0; first < count - kLanes; first += kLanes) body(first);
  body(count - kLanes);
}

/// `down` is 1 or 2.
template <class Source, class T>
void copy_transposing(Source source, i64 down, i64 across, T* target, i64 pitch, int rows, int columns) {
  const auto for_each_square = [&](const auto& body) FUSIUM_LAMBDA {
    // The side with the longer stride is gone through line by line: its lines may all fall into one set of the cache.
    const bool along_source = across > pitch;
    const int outer_count = along_source ? columns : rows;
    const int inner_count = along_source ? rows : columns;
    for (int outer = 0; outer < outer_count; outer += kLanes) {
      for (int inner = 0; inner < inner_count; inner += kLanes) {
        const i64 row = greater(lesser(along_source ? inner : outer, rows - kLanes), 0);
        const i64 column = greater(lesser(along_source ? outer : inner, columns - kLanes), 0);
        body(row * down + column * across, target + row * pitch + column);
      }
    }
  };
  const auto copy_squares = [&](const auto& load_at) FUSIUM_LAMBDA {
    for_each_square([&](i64 offset, T* corner) FUSIUM_LAMBDA {
      Vec square[kLanes];
      FUSIUM_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load_at(offset + i * across);
      transpose(square);
      FUSIUM_UNROLL
      for (int i = 0; i < kLanes; ++i) store(square[i], corner + i * pitch);
    });
  };
  const bool whole = rows >= kLanes && columns >= kLanes;
  if (whole && down == 1) return copy_squares([&](i64 at) FUSIUM_LAMBDA { return source.whole(at); });
  if (whole) return copy_squares([&](i64 at) FUSIUM_LAMBDA { return source.part(at, 2, kLanes); });
  const int count = lesser(rows, kLanes);
  const int width = lesser(columns, kLanes);
  for_each_square([&](i64 offset, T* corner) FUSIUM_LAMBDA {
    Vec square[kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) square[i] = i < width ? source.part(offset + i * across, down, count) : square[0];
    transpose(square);
    for (int i = 0; i < count; ++i) store(square[i], corner + i * pitch, 1, width);
  });
}

template <class T>
void copy_singly(const Matrix& from, const Matrix& to, int rows, int columns) {
  if (columns == 3 && from.column_stride == 1 && to.column_stride == 1) {  // The pixels of a colour image.
    const T* source = from.start.as<T>();
    T* target = to.start.as<T>();
    const i64 down = from.row_stride;
    const i64 pitch = to.row_stride;
    i64 row = 0;
    // Four move at once. The spare one lies before the next pixel's end, and that pixel then takes its place.
    if (pitch == 3 && down >= 3) {
#pragma GCC unroll 4
      for (; row < rows - 1; ++row) std::memcpy(target + row * 3, source + row * down, 4 * sizeof(T));
    }
#pragma GCC unroll 4
    for (; row < rows; ++row) std::memcpy(target + row * pitch, source + row * down, 3 * sizeof(T));
    return;
  }
  // The inner loop takes the side with the shorter strides, if that is long enough to pay for a loop.
  const auto rank = [](i64 count, i64 a, i64 b) {
    return std::pair(lesser<i64>(count, 8), -std::abs(a) - std::abs(b));
  };
  if (rank(rows, from.row_stride, to.row_stride) > rank(columns, from.column_stride, to.column_stride))
    return copy_singly<T>(from.transposed(), to.transposed(), columns, rows);
  for (int row = 0; row < rows; ++row) {
    const T* const source = from.start.as<T>() + row * from.row_stride;
    T* const target = to.start.as<T>() + row * to.row_stride;
#pragma GCC unroll 4
    for (int i = 0; i < columns; ++i) target[i * to.column_stride] = source[i * from.column_stride];
  }
}

template <class T, class Source>
void copy_from(Source source, const Matrix& from, const Matrix& to, int rows, int columns) {
  const i64 down = from.row_stride;
  const i64 across = from.column_stride;
  const i64 pitch = to.row_stride;
  T* target = to.start.as<T>();
  const bool vectors = to.column_stride == 1 && columns >= kLanes;
  const bool masked = kHasMasks && to.column_stride == 1 && columns > 5;
  if (vectors && across == 1 && columns == kLanes) {
#pragma GCC unroll 4
    for (i64 row = 0; row < rows; ++row) store(source.whole(row * down), target + row * pitch);
  } else if (vectors && across == 1) {
    for (i64 row = 0; row < rows; ++row, target += pitch) {
      for_each_vector(columns, [&](int i) FUSIUM_LAMBDA { store(source.whole(row * down + i), target + i); });
    }
  } else if (vectors && across == 2) {
    for (i64 row = 0; row < rows; ++row, target += pitch) {
      for_each_vector(columns,
                      [&](i64 i) FUSIUM_LAMBDA { store(source.part(row * down + 2 * i, 2, kLanes), target + i); });
    }
  } else if ((vectors || (masked && across != 1 && rows * columns >= 64)) && (down == 1 || down == 2) && rows > 2) {
    copy_transposing(source, down, across, target, pitch, rows, columns);
  } else if (std::is_same_v<Source, PlainSource<T>> && !(masked && across <= 2)) {
    copy_singly<float>(from, to, rows, columns);
  } else if (columns < kLanes && rows > columns && !(masked && across <= 2)) {
    copy_from<T>(source, from.transposed(), to.transposed(), columns, rows);
  } else {
    for (i64 row = 0; row < rows; ++row, target += pitch) {
      for (int i = 0; i < columns; i += kLanes) {
        const int count = lesser(columns - i, kLanes);
        store(source.part(row * down + i * across, across, count), target + i * to.column_stride, to.column_stride,
              count);
      }
    }
  }
}

void copy_plain(const Matrix& from, const Matrix& to, int rows, int columns) {
  if (to.column_stride != 1 && to.row_stride == 1) return copy_plain(from.transposed(), to.transposed(), columns, rows);
  if (from.start.dtype == DType::f64) return copy_singly<double>(from, to, rows, columns);
  if (to.start.dtype == DType::f32) {
    with_element_type(from.start.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
      copy_from<float>(PlainSource<T>{from.start.as<T>()}, from, to, rows, columns);
    });
  } else {
    with_element_type(to.start.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
      copy_from<T>(PlainSource<float>{from.start.as<float>()}, from, to, rows, columns);
    });
  }
}

void copy_paired(const Matrix& from, i64 partner, const Matrix& to, int rows, int columns) {
  if constexpr (kHasPairs) {
    // Pairs that lie side by side are words already.
    if (from.start.dtype == DType::bf16 && partner == 1 && from.column_stride == 2 && to.column_stride == 1) {
      const hn::Repartition<bf16, Floats> halves;
      for (i64 row = 0; row < rows; ++row) {
        const bf16* const source = from.start.as<bf16>() + row * from.row_stride;
        bf16* const target = (to.start + row * to.row_stride).as<bf16>();
        int i = 0;
        for (; i + 2 * kLanes <= 2 * columns; i += 2 * kLanes)
          hn::StoreU(hn::LoadU(halves, source + i), halves, target + i);
        if (i < 2 * columns)
          hn::StoreN(hn::LoadN(halves, source + i, 2 * columns - i), halves, target + i, 2 * columns - i);
      }
      return;
    }
    if (from.start.dtype == DType::f32)
      return copy_from<float>(PairSource<float>{{from.start.as<float>()}, partner}, from, to, rows, columns);
    copy_from<float>(PairSource<bf16>{{from.start.as<bf16>()}, partner}, from, to, rows, columns);
  }
}

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(copy_plain);
HWY_EXPORT(copy_paired);

void copy(const Matrix& from, const Matrix& to, int rows, int columns) {
  FUSIUM_DISPATCH(copy_plain)(from, to, rows, columns);
}

void copy_pairs(const Matrix& from, i64 partner, const Matrix& to, int rows, int columns) {
  FUSIUM_DISPATCH(copy_paired)(from, partner, to, rows, columns);
}

}  // namespace fusium::cpu
#endif

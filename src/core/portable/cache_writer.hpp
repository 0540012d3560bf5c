// Where a new token goes in a cache, and the scales that it goes there with.
#pragma once

#include "core/portable/kv_cache.hpp"
#include "core/portable/quantization.hpp"

namespace fusium {

/// One head of one token of a cache.
struct CacheRow {
  TokenPlace place;
  int head;

  [[nodiscard]] FUSIUM_PORTABLE bool exists() const { return place.row >= 0; }
  [[nodiscard]] FUSIUM_PORTABLE i64 index_in(const SideTensor& tensor, int column = 0) const {
    return tensor.strides.at(place.outer, head, place.row) + column * tensor.strides.column;
  }
};

template <class T>
FUSIUM_PORTABLE T* writable(const SideTensor& tensor) {
  return static_cast<T*>(const_cast<void*>(tensor.data));
}

FUSIUM_PORTABLE u8 pack_nibbles(int even, int odd) { return static_cast<u8>((even & 15) | odd << 4); }

/// Writes one integer of 8 or 32 bits.
FUSIUM_PORTABLE void write_integer(const SideTensor& tensor, i64 index, int value) {
  if (tensor.kind == Kind::s32) {
    writable<int>(tensor)[index] = value;
  } else {
    writable<u8>(tensor)[index] = static_cast<u8>(value);
  }
}

/// Writes an even column of a row of integers, and the next if there is one. Pairs never share a byte.
FUSIUM_PORTABLE void write_pair(const SideTensor& tensor, CacheRow row, int column, int columns, int even, int odd) {
  const i64 index = row.index_in(tensor, column);
  const bool both = column + 1 < columns;
  if (bits_of(tensor.kind) == 4) {
    writable<u8>(tensor)[index >> 1] = pack_nibbles(even, both ? odd : 0);
    return;
  }
  write_integer(tensor, index, even);
  if (both) write_integer(tensor, index + tensor.strides.column, odd);
}

/// What a group's numbers are quantized with.
struct Scaling {
  float inverse_scale;
  float zero_point;
};

struct CacheWriter {
  SideTensor source;
  KvTensor cache;
  IndexTensor positions;  ///< Without data, token t goes to row t.
  PageTable pages;
  int capacity;
  int groups;
  bool consecutive;
  bool fits_scales;
  bool fits_zero_points;

  /// The row does not exist if the token is to be skipped.
  [[nodiscard]] FUSIUM_PORTABLE CacheRow locate(int batch, int head, int token) const {
    if (positions.data == nullptr) return {{batch, token}, head};
    const CacheRow nowhere{{0, -1}, head};
    const i64 given = positions.at(batch, consecutive ? 0 : token);
    const int after = consecutive ? token : 0;
    if (given < 0 || given >= capacity - after) return nowhere;
    const int position = static_cast<int>(given) + after;
    if (pages.pages.data != nullptr) {
      const i64 page = pages.pages.at(batch, position >> pages.size_log2);
      if (page < 0 || page >= pages.pool) return nowhere;
    }
    return {pages.locate(batch, position), head};
  }

  /// That of a cache whose scales tokens share.
  [[nodiscard]] FUSIUM_PORTABLE Scaling given(CacheRow row, int group) const {
    return {1 / cache.scale_at(row.place, row.head, group), cache.zero_point_at(row.place, row.head, group)};
  }

  /// Chooses a group's scale and, if `writes`, writes it. Its zero point is left for write_zero_points.
  [[nodiscard]] FUSIUM_PORTABLE Scaling fit(CacheRow row, int group, Extremes extremes, Levels data,
                                            bool writes = true) const {
    const float fixed = fits_zero_points ? 0 : cache.zero_point_at(row.place, row.head, group);
    const Levels choices = fits_zero_points ? Levels::of(cache.zero_points.kind).within(data) : Levels{fixed, fixed};
    const Kind kind = cache.scales.kind;
    const u32 bits = encode_scale(least_scale(extremes, data, choices), kind);
    const i64 index = row.index_in(cache.scales, group);
    if (writes && kind == Kind::f32) writable<u32>(cache.scales)[index] = bits;
    if (writes && kind != Kind::f32) writable<u16>(cache.scales)[index] = static_cast<u16>(bits);
    const float inverse = 1 / decode_scale(bits, kind);
    return {inverse, fits_zero_points ? static_cast<float>(best_zero_point(extremes, inverse, data, choices)) : fixed};
  }

  /// Those of an even group and the next, if they are this writer's to choose.
  FUSIUM_PORTABLE void write_zero_points(CacheRow row, int group, float even, float odd) const {
    if (fits_zero_points)
      write_pair(cache.zero_points, row, group, groups, static_cast<int>(even), static_cast<int>(odd));
  }

  /// Fits and writes all that belongs to an even group and the next, if there is one.
  FUSIUM_PORTABLE void fit_pair(CacheRow row, int group, Extremes even, Extremes odd) const {
    const Levels data = Levels::of(cache.values.kind);
    const float first = fit(row, group, even, data).zero_point;
    write_zero_points(row, group, first, group + 1 < groups ? fit(row, group + 1, odd, data).zero_point : 0);
  }
};

}  // namespace fusium

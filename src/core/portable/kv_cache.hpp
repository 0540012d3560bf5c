// Where a token of K or V lies, and what its elements stand for.
#pragma once

#include "core/portable/side_tensor.hpp"

namespace fusium {

/// A token's coordinates in K or V and in their scales and zero points.
struct TokenPlace {
  int outer;  ///< The batch entry, or the page in the pool.
  int row;
};

struct PageTable {
  IndexTensor pages;  ///< Without data, the cache is not paged.
  int size_log2;
  int pool;  ///< The pages in the pool: at least one. A number outside it stands for the nearest inside.

  /// `key` is less than the table's capacity.
  [[nodiscard]] FUSIUM_PORTABLE TokenPlace locate(int batch, int key) const {
    if (pages.data == nullptr) return {batch, key};
    return in_page(pages.at(batch, key >> size_log2), key);
  }
  /// Given the table's entry for that key.
  [[nodiscard]] FUSIUM_PORTABLE TokenPlace in_page(i64 entry, int key) const {
    return {static_cast<int>(lesser<i64>(greater<i64>(entry, 0), pool - 1)), key & ((1 << size_log2) - 1)};
  }
};

/// The one formula, for numbers and for vectors of them.
template <class Number>
FUSIUM_PORTABLE Number dequantize(Number stored, Number zero_point, Number scale) {
  return (stored - zero_point) * scale;
}

/// K or V. The columns of `scales` and `zero_points` are groups.
struct KvTensor {
  SideTensor values;
  SideTensor scales;  ///< Without data unless the values are quantized.
  SideTensor zero_points;
  int columns;
  int group;  ///< The columns that share a scale and a zero point.

  [[nodiscard]] FUSIUM_PORTABLE float scale_at(TokenPlace place, int head, int group_index) const {
    return scales.at(place.outer, head, place.row, group_index);
  }
  [[nodiscard]] FUSIUM_PORTABLE float zero_point_at(TokenPlace place, int head, int group_index) const {
    return zero_points.data == nullptr ? 0 : zero_points.at(place.outer, head, place.row, group_index);
  }

  /// For any layout and type, and slow.
  [[nodiscard]] FUSIUM_PORTABLE float element(TokenPlace place, int head, int column) const {
    const float stored = values.at(place.outer, head, place.row, column);
    if (scales.data == nullptr) return stored;
    return dequantize(stored, zero_point_at(place, head, column / group), scale_at(place, head, column / group));
  }
};

}  // namespace fusium

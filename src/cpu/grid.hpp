// Cutting an index space into boxes.
#pragma once

#include <array>

#include "core/portable/prelude.hpp"

namespace fusium::cpu {

/// The smallest multiple of `unit` that cuts `total` into no more pieces than `most` does.
constexpr i64 even_piece(i64 total, i64 most, i64 unit = 1) {
  const i64 units = ceil_div(total, unit);
  return ceil_div(units, ceil_div(units, greater(most / unit, 1))) * unit;
}

template <std::size_t kRank>
struct Grid {
  using Index = std::array<i64, kRank>;
  struct Box {
    Index origin;
    Index size;

    [[nodiscard]] i64 volume() const {
      i64 product = 1;
      for (const i64 extent : size) product *= extent;
      return product;
    }
  };

  Index shape;
  Index box;  ///< Those at the far edges are smaller.

  [[nodiscard]] i64 box_volume() const { return Box{{}, box}.volume(); }

  [[nodiscard]] i64 count() const {
    i64 product = 1;
    for (std::size_t d = 0; d < kRank; ++d) product *= ceil_div(shape[d], box[d]);
    return product;
  }

  /// The last dimension runs fastest.
  [[nodiscard]] Box at(i64 index) const {
    Box result{.origin = {}, .size = shape};
    for (std::size_t d = kRank; d-- > 0;) {
      if (box[d] >= shape[d]) continue;
      const i64 boxes = ceil_div(shape[d], box[d]);
      result.origin[d] = index % boxes * box[d];
      result.size[d] = lesser(box[d], shape[d] - result.origin[d]);
      index /= boxes;
    }
    return result;
  }
};

}  // namespace fusium::cpu

#pragma once

#include <array>
#include <bit>

#include "core/portable/prelude.hpp"

namespace fusium::cuda {

/// A few sizes worth trying along one axis, at most `most`: each cuts `length` as evenly as it can into multiples of
/// `unit`.
class Sides {
 public:
  Sides(int length, int most, int unit, int tries) {
    for (int side = lesser(most, round_up(length, unit)) / unit * unit; side >= unit && count_ < tries;) {
      const int even = round_up(ceil_div(length, ceil_div(length, side)), unit);
      sides_[count_++] = even;
      side = static_cast<int>(std::bit_floor(static_cast<u32>(even - 1)));
    }
  }

  [[nodiscard]] const int* begin() const { return sides_.data(); }
  [[nodiscard]] const int* end() const { return sides_.data() + count_; }

 private:
  std::array<int, 8> sides_{};
  int count_ = 0;
};

}  // namespace fusium::cuda

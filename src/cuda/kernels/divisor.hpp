#pragma once

#include "core/portable/prelude.hpp"

namespace fusium::cuda {

/// Divides numbers in [0, 2^31) by one that the host knows, with a multiplication and a shift.
struct Divisor {
  int value = 1;
  u32 multiplier = 1U << 31;
  int shift = 31;

  Divisor() = default;
  FUSIUM_PORTABLE constexpr Divisor(int divisor) : value(divisor) {
    while ((i64{1} << (shift - 31)) < divisor) ++shift;
    multiplier = static_cast<u32>(ceil_div(u64{1} << shift, greater(divisor, 1)));
  }

  [[nodiscard]] FUSIUM_PORTABLE int divide(int n) const {
    return static_cast<int>(u64{static_cast<u32>(n)} * multiplier >> shift);
  }

  /// Takes the lowest digit off `n`, and returns it.
  FUSIUM_PORTABLE int take(int& n) const {
    const int whole = n;
    n = divide(whole);
    return whole - n * value;
  }
};

}  // namespace fusium::cuda

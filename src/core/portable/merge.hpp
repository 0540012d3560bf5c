// How the results of attention over separate keys are weighed against each other.
#pragma once

#include "core/portable/side_tensor.hpp"

namespace fusium {

/// One row. Every part's LSE is first seen, and then weighed if it counts.
class MergedRow {
 public:
  /// A part that saw no key does not, whatever its output holds.
  static FUSIUM_PORTABLE bool counts(float lse) { return lse != -infinity(); }

  FUSIUM_PORTABLE void see(float lse) { largest_ = greater(largest_, lse); }
  FUSIUM_PORTABLE float weigh(float lse) {
    const float weight = FUSIUM_MATH(expf)(lse - largest_);
    total_ += weight;
    return weight;
  }

  /// What the weighted sum of the outputs is multiplied by.
  [[nodiscard]] FUSIUM_PORTABLE float factor() const { return total_ == 0 ? 0 : 1 / total_; }
  [[nodiscard]] FUSIUM_PORTABLE float lse() const { return largest_ + FUSIUM_MATH(logf)(total_); }

 private:
  float largest_ = -infinity();
  float total_ = 0;
};

}  // namespace fusium

// A convolution's index arithmetic, one spatial axis at a time.
#pragma once

#include "core/portable/prelude.hpp"

namespace fusium {

struct ConvAxis {
  int in = 1;
  int out = 1;
  int taps = 1;
  int stride = 1;
  int dilation = 1;
  int before = 0;  ///< The padding before the input, or for a transposed convolution what is cut before the output.

  /// The input that `tap` reads for output `position`; outside [0, in) it is padding. In a transposed convolution it is
  /// the output that `tap` adds input `position` to.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int source(int position, int tap) const {
    return position * stride - before + tap * dilation;
  }

  /// The input that `tap` of a transposed convolution adds to output `position`, or a negative number.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int transposed_source(int position, int tap) const {
    const int scaled = position + before - tap * dilation;
    return scaled % stride == 0 ? scaled / stride : -1;
  }

  /// How many inputs lie between the first and the last that `outputs` neighbours read, both included.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int span(int outputs) const {
    return (outputs - 1) * stride + (taps - 1) * dilation + 1;
  }

  [[nodiscard]] FUSIUM_PORTABLE constexpr bool has(int input) const {
    return static_cast<u32>(input) < static_cast<u32>(in);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr bool pointwise() const {
    return taps == 1 && stride == 1 && before == 0 && in == out;
  }
};

}  // namespace fusium

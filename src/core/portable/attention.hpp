// What all of attention's fast engines share: where a row lies, which keys it sees, and how scores are scaled.
#pragma once

#include "core/portable/prelude.hpp"

namespace fusium {

/// The strides of a (batch, head, row, column) tensor, in elements.
struct HeadStrides {
  i64 batch;
  i64 head;
  i64 row;
  i64 column;

  [[nodiscard]] FUSIUM_PORTABLE i64 at(i64 b, i64 h, i64 r) const { return b * batch + h * head + r * row; }
};

/// Query `row` sees keys [0, end(row)). The end never falls from one row to the next.
struct Visibility {
  int kv_len;
  int diagonal;  ///< The last key that row 0 would see if there were enough. Negative hides all from the first rows.

  [[nodiscard]] FUSIUM_PORTABLE int end(int row) const { return greater(lesser(row + diagonal + 1, kv_len), 0); }
};

/// A key's weight is exp2((sign * score - the row's maximum of that) * log2_factor). Keeping the sign apart leaves the
/// factor positive, so that a maximum stays one and a hidden key's -inf stays -inf whatever the scale.
struct ScoreScale {
  float sign;  ///< 1, 0 or -1.
  float log2_factor;
};

}  // namespace fusium

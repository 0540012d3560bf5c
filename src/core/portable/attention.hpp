// What all of attention's fast engines share: which keys a row sees, and what happens to a score.
//
// Rows and keys are counted as their tensors count them, so those of a packed sequence start at its offset.
#pragma once

#include "core/portable/dropout.hpp"
#include "core/portable/side_tensor.hpp"

namespace fusium {

/// Rows or keys [begin, end). It is empty if end <= begin.
struct Range {
  int begin;
  int end;

  [[nodiscard]] FUSIUM_PORTABLE bool empty() const { return end <= begin; }
  [[nodiscard]] FUSIUM_PORTABLE bool holds(int index) const { return begin <= index && index < end; }
  [[nodiscard]] FUSIUM_PORTABLE Range within(Range other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
};

/// One sequence's band: a row sees keys [begin(row), end(row)), and neither bound falls from one row to the next.
struct Visibility {
  Range rows;
  Range keys;
  int diagonal;  ///< Row r faces key r + diagonal, which need not exist. ALiBi's distances are measured from it.
  int left;      ///< How many keys before that one the row sees.
  int right;

  [[nodiscard]] FUSIUM_PORTABLE int begin(int row) const { return clamp(row + diagonal - left); }
  [[nodiscard]] FUSIUM_PORTABLE int end(int row) const { return clamp(row + diagonal + 1 + right); }
  /// Also for a row outside the sequence, which sees nothing.
  [[nodiscard]] FUSIUM_PORTABLE Range of(int row) const {
    return rows.holds(row) ? Range{begin(row), end(row)} : Range{};
  }
  /// The keys that some of these rows see.
  [[nodiscard]] FUSIUM_PORTABLE Range of(Range some) const {
    const Range live = some.within(rows);
    return live.empty() ? Range{} : Range{begin(live.begin), end(live.end - 1)};
  }

 private:
  [[nodiscard]] FUSIUM_PORTABLE int clamp(int key) const { return greater(lesser(key, keys.end), keys.begin); }
};

/// Where each batch entry's queries, or its keys, lie along their tensor's length.
struct Extents {
  IndexTensor values;  ///< Lengths or, if `packed`, offsets. Without data, every entry has the whole length.
  int size;            ///< The tensor's length.
  bool packed;

  [[nodiscard]] FUSIUM_PORTABLE Range at(int batch) const {
    if (values.data == nullptr) return {0, size};
    const int begin = packed ? values.clamped(batch, 0, 0, size) : 0;
    return {begin, values.clamped(batch + (packed ? 1 : 0), 0, begin, size)};
  }

  /// The rows that an entry has to write: its own, and some of those that belong to none, which get zeros.
  [[nodiscard]] FUSIUM_PORTABLE Range written(int batch, int batches) const {
    if (!packed) return {0, size};
    const Range own = at(batch);
    return {batch == 0 ? 0 : own.begin, batch == batches - 1 ? size : own.end};
  }
};

struct Sequences {
  /// A side of the band that hides nothing. Added to a row and the diagonal, it fits in an int.
  static constexpr int kUnbounded = 1 << 30;

  Extents queries;
  Extents keys;
  int left;
  int right;
  bool bottom_right;

  [[nodiscard]] FUSIUM_PORTABLE Visibility between(Range q, Range kv) const {
    return {q, kv, bottom_right ? kv.end - q.end : kv.begin - q.begin, left, right};
  }
  [[nodiscard]] FUSIUM_PORTABLE Visibility at(int batch) const { return between(queries.at(batch), keys.at(batch)); }
};

/// A key's weight is exp2((sign * score - the row's maximum of that) * log2_factor). Keeping the sign apart leaves the
/// factor positive, so that a maximum stays one and a hidden key's -inf stays -inf whatever the scale.
struct ScoreScale {
  float sign;  ///< 1, 0 or -1.
  float log2_factor;
};

/// A score is softcap * tanh(factor() * q.k / softcap) - slope * |distance from the diagonal| + mask.
struct ScoreRules {
  float scale;              ///< Unless it is on the device.
  SideTensor device_scale;  ///< One element.
  bool invert_device_scale;
  float softcap;      ///< 0 for none.
  SideTensor slopes;  ///< By batch and head.
  SideTensor mask;    ///< By batch, head, row and key.
  SideTensor sinks;   ///< By batch and head.
  Dropout dropout;    ///< After the softmax.

  [[nodiscard]] FUSIUM_PORTABLE float factor() const {
    if (device_scale.data == nullptr) return scale;
    return invert_device_scale ? 1 / device_scale.read(0) : device_scale.read(0);
  }
};

/// What a sink does to a finished row: the LSE takes it in, and the output shrinks by `factor`.
struct Sunk {
  float lse;
  float factor;
};

FUSIUM_PORTABLE Sunk add_sink(float lse, float sink) {
  if (sink == -infinity()) return {lse, 1};
  const bool sink_leads = sink > lse;
  const float ratio = FUSIUM_MATH(expf)(sink_leads ? lse - sink : sink - lse);
  return {(sink_leads ? sink : lse) + FUSIUM_MATH(log1pf)(ratio), (sink_leads ? ratio : 1) / (1 + ratio)};
}

}  // namespace fusium

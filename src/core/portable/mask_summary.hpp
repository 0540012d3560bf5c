// What one pass over a row of a dense mask learns, so that attention can skip what the row hides and need not read
// what it leaves alone. Most masks that models pass show each row one run of keys, and are never read again.
#pragma once

#include "core/portable/attention.hpp"

namespace fusium {

/// The keys are cut into at most 64 granules of 2^granule_log2(keys) each, for a bit apiece.
FUSIUM_PORTABLE constexpr int granule_log2(int keys) {
  int log2 = 6;
  while (ceil_div(keys, 1 << log2) > 64) ++log2;
  return log2;
}

/// The bits of the granules that these keys touch. The range is not empty, and may end past the last granule.
FUSIUM_PORTABLE u64 granules_of(Range keys, int log2) {
  return (~u64{0} << (keys.begin >> log2)) & (~u64{0} >> (63 - lesser((keys.end - 1) >> log2, 63)));
}

/// The keys that a row has to visit.
struct RowKeys {
  Range range;
  u64 occupied;  ///< The granules in which it sees any key.
  u64 uneven;    ///< The granules in which the mask's values have to be read and applied.
};

/// An element is plain if it is true or 0, and live unless it is false, -inf or the type's lowest number.
struct alignas(16) MaskSummary {
  enum Flag : u8 {
    kLowest = 1,  ///< The row has the lowest number, which hides a key only beside a far greater one.
    kLow = 2,     ///< It has a live number below half of the lowest, which is not far greater.
  };

  Range live;  ///< From the first live element to the last.
  int plain;   ///< How many.
  u32 flags;
  u64 occupied;  ///< The granules that have a live element.
  u64 impure;    ///< Those that have one that is not plain.

  [[nodiscard]] static FUSIUM_PORTABLE MaskSummary none() { return {{Sequences::kUnbounded, 0}, 0, 0, 0, 0}; }

  [[nodiscard]] static FUSIUM_PORTABLE float lowest(Kind kind) {
    return float_from_bits(kind == Kind::f16 ? 0xc77fe000 : kind == Kind::bf16 ? 0xff7f0000 : 0xff7fffff);
  }
  [[nodiscard]] static FUSIUM_PORTABLE bool is_plain(float value, Kind kind) {
    return kind == Kind::boolean ? value != 0 : value == 0;
  }
  [[nodiscard]] static FUSIUM_PORTABLE bool is_live(float value, Kind kind) {
    return kind == Kind::boolean ? value != 0 : !(value <= lowest(kind));
  }
  [[nodiscard]] static FUSIUM_PORTABLE u32 flags_of(float value, Kind kind) {
    if (kind == Kind::boolean) return 0;
    return value == lowest(kind) ? u32{kLowest} : value > lowest(kind) && value < lowest(kind) / 2 ? u32{kLow} : 0;
  }

  /// Takes in `count` elements from `key` on, at most 32 and all in one granule. Bit i of the masks is element i's.
  FUSIUM_PORTABLE void add(int key, int count, u32 live_bits, u32 plain_bits, int log2) {
    const u64 granule = u64{1} << (key >> log2);
    if (live_bits != 0) {
      live = {lesser(live.begin, key + lowest_bit(live_bits)), greater(live.end, key + highest_bit(live_bits) + 1)};
      occupied |= granule;
    }
    plain += count_bits(plain_bits);
    if (count_bits(plain_bits) != count) impure |= granule;
  }

  /// For a row whose band is `band`.
  [[nodiscard]] FUSIUM_PORTABLE RowKeys within(Range band) const {
    const bool one_run = plain == live.end - live.begin;
    const Range both = live.within(band);
    if ((flags & kLowest) != 0 && !band.empty()) {
      const bool sees_live = !both.empty() && (one_run || band.holds(live.begin) || band.holds(live.end - 1));
      if (!sees_live || (flags & kLow) != 0) return {band, ~u64{0}, ~u64{0}};
    }
    if (both.empty()) return {};
    return {both, occupied, one_run ? 0 : impure};
  }
};

/// The first key from `key` on that lies in an occupied granule, or else a key past them all.
FUSIUM_PORTABLE int next_occupied(int key, u64 occupied, int log2) {
  const int granule = key >> log2;
  const u64 ahead = granule < 64 ? occupied >> granule : 0;
  if (ahead == 0) return Sequences::kUnbounded;
  const auto low = static_cast<u32>(ahead);
  const int skipped = low != 0 ? lowest_bit(low) : 32 + lowest_bit(static_cast<u32>(ahead >> 32));
  return greater(key, (granule + skipped) << log2);
}

}  // namespace fusium

// Which of attention's weights dropout keeps. The answer depends only on the seed, the offset and the weight's
// coordinates, so every engine and both passes agree, in whatever order they ask.
#pragma once

#include "core/portable/side_tensor.hpp"

namespace fusium {

/// A row's two words, from which each key's draw takes a few instructions.
struct DropoutRow {
  u32 start;
  u32 salt;

  /// Uniform on all 32-bit numbers. `Word` is u32, or a vector of them with the same operators.
  template <class Word>
  [[nodiscard]] static FUSIUM_PORTABLE Word draw(Word start, Word salt, Word key) {
    Word x = (start + key) * 0x9e3779b1U;
    x = (x ^ (x >> 15) ^ salt) * 0x85ebca6bU;
    return (x ^ (x >> 13)) * 0xc2b2ae35U;
  }
};

struct Dropout {
  u32 threshold;  ///< A weight is kept if its draw is at least this. 0 means no dropout.
  float gain;     ///< What kept weights are multiplied by: 1 / (1 - p), or 0 if p is 1.
  u64 seed;
  u64 offset;
  IndexTensor device_seed;  ///< If it has data, its two columns are added to the seed and the offset.
  i64 first_entry;          ///< Batch entry b of a problem is entry first_entry + b * entry_step of the whole node.
  i64 entry_step;

  [[nodiscard]] FUSIUM_PORTABLE DropoutRow row(int batch, int head, int position) const {
    const bool on_device = device_seed.data != nullptr;
    u64 state = mix(seed + (on_device ? device_seed.at(0, 0) : 0));
    state = mix(state ^ (offset + (on_device ? device_seed.at(0, 1) : 0)));
    state = mix(state ^ static_cast<u64>(first_entry + batch * entry_step));
    state = mix(state ^ (static_cast<u64>(head) << 32 | static_cast<u32>(position)));
    return {static_cast<u32>(state), static_cast<u32>(state >> 32)};
  }

  [[nodiscard]] FUSIUM_PORTABLE bool keeps(DropoutRow row, int key) const {
    return DropoutRow::draw(row.start, row.salt, static_cast<u32>(key)) >= threshold;
  }

 private:
  /// A step of SplitMix64.
  static FUSIUM_PORTABLE u64 mix(u64 x) {
    x += 0x9e3779b97f4a7c15UL;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9UL;
    x = (x ^ x >> 27) * 0x94d049bb133111ebUL;
    return x ^ x >> 31;
  }
};

}  // namespace fusium

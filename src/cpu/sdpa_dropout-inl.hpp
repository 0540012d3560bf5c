// Dropout's draws, a vector at a time.
#if defined(FUSIUM_CPU_SDPA_DROPOUT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_DROPOUT_INL
#undef FUSIUM_CPU_SDPA_DROPOUT_INL
#else
#define FUSIUM_CPU_SDPA_DROPOUT_INL
#endif

#include "cpu/sdpa_common-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// For a vector of rows across the lanes, or for one row in all of them.
class Draws {
 public:
  /// Lanes past the last of the `count` rows repeat it.
  HWY_INLINE Draws(const Dropout& dropout, const RowFacts* rows, int count) : threshold_(dropout.threshold) {
    for (int i = 0; i < kLanes; ++i) {
      start_[i] = rows[lesser(i, count - 1)].draws.start;
      salt_[i] = rows[lesser(i, count - 1)].draws.salt;
    }
  }

  /// All bits set in the lanes whose key is kept.
  [[nodiscard]] HWY_INLINE Vec kept(hn::Vec<Words> keys) const {
    return __builtin_bit_cast(Vec, DropoutRow::draw(start_, salt_, __builtin_bit_cast(Plain, keys)) >= threshold_);
  }
  [[nodiscard]] HWY_INLINE Vec kept(int key) const { return kept(hn::Set(kU, key)); }

 private:
  /// The shared generator is compiled for no instruction set, so it gets the compiler's vectors instead of Highway's.
  using Plain [[gnu::vector_size(sizeof(Vec))]] = u32;

  Plain start_{};
  Plain salt_{};
  u32 threshold_;
};

/// Zeroes the dropped weights of one row, which has its keys across the lanes.
HWY_NOINLINE inline void drop_in_row(const Dropout& dropout, const RowFacts& row, Range keys, float* weights) {
  const Draws draws(dropout, &row, 1);
  for (int key = keys.begin; key < keys.end; key += kLanes, weights += kLanes)
    store(hn::And(load(weights), draws.kept(hn::Iota(kU, key))), weights);
}

/// The same for `count` rows across the lanes, with a key, or a pair of them, every `width` floats.
template <Words32 kKind>
HWY_NOINLINE void drop_in_panel(const Dropout& dropout, const RowFacts* rows, int count, Range keys, i64 width,
                                float* weights) {
  const Vec low_halves = hn::BitCast(kF, hn::Set(kU, 0xffff));
  for (int first = 0; first < count; first += kLanes) {
    const Draws draws(dropout, rows + first, count - first);
    float* at = weights + first;
    for (int key = keys.begin; key < keys.end; key += kPerWord<kKind>, at += width) {
      Vec kept = draws.kept(key);
      if constexpr (kKind == Words32::pairs)
        kept = hn::OrAnd(hn::AndNot(low_halves, draws.kept(key + 1)), kept, low_halves);
      store(hn::And(load(at), kept), at);
    }
  }
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

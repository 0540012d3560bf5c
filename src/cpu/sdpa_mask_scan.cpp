#include "cpu/sdpa_mask_scan.hpp"

#include "core/parallel.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sdpa_mask_scan.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

/// The elements that a summary takes in at once.
constexpr int kWord = 32;

/// The bits of test(first lane) for all the vectors of a word.
template <class D, class Test>
HWY_INLINE u32 word_of(D d, const Test& test) {
  u32 word = 0;
  FUSIUM_UNROLL
  for (int i = 0; i < kWord; i += static_cast<int>(hn::MaxLanes(d))) word |= hn::BitsFromMask(d, test(i)) << i;
  return word;
}

HWY_INLINE void add_words(const u8* row, int keys, int log2, MaskSummary& summary) {
  const hn::CappedTag<u8, kWord> bytes;
  for (int key = 0; key < keys; key += kWord) {
    const u32 live =
        ~word_of(bytes, [&](int i) FUSIUM_LAMBDA { return hn::Eq(hn::LoadU(bytes, row + key + i), hn::Zero(bytes)); });
    summary.add(key, kWord, live, live, log2);
  }
}

/// MaskSummary's is_live, is_plain and flags_of, on vectors.
template <class T>
HWY_INLINE void add_words(const T* row, int keys, int log2, float lowest, MaskSummary& summary) {
  auto is_lowest = hn::MaskFalse(kF);
  auto is_low = hn::MaskFalse(kF);
  for (int key = 0; key < keys; key += kWord) {
    const u32 plain = word_of(kF, [&](int i) FUSIUM_LAMBDA { return hn::Eq(load(row + key + i), hn::Zero(kF)); });
    const u32 live = plain == ~u32{0} ? plain : ~word_of(kF, [&](int i) FUSIUM_LAMBDA {
      const Vec values = load(row + key + i);
      const auto dead = hn::Le(values, splat(lowest));
      is_lowest = hn::Or(is_lowest, hn::Eq(values, splat(lowest)));
      is_low = hn::Or(is_low, hn::AndNot(dead, hn::Lt(values, splat(lowest / 2))));
      return dead;
    });
    summary.add(key, kWord, live, plain, log2);
  }
  if (!hn::AllFalse(kF, is_lowest)) summary.flags |= MaskSummary::kLowest;
  if (!hn::AllFalse(kF, is_low)) summary.flags |= MaskSummary::kLow;
}

/// Whether each granule begins with a bias, and the row ends with one. Nothing can then be skipped or left unread.
HWY_INLINE bool is_bias(const SideTensor& mask, i64 start, int keys, int log2) {
  const auto biased = [&](int key) {
    const float value = mask.read(start + key * mask.strides.column);
    return MaskSummary::is_live(value, mask.kind) && !MaskSummary::is_plain(value, mask.kind);
  };
  for (int key = 0; key < keys; key += 1 << log2) {
    if (!biased(key)) return false;
  }
  return keys > 0 && biased(keys - 1);
}

MaskSummary summarize(const SideTensor& mask, i64 start, int keys) {
  const int log2 = granule_log2(keys);
  if (is_bias(mask, start, keys, log2))
    return {.live = {0, keys}, .plain = 0, .flags = 0, .occupied = ~u64{0}, .impure = ~u64{0}};

  MaskSummary summary = MaskSummary::none();
  const int whole = mask.strides.column == 1 ? keys / kWord * kWord : 0;
  if (mask.kind == Kind::boolean) {
    add_words(static_cast<const u8*>(mask.data) + start, whole, log2, summary);
  } else {
    with_element_type(static_cast<DType>(mask.kind), [&]<class T>(T) FUSIUM_LAMBDA {
      add_words(static_cast<const T*>(mask.data) + start, whole, log2, MaskSummary::lowest(mask.kind), summary);
    });
  }
  for (int key = whole; key < keys; key += kWord) {
    const int count = lesser(keys - key, kWord);
    u32 live = 0;
    u32 plain = 0;
    for (int i = 0; i < count; ++i) {
      const float value = mask.read(start + (key + i) * mask.strides.column);
      live |= u32{MaskSummary::is_live(value, mask.kind)} << i;
      plain |= u32{MaskSummary::is_plain(value, mask.kind)} << i;
      summary.flags |= MaskSummary::flags_of(value, mask.kind);
    }
    summary.add(key, count, live, plain, log2);
  }
  return summary;
}

auto best_summarize() { return summarize; }

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(best_summarize);

MaskScan::MaskScan(const SdpaProblem& p) : summarize_(FUSIUM_DISPATCH(best_summarize)()), keys_(p.kv_len) {
  if (!p.mask) return;
  const HeadStrides& strides = p.mask->strides;
  heads_ = strides.head != 0 ? p.heads : 1;
  positions_ = strides.row != 0 ? p.q_len : 1;
  rows_ = (strides.batch != 0 ? p.batch : 1) * heads_ * positions_;
}

MaskSummaries MaskScan::run(const SideTensor& mask, MaskSummary* memory, int threads) const {
  if (rows_ == 0) return {.granule_log2 = granule_log2(keys_)};
  constexpr int kTaskElements = 1 << 16;
  const i64 task_rows = ceil_div(kTaskElements, greater(keys_, 64));
  parallel_for(ceil_div(rows_, task_rows), threads, [&](i64 task, int) {
    for (i64 row = task * task_rows; row < lesser((task + 1) * task_rows, rows_); ++row) {
      const i64 plane = row / positions_;
      memory[row] = summarize_(mask, mask.strides.at(plane / heads_, plane % heads_, row % positions_), keys_);
    }
  });
  const i64 planes = heads_ * positions_;
  return {.rows = memory,
          .strides = {.batch = rows_ > planes ? planes : 0,
                      .head = heads_ > 1 ? positions_ : 0,
                      .row = positions_ > 1 ? 1 : 0,
                      .column = 0},
          .granule_log2 = granule_log2(keys_)};
}

}  // namespace fusium::cpu
#endif

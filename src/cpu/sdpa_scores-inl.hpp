// What happens to a block of scores between the product and the softmax: scale, softcap, ALiBi, mask and band.
#if defined(FUSIUM_CPU_SDPA_SCORES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_SCORES_INL
#undef FUSIUM_CPU_SDPA_SCORES_INL
#else
#define FUSIUM_CPU_SDPA_SCORES_INL
#endif

#include <algorithm>

#include "cpu/functions-inl.hpp"
#include "cpu/sdpa_kernels.hpp"
#include "cpu/side_tensor-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// The changes that some rows' scores for a run of keys need. Each is a pass over the scores, in L1.
class ScoreChanges {
 public:
  ScoreChanges(const SdpaRun& run, const Reach& reach, Range keys)
      : rules_(run.rules),
        gain_(run.units.gain),
        keys_(keys),
        count_(keys.end - keys.begin),
        unbanded_(reach.all),
        masked_(reach.needs_mask(keys, run.summaries.granule_log2)) {}

  [[nodiscard]] bool reads_mask() const { return masked_; }
  [[nodiscard]] bool any() const {
    return gain_ != 1 || rules_.softcap != 0 || biased() || keys_.begin < unbanded_.begin || keys_.end > unbanded_.end;
  }

  /// For one row, with its keys across the lanes. `buffer` has room for them.
  HWY_INLINE void apply_to_row(const RowFacts& row, float* scores, float* buffer) const {
    const Vec gain = rescale(scores, count_);
    if (biased()) {
      const float* const bias = bias_of(row, buffer);
      for (int i = 0; i < count_; i += kLanes) add_bias(scores + i, gain, load(bias + i));
    }
    std::fill_n(scores, std::clamp(row.keys.begin - keys_.begin, 0, count_), -kInfinity);
    std::fill(scores + std::clamp(row.keys.end - keys_.begin, 0, count_), scores + count_, -kInfinity);
  }

  /// For `count` rows across the lanes, and a key every `width` floats. `buffer` has room for a vector of rows' keys.
  /// `cap_slopes`, if given, gets the softcap's derivative at each score.
  HWY_NOINLINE void apply_to_panel(const RowFacts* rows, int count, i64 width, float* scores, float* buffer,
                                   float* cap_slopes = nullptr) const {
    const Vec gain = rescale(scores, count_ * width, cap_slopes);
    for (int first = 0; first < count; first += kLanes) {
      const int last = lesser(count - first, kLanes) - 1;
      if (biased()) add_biases(rows + first, last, gain, width, scores + first, buffer);
      hide(rows + first, last, width, scores + first);
    }
  }

 private:
  [[nodiscard]] bool biased() const { return masked_ || rules_.slopes.data != nullptr; }

  /// Applies the scale and the softcap, but for a factor that it leaves to add_bias, if that follows.
  HWY_INLINE Vec rescale(float* scores, i64 count, float* cap_slopes = nullptr) const {
    const float cap = rules_.softcap;
    if (cap != 0) {
      constexpr int kTogether = 3;
      static_assert(kMaxBlockKeys % (kTogether * kLanes) == 0);
      const float inner = gain_ / cap;
      for (float* at = scores; at < scores + count; at += kTogether * kLanes) {
        const auto products = Bundle<kTogether>::of([&](int i) FUSIUM_LAMBDA { return load(at + i * kLanes); });
        const Bundle<kTogether> capped = tanh(products * inner);
        FUSIUM_UNROLL
        for (int i = 0; i < kTogether; ++i) store(hn::Mul(capped[i], splat(cap)), at + i * kLanes);
        if (cap_slopes == nullptr) continue;
        FUSIUM_UNROLL
        for (int i = 0; i < kTogether; ++i)
          store(hn::NegMulAdd(capped[i], capped[i], splat(1)), cap_slopes + (at - scores) + i * kLanes);
      }
      return splat(1);
    }
    const Vec gain = splat(gain_);
    if (gain_ == 1 || biased()) return gain;
    for (float* at = scores; at < scores + count; at += kLanes) store(hn::Mul(load(at), gain), at);
    return gain;
  }

  /// A bias of -inf hides even NaN.
  static HWY_INLINE void add_bias(float* scores, Vec gain, Vec bias) {
    store(hn::Add(hn::IfThenZeroElse(hn::Eq(bias, splat(-kInfinity)), hn::Mul(load(scores), gain)), bias), scores);
  }

  /// What the mask and ALiBi add to a row's scores, in whole vectors: in `buffer`, or where the mask lies.
  HWY_INLINE const float* bias_of(const RowFacts& row, float* buffer) const {
    const SideTensor& mask = rules_.mask;
    const float* bias = buffer;
    const i64 start = row.mask_start + keys_.begin * mask.strides.column;
    if (!masked_) {
      for (int i = 0; i < count_; i += kLanes) store(hn::Zero(kF), buffer + i);
    } else if (mask.kind == Kind::f32 && mask.strides.column == 1 && count_ % kLanes == 0) {
      bias = static_cast<const float*>(mask.data) + start;
    } else {
      read_elements(mask, start, 1, count_, buffer);
      for (int i = 0; i < count_ && mask.kind == Kind::boolean; i += kLanes)
        store(hn::IfThenElseZero(hn::Eq(load(buffer + i), hn::Zero(kF)), splat(-kInfinity)), buffer + i);
    }
    if (rules_.slopes.data == nullptr) return bias;

    const Vec slope = splat(row.slope);
    Vec offsets = hn::Iota(kF, static_cast<float>(keys_.begin - row.diagonal));
    for (int i = 0; i < count_; i += kLanes, offsets = hn::Add(offsets, splat(kLanes)))
      store(hn::NegMulAdd(slope, hn::Abs(offsets), load(bias + i)), buffer + i);
    return buffer;
  }

  /// For one vector of a panel's rows. Lanes past the `last` row repeat it.
  HWY_INLINE void add_biases(const RowFacts* rows, int last, Vec gain, i64 width, float* scores, float* buffer) const {
    const float* biases[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const bool repeats =
          i > last || (i > 0 && rules_.slopes.data == nullptr && rows[i].mask_start == rows[i - 1].mask_start);
      biases[i] = repeats ? biases[i - 1] : bias_of(rows[i], buffer + i * kMaxBlockKeys);
    }
    for (int key = 0; key < count_; key += kLanes) {
      Vec square[kLanes];
      FUSIUM_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(biases[i] + key);
      transpose(square);
      FUSIUM_UNROLL
      for (int i = 0; i < kLanes; ++i) add_bias(scores + (key + i) * width, gain, square[i]);
    }
  }

  /// The same, for the keys outside each row's range.
  HWY_INLINE void hide(const RowFacts* rows, int last, i64 width, float* scores) const {
    if (unbanded_.begin <= keys_.begin && keys_.end <= unbanded_.end) return;
    HWY_ALIGN int begins[kLanes];
    HWY_ALIGN int ends[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      begins[i] = rows[lesser(i, last)].keys.begin;
      ends[i] = rows[lesser(i, last)].keys.end;
    }
    const auto begin = hn::Load(kI, begins);
    const auto end = hn::Load(kI, ends);
    for (const Range edge : {Range{0, hn::ReduceMax(kI, begin)}, Range{hn::ReduceMin(kI, end), keys_.end}}) {
      const Range keys = edge.within(keys_);
      for (int key = keys.begin; key < keys.end; ++key) {
        const auto keys_of_lanes = hn::Set(kI, key);
        const auto visible = hn::AndNot(hn::Lt(keys_of_lanes, begin), hn::Lt(keys_of_lanes, end));
        float* const at = scores + (key - keys_.begin) * width;
        store(hn::IfThenElse(hn::RebindMask(kF, visible), load(at), splat(-kInfinity)), at);
      }
    }
  }

  const ScoreRules& rules_;
  const float gain_;
  const Range keys_;
  const int count_;
  const Range unbanded_;  ///< The keys inside every row's range.
  const bool masked_;
};

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

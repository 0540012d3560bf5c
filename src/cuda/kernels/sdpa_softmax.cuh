// The online softmax of one warp's 16 query rows, for every GPU kernel.
#pragma once

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/sdpa_epilogue.cuh"

namespace fusium::cuda {

/// Turns tiles of kKeys scores into weights, and keeps a strip of outputs consistent with them.
///
/// Weights are relative to `max`, which for 16-bit types need not be the row's maximum, only one of its scores and not
/// far below the rest. So a tile is first tried against the `max` at hand, and its sum, which is needed anyway, shows
/// whether that was good enough. Most tiles then need no maximum, no shuffle and no rescaling of the outputs.
/// `Keys` is one of those in sdpa_keys.cuh.
template <class T, int kKeys, class Keys>
class OnlineSoftmax {
  static constexpr bool kHalf = sizeof(T) == 2;
  static constexpr int kScores = kKeys / 2;

  /// Were a weight much larger than all the rest, rounding it would show, where the plain formula has an exact 1.
  static constexpr float kLargestSum = 256;
  /// Up to here, rounding max * factor disturbs a weight by less than rounding it to 16 bits does.
  static constexpr float kLargestOffset = 1024;

 public:
  /// The weights as the A operand of a product: pairs of T, or the bits of floats in the scores' own layout.
  using Weights = u32[kHalf ? kScores / 2 : kScores];

  float max[2];
  float sum[2];  ///< Over this lane's columns.

  FUSIUM_DEVICE void reset() {
    max[0] = max[1] = -infinity();
    sum[0] = sum[1] = 0;
    settled_ = false;
    plain_end_ = 0;
  }

  /// Takes the scores of the keys from `key` on. `first` says that `o` holds nothing yet.
  template <int kOutputs>
  FUSIUM_DEVICE void add_tile(float (&s)[kScores], Weights& p, float (&o)[kOutputs], int key, bool first,
                              const Keys& keys, float factor) {
    bool exact = !settled_;
    if constexpr (kHalf) {
      if (key < plain_end_) {
        float tile_sum[2];
        const float offset[2] = {-max[0] * factor, -max[1] * factor};
        exponentiate<false>(s, p, tile_sum, factor, offset, kKeys);
        if (small_enough(tile_sum, keys)) return add(tile_sum);
        exact = true;
      }
    }
    if (all_see(keys, key, kKeys)) {
      weigh<false>(s, p, o, first, true, factor, keys, kKeys);
    } else {
      const int live = Keys::kFromZero || key + kKeys > keys.any.begin ? keys.any.end - key : 0;
      hide(s, key, keys, live);
      weigh<true>(s, p, o, first, exact, factor, keys, live);
    }
    plain_end_ = settled_ && (Keys::kFromZero || key + kKeys >= keys.all.begin) ? keys.all.end - kKeys + 1 : 0;
  }

  /// After the last tile: sums across the quad.
  FUSIUM_DEVICE void finish(const Keys& keys) {
    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      sum[half] = quad_sum(keys.idle(half) ? 0 : sum[half]);
      if (keys.idle(half)) max[half] = -infinity();
    }
  }

  /// A row that saw no key gets zeros, whatever its factor.
  template <int kOutputs>
  FUSIUM_DEVICE void scale_outputs(float (&o)[kOutputs], const float (&factor)[2]) const {
    FUSIUM_UNROLL
    for (int i = 0; i < kOutputs; ++i) o[i] *= factor[half_of(i)];
    if (__any_sync(kWholeWarp, sum[0] == 0 || sum[1] == 0)) {
      FUSIUM_UNROLL
      for (int i = 0; i < kOutputs; ++i) o[i] = sum[half_of(i)] == 0 ? 0 : o[i];
    }
  }

 private:
  /// Calls body(first register) for each group of 16 keys. On an edge it stops at the `live` keys that some row sees.
  template <bool kEdge, class Body>
  static FUSIUM_DEVICE void for_live_groups(int live, Body body) {
    FUSIUM_UNROLL
    for (int first = 0; first < kScores; first += 8) {
      if (kEdge && column_of(first) >= live) break;
      body(first);
    }
  }

  static FUSIUM_DEVICE bool all_see(const Keys& keys, int key, int count) {
    return (Keys::kFromZero || key >= keys.all.begin) && key + count <= keys.all.end;
  }

  static FUSIUM_DEVICE void hide(float (&s)[kScores], int key, const Keys& keys, int live) {
    const Range rows[2] = {keys.of(0), keys.of(1)};
    const int own = key + lane_column();
    for_live_groups<true>(live, [&](int first) {
      if (all_see(keys, key + column_of(first), 16)) return;
      FUSIUM_UNROLL
      for (int i = first; i < first + 8; ++i) {
        const Range& row = rows[half_of(i)];
        const bool seen = (Keys::kFromZero || column_of(i) >= row.begin - own) && column_of(i) < row.end - own;
        s[i] = seen ? s[i] : -infinity();
      }
    });
  }

  // Idle rows have no say in the warp's decisions, so that what they hold cannot change how the others are rounded.
  static FUSIUM_DEVICE bool small_enough(const float (&tile_sum)[2], const Keys& keys) {
    return __all_sync(kWholeWarp, (keys.idle(0) ? 0 : tile_sum[0]) + (keys.idle(1) ? 0 : tile_sum[1]) < kLargestSum);
  }

  FUSIUM_DEVICE void add(const float (&tile_sum)[2]) {
    sum[0] += tile_sum[0];
    sum[1] += tile_sum[1];
  }

  /// Unless `exact`, tries the maximum at hand first.
  template <bool kEdge, int kOutputs>
  FUSIUM_DEVICE void weigh(float (&s)[kScores], Weights& p, float (&o)[kOutputs], bool first, bool exact, float factor,
                           const Keys& keys, int live) {
    if constexpr (kEdge) {
      FUSIUM_UNROLL
      for (u32& weight : p) weight = 0;
      if (live <= 0) return;
    }
    float tile_sum[2];
#pragma unroll 1
    for (;; exact = true) {
      if (exact) raise_max<kEdge>(s, o, first, factor, keys, live);
      const float offset[2] = {settled_ ? -max[0] * factor : 0, settled_ ? -max[1] * factor : 0};
      exponentiate<kEdge>(s, p, tile_sum, factor, offset, live);
      if (exact || small_enough(tile_sum, keys)) break;
    }
    add(tile_sum);
  }

  /// Makes `max` the true maximum so far. Unless that leaves it settled, subtracts it from the scores.
  template <bool kEdge, int kOutputs>
  FUSIUM_DEVICE void raise_max(float (&s)[kScores], float (&o)[kOutputs], bool first, float factor, const Keys& keys,
                               int live) {
    float largest[4] = {max[0], -infinity(), max[1], -infinity()};
    for_live_groups<kEdge>(live, [&](int group) {
      FUSIUM_UNROLL
      for (int i = group; i < group + 8; ++i) largest[i % 4] = fmaxf(largest[i % 4], s[i]);
    });

    float base[2];
    float shrink[2];
    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float raised = quad_max(fmaxf(largest[2 * half], largest[2 * half + 1]));
      base[half] = raised == -infinity() ? 0 : raised;
      shrink[half] = shrink_to(max[half], raised, factor);
      sum[half] *= shrink[half];
      max[half] = raised;
    }
    if (!first) {
      FUSIUM_UNROLL
      for (int i = 0; i < kOutputs; ++i) o[i] *= shrink[half_of(i)];
    }

    const float farthest = fmaxf(keys.idle(0) ? 0 : fabsf(max[0]), keys.idle(1) ? 0 : fabsf(max[1]));
    settled_ = kHalf && __all_sync(kWholeWarp, farthest * factor < kLargestOffset);
    if (!settled_) {
      FUSIUM_UNROLL
      for (int i = 0; i < kScores; ++i) s[i] -= base[half_of(i)];
    }
  }

  template <bool kEdge>
  static FUSIUM_DEVICE void exponentiate(const float (&s)[kScores], Weights& p, float (&tile_sum)[2], float factor,
                                         const float (&offset)[2], int live) {
    tile_sum[0] = tile_sum[1] = -0.0F;  // Adding to -0 is no instruction.
    for_live_groups<kEdge>(live, [&](int group) {
      FUSIUM_UNROLL
      for (int i = group; i < group + 8; i += 2) {
        const float even = fast_exp2(fmaf(s[i], factor, offset[half_of(i)]));
        const float odd = fast_exp2(fmaf(s[i + 1], factor, offset[half_of(i)]));
        tile_sum[half_of(i)] += even + odd;
        if constexpr (kHalf) {
          p[i / 2] = pack<T>(even, odd);
        } else {
          p[i] = __float_as_uint(even);
          p[i + 1] = __float_as_uint(odd);
        }
      }
    });
  }

  int plain_end_;  ///< Tiles that start before this key need nothing but the first try.
  bool settled_;   ///< Whether, in the whole warp, `max` is moderate enough to be folded into one multiply-add.
};

}  // namespace fusium::cuda

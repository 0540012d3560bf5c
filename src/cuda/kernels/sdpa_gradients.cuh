// What lies between the products of attention's backward pass, for every kernel.
#pragma once

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/sdpa_gradient_steps.cuh"

namespace fusium::cuda {

/// Has ScoreGradients read the mask from global memory. In its place may stand a function that takes another, `use`,
/// and calls use(i, the mask's value) for each of a strip's registers.
struct MaskInMemory {};

/// Where a strip of 16 kept rows and kColumns streamed ones lies.
struct StripSite {
  int head;   ///< The queries'.
  int query;  ///< The first.
  int key;
  int row;  ///< The first query's, in its TileRows.
};

/// A strip as the A operand of a product.
template <class T, int kCount>
FUSIUM_DEVICE void to_operand(const float (&values)[kCount], u32 (&words)[kCount * sizeof(T) / 4]) {
  FUSIUM_UNROLL
  for (int i = 0; i < kCount * static_cast<int>(sizeof(T)) / 4; ++i) {
    if constexpr (sizeof(T) == 2) {
      words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
    } else {
      words[i] = __float_as_uint(values[i]);
    }
  }
}

/// Turns a strip's Q K^T into the weights that met V, and its dO V^T into the gradient of Q K^T, all but the scale.
/// With kOfMask, into the mask's gradient instead.
template <class T, SdpaFeatures F, Kept kKept, int kColumns, bool kOfMask = false>
class ScoreGradients {
  static constexpr bool kByColumn = kKept == Kept::keys;  ///< Whether the queries run along the strip.
  static constexpr int kCount = kColumns / 2;

 public:
  FUSIUM_DEVICE ScoreGradients(const SdpaBackwardCommon& c, const GradientPiece& piece, const TileRows& rows,
                               StripSite site)
      : c_(c), piece_(piece), rows_(rows), site_(site) {}

  FUSIUM_DEVICE void run(float (&s)[kCount], float (&dp)[kCount], float scale) const {
    run(s, dp, scale, MaskInMemory{}, [] {});
  }

  /// arrive() waits for the products, after what they can hide has been started.
  template <class Mask, class Arrive>
  FUSIUM_DEVICE void run(float (&s)[kCount], float (&dp)[kCount], float scale, Mask mask, Arrive arrive) const {
    transform<false>(s, dp, scale, mask, arrive);
    if constexpr (kByColumn) drop(s);
  }

  // The same in three steps, for a strip whose two products lie in different warps.

  /// Gives the weights that met V as an operand, and likewise the `slopes` that finish() needs.
  template <class Mask, class Arrive>
  FUSIUM_DEVICE void weigh(float (&s)[kCount], u32 (&weights)[kCount / 2], u32 (&slopes)[kCount / 2], float scale,
                           Mask mask, Arrive arrive) const {
    float factors[kCount];
    FUSIUM_UNROLL
    for (float& factor : factors) factor = 1;
    transform<true>(s, factors, scale, mask, arrive);
    to_operand<T>(F.softcap ? factors : s, slopes);
    drop(s);
    to_operand<T>(s, weights);
  }

  FUSIUM_DEVICE void center(float (&dp)[kCount]) const {
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) dp[i] = dropped(dp[i], i) - of_row(rows_.deltas, i);
  }

  /// Two centered neighbours as part of an operand.
  static FUSIUM_DEVICE u32 finish(const float* dp, u32 slopes) {
    const auto times = [](float a, float b) { return F.mask == Kind::boolean && F.masked() && b == 0 ? 0 : a * b; };
    return pack<T>(times(dp[0], unpack<T>(slopes, 0)), times(dp[1], unpack<T>(slopes, 1)));
  }

  /// Adds to a mask's gradient, given the mask.
  template <class Arrive>
  FUSIUM_DEVICE void add_to(float* sums, float (&s)[kCount], float (&dp)[kCount], const float (&mask)[kCount],
                            Arrive arrive) const {
    const auto give_mask = [&](auto use) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i) use(i, mask[i]);
    };
    run(s, dp, c_.rules.factor(), give_mask, arrive);
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] += dp[i];
  }

  /// From global memory. Values outside the tensor are arbitrary.
  template <class Use>
  FUSIUM_DEVICE void read_mask(Use use) const {
    constexpr int kBytes = bits_of(F.mask) / 8;
    const SideTensor& mask = c_.rules.mask;
    const u8* const head = static_cast<const u8*>(mask.data) + mask.strides.at(piece_.batch, site_.head, 0) * kBytes;
    const int last_query = c_.sequences.queries.size - 1;
    const int last_key = c_.sequences.keys.size - 1;
    const auto row_at = [&](int i) {
      return head + static_cast<u32>(lesser(query_of(i), last_query)) * (mask.strides.row * kBytes);
    };
    const auto read_all = [&](auto value_of) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i) use(i, value_of(i));
    };
    if (mask.strides.column == 1 && keys().end - 1 <= last_key) {
      const auto own = static_cast<u32>(key_of(0) * kBytes);
      read_all([&](int i) { return read_element(row_at(i) + own, F.mask, kByColumn ? 8 * half_of(i) : column_of(i)); });
    } else {
      read_all([&](int i) {
        return read_element(row_at(i), F.mask, static_cast<u32>(lesser(key_of(i), last_key)) * mask.strides.column);
      });
    }
  }

 private:
  /// With kCentered, `dp` needs nothing but multiplying.
  template <bool kCentered, class Mask, class Arrive>
  FUSIUM_DEVICE void transform(float (&s)[kCount], float (&dp)[kCount], float scale, Mask mask, Arrive arrive) const {
    const bool edge = __any_sync(kWholeWarp, (keys().begin < rows_.keys.all.begin) | (keys().end > rows_.keys.all.end));
    const bool enormous = sizeof(T) == 4 || __any_sync(kWholeWarp, rows_.enormous != 0);
    const bool uneven =
        F.masked() && __any_sync(kWholeWarp, (keys().begin < c_.sequences.keys.size) &
                                                 ((rows_.keys.uneven & granules_of(keys(), c_.granule_log2)) != 0));
    const auto centered = [&](int i) { return kCentered ? dp[i] : dp[i] - of_row(rows_.deltas, i); };
    arrive();

    float factor = scale;
    if constexpr (F.softcap) {
      FUSIUM_UNROLL
      for (float& score : s)
        score =
            sizeof(T) == 2 ? fast_tanh(score * (scale / c_.rules.softcap)) : tanhf(score * (scale / c_.rules.softcap));
      factor = c_.rules.softcap;
    }

    // The cap's derivative needs the score, which the weight is about to replace.
    constexpr bool kEarly = F.softcap && !kOfMask;
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (!kCentered) dp[i] = dropped(dp[i], i);
      if constexpr (kEarly) dp[i] = centered(i) * fmaf(-s[i], s[i], 1);
    }

    if constexpr (F.rescales && (!F.masked() || F.mask == Kind::boolean)) {
      FUSIUM_UNROLL
      for (float& score : s) score = __fmul_rn(score, factor);
      factor = 1;
    }
    if constexpr (F.masked()) apply_mask(s, dp, mask, uneven, factor);
    if constexpr (F.alibi) {
      const float slope = c_.rules.slopes.at(piece_.batch, site_.head);
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i)
        s[i] = fmaf(-slope, fabsf(static_cast<float>(key_of(i) - query_of(i) - piece_.diagonal)), s[i]);
    }

    if (edge) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Range seen = rows_.ranges[row_of(i)];
        s[i] = (F.ranged && key_of(i) < seen.begin) | (key_of(i) >= seen.end) ? -infinity() : s[i];
      }
    }

    const auto exponentiate = [&](auto exponent) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        s[i] = fast_exp2(exponent(i));
        dp[i] = (kEarly ? dp[i] : centered(i)) * s[i];
      }
    };
    if (enormous) {
      exponentiate(
          [&](int i) { return fmaf(fmaf(s[i], factor, -rows_.lse[row_of(i)]), kLog2E, -rows_.rest[row_of(i)]); });
    } else {
      exponentiate([&](int i) { return fmaf(s[i], factor * kLog2E, -of_row(rows_.offsets, i)); });
    }
  }

  FUSIUM_DEVICE Range keys() const { return {site_.key, site_.key + (kByColumn ? 16 : kColumns)}; }
  static FUSIUM_DEVICE int along(int i) { return lane_column() + column_of(i); }
  static FUSIUM_DEVICE int query_offset(int i) { return kByColumn ? along(i) : lane_row(half_of(i)); }
  FUSIUM_DEVICE int row_of(int i) const { return site_.row + query_offset(i); }
  FUSIUM_DEVICE int query_of(int i) const { return site_.query + query_offset(i); }
  FUSIUM_DEVICE int key_of(int i) const { return site_.key + (kByColumn ? lane_row(half_of(i)) : along(i)); }
  FUSIUM_DEVICE bool keeps(int i) const { return c_.rules.dropout.keeps(rows_.dropout[row_of(i)], key_of(i)); }

  FUSIUM_DEVICE float dropped(float dp, int i) const {
    return !F.dropout ? dp : keeps(i) ? dp * c_.rules.dropout.gain : 0;
  }

  FUSIUM_DEVICE void drop(float (&weights)[kCount]) const {
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) weights[i] = !F.dropout || keeps(i) ? weights[i] : 0;
  }

  /// Register i's offset or delta.
  FUSIUM_DEVICE float of_row(const float (&values)[TileRows::kRows], int i) const {
    if constexpr (!kByColumn) return values[site_.row + TileRows::place(lane_row(half_of(i)))];
    const float4 four = *reinterpret_cast<const float4*>(values + site_.row + i / 8 * 16 + 2 * lane_column());
    return i / 4 % 2 == 0 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
  }

  /// An additive mask takes the factor in, with the forward pass's rounding.
  template <class Mask>
  FUSIUM_DEVICE void apply_mask(float (&s)[kCount], float (&dp)[kCount], Mask mask, bool uneven, float& factor) const {
    constexpr bool kAdds = F.mask != Kind::boolean;
    if (uneven) {
      const auto use = [&](int i, float value) {
        if constexpr (kAdds) {
          s[i] = fmaf(s[i], factor, value);
        } else if (value == 0) {
          s[i] = -infinity();
          dp[i] = 0;
        }
      };
      if constexpr (kSame<Mask, MaskInMemory>) {
        read_mask(use);
      } else {
        mask(use);
      }
    } else if constexpr (kAdds) {
      FUSIUM_UNROLL
      for (float& score : s) score = __fmul_rn(score, factor);
    }
    if constexpr (kAdds) factor = 1;
  }

  const SdpaBackwardCommon& c_;
  const GradientPiece& piece_;
  const TileRows& rows_;
  StripSite site_;
};

/// Stores a strip of a gradient times `factor`, from its row `first` and its column `first_column` on.
template <class T, bool kVectors, int kCount>
FUSIUM_DEVICE void store_gradient(float (&sums)[kCount], float factor, const GradientOutput& output,
                                  const GradientRows& piece, int first, int first_column = 0) {
  if (output.data == nullptr) return;
  const int own = first + static_cast<int>(fresh_lane_index() / 4);
  const bool live[2] = {piece.live.holds(own), piece.live.holds(own + 8)};
  FUSIUM_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] = live[half_of(i)] ? sums[i] * factor : 0;
  FUSIUM_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = own + 8 * half;
    T* const target = static_cast<T*>(output.data) + output.strides.at(piece.batch, piece.head, row) +
                      first_column * output.strides.column;
    store_row<kVectors>(target, output.strides.column, row < piece.written.end ? output.columns - first_column : 0,
                        sums, half);
  }
}

/// Stores a piece's part of a gradient that several sum.
template <bool kVectors, int kCount>
FUSIUM_DEVICE void store_part(float (&sums)[kCount], float factor, GradientOutput output, const GradientRows& piece,
                              int first, int first_column = 0) {
  output.data = static_cast<f32*>(output.data) + i64{piece.part} * output.part_stride;
  store_gradient<f32, kVectors>(sums, factor, output, piece, first, first_column);
}

/// Whichever of the two `output` wants.
template <class T, bool kVectors, int kCount>
FUSIUM_DEVICE void store_sums(float (&sums)[kCount], float factor, const GradientOutput& output,
                              const GradientRows& piece, int first, int first_column = 0) {
  if (kSame<T, f32> || output.part_stride != 0)
    return store_part<kVectors>(sums, factor, output, piece, first, first_column);
  store_gradient<T, kVectors>(sums, factor, output, piece, first, first_column);
}

}  // namespace fusium::cuda

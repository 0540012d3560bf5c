// What lies between the products of attention's backward pass, and which tiles they visit, for every kernel.
#pragma once

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/sdpa_backward_params.hpp"
#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

/// A tile of queries or keys, with the head of that side.
struct alignas(16) GradientPiece {
  int batch;
  int head;
  Range written;  ///< Empty if there is nothing to do.
  Range live;     ///< The kept side's sequence.
  Range other;    ///< The streamed side's.
  int diagonal;
  int first_query;  ///< Where the sequence's first TileRows starts.
  int first_tile;   ///< Its number.

  template <Kept kKept>
  static FUSIUM_DEVICE GradientPiece find(const SdpaGradientParams& p, int index) {
    const SdpaBackwardCommon& c = p.common;
    const SdpaWork work = p.order.place(index, p.order.batch, {0, p.order.tiles, 1});
    // Under a causal mask the last queries have the most to do, and the first keys.
    const int tile = kKept == Kept::queries ? work.row : p.order.tiles - 1 - work.row;
    const auto [batch, written] = p.kept.at(work.batch * p.order.tiles + tile);
    return of<kKept>(c, batch, work.kv_head, written);
  }

  template <Kept kKept>
  static FUSIUM_DEVICE GradientPiece of(const SdpaBackwardCommon& c, int batch, int head, Range written) {
    const Visibility v = c.sequences.at(batch);
    return {batch,
            head,
            written,
            kKept == Kept::queries ? v.rows : v.keys,
            kKept == Kept::queries ? v.keys : v.rows,
            v.diagonal,
            c.sequences.queries.written(batch, c.numbers.batch).begin,
            c.numbers.first_of(batch)};
  }

  FUSIUM_DEVICE const TileRows& rows_at(const SdpaBackwardCommon& c, int query_head, int query) const {
    return c.tiles_of(query_head)[first_tile + (query - first_query) / TileRows::kRows];
  }
};

/// The streamed side's head and first row, for one step.
struct GradientStep {
  int head;
  int row;
};

/// The steps that a piece needs, of kRows streamed rows each. The whole warp calls it.
template <Kept kKept, int kRows>
class GradientSteps;

template <int kRows>
class GradientSteps<Kept::queries, kRows> {
 public:
  FUSIUM_DEVICE GradientSteps(const SdpaBackwardCommon& c, const GradientPiece& piece)
      : c_(c), head_(piece.head / c.group) {
    const int query = piece.written.begin + lane_index() * TileRows::kRows;
    TileKeys own{.any = kNoKeys};
    if (query < piece.written.end) own = piece.rows_at(c, piece.head, query).keys;
    keys_ = warp_hull(own.any).within(piece.other);
    occupied_ = warp_or(own.occupied);
  }

  FUSIUM_DEVICE bool next(GradientStep& step) {
    if (keys_.empty()) return false;
    step = {head_, next_occupied(keys_.begin, occupied_, c_.granule_log2)};
    keys_.begin = step.row + kRows;
    return step.row < keys_.end;
  }

 private:
  const SdpaBackwardCommon& c_;
  int head_;
  Range keys_;  ///< Those that are left.
  u64 occupied_;
};

/// The lanes look at 32 steps at a time, for each head of the group.
template <int kRows>
class GradientSteps<Kept::keys, kRows> {
 public:
  FUSIUM_DEVICE GradientSteps(const SdpaBackwardCommon& c, const GradientPiece& piece)
      : c_(c), piece_(piece), head_(piece.head * c.group), heads_left_(c.group), row_(piece.first_query - 32 * kRows) {}

  FUSIUM_DEVICE bool next(GradientStep& step) {
    while (found_ == 0) {
      row_ += 32 * kRows;
      if (row_ >= piece_.other.end) {
        if (--heads_left_ <= 0) return false;
        ++head_;
        row_ = piece_.first_query;
      }
      const Range keys = piece_.written.within(piece_.live);
      const int query = row_ + lane_index() * kRows;
      bool meets = false;
      if (query < piece_.other.end && !keys.empty()) {
        const TileKeys seen = piece_.rows_at(c_, head_, query).keys;
        meets = !seen.any.within(keys).empty() && (seen.occupied & granules_of(keys, c_.granule_log2)) != 0;
      }
      found_ = __ballot_sync(kWholeWarp, meets);
    }
    step = {head_, row_ + lowest_bit(found_) * kRows};
    found_ &= found_ - 1;
    return true;
  }

 private:
  const SdpaBackwardCommon& c_;
  const GradientPiece& piece_;
  int head_;
  int heads_left_;
  int row_;
  u32 found_ = 0;
};

/// Where a strip of 16 kept rows and kColumns streamed ones lies.
struct StripSite {
  int head;   ///< The queries'.
  int query;  ///< The first.
  int key;
  int row;  ///< The first query's, in its TileRows.
};

/// Turns a strip's Q K^T into the weights that met V, and its dO V^T into the gradient of Q K^T, all but the scale.
/// With kOfMask, into the mask's gradient instead.
template <class T, SdpaFeatures F, Kept kKept, int kColumns, bool kOfMask = false>
class ScoreGradients {
  static constexpr bool kByColumn = kKept == Kept::keys;  ///< Whether the queries run along the strip.
  static constexpr int kCount = kColumns / 2;
  using Quick = TileRows::Quick;

 public:
  FUSIUM_DEVICE ScoreGradients(const SdpaBackwardCommon& c, const GradientPiece& piece, const TileRows& rows,
                               StripSite site)
      : c_(c), piece_(piece), rows_(rows), site_(site) {}

  /// arrive() waits for the products, after what they can hide has been started.
  template <class Arrive>
  FUSIUM_DEVICE void run(float (&s)[kCount], float (&dp)[kCount], float scale, Arrive arrive) const {
    const Range keys{site_.key, site_.key + (kByColumn ? 16 : kColumns)};
    const bool edge = __any_sync(kWholeWarp, keys.begin < rows_.keys.all.begin || keys.end > rows_.keys.all.end);
    const bool enormous = sizeof(T) == 4 || __any_sync(kWholeWarp, rows_.enormous != 0);
    const Quick own[2] = {rows_.quick[row_of(0)], rows_.quick[row_of(2)]};
    const auto quick_of = [&](int i) {
      if constexpr (!kByColumn) return own[half_of(i)];
      const float4 two = *reinterpret_cast<const float4*>(rows_.quick + row_of(i & ~3));
      return i % 2 == 0 ? Quick{two.x, two.y} : Quick{two.z, two.w};
    };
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
      if constexpr (F.dropout) dp[i] = keeps(i) ? dp[i] * c_.rules.dropout.gain : 0;
      if constexpr (kEarly) dp[i] = (dp[i] - quick_of(i).delta) * fmaf(-s[i], s[i], 1);
    }

    if constexpr (F.rescales && (!F.masked() || F.mask == Kind::boolean)) {
      FUSIUM_UNROLL
      for (float& score : s) score = __fmul_rn(score, factor);
      factor = 1;
    }
    if constexpr (F.masked()) apply_mask(s, dp, keys, factor);
    if constexpr (F.alibi) {
      const float slope = c_.rules.slopes.at(piece_.batch, site_.head);
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i)
        s[i] = fmaf(-slope, fabsf(static_cast<float>(key_of(i) - query_of(i) - piece_.diagonal)), s[i]);
    }

    const auto weigh = [&](auto exponent) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        s[i] = fast_exp2(exponent(i));
        dp[i] = (kEarly ? dp[i] : dp[i] - quick_of(i).delta) * s[i];
      }
    };
    if (enormous) {
      weigh([&](int i) { return fmaf(fmaf(s[i], factor, -rows_.lse[row_of(i)]), kLog2E, -rows_.rest[row_of(i)]); });
    } else {
      weigh([&](int i) { return fmaf(s[i], factor * kLog2E, -quick_of(i).offset); });
    }
    if (edge) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (!rows_.ranges[row_of(i)].holds(key_of(i))) s[i] = dp[i] = 0;
      }
    }
    if constexpr (F.dropout && kByColumn) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i) s[i] = keeps(i) ? s[i] : 0;
    }
  }

 private:
  static FUSIUM_DEVICE int along(int i) { return lane_column() + column_of(i); }
  static FUSIUM_DEVICE int query_offset(int i) { return kByColumn ? along(i) : lane_row(half_of(i)); }
  FUSIUM_DEVICE int row_of(int i) const { return site_.row + query_offset(i); }
  FUSIUM_DEVICE int query_of(int i) const { return site_.query + query_offset(i); }
  FUSIUM_DEVICE int key_of(int i) const { return site_.key + (kByColumn ? lane_row(half_of(i)) : along(i)); }
  FUSIUM_DEVICE bool keeps(int i) const { return c_.rules.dropout.keeps(rows_.dropout[row_of(i)], key_of(i)); }

  /// An additive mask takes the factor in, with the forward pass's rounding.
  FUSIUM_DEVICE void apply_mask(float (&s)[kCount], float (&dp)[kCount], Range keys, float& factor) const {
    const SideTensor& mask = c_.rules.mask;
    constexpr bool kAdds = F.mask != Kind::boolean;
    const bool reads =
        keys.begin < c_.sequences.keys.size && (rows_.keys.uneven & granules_of(keys, c_.granule_log2)) != 0;
    if (__any_sync(kWholeWarp, reads)) {
      constexpr int kBytes = bits_of(F.mask) / 8;
      const auto apply = [&](auto value_of) {
        FUSIUM_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const float value = value_of(i);
          if constexpr (kAdds) {
            s[i] = fmaf(s[i], factor, value);
          } else if (value == 0) {
            s[i] = -infinity();
            dp[i] = 0;
          }
        }
      };
      const u8* const head = static_cast<const u8*>(mask.data) + mask.strides.at(piece_.batch, site_.head, 0) * kBytes;
      const int last_query = c_.sequences.queries.size - 1;
      const int last_key = c_.sequences.keys.size - 1;
      const auto row_at = [&](int i) {
        return head + static_cast<u32>(lesser(query_of(i), last_query)) * (mask.strides.row * kBytes);
      };
      if (mask.strides.column == 1 && keys.end - 1 <= last_key) {
        const int own = key_of(0) * kBytes;
        apply([&](int i) {
          return read_element(row_at(i) + static_cast<u32>(own), F.mask, kByColumn ? 8 * half_of(i) : column_of(i));
        });
      } else {
        apply([&](int i) {
          return read_element(row_at(i), F.mask, static_cast<u32>(lesser(key_of(i), last_key)) * mask.strides.column);
        });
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

/// Stores a strip of a gradient times `factor`, from its row `first` and its column `first_column` on.
template <class T, bool kVectors, int kCount>
FUSIUM_DEVICE void store_gradient(float (&sums)[kCount], float factor, const GradientOutput& output,
                                  const GradientPiece& piece, int first, int first_column = 0) {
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

}  // namespace fusium::cuda

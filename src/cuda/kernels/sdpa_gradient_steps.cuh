// Which tiles the products of attention's backward pass visit, for every kernel.
#pragma once

#include "cuda/kernels/sdpa_backward_params.hpp"
#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

/// A tile of queries or keys, with the head of that side.
struct GradientRows {
  int batch;
  int head;
  Range written;  ///< Empty if there is nothing to do.
  Range live;     ///< Its sequence.
};

/// The tile that a block keeps.
struct alignas(16) GradientPiece : GradientRows {
  Range other;            ///< The streamed side's sequence.
  Range written_queries;  ///< The sequence's TileRows cover these.
  int diagonal;
  int first_tile;  ///< The number of the first of those.

  template <Kept kKept>
  static FUSIUM_DEVICE GradientPiece find(const SdpaGradientParams& p, int index) {
    const SdpaWork work = p.order.place(index, p.order.batch, {0, p.order.tiles, p.order.splits});
    // Under a causal mask the last queries have the most to do, and the first keys.
    const int from_end = work.row * p.order.splits + work.split;
    const int tile = kKept == Kept::queries ? from_end : p.order.tiles * p.order.splits - 1 - from_end;
    if (tile >= p.tiles) return {};
    const auto [batch, written] = p.kept.at(work.batch * p.tiles + tile);
    return of<kKept>(p.common, batch, work.kv_head, written);
  }

  template <Kept kKept>
  static FUSIUM_DEVICE GradientPiece of(const SdpaBackwardCommon& c, int batch, int head, Range written) {
    const Visibility v = c.sequences.at(batch);
    return {{batch, head, written, kKept == Kept::queries ? v.rows : v.keys},
            kKept == Kept::queries ? v.keys : v.rows,
            c.sequences.queries.written(batch, c.numbers.batch),
            v.diagonal,
            c.numbers.first_of(batch)};
  }

  FUSIUM_DEVICE TileRows& rows_at(const SdpaBackwardCommon& c, int query_head, int query) const {
    return c.tiles_of(query_head)[first_tile + static_cast<u32>(query - written_queries.begin) / TileRows::kRows];
  }
};

/// The streamed side's head and first row, for one step.
struct GradientStep {
  /// Of a tile of queries, as the kept keys find it.
  enum Flag : u32 {
    kOpens = 1,   ///< It sees no earlier key.
    kCloses = 2,  ///< It sees no later one.
    kUneven = 4,  ///< The mask has to be read.
  };

  int head;
  int row;
  u32 flags;
};

/// The steps that a piece needs, of kRows streamed rows each. The whole warp calls it. kScanned is whether a
/// mask has been scanned.
template <Kept kKept, int kRows, bool kScanned>
class GradientSteps;

template <int kRows, bool kScanned>
class GradientSteps<Kept::queries, kRows, kScanned> {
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
    step = {head_, next_occupied(keys_.begin, occupied_, c_.granule_log2), 0};
    keys_.begin = step.row + kRows;
    return step.row < keys_.end;
  }

 private:
  const SdpaBackwardCommon& c_;
  int head_;
  Range keys_;  ///< Those that are left.
  u64 occupied_;
};

/// From the last queries to the first, with all heads of the group at each, so that blocks which start together under a
/// causal mask stay together. The lanes look at 64 tiles at once: of one head, unless the mask differs between heads.
template <int kRows, bool kScanned>
class GradientSteps<Kept::keys, kRows, kScanned> {
 public:
  FUSIUM_DEVICE GradientSteps(const SdpaBackwardCommon& c, const GradientPiece& piece)
      : c_(c), piece_(piece), first_(ceil_div(piece.other.end - piece.written_queries.begin, kRows) * heads_apart()) {}

  FUSIUM_DEVICE bool next(GradientStep& step) {
    while (found_ == 0) {
      if (first_ <= 0) return false;
      first_ -= 64;
      look();
    }
    const int bit = 63 - __clzll(static_cast<i64>(found_));
    step = step_at(first_ + bit);
    step.head += member_;
    step.flags = __shfl_sync(kWholeWarp, flags_, bit % 32) >> (bit / 32 * 8) & 0xff;
    member_ += heads_apart();
    if (member_ == c_.group) {
      member_ = 0;
      found_ ^= u64{1} << bit;
    }
    return true;
  }

 private:
  FUSIUM_DEVICE int heads_apart() const { return kScanned && c_.rules.mask.strides.head != 0 ? c_.group : 1; }

  FUSIUM_DEVICE GradientStep step_at(u32 number) const {
    const u32 tile = heads_apart() == 1 ? number : number / c_.group;
    return {static_cast<int>(piece_.head * c_.group + number - tile * heads_apart()),
            static_cast<int>(piece_.written_queries.begin + tile * kRows), 0};
  }

  FUSIUM_DEVICE void look() {
    TileKeys seen[2];
    FUSIUM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const GradientStep step = step_at(greater(first_ + 32 * i + lane_index(), 0));
      if constexpr (kScanned) {
        seen[i] = piece_.rows_at(c_, step.head, step.row).keys;
      } else {
        const Visibility band{piece_.other, piece_.live, piece_.diagonal, c_.sequences.left, c_.sequences.right};
        seen[i] = {.any = band.of({step.row, step.row + kRows}), .occupied = ~u64{0}, .uneven = ~u64{0}};
      }
    }
    const Range keys = piece_.written.within(piece_.live);
    const int log2 = c_.granule_log2;
    flags_ = 0;
    FUSIUM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const bool meets = first_ + 32 * i + lane_index() >= 0 && seen[i].meets(keys, log2);
      found_ |= u64{__ballot_sync(kWholeWarp, meets)} << (32 * i);
      if (!meets) continue;
      flags_ |= ((seen[i].meets({0, keys.begin}, log2) ? 0 : GradientStep::kOpens) |
                 (seen[i].meets({keys.end, Sequences::kUnbounded}, log2) ? 0 : GradientStep::kCloses) |
                 ((seen[i].uneven & granules_of(keys, log2)) == 0 ? 0 : GradientStep::kUneven))
                << (8 * i);
    }
  }

  const SdpaBackwardCommon& c_;
  const GradientPiece& piece_;
  int first_;  ///< The number of the tile that bit 0 stands for.
  int member_ = 0;
  u64 found_ = 0;
  u32 flags_ = 0;  ///< A byte for each of this lane's two tiles.
};

}  // namespace fusium::cuda

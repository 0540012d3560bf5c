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
  int part;
};

/// The tile that a block keeps.
struct alignas(16) GradientPiece : GradientRows {
  Range other;            ///< The streamed side's sequence.
  Range written_queries;  ///< The sequence's TileRows cover these.
  int diagonal;
  int first_tile;  ///< The number of the first of those.

  /// Unless kRanged, there are no lengths or offsets.
  template <Kept kKept, bool kRanged>
  static FUSIUM_DEVICE GradientPiece find(const SdpaGradientParams& p, int index) {
    const auto [entry, stream, rank] = p.order.at(index);
    if (rank >= p.order.tiles) return {};
    // Under a causal mask the last queries have the most to do, and the first keys.
    const int tile = kKept == Kept::queries ? p.order.tiles - 1 - rank : rank;
    const auto [batch, written] = plain<kRanged>(p.kept).at(entry * p.order.tiles + tile);
    GradientPiece piece = of<kKept, kRanged>(p.common, batch, stream >> p.common.parts_log2, written);
    piece.part = stream & ((1 << p.common.parts_log2) - 1);
    return piece;
  }

  template <Kept kKept, bool kRanged = true>
  static FUSIUM_DEVICE GradientPiece of(const SdpaBackwardCommon& c, int batch, int head, Range written) {
    const Extents queries = plain<kRanged>(c.sequences.queries);
    const Visibility v = c.sequences.between(queries.at(batch), plain<kRanged>(c.sequences.keys).at(batch));
    return {{batch, head, written, kKept == Kept::queries ? v.rows : v.keys},
            kKept == Kept::queries ? v.keys : v.rows,
            queries.written(batch, c.numbers.batch),
            v.diagonal,
            plain<kRanged>(c.numbers).first_of(batch)};
  }

  /// The place of a query's TileRows among all.
  FUSIUM_DEVICE int tile_at(const SdpaBackwardCommon& c, int query_head, int query) const {
    const u32 number = static_cast<u32>(query - written_queries.begin) / TileRows::kRows;
    return query_head * c.head_tiles + first_tile + static_cast<int>(number);
  }
  FUSIUM_DEVICE TileRows& rows_at(const SdpaBackwardCommon& c, int query_head, int query) const {
    return c.tiles[tile_at(c, query_head, query)];
  }

 private:
  template <bool kRanged>
  static FUSIUM_DEVICE Extents plain(const Extents& extents) {
    return kRanged ? extents : Extents{.size = extents.size};
  }
  template <bool kRanged>
  static FUSIUM_DEVICE SequenceTiles plain(SequenceTiles tiles) {
    tiles.extents = plain<kRanged>(tiles.extents);
    return tiles;
  }
};

/// The streamed side's head and first row, for one step.
struct alignas(16) GradientStep {
  /// Of a tile of queries, as the kept keys find it.
  enum Flag : u32 {
    kOpens = 1,   ///< It sees no earlier key.
    kCloses = 2,  ///< It sees no later one.
    kUneven = 4,  ///< The mask has to be read.
    kLast = 8,    ///< The piece has no further step. Only the kernel on Hopper sets it.
  };

  int head;
  int row;
  u32 flags;
  int tile;  ///< The TileRows of streamed queries.
};

/// The steps that a piece needs, of kRows streamed rows each. The whole warp calls it. kScanned is whether a
/// mask has been scanned.
template <Kept kKept, int kRows, bool kScanned>
class GradientSteps;

template <int kRows, bool kScanned>
class GradientSteps<Kept::queries, kRows, kScanned> {
 public:
  FUSIUM_DEVICE GradientSteps(const SdpaBackwardCommon& c, const GradientPiece& piece)
      : c_(c), head_(c.group.divide(piece.head)) {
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
/// causal mask stay together. The lanes look at 32 tiles at once: of one head, unless the mask differs between heads.
template <int kRows, bool kScanned>
class GradientSteps<Kept::keys, kRows, kScanned> {
 public:
  FUSIUM_DEVICE GradientSteps(const SdpaBackwardCommon& c, const GradientPiece& piece)
      : c_(c),
        piece_(piece),
        first_(ceil_div(piece.other.end - piece.written_queries.begin, kRows) * (heads_apart() ? c.group.value : 1)) {}

  FUSIUM_DEVICE bool next(GradientStep& step) {
    while (found_ == 0) {
      if (first_ <= 0) return false;
      first_ -= 32;
      look();
    }
    const int bit = highest_bit(found_);
    const int member = first_member(first_ + bit) + skipped_;
    step = step_at(first_ + bit, member);
    step.flags = __shfl_sync(kWholeWarp, flags_, bit);
    const bool ends = member + (1 << c_.parts_log2) >= members();
    skipped_ = ends ? 0 : skipped_ + (1 << c_.parts_log2);
    found_ ^= ends ? 1U << bit : 0;
    return true;
  }

 private:
  FUSIUM_DEVICE bool heads_apart() const { return kScanned && c_.rules.mask.strides.head != 0; }
  /// The heads that one bit stands for.
  FUSIUM_DEVICE int members() const { return heads_apart() ? 1 : c_.group.value; }
  /// The first of them that falls to this part.
  FUSIUM_DEVICE int first_member(u32 number) const {
    return static_cast<int>((piece_.part - number * members()) & ((1 << c_.parts_log2) - 1));
  }

  FUSIUM_DEVICE GradientStep step_at(int number, int member) const {
    if (heads_apart()) member = c_.group.take(number);
    const int head = piece_.head * c_.group.value + member;
    const int row = piece_.written_queries.begin + number * kRows;
    return {head, row, 0, piece_.tile_at(c_, head, row)};
  }

  FUSIUM_DEVICE void look() {
    const int number = first_ + lane_index();
    const GradientStep step = step_at(greater(number, 0), 0);
    const Range keys = piece_.written.within(piece_.live);
    TileKeys seen;
    if constexpr (kScanned) {
      seen = c_.tiles[step.tile].keys;
    } else {
      const Visibility band{piece_.other, piece_.live, piece_.diagonal, c_.sequences.left, c_.sequences.right};
      seen.any = band.of({step.row, step.row + kRows});
    }
    const auto meets = [&](Range some) {
      return kScanned ? seen.meets(some, c_.granule_log2) : !seen.any.within(some).empty();
    };
    const bool wanted = number >= 0 && first_member(number) < members() && meets(keys);
    found_ = __ballot_sync(kWholeWarp, wanted);
    if (!wanted) return;
    flags_ = (meets({0, keys.begin}) ? 0 : GradientStep::kOpens) |
             (meets({keys.end, Sequences::kUnbounded}) ? 0 : GradientStep::kCloses) |
             (kScanned && (seen.uneven & granules_of(keys, c_.granule_log2)) == 0 ? 0 : GradientStep::kUneven);
  }

  const SdpaBackwardCommon& c_;
  const GradientPiece& piece_;
  int first_;        ///< The number of the tile that bit 0 stands for.
  int skipped_ = 0;  ///< The heads from the highest bit's first to its next.
  u32 found_ = 0;
  u32 flags_ = 0;  ///< Of this lane's tile.
};

}  // namespace fusium::cuda

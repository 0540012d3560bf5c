// A piece of attention's work, as far as the device has to find it out.
#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/sdpa_params.hpp"

namespace fusium::cuda {

struct RangedWork : SdpaWork {
  u64 occupied;  ///< The mask's granules in which some row sees a key, or 0 if there is no gap to skip.
  Visibility visibility;
  Range written;
};

FUSIUM_DEVICE u64 warp_or(u64 bits) {
  return u64{__reduce_or_sync(kWholeWarp, static_cast<u32>(bits >> 32))} << 32 |
         __reduce_or_sync(kWholeWarp, static_cast<u32>(bits));
}

constexpr Range kNoKeys{Sequences::kUnbounded, 0};

/// The least range that holds both. It is empty only as kNoKeys.
FUSIUM_DEVICE Range hull(Range sum, Range more) {
  return more.empty() ? sum : Range{lesser(sum.begin, more.begin), greater(sum.end, more.end)};
}

FUSIUM_DEVICE Range warp_hull(Range sum) {
  return {__reduce_min_sync(kWholeWarp, sum.begin), __reduce_max_sync(kWholeWarp, sum.end)};
}

template <SdpaFeatures F>
struct Pieces {
  using Work = Select<F.ranged, RangedWork, SdpaWork>;

  static FUSIUM_DEVICE int count(const SdpaCommon& c) {
    return F.ranged && c.shares != nullptr ? c.shares[c.schedule.batch].first : c.schedule.count;
  }

  /// By a whole warp, for an index below count(). Only a ranged problem reads global memory.
  static FUSIUM_DEVICE Work find(const SdpaCommon& c, int index) {
    const SdpaSchedule& s = c.schedule;
    if constexpr (!F.ranged) {
      return s.at(index);
    } else {
      const bool shared = c.shares != nullptr;
      const int entry = shared ? entry_of(c.shares, s.batch, index) : 0;
      RangedWork work{s.place(index, shared ? 1 : s.batch, shared ? c.shares[entry] : BatchShare{0, s.tiles, s.splits})};
      work.batch += entry;
      work.visibility = c.sequences.at(work.batch);
      work.written = c.sequences.queries.written(work.batch, s.batch);
      work.row += work.written.begin << s.pack_log2;

      const Range positions = s.positions(work.row, s.tile_rows).within(work.visibility.rows);
      Range keys = F.masked() ? shown_keys(c, work, positions) : work.visibility.of(positions);
      keys = s.part_of(keys, work.visibility.keys.begin, work.split, work.splits);
      if (F.masked() && !keys.empty()) {
        const int log2 = c.summaries.granule_log2;
        keys.begin = next_occupied(keys.begin, work.occupied, log2);
        if (keys.empty() || (granules_of(keys, log2) & ~work.occupied) == 0) work.occupied = 0;
      }
      work.key_begin = lesser(keys.begin, keys.end);
      work.key_end = keys.end;
      return work;
    }
  }

  /// Steps through a piece's tiles of keys. The whole warp calls it.
  class Steps {
   public:
    FUSIUM_DEVICE Steps(const SdpaCommon& c, const Work& work) : c_(c), work_(work) {
      if constexpr (F.scanned()) gaps_ = __any_sync(kWholeWarp, work.occupied != 0);
    }

    /// Where the next tile starts, if the last one ended at `key`.
    FUSIUM_DEVICE int next(int key) const {
      if constexpr (F.scanned()) {
        if (gaps_) return uniform(next_occupied(key, work_.occupied, c_.summaries.granule_log2));
      }
      return key;
    }

   private:
    const SdpaCommon& c_;
    const Work& work_;
    bool gaps_ = false;
  };

  /// The positions that the piece may write.
  static FUSIUM_DEVICE Range written(const SdpaCommon& c, const Work& work) {
    if constexpr (F.ranged) return work.written;
    return {0, c.schedule.visibility.rows.end};
  }

  static FUSIUM_DEVICE QueryRow query(const SdpaCommon& c, const Work& work, int row) {
    if constexpr (F.ranged) return c.schedule.query(work, row, work.written, work.visibility.rows);
    return c.schedule.query(work, row, written(c, work), written(c, work));
  }

  static FUSIUM_DEVICE RowKeys row_keys(const SdpaCommon& c, const RangedWork& work, const QueryRow& row) {
    if (!row.live) return {};
    const Range band = work.visibility.of(row.position);
    if constexpr (F.masked())
      return c.summaries.data[c.summaries.strides.at(work.batch, row.head, row.position)].within(band);
    return {band};
  }

  static FUSIUM_DEVICE TokenPlace locate(const SdpaCommon& c, int batch, int key) {
    if constexpr (F.paged) return c.pages.locate(batch, key);
    return {batch, key};
  }

 private:
  /// The keys that the mask shows to some row at these positions. Sets work.occupied.
  static FUSIUM_DEVICE Range shown_keys(const SdpaCommon& c, RangedWork& work, Range positions) {
    const SdpaSchedule& s = c.schedule;
    const HeadStrides& strides = c.summaries.strides;
    const Visibility& visibility = work.visibility;
    const bool alike = strides.row == 0 && lesser(visibility.left, visibility.right) == Sequences::kUnbounded;
    const int pack_log2 = strides.head == 0 ? 0 : s.pack_log2;
    const int member = lesser(work.member + (lane_index() & ((1 << pack_log2) - 1)), s.group - 1);
    const MaskSummary* const summaries = c.summaries.data + strides.at(work.batch, work.kv_head * s.group + member, 0);
    const int end = alike ? lesser(positions.begin + 1, positions.end) : positions.end;
    Range keys = kNoKeys;
#pragma unroll 1
    for (int position = positions.begin + (lane_index() >> pack_log2); position < end; position += 32 >> pack_log2) {
      const RowKeys own = summaries[position * strides.row].within({visibility.begin(position), visibility.end(position)});
      keys = hull(keys, own.range);
      work.occupied |= own.occupied;
    }
    work.occupied = warp_or(work.occupied);
    return warp_hull(keys);
  }

  /// The last batch entry whose first piece is at most `index`. The lanes try 32 at a time.
  static FUSIUM_DEVICE int entry_of(const BatchShare* shares, int entries, int index) {
    int entry = 0;
#pragma unroll 1
    for (int shift = highest_bit(entries) / 5 * 5; shift >= 0; shift -= 5) {
      const int probe = entry + (lane_index() << shift);
      entry += highest_bit(__ballot_sync(kWholeWarp, probe < entries && shares[probe].first <= index)) << shift;
    }
    return entry;
  }
};

}  // namespace fusium::cuda

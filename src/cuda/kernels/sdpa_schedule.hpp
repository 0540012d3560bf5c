// How attention is cut into pieces of work, for every GPU kernel. The host fills it in and tests it.
#pragma once

#include "core/portable/attention.hpp"
#include "cuda/kernels/divisor.hpp"

namespace fusium::cuda {

/// One tile of rows against one range of keys.
///
/// Query heads that share a KV head are packed 2^pack_log2 at a time, so that they share its loads: packed row r is
/// position r >> pack_log2 of the group's head `member` + r % 2^pack_log2.
struct alignas(16) SdpaWork {
  int batch;
  int kv_head;
  int member;
  int row;  ///< The first packed row. The first tile's may be negative.
  int split;
  int splits;  ///< Zero marks the end of a block's work.
  int key_begin;
  int key_end;  ///< The first tile of keys is visited even if this leaves none.
};

struct QueryRow {
  int head;
  int position;
  bool exists;  ///< Whether this piece writes it.
  bool live;    ///< Whether it is also within its sequence's length.
};

/// The part of the pieces that one batch entry has, where only the device can know it.
struct alignas(16) BatchShare {
  int first;
  int tiles;
  int splits;
};

struct SdpaSchedule {
  Visibility visibility;  ///< Of a sequence that fills the tensors.
  int batch;
  Divisor kv_heads;
  int group;
  int pack_log2;
  Divisor packs;  ///< In a group.
  int streams;  ///< In a batch entry. A stream is one pack of heads.
  int tiles;    ///< In a stream.
  int tile_rows;
  int first_row;  ///< Tiles are aligned to the end, so that a partial one falls where causal rows are cheapest.
  int splits;
  int split_keys;
  int tile_keys;
  int key_unit;  ///< A power of two. A piece starts at a multiple of it, or else at its sequence's first key.
  int section;   ///< How many streams are worked on together.
  int count;     ///< Of pieces. With BatchShares this is a bound, as are `tiles` and `splits`.

  [[nodiscard]] FUSIUM_PORTABLE int packed_rows() const { return visibility.rows.end << pack_log2; }
  [[nodiscard]] FUSIUM_PORTABLE int position_of(int row) const { return row >> pack_log2; }
  [[nodiscard]] FUSIUM_PORTABLE int member_of(int row) const { return row & ((1 << pack_log2) - 1); }
  [[nodiscard]] FUSIUM_PORTABLE int key_end_of(int row) const { return visibility.end(position_of(row)); }
  /// Those of `rows` packed rows from `first` on.
  [[nodiscard]] FUSIUM_PORTABLE Range positions(int first, int rows) const {
    return {position_of(first), position_of(first + rows - 1) + 1};
  }

  [[nodiscard]] FUSIUM_PORTABLE QueryRow query(const SdpaWork& work, int row, Range written, Range live) const {
    const int member = work.member + member_of(row);
    const int position = position_of(row);
    const bool exists = written.holds(position) && member < group;
    return {work.kv_head * group + member, position, exists, exists && live.holds(position)};
  }

  /// Piece `index` of `entries` batch entries that have this share each, all but its keys. A section's pieces come
  /// together, so that its K and V stay in L2, and its longest first, so that blocks end together.
  [[nodiscard]] FUSIUM_PORTABLE SdpaWork place(int index, int entries, BatchShare share) const {
    const u32 all_streams = entries * streams;
    const u32 from_end = all_streams * share.tiles * share.splits - 1 - (index - share.first);
    u32 unsplit = from_end;
    if (share.splits > 1) unsplit /= share.splits;
    const u32 section_index = unsplit / (section * share.tiles);
    const u32 within = unsplit - section_index * section * share.tiles;
    const u32 width = lesser<u32>(section, all_streams - section_index * section);
    const u32 tile = within / width;

    SdpaWork work{};
    work.batch = static_cast<int>(all_streams - 1 - (section_index * section + within - tile * width));
    work.member = packs.take(work.batch) << pack_log2;
    work.kv_head = kv_heads.take(work.batch);
    work.row = first_row + static_cast<int>(tile) * tile_rows;
    work.split = static_cast<int>(from_end - unsplit * share.splits);
    work.splits = share.splits;
    return work;
  }

  /// A piece of a problem in which every row's keys start at the first, and only `visibility` ends them.
  [[nodiscard]] FUSIUM_PORTABLE SdpaWork at(int index) const {
    SdpaWork work = place(index, batch, {0, tiles, splits});
    work.key_begin = work.split * split_keys;
    work.key_end = lesser(key_end_of(lesser(work.row + tile_rows, packed_rows()) - 1), work.key_begin + split_keys);
    return work;
  }

  /// A split's part of `keys`, which lie in a sequence that starts at `first_key`.
  [[nodiscard]] FUSIUM_PORTABLE Range part_of(Range keys, int first_key, int split, int parts) const {
    if (keys.empty()) return {first_key, first_key};
    const int begin = greater(keys.begin & -key_unit, first_key);
    if (parts == 1) return {begin, keys.end};
    const int length = round_up(ceil_div(keys.end - begin, parts), tile_keys);
    return Range{begin + split * length, begin + (split + 1) * length}.within({begin, keys.end});
  }
};

}  // namespace fusium::cuda

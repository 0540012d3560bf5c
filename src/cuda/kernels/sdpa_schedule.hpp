// How attention is cut into tiles of work, for both GPU engines. The host fills it in and tests it.
#pragma once

#include "core/portable/attention.hpp"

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
  int key_begin;
  int key_end;  ///< Greater than key_begin, even where every key is hidden.
  int exists;   ///< Zero marks the end of a block's work.
};

struct QueryRow {
  int head;
  int position;
  bool exists;
};

struct SdpaSchedule {
  Visibility visibility;
  int q_len;
  int kv_heads;
  int group;
  int pack_log2;
  int streams;  ///< A stream is one pack of heads in one batch entry.
  int tiles;    ///< In a stream.
  int tile_rows;
  int first_row;  ///< Tiles are aligned to the end, so that a partial one falls where causal rows are cheapest.
  int splits;
  int split_keys;
  int section;  ///< How many streams are worked on together.

  [[nodiscard]] FUSIUM_PORTABLE int count() const { return streams * tiles * splits; }
  [[nodiscard]] FUSIUM_PORTABLE int packed_rows() const { return q_len << pack_log2; }
  [[nodiscard]] FUSIUM_PORTABLE int position_of(int row) const { return row >> pack_log2; }
  [[nodiscard]] FUSIUM_PORTABLE int member_of(int row) const { return row & ((1 << pack_log2) - 1); }
  [[nodiscard]] FUSIUM_PORTABLE int key_end_of(int row) const { return visibility.end(position_of(row)); }

  [[nodiscard]] FUSIUM_PORTABLE QueryRow query(const SdpaWork& work, int row) const {
    const int member = work.member + member_of(row);
    return {work.kv_head * group + member, position_of(row), row >= 0 && row < packed_rows() && member < group};
  }

  /// A section's pieces come together, so that its K and V stay in L2, and its longest first, so that blocks end
  /// together.
  [[nodiscard]] FUSIUM_PORTABLE SdpaWork at(int index) const {
    const u32 from_end = count() - 1 - index;
    const u32 unsplit = from_end / splits;
    const u32 section_index = unsplit / (section * tiles);
    const u32 within = unsplit - section_index * section * tiles;
    const u32 width = lesser<u32>(section, streams - section_index * section);
    const u32 tile = within / width;
    const u32 stream = streams - 1 - (section_index * section + within % width);
    const u32 packs = (group + (1 << pack_log2) - 1) >> pack_log2;

    SdpaWork work{};
    work.exists = 1;
    work.batch = static_cast<int>(stream / packs / kv_heads);
    work.kv_head = static_cast<int>(stream / packs % kv_heads);
    work.member = static_cast<int>(stream % packs) << pack_log2;
    work.row = first_row + static_cast<int>(tile) * tile_rows;
    work.split = static_cast<int>(from_end - unsplit * splits);
    work.key_begin = work.split * split_keys;
    const int visible = key_end_of(lesser(work.row + tile_rows, packed_rows()) - 1);
    work.key_end = greater(lesser(visible, work.key_begin + split_keys), work.key_begin + 1);
    return work;
  }
};

/// A row's softmax over part of the keys. An LSE alone would lose the sum beside a huge maximum.
struct alignas(8) SoftmaxPart {
  float max;
  float sum;
};

/// Where results go. When keys are split, `o` takes each split's normalized f32 rows and `lse` its SoftmaxParts.
struct SdpaOutput {
  void* o;
  void* lse;  ///< Null if not wanted.
  HeadStrides o_strides;
  HeadStrides lse_strides;
  i64 o_split_stride;
  i64 lse_split_stride;
  int v_dim;
};

enum class SdpaStore : u8 {
  elements,  ///< Any strides.
  vectors,   ///< Aligned rows of whole vectors.
  parts,     ///< For sdpa_merge.
  staged,    ///< Through shared memory and TMA.
};

struct SdpaMergeParams {
  SdpaOutput parts;
  SdpaOutput result;
  ScoreScale scale;
  int splits;
  int heads;
  int q_len;
};

constexpr int kSdpaMergeWarps = 4;

}  // namespace fusium::cuda

// What the host and all of attention's kernels agree on.
#pragma once

#include "core/portable/kv_cache.hpp"
#include "core/portable/mask_summary.hpp"
#include "cuda/kernels/sdpa_schedule.hpp"

namespace fusium::cuda {

/// How a warp gets at a mask's values, where it needs them.
enum class MaskAccess : u8 {
  none,
  aligned,  ///< Through shared memory.
  shifted,  ///< The same, from rows that are contiguous but start anywhere.
  direct,   ///< Element by element from global memory.
};

/// The options that a kernel is compiled for. Sinks and all sizes are run-time values.
struct SdpaFeatures {
  bool ranged;  ///< The device works out each row's keys: from a window, lengths, or the scan of a mask.
  bool paged;
  MaskAccess access;
  Kind mask;
  bool rescales;  ///< Scores are multiplied out before the softmax, rather than in its exponent.
  bool softcap;
  bool alibi;
  bool dropout;

  [[nodiscard]] FUSIUM_PORTABLE constexpr bool masked() const { return access != MaskAccess::none; }
  /// Whether scores go to the softmax as they are, and its weights to the second product.
  [[nodiscard]] FUSIUM_PORTABLE constexpr bool bare() const { return !masked() && !softcap && !alibi && !dropout; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr bool scanned() const { return masked() && ranged; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr bool stages_mask() const { return masked() && access != MaskAccess::direct; }

  // A strip's shared memory holds, for each of its 16 rows: its keys, ALiBi's two numbers, dropout's, its address in
  // the mask, and a tile's worth of the mask.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int alibi_offset() const { return ranged ? 128 : 0; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int dropout_offset() const { return alibi_offset() + (alibi ? 128 : 0); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int mask_offset() const { return dropout_offset() + (dropout ? 128 : 0); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int mask_pitch(int keys) const { return keys * bits_of(mask) / 8 + 16; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int strip_bytes(int keys) const {
    return mask_offset() + (masked() ? 128 : 0) + (stages_mask() ? 16 * mask_pitch(keys) : 0);
  }
};

/// How K or V is stored.
struct KvFormat {
  Kind values;
  Kind scales;
  Kind zero_points;
  bool has_zero_points;
  int group;
  bool by_column;  ///< A group has the same scale and zero point for all of a head's keys.

  [[nodiscard]] FUSIUM_PORTABLE constexpr bool quantized() const { return !is_floating(values); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int bits() const { return bits_of(values); }
};

/// One summary for each row of the mask that is not a repeat.
struct MaskSummaries {
  MaskSummary* data;
  HeadStrides strides;
  int granule_log2;
};

/// A row's softmax over one split of the keys. An LSE alone would lose the sum beside a huge maximum.
struct alignas(16) SoftmaxPart {
  float max;
  float sum;
  int splits;  ///< The row's; 0 if it lies outside its sequence.
};

struct SdpaOutput {
  void* o;
  float* lse;       ///< Null if not wanted.
  float* lse_rest;  ///< The same.
  HeadStrides o_strides;
  HeadStrides lse_strides;
  HeadStrides rest_strides;
  float unit;  ///< Turns a score, as the softmax gets it, into the real one.
  float gain;  ///< Dropout's, or 1.
  int v_dim;

  // When keys are split, each split's normalized f32 rows and SoftmaxParts go here instead, a row's side by side.
  float* part_rows;
  SoftmaxPart* parts;
  HeadStrides part_strides;  ///< In splits.

  [[nodiscard]] FUSIUM_PORTABLE int part_columns() const { return round_up(v_dim, 4); }
};

enum class SdpaStore : u8 {
  elements,  ///< Any strides.
  vectors,   ///< Aligned rows of whole vectors.
  staged,    ///< Through shared memory and TMA.
};

struct SdpaCommon {
  SdpaSchedule schedule;
  SdpaOutput output;
  float log2_factor;  ///< Turns a difference of scores, as the softmax gets them, into an exponent. It is positive.
  Sequences sequences;
  ScoreRules rules;
  PageTable pages;
  MaskSummaries summaries;
  BatchShare* shares;  ///< Null if all batch entries have the same. After the last, `first` counts the pieces.
};

struct HeadInput {
  const void* data;
  HeadStrides strides;
  int columns;
};

struct SdpaScanParams {
  static constexpr int kWarps = 16;

  SideTensor mask;
  MaskSummaries summaries;
  i64 count;  ///< Of summaries, which are dense in (batch, heads, rows).
  int heads;
  int rows;
  int keys;
  int row_warps;  ///< 1 or kWarps.
};

struct SdpaShareParams {
  static constexpr int kThreads = 256;
  static constexpr int kFewestKeys = 256;  ///< In a split.

  SdpaCommon common;
  int pieces;  ///< How many splitting aims for.
};

struct SdpaUnpackParams {
  static constexpr int kThreads = 128;
  static constexpr int kKeys = 64;

  SdpaCommon common;  ///< Only the pages and the keys' lengths.
  KvTensor source;
  void* target;
  Divisor tiles;
  Divisor heads;
};

struct SdpaMergeParams {
  static constexpr int kWarps = 8;

  SdpaOutput output;
  SideTensor sinks;
  Extents queries;
  float log2_factor;
  int batch;
  Divisor heads;
  Divisor q_len;
  int rows;       ///< In all.
  int row_warps;  ///< 1 or kWarps.
  int splits;     ///< 0 if they differ from row to row.
};

}  // namespace fusium::cuda

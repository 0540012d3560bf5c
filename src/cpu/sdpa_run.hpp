// What all the tasks of one run of attention share.
#pragma once

#include "core/portable/mask_summary.hpp"
#include "core/sdpa_problem.hpp"

namespace fusium::cpu {

struct SdpaBlocking {
  int few_rows;    ///< A task with at most this many for a KV head puts columns across the lanes, instead of rows.
  int panel_rows;  ///< Three vectors, or two with AMX.
  int rows;        ///< The most in a task.
  int split_rows;  ///< The most in one whose keys are split, or that has several KV heads.
  int kv_heads;    ///< The most in a task.
  int keys;        ///< In a block, which is converted once for all of a task's rows.
  int few_keys;    ///< The same, for few rows.
  int qk_pitch;    ///< Floats from one row of Q or K to the next, in scratch.
  int v_pitch;     ///< The same for V and O.
  bool amx;        ///< Whether the products of panels go there.
};

/// Scores that are only scaled stay as the product leaves them, and the exponential applies the scale. Any others are
/// brought to their true values first.
struct ScoreUnits {
  float q_sign = 1;  ///< Multiplies Q.
  float gain = 1;    ///< Multiplies each product.
  float unit = 1;    ///< What a score of 1 then stands for.
  float log2_unit = kLog2E;
};

/// A summary of each distinct row of the mask.
struct MaskSummaries {
  MaskSummary* rows = nullptr;  ///< Null without a mask.
  HeadStrides strides{};
  int granule_log2 = 0;
};

struct SdpaRun {
  const SdpaProblem& problem;
  const SdpaBlocking& blocking;
  SdpaProblem::Operands operands;
  Sequences sequences;
  ScoreRules rules;
  ScoreUnits units;
  MaskSummaries summaries;
  PageTable pages;
  KvTensor k;
  KvTensor v;

  /// The keys that a row of this sequence has to visit.
  [[nodiscard]] RowKeys keys_of(const Visibility& visibility, int batch, int head, int position) const {
    const Range band = visibility.of(position);
    if (summaries.rows == nullptr) return {.range = band, .occupied = ~u64{0}, .uneven = 0};
    return summaries.rows[summaries.strides.at(batch, head, position)].within(band);
  }
};

/// Some rows of one sequence and KV head, against a share of their keys. The rows of a KV head are its query heads'
/// rows interleaved: row r is position r / group of head r % group, so that they share each block of K and V.
struct SdpaTask {
  int batch;
  int kv_head;
  int kv_heads;  ///< With few rows, it may have the same ones of the next KV heads too.
  Visibility visibility;
  i64 row;
  int rows;
  int split;
  int splits;
  int first_slot;  ///< Where the partial results of these rows' splits begin, if there are several.

  [[nodiscard]] SdpaTask of_head(int index) const {
    SdpaTask task = *this;
    task.kv_head += index;
    task.kv_heads = 1;
    return task;
  }

  /// This task's part of the keys that its rows see.
  [[nodiscard]] Range share_of(Range keys) const {
    if (splits == 1 || keys.empty()) return keys;
    const int size = round_up(ceil_div(keys.end - keys.begin, splits), 16);
    return keys.within({keys.begin + split * size, keys.begin + (split + 1) * size});
  }
};

}  // namespace fusium::cpu

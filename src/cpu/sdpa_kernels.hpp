// What attention's planner and its SIMD code agree on.
#pragma once

#include "cpu/sdpa_rows.hpp"

namespace fusium::cpu {

/// The most keys in a block.
constexpr int kMaxBlockKeys = 144;
/// From one row of scores to the next, where rows are few. The last store of a row may go past its keys.
constexpr int kScorePitch = kMaxBlockKeys + 16;

/// The keys in a block with AMX, and the words from one column of their values to the next. A run of them that begins
/// anywhere is followed by a square of zeros.
constexpr int kAmxKeys = 128;
constexpr int kAmxColumnPitch = kAmxKeys / 2 + 16;

constexpr int kMaxVectors = 3;

/// Up to kMaxVectors vectors of a task's rows.
struct SdpaPanel {
  int row;
  int rows;
  Reach reach;
  bool started;  ///< Whether it has been through any keys.
};

/// One thread's memory.
struct SdpaScratch {
  float* q;
  float* o;
  float* max;
  float* sum;
  float* k;
  float* v;
  float* v_columns;  ///< For AMX.
  float* scores;
  float* rows;  ///< A few rows of Q, O or the mask, on their way through a transposition.
  RowFacts* facts;
  SdpaPanel* panels;
};

struct SdpaKernels {
  /// Writes the task's rows of O and LSE or, if its keys are split, their `parts`. A row's part is v_pitch floats: its
  /// weighted sums and, at the end, its maximum and the sum of its weights.
  using Attend = void(const SdpaRun&, const SdpaTask&, const SdpaScratch&, float* parts);

  int lanes;
  Attend* many_rows;
  Attend* few_rows;
  /// Joins the parts of all of a task's splits, which are `pitch` floats apart, and writes the rows.
  void (*merge)(const SdpaRun&, const SdpaTask&, float* parts, i64 pitch);
  /// Gives zeros and -inf to rows that belong to no sequence.
  void (*clear)(const SdpaRun&, int batch, int head, Range rows);
};

/// Those of the best instruction set.
SdpaKernels sdpa_kernels();

}  // namespace fusium::cpu

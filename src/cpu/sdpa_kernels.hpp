// What attention's planner and its SIMD code agree on.
#pragma once

#include "core/engine.hpp"

namespace fusium::cpu {

/// Some rows of one KV head against a range of keys. The rows of a KV head are its query heads' rows interleaved: row r
/// is position r / group of head r % group, so that they share each block of K and V.
struct SdpaTask {
  int batch;
  int kv_head;
  i64 row;
  int rows;
  int split;
  int key_begin;
  int key_end;
};

struct SdpaBlocking {
  int rows;  ///< In a task.
  int keys;  ///< In a block, which is converted once for all of a task's rows.
  int splits;
  int qk_pitch;       ///< Floats from one row of Q or K to the next, in scratch.
  int v_pitch;        ///< The same for V and O.
  int score_columns;  ///< The rows whose scores are held at once.
};

/// One thread's memory.
struct SdpaScratch {
  float* q;
  float* o;
  float* max;
  float* sum;
  float* k;
  float* v;
  float* scores;
  float* rows;  ///< One vector's worth of rows of Q or O, on their way through a transposition.
};

/// One run of a problem.
struct SdpaRun {
  const SdpaProblem& problem;
  const SdpaBlocking& blocking;
  std::span<std::byte* const> operands;
  /// When keys are split: for each task's row and each split, v_pitch floats, with the row's max and sum at the end.
  float* parts;
};

struct SdpaKernels {
  using Kernel = void(const SdpaRun&, const SdpaTask&, const SdpaScratch&);

  int lanes;
  int panel_rows;  ///< The rows in a full panel of `many_rows`.
  Kernel* many_rows;
  Kernel* few_rows;
  /// Joins a task's rows from all splits.
  Kernel* merge;
};

/// Those of the best instruction set.
SdpaKernels sdpa_kernels();

}  // namespace fusium::cpu

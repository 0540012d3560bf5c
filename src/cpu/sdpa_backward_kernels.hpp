// What the planner of attention's backward pass and its SIMD code agree on.
#pragma once

#include "cpu/sdpa_kernels.hpp"

namespace fusium::cpu {

struct BackwardRun : SdpaRun {
  const SdpaBackwardProblem& gradients;
  /// Those of the mask's gradient for one sequence and KV head, as BackwardSums has it. The batch's is its size.
  HeadStrides mask_sums;
};

/// One thread's memory.
struct BackwardScratch {
  // For a task's rows. Q and dO are operands both as panels and row by row.
  float* q_panels;
  float* q_rows;
  float* d_o_panels;
  float* d_o_rows;
  float* dq;  ///< Panels.
  float* lse;
  float* lse_rest;
  float* delta;
  RowFacts* facts;
  SdpaPanel* panels;

  // For a block of keys.
  float* k;
  float* v;
  float* k_pairs;    ///< Of neighbouring rows, where `k` has pairs of columns.
  float* k_columns;  ///< Those transposed, for AMX.

  // For a panel against a block.
  float* weights;
  float* d_scores;
  float* spare;  ///< The softcap's derivative, and then pairs of neighbouring keys' d_scores.
  float* rows;   ///< A vector of rows on its way through a transposition, and one more row.
};

/// What the tasks of one sequence and KV head add to, of the gradients that are wanted.
struct BackwardSums {
  float* dk;  ///< A row for each of the sequence's keys, with K's pitch. The scale is yet to be applied.
  float* dv;  ///< Likewise, but for dropout's gain.
  float* d_mask;
  double* d_sinks;  ///< By the group's heads.
};

struct BackwardKernels {
  int lanes;
  /// Writes the task's rows of dQ, and adds their terms to the sums.
  void (*differentiate)(const BackwardRun&, const SdpaTask&, const BackwardScratch&, const BackwardSums&);
  /// Adds the `copies` - 1 arrays that follow the first, `pitch` floats apart, to `count` of its floats.
  void (*add_copies)(float* sums, i64 count, int copies, i64 pitch);
  /// Writes `factor` times rows that are `pitch` floats apart, or zeros if there are none, to one head of a gradient.
  void (*store_rows)(const float* rows, i64 pitch, float factor, Range positions, int columns, const SideLayout& layout,
                     std::byte* head);
};

/// Those of the best instruction set.
BackwardKernels sdpa_backward_kernels();

}  // namespace fusium::cpu

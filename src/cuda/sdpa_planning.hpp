// The planning that both GPU engines' attention shares.
#pragma once

#include "cuda/kernels/sdpa_schedule.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda {

/// The limits of both engines.
Refusal check_common(const SdpaProblem& problem);

struct SdpaTiling {
  int rows;      ///< In a tile of work.
  int row_unit;  ///< The first row of every tile is a multiple of this, and no more heads than this are packed.
  int keys;      ///< In a tile of keys.
  int blocks;    ///< How many the GPU runs at once.
  int overhead;  ///< What starting and finishing a piece of work costs, in keys.
  bool may_split = true;
};

SdpaSchedule make_schedule(const SdpaProblem& problem, const SdpaTiling& tiling);

/// How long the busiest block takes, in keys.
double schedule_length(const SdpaSchedule& schedule, const SdpaTiling& tiling);

/// Where the attention kernel writes: into the outputs or, when keys are split, into the workspace.
class SdpaDestination {
 public:
  SdpaDestination(const SdpaProblem& problem, int splits, Program& program);

  /// The fastest way to store that needs no shared memory.
  [[nodiscard]] SdpaStore store() const { return store_; }
  [[nodiscard]] DType dtype() const { return store_ == SdpaStore::parts ? DType::f32 : out_dtype_; }
  [[nodiscard]] SdpaOutput bind(const Arguments& arguments) const;

  /// Appends the kernel that joins the splits, if there are any.
  void finish(const SdpaProblem& problem, Program& program) const;

 private:
  [[nodiscard]] SdpaOutput bind_result(const Arguments& arguments) const;

  SdpaStore store_;
  DType out_dtype_;
  int splits_;
  SdpaOutput result_;
  SdpaOutput parts_{};
  std::size_t rows_offset_ = 0;
  std::size_t softmax_offset_ = 0;
};

}  // namespace fusium::cuda

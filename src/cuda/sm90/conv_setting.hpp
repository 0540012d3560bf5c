// What the search for a tiling and its cost model know of a problem.
#pragma once

#include "cuda/sm90/conv_tiling.hpp"
#include "cuda/sm90/mirror_shape.hpp"

namespace fusium::cuda::sm90 {

struct ConvSetting {
  ConvSetting(const ConvProblem& p, const ConvForm& form, Reading reading, const GpuInfo& gpu);

  /// The cycles that the whole problem takes, without the launch.
  [[nodiscard]] double estimate(const ConvTiling& t) const;
  /// No tiling with these tiles is estimated to take less.
  [[nodiscard]] double least(int columns, int strips) const;
  /// Ranks the boxes that tiles of as many rows may have, whatever their columns: by their work, and with a view
  /// to memory. Lower is better.
  [[nodiscard]] std::array<double, 2> ranks(const ConvTiling& t, int rows) const;

  const ConvForm& form;
  const GpuInfo& gpu;
  int element_bytes;
  int output_bytes;
  bool transposes;
  bool across;  ///< By the tensor cores.
  bool picks;   ///< Across, by each thread.
  bool lines;   ///< Whether a patch arrives as aligned lines of pixels.
  bool weight_across;
  F32Math math;
  int flush_steps;
  int steps;                 ///< Of 32 bytes, in the sum.
  bool width_is_contiguous;  ///< In the output.
  MirrorShape mirror;
  Access staging;  ///< The kind of slab or mirror that can take the output, or Access::elements.

 private:
  [[nodiscard]] double row_tiles(const ConvTiling& t) const;
  [[nodiscard]] double bank_conflicts(const ConvTiling& t) const;
  [[nodiscard]] double sector_use(const ConvTiling& t) const;
  [[nodiscard]] double memory_cycles(const ConvTiling& t, int cluster) const;
  [[nodiscard]] double epilogue_cycles(const ConvTiling& t) const;

  bool has_operand_;
  double function_cycles_;  ///< For each column of a strip, in the post-ops.
  double x_cycles_;         ///< To move each through memory once.
  double weight_cycles_;
  double y_cycles_;
};

}  // namespace fusium::cuda::sm90

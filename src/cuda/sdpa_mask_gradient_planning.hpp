// The planning of a mask's gradient that both GPU engines share.
#pragma once

#include "cuda/sdpa_backward_planning.hpp"

namespace fusium::cuda {

/// The launch that computes it.
class MaskGradient {
 public:
  /// For tiles of `rows` by `keys`, `blocks` of which run at once. Nothing if there is no such gradient to compute.
  static std::optional<MaskGradient> plan(const BackwardFrame& frame, int rows, int keys, int blocks, Program& program);

  [[nodiscard]] int blocks() const { return params_.tiles.value * params_.splits; }
  /// What it stores.
  [[nodiscard]] DType type() const { return params_.splits > 1 ? DType::f32 : dtype_; }
  /// What the end of a block needs.
  [[nodiscard]] int shared_bytes() const { return params_.rows.rows() * (keys_ + 1) * 4; }
  [[nodiscard]] SdpaMaskGradientParams bind(const Arguments& arguments) const;
  /// Appends what has to follow it.
  void finish(Program& program) const;

 private:
  MaskGradient(const BackwardFrame& frame, DType dtype, int keys) : frame_(frame), dtype_(dtype), keys_(keys) {}

  BackwardFrame frame_;
  DType dtype_;
  int keys_;
  SdpaMaskGradientParams params_{};
  GradientParts d_mask_;
};

/// Appends the launches for a mask's gradient on mma.sync, which take any problem.
void add_mma_mask_gradient(const BackwardFrame& frame, const GpuInfo& gpu, Program& program);

}  // namespace fusium::cuda

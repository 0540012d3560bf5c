// The planning that both GPU engines' backward pass of attention shares.
#pragma once

#include "cuda/gpu_info.hpp"
#include "cuda/kernels/sdpa_backward_params.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda {

/// The limits of both engines.
Refusal check_common(const SdpaBackwardProblem& problem);

/// Whether the rows of Q, K, V, dO and their gradients are contiguous, aligned, and whole vectors.
bool has_vector_rows(const SdpaBackwardProblem& problem);

/// For the kernels on mma.sync. If even this does not fit the GPU's shared memory, nothing does.
SdpaBackwardSm80Config backward_sm80_config(const SdpaBackwardProblem& problem, const GpuInfo& gpu);
std::string source_of(const SdpaBackwardSm80Config& config);

/// All of the backward pass but the kernels for dQ, dK and dV.
class BackwardFrame {
 public:
  /// Appends the launches that fill in the TileRows, and those for the gradients of the mask and the sinks.
  BackwardFrame(const SdpaBackwardProblem& problem, const GpuInfo& gpu, Program& program);

  /// The parameters of the launch that keeps this side.
  class Side {
   public:
    [[nodiscard]] int pieces() const { return order_.count; }
    [[nodiscard]] SdpaGradientParams bind(const Arguments& arguments) const;

   private:
    friend BackwardFrame;
    std::shared_ptr<const BackwardFrame> frame_;
    Kept kept_ = Kept::queries;
    int rows_ = 0;
    SdpaSchedule order_{};
  };

  /// For tiles of `rows`, `blocks` of which run at once. Nothing if that side has no gradient to compute.
  [[nodiscard]] std::optional<Side> side(Kept kept, int rows, int blocks) const;

 private:
  [[nodiscard]] SdpaBackwardCommon common(const Arguments& arguments) const;
  void add_rows(const GpuInfo& gpu, Program& program) const;
  void add_mask_gradient(const SideLayout& d_mask, const GpuInfo& gpu, Program& program) const;

  SdpaBackwardProblem problem_;
  std::size_t tiles_offset_;
};

}  // namespace fusium::cuda

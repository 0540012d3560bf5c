// The planning that both GPU engines' backward pass of attention shares.
#pragma once

#include "cuda/gpu_info.hpp"
#include "cuda/kernels/sdpa_backward_params.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda {

/// The limits of both engines.
Refusal check_common(const SdpaBackwardProblem& problem);

/// Whether the rows are contiguous, aligned, and whole vectors.
bool whole_vectors(const HeadLayout& layout, int columns, DType dtype);
/// The same for dQ, dK and dV.
bool has_vector_gradients(const SdpaBackwardProblem& problem);

/// For the kernels on mma.sync. If even this does not fit the GPU's shared memory, nothing does.
SdpaBackwardSm80Config backward_sm80_config(const SdpaBackwardProblem& problem, const GpuInfo& gpu);
std::string source_of(const SdpaBackwardSm80Config& config);

/// All of the backward pass but the kernels that multiply.
class BackwardFrame {
 public:
  /// Appends the launches that fill in the TileRows, and those for the gradient of the sinks. With
  /// `relayed`, the blocks that keep keys sum dQ between them.
  BackwardFrame(const SdpaBackwardProblem& problem, const GpuInfo& gpu, Program& program, bool relayed = false);

  /// Of all heads.
  [[nodiscard]] i64 query_tiles() const;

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
    int tiles_ = 0;
    SdpaSchedule order_{};
  };

  /// For tiles of `rows`, `blocks` of which run at once. Nothing if that side has no gradient to compute.
  [[nodiscard]] std::optional<Side> side(Kept kept, int rows, int blocks) const;

  /// The parameters of the launch that computes a mask's gradient.
  class MaskGradient {
   public:
    [[nodiscard]] int blocks() const { return params_.tiles.value * params_.splits; }
    /// What that launch stores.
    [[nodiscard]] DType type() const { return params_.splits > 1 ? DType::f32 : layout_.dtype; }
    /// What the end of a block needs.
    [[nodiscard]] int shared_bytes() const { return params_.rows.rows * (keys_ + 1) * 4; }
    [[nodiscard]] SdpaMaskGradientParams bind(const Arguments& arguments) const;
    /// Appends what has to follow that launch.
    void finish(Program& program) const;

   private:
    friend BackwardFrame;
    std::shared_ptr<const BackwardFrame> frame_;
    SdpaMaskGradientParams params_{};
    SideLayout layout_;
    int keys_ = 0;
    TensorDesc part_;  ///< A split's.
    std::size_t parts_offset_ = 0;
  };

  /// For tiles of `rows` by `keys`, `blocks` of which run at once. Nothing if there is no such gradient to compute.
  [[nodiscard]] std::optional<MaskGradient> mask_gradient(int rows, int keys, int blocks, Program& program) const;

  /// Appends the launches for a mask's gradient that take any problem.
  void add_mask_gradient_sm80(const GpuInfo& gpu, Program& program) const;

 private:
  [[nodiscard]] SdpaBackwardCommon common(const Arguments& arguments) const;
  void add_rows(const GpuInfo& gpu, Program& program) const;

  SdpaBackwardProblem problem_;
  bool relayed_;
  i64 l2_bytes_;
  std::size_t tiles_offset_;
  std::size_t drawn_offset_;
};

}  // namespace fusium::cuda

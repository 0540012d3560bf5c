// The planning that both GPU engines' backward pass of attention shares.
#pragma once

#include "cuda/gpu_info.hpp"
#include "cuda/sdpa_gradient_parts.hpp"

namespace fusium::cuda {

/// The limits of both engines.
Refusal check_common(const SdpaBackwardProblem& problem);

/// Whether the rows are contiguous, aligned, and whole vectors.
bool whole_vectors(const HeadLayout& layout, int columns, DType dtype);
/// The same for dQ, dK and dV.
bool has_vector_gradients(const SdpaBackwardProblem& problem);

/// Without the extents' addresses, so good only for counting.
SequenceTiles tiles_of(const SdpaProblem& problem, Kept side, int rows);

/// Of the MaskSums.
std::size_t mask_sums_bytes(const SdpaBackwardProblem& problem);

/// Whether relaying dQ through all tiles of `rows` keys takes longer than their work does on `blocks` blocks.
bool relay_is_slow(const SdpaProblem& problem, int rows, int blocks);

/// How dQ is summed over the keys.
struct DqSums {
  enum Way : u8 {
    apart,    ///< In the registers of blocks that keep queries.
    relayed,  ///< By the blocks that keep keys, in the order of those. The last writes dQ.
    added,    ///< By the same blocks in any order, between a launch that zeroes the sums and one that converts them.
  };

  Way way = apart;
  int columns = 0;  ///< Of the sums in the workspace.
  int at_once = 1;  ///< The registers of a lane that lie together there.
};

/// The launches before and after the kernels that multiply.
class BackwardFrame {
 public:
  /// Appends the launches that fill in the TileRows, and those for the gradient of the sinks. With `adds_mask`, the
  /// blocks that keep keys add to MaskSums.
  BackwardFrame(const SdpaBackwardProblem& problem, DqSums dq, bool adds_mask, const GpuInfo& gpu, Program& program);

  [[nodiscard]] const SdpaBackwardProblem& problem() const { return problem_; }
  [[nodiscard]] DqSums dq() const { return dq_; }
  [[nodiscard]] SdpaBackwardCommon common(const Arguments& arguments) const;
  [[nodiscard]] GradientOutput dq_output(const Arguments& arguments) const;

  /// Appends the launches that convert the sums which were added to in any order.
  void finish(Program& program) const;

 private:
  /// Of all heads.
  [[nodiscard]] i64 query_tiles() const;
  void add_rows(const GpuInfo& gpu, Program& program) const;

  SdpaBackwardProblem problem_;
  DqSums dq_;
  std::size_t tiles_offset_;
  std::size_t drawn_offset_;
  std::size_t mask_bytes_;
  std::size_t dq_bytes_;
  std::size_t sums_offset_;  ///< Of the mask's, which those of dQ follow.
};

/// The launch that keeps one side.
class BackwardSide {
 public:
  /// For tiles of `rows`, `blocks` of which run at once. Nothing if that side has no gradient to compute.
  static std::optional<BackwardSide> plan(const BackwardFrame& frame, Kept kept, int rows, int blocks,
                                          const GpuInfo& gpu, Program& program);

  [[nodiscard]] int pieces() const { return order_.count; }
  [[nodiscard]] SdpaGradientParams bind(const Arguments& arguments) const;
  /// Appends what has to follow it.
  void finish(Program& program) const;

 private:
  BackwardSide(const BackwardFrame& frame, Kept kept, int rows)
      : frame_(frame), kept_(kept), tiles_(tiles_of(frame.problem().forward, kept, rows)) {}

  BackwardFrame frame_;
  Kept kept_;
  SequenceTiles tiles_;
  int parts_ = 1;
  GradientOrder order_{};
  GradientParts dk_;
  GradientParts dv_;
};

}  // namespace fusium::cuda

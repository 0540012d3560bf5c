#pragma once

#include "cuda/gpu_info.hpp"
#include "cuda/sdpa_planning.hpp"

namespace fusium::cuda {

/// The small kernels around any of attention's main ones, and the workspace that they share with it.
class SdpaFrame {
 public:
  /// Appends those that come first: the scan of a mask, and the sharing out of pieces.
  SdpaFrame(const SdpaProblem& problem, const SdpaCut& cut, const GpuInfo& gpu, Program& program);

  [[nodiscard]] SdpaCommon common(const Arguments& arguments) const;
  [[nodiscard]] HeadInput q(const Arguments& arguments) const;
  [[nodiscard]] KvTensor k(const Arguments& arguments) const { return problem_.keys(arguments.operands); }
  [[nodiscard]] KvTensor v(const Arguments& arguments) const { return problem_.values(arguments.operands); }

  /// Appends the kernel that joins the splits, if there are any.
  void finish(Program& program) const;

 private:
  void add_scan(const SideLayout& mask, const GpuInfo& gpu, Program& program);
  [[nodiscard]] i64 result_rows() const;

  SdpaProblem problem_;
  SdpaCommon unbound_{};  ///< All but the addresses.
  bool shared_;
  std::size_t summaries_offset_ = 0;
  std::size_t shares_offset_ = 0;
  std::size_t part_rows_offset_ = 0;
  std::size_t parts_offset_ = 0;
};

}  // namespace fusium::cuda

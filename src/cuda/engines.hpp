#pragma once

#include "core/engine.hpp"
#include "cuda/gpu_info.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda {

/// An engine whose choices are pure functions of the problem and a description of the GPU.
class GpuEngine : public Engine {
 public:
  [[nodiscard]] virtual Refusal check(const Problem& problem, const GpuInfo& gpu) const = 0;
  [[nodiscard]] virtual Program plan(const Problem& problem, const GpuInfo& gpu) const = 0;

  [[nodiscard]] DeviceKind device_kind() const final { return DeviceKind::cuda; }
  [[nodiscard]] Refusal check(const Problem& problem, const Device& device) const final;
  [[nodiscard]] std::unique_ptr<Step> prepare(const Problem& problem, const Device& device) const final;
};

/// TMA, wgmma and specialized warps, on Hopper. Accepts only what it makes faster.
const GpuEngine& sm90_engine();
/// mma.sync and cp.async, on every GPU from the A100 on, for any strides.
const GpuEngine& sm80_engine();

}  // namespace fusium::cuda

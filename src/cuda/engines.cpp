#include "cuda/engines.hpp"

#include "cuda/runtime/launcher.hpp"
#include "cuda/sm80/planners.hpp"
#include "cuda/sm90/planners.hpp"

#include <fmt/format.h>

namespace fusium::cuda {
namespace {

Refusal wrong_architecture(const GpuInfo& gpu, std::string_view needed) {
  return fmt::format("the GPU has compute capability {}.{}, and it needs {}", gpu.arch / 10, gpu.arch % 10, needed);
}

class Sm90 final : public GpuEngine {
 public:
  using GpuEngine::check;

  [[nodiscard]] std::string_view name() const override { return "sm90"; }
  [[nodiscard]] Refusal check(const Problem& problem, const GpuInfo& gpu) const override {
    if (gpu.arch != 90) return wrong_architecture(gpu, "9.0");
    return std::visit([&](const auto& p) { return sm90::check(p); }, problem);
  }
  [[nodiscard]] Program plan(const Problem& problem, const GpuInfo& gpu) const override {
    if (const auto* attention = std::get_if<SdpaProblem>(&problem)) return sm90::plan(*attention, gpu);
    if (const auto* gradients = std::get_if<SdpaBackwardProblem>(&problem)) return sm90::plan(*gradients, gpu);
    if (const auto* gradient = std::get_if<WeightGradientProblem>(&problem)) return sm90::plan(*gradient, gpu);
    return sm90::plan(std::get<ConvProblem>(problem), gpu);
  }
};

class Sm80 final : public GpuEngine {
 public:
  using GpuEngine::check;

  [[nodiscard]] std::string_view name() const override { return "sm80"; }
  [[nodiscard]] Refusal check(const Problem& problem, const GpuInfo& gpu) const override {
    if (gpu.arch < 80) return wrong_architecture(gpu, "8.0 or later");
    return std::visit([&](const auto& p) { return sm80::check(p); }, problem);
  }
  [[nodiscard]] Program plan(const Problem& problem, const GpuInfo& gpu) const override {
    return std::visit([&](const auto& p) { return sm80::plan(p, gpu); }, problem);
  }
};

}  // namespace

Refusal GpuEngine::check(const Problem& problem, const Device& device) const {
  return check(problem, Gpu::at(device.index()).info());
}

std::unique_ptr<Step> GpuEngine::prepare(const Problem& problem, const Device& device) const {
  Gpu& gpu = Gpu::at(device.index());
  return load_program(plan(problem, gpu.info()), gpu);
}

const GpuEngine& sm90_engine() {
  static const Sm90 instance;
  return instance;
}

const GpuEngine& sm80_engine() {
  static const Sm80 instance;
  return instance;
}

}  // namespace fusium::cuda

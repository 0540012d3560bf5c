#include "cpu/engine.hpp"

#include "cpu/planners.hpp"

namespace fusium::cpu {
namespace {

class SimdEngine final : public Engine {
 public:
  [[nodiscard]] std::string_view name() const override { return "simd"; }
  [[nodiscard]] DeviceKind device_kind() const override { return DeviceKind::cpu; }
  [[nodiscard]] Refusal check(const Problem& problem, const Device&) const override {
    return std::visit([](const auto& p) { return cpu::check(p); }, problem);
  }
  [[nodiscard]] std::unique_ptr<Step> prepare(const Problem& problem, const Device& device) const override {
    return std::visit([&](const auto& p) { return cpu::prepare(p, device.threads()); }, problem);
  }
};

}  // namespace

const Engine& simd_engine() {
  static const SimdEngine instance;
  return instance;
}

}  // namespace fusium::cpu

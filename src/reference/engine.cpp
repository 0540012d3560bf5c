#include "reference/engine.hpp"

#include "reference/operations.hpp"

namespace fusium::reference {
namespace {

class ReferenceStep final : public Step {
 public:
  ReferenceStep(Problem problem, int threads) : problem_(std::move(problem)), threads_(threads) {}

  [[nodiscard]] std::size_t workspace_size() const override { return 0; }
  void run(const Arguments& arguments) const override {
    std::visit([&](const auto& problem) { reference::run(problem, arguments, threads_); }, problem_);
  }

 private:
  Problem problem_;
  int threads_;
};

class ReferenceEngine final : public Engine {
 public:
  [[nodiscard]] std::string_view name() const override { return "reference"; }
  [[nodiscard]] DeviceKind device_kind() const override { return DeviceKind::cpu; }
  [[nodiscard]] bool automatic() const override { return false; }
  [[nodiscard]] Refusal check(const Problem&, const Device&) const override { return std::nullopt; }
  [[nodiscard]] std::unique_ptr<Step> prepare(const Problem& problem, const Device& device) const override {
    return std::make_unique<ReferenceStep>(problem, device.threads());
  }
};

}  // namespace

const Engine& engine() {
  static const ReferenceEngine instance;
  return instance;
}

}  // namespace fusium::reference

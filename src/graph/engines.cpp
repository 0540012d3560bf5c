#include "graph/engines.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "cpu/engine.hpp"
#include "cuda/engines.hpp"
#include "reference/engine.hpp"

namespace fusium {
namespace {

/// Every engine, highest priority first. A new engine is added here.
const auto& all_engines() {
  static const std::array<const Engine*, 4> engines{&cuda::sm90_engine(), &cuda::sm80_engine(), &cpu::simd_engine(),
                                                    &reference::engine()};
  return engines;
}

const Engine& engine_named(std::string_view name) {
  std::vector<std::string_view> known;
  for (const Engine* engine : all_engines()) {
    if (engine->name() == name) return *engine;
    known.push_back(engine->name());
  }
  invalid("there is no engine '{}'; expected one of {}", name, fmt::join(known, ", "));
}

}  // namespace

std::vector<std::string_view> engines(const Device& device) {
  std::vector<std::string_view> names;
  for (const Engine* engine : all_engines()) {
    if (engine->device_kind() == device.kind()) names.push_back(engine->name());
  }
  return names;
}

std::string to_string(const EngineAnswer& answer) {
  return fmt::format("{}: {} {}{}", answer.node, answer.engine,
                     answer.accepted ? "accepts" : "refuses: ", answer.reason);
}

namespace detail {

std::vector<const Engine*> gpu_engines() {
  std::vector<const Engine*> chosen(all_engines().begin(), all_engines().end());
  std::erase_if(chosen, [](const Engine* engine) { return engine->device_kind() != DeviceKind::cuda; });
  return chosen;
}

void check_engine_names(const BuildOptions& options) {
  if (!options.engine.empty()) engine_named(options.engine);
  for (const std::string& name : options.prefer) engine_named(name);
  for (const std::string& name : options.disable) engine_named(name);
}

EngineOrder::EngineOrder(const Device& device, const BuildOptions& options) : device_(device) {
  check_engine_names(options);
  if (!options.engine.empty() && engine_named(options.engine).device_kind() != device.kind()) {
    fail(ErrorCode::unsupported, "engine '{}' does not run on {}, which has {}", options.engine, device.name(),
         fmt::join(engines(device), " and "));
  }

  candidates_.reserve(all_engines().size());
  const auto add = [&](const Engine& engine, bool named) {
    if (engine.device_kind() != device.kind() || std::ranges::count(candidates_, &engine, &Candidate::engine) > 0)
      return;
    std::string_view excluded;
    if (std::ranges::count(options.disable, engine.name()) > 0) {
      excluded = "it is disabled";
    } else if (!options.engine.empty() && options.engine != engine.name()) {
      excluded = "another engine was asked for";
    } else if (!named && !engine.automatic()) {
      excluded = "it runs only when asked for by name";
    }
    candidates_.push_back({.engine = &engine, .excluded = excluded});
  };
  if (!options.engine.empty()) add(engine_named(options.engine), true);
  for (const std::string& name : options.prefer) add(engine_named(name), true);
  for (const Engine* engine : all_engines()) add(*engine, false);
}

const Engine& EngineOrder::choose(const Call& call) const {
  for (const auto& [engine, excluded] : candidates_) {
    if (excluded.empty() && !engine->check(call.problem, device_)) return *engine;
  }
  std::vector<std::string> reasons;
  for (const EngineAnswer& answer : answers(call))
    reasons.push_back(fmt::format("{}: {}", answer.engine, answer.reason));
  fail(ErrorCode::unsupported, "{}: no engine accepts it on {} ({})", call.node, device_.name(),
       fmt::join(reasons, "; "));
}

std::vector<EngineAnswer> EngineOrder::answers(const Call& call) const {
  std::vector<EngineAnswer> result;
  for (const auto& [engine, excluded] : candidates_) {
    const Refusal refusal = excluded.empty() ? engine->check(call.problem, device_) : std::string(excluded);
    result.push_back(
        {.node = call.node, .engine = engine->name(), .accepted = !refusal, .reason = refusal.value_or("")});
  }
  return result;
}

}  // namespace detail
}  // namespace fusium

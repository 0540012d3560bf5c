// Which engine gets a problem.
#pragma once

#include <fusium/graph.hpp>
#include <vector>

#include "graph/state.hpp"

namespace fusium::detail {

/// The engines of GPUs, in order of priority.
std::vector<const Engine*> gpu_engines();

/// Throws if the options name an engine that does not exist.
void check_engine_names(const BuildOptions& options);

/// A device's engines, in the order in which the options have them tried.
class EngineOrder {
 public:
  /// Throws if the options name an engine that does not exist, or insist on one of another device.
  EngineOrder(const Device& device, const BuildOptions& options);

  /// The first engine that accepts. If none does, throws all their answers.
  [[nodiscard]] const Engine& choose(const Call& call) const;
  [[nodiscard]] std::vector<EngineAnswer> answers(const Call& call) const;

 private:
  struct Candidate {
    const Engine* engine;
    std::string_view excluded;  ///< Why the options rule it out, if they do.
  };

  Device device_;
  std::vector<Candidate> candidates_;
};

}  // namespace fusium::detail

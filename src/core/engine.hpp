// The contract between the graph and the engines.
#pragma once

#include <cstddef>
#include <fusium/device.hpp>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "core/cache_problems.hpp"
#include "core/conv_problem.hpp"
#include "core/sdpa_problem.hpp"

namespace fusium {

using Problem = std::variant<SdpaProblem, ConvProblem, ElementwiseProblem, StoreProblem, CalibrateProblem, MergeProblem,
                             WeightGradientProblem>;

constexpr std::size_t kWorkspaceAlignment = 256;
constexpr std::size_t kMaxOperands = ConvProblem::kFirstOther + 1 + kMaxPostOps;
static_assert(MergeProblem::kFirstPart + 2 * MergeProblem::kMaxParts <= kMaxOperands);

/// What changes from one run of a step to the next.
struct Arguments {
  std::span<std::byte* const> operands;  ///< In the order of the problem's Operand enum; null where absent.
  std::byte* workspace = nullptr;        ///< Aligned to kWorkspaceAlignment.
  Stream stream = nullptr;
  std::byte* packed_weight = nullptr;  ///< For a GPU program's launches, where that program has packed the weight.
};

/// A problem made ready to run. It never changes, so threads may share it.
class Step {
 public:
  virtual ~Step() = default;
  [[nodiscard]] virtual std::size_t workspace_size() const = 0;
  virtual void run(const Arguments& arguments) const = 0;
};

/// Why an engine will not take a problem, as a clause; nothing if it will.
using Refusal = std::optional<std::string>;

class Engine {
 public:
  virtual ~Engine() = default;
  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual DeviceKind device_kind() const = 0;
  /// Whether `build` may choose it without being asked to.
  [[nodiscard]] virtual bool automatic() const { return true; }
  [[nodiscard]] virtual Refusal check(const Problem& problem, const Device& device) const = 0;
  /// Only for problems that `check` accepted. May compile.
  [[nodiscard]] virtual std::unique_ptr<Step> prepare(const Problem& problem, const Device& device) const = 0;
};

}  // namespace fusium

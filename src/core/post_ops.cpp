#include "core/post_ops.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/fail.hpp"

namespace fusium {
namespace {

#define FUSIUM_INFO(name, parameters, a, b) OpInfo{#name, parameters, a, b},
constexpr std::array kOps{FUSIUM_POST_OPS(FUSIUM_INFO) OpInfo{"accumulate", 1, 1, 0}};

}  // namespace

const OpInfo& info_of(Op op) { return kOps.at(static_cast<std::size_t>(op)); }

std::string_view to_string(Op op) { return info_of(op).name; }

Op op_named(std::string_view name) {
  if (name == "swish") return Op::swish;
  if (const auto* found = std::ranges::find(kOps, name, &OpInfo::name); found != kOps.end()) {
    return static_cast<Op>(found - kOps.begin());
  }
  std::vector<std::string_view> known(kOps.size());
  std::ranges::transform(kOps, known.begin(), &OpInfo::name);
  invalid("there is no post-op '{}'; expected one of {}", name, fmt::join(known, ", "));
}

}  // namespace fusium

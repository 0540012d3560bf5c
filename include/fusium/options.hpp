// The options of each operation. docs/operations.md defines what they mean.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace fusium {

enum class Causal : std::uint8_t {
  none,
  top_left,      ///< Query i sees keys 0 to i.
  bottom_right,  ///< The last query sees every key, and each query before it one key fewer.
};

struct SdpaOptions {
  Causal causal = Causal::none;
  std::optional<double> scale{};  ///< Multiplies Q K^T. The default is 1 / sqrt(D).
  bool invert_scale = false;      ///< Divide by `scale`, which must then be given.
  std::string name{};             ///< The node's name in errors and explanations.
};

}  // namespace fusium

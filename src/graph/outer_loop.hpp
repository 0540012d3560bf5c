#pragma once

#include <fusium/tensor.hpp>
#include <span>
#include <vector>

#include "core/portable/prelude.hpp"

namespace fusium::detail {

/// Engines take one batch dimension. This merges as many leading dimensions into it as the strides of all operands
/// allow, and leaves the rest to a loop of calls.
class OuterLoop {
 public:
  /// The `operands` agree in their first `dimensions` sizes, none of which is zero. Each is rewritten to have a single
  /// dimension in their place, and the alignment that holds in every call.
  OuterLoop(std::span<TensorDesc> operands, int dimensions);

  [[nodiscard]] i64 count() const;
  [[nodiscard]] i64 byte_offset(int operand, i64 index) const;

 private:
  struct Level {
    i64 size;
    std::vector<i64> byte_strides;  ///< By operand.
  };
  std::vector<Level> levels_;
};

}  // namespace fusium::detail

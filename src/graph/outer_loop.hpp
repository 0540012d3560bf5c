#pragma once

#include <fusium/tensor.hpp>
#include <span>
#include <vector>

#include "graph/state.hpp"

namespace fusium::detail {

/// Engines take a fixed number of dimensions. This merges leading dimensions as far as the strides of all operands
/// allow, and leaves any that are still too many to a loop of calls.
class OuterLoop {
 public:
  /// The `operands` agree in their first `dimensions` sizes, none of which is zero. Each is rewritten to have `kept`
  /// dimensions in their place, any spare ones first, and the alignment that holds in every call.
  OuterLoop(std::span<TensorDesc> operands, int dimensions, int kept);

  [[nodiscard]] i64 count() const;
  [[nodiscard]] i64 byte_offset(std::size_t operand, i64 index) const;
  /// Appends a call for each turn. `values` are those that the operands describe, and null where absent.
  void emit(const std::string& node, const Problem& problem, std::span<const Value* const> values,
            std::vector<Call>& calls) const;

 private:
  struct Level {
    i64 size;
    std::vector<i64> byte_strides;  ///< By operand.
  };
  std::vector<Level> levels_;
};

}  // namespace fusium::detail

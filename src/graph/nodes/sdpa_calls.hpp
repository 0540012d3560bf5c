// Turns either pass of attention, with any batch dimensions, into calls that have one.
#pragma once

#include <functional>

#include "graph/nodes/sdpa_shapes.hpp"
#include "graph/outer_loop.hpp"

namespace fusium::detail {

class SdpaCalls {
 public:
  /// `values` holds the outputs that are needed too. Batch, heads and queries are not empty.
  SdpaCalls(const SdpaShapes& shapes, const SdpaValues& values);

  [[nodiscard]] SdpaProblem forward() const;
  // Nothing where the operand is absent.
  [[nodiscard]] std::optional<HeadLayout> head(int operand) const;
  [[nodiscard]] std::optional<SideLayout> side(int operand) const;
  /// Whether K and V repeat over their heads by stride 0.
  [[nodiscard]] bool one_kv_head() const;
  /// Whether several calls get the same part of the operand.
  [[nodiscard]] bool shared_by_calls(int operand) const;

  /// `problem` makes a call's from its place in the batch, which is all that differs between them.
  void emit(const std::string& node, const std::function<Problem(i64 first_entry)>& problem,
            std::vector<Call>& calls) const;

 private:
  /// After the operands comes a tensor of bytes whose offsets count the batch entries in row-major order.
  static constexpr int kEntries = SdpaBackwardProblem::kOperands;
  using Descs = std::array<TensorDesc, kEntries + 1>;

  [[nodiscard]] Descs over_batch() const;

  const SdpaShapes& shapes_;
  SdpaValues values_;
  Descs descs_;
  OuterLoop loop_;
};

}  // namespace fusium::detail

#pragma once

#include <fusium/options.hpp>
#include <vector>

#include "core/portable/post_op_kind.hpp"

namespace fusium {

/// The most post-ops in a chain, not counting the bias.
constexpr int kMaxPostOps = 32;

struct OpInfo {
  std::string_view name;
  int parameters;  ///< How many of a and b it takes.
  double a;
  double b;
};

const OpInfo& info_of(Op op);

/// One step of a chain, as engines get it. A bias is an `add`, and so is `accumulate`, with the output as its operand:
/// each element of an operand must be read before the same element of the output is written.
struct PostStep {
  PostKind kind;
  double a = 0;
  double b = 0;
  bool reversed = false;            ///< A binary step computes (a * other) OP x instead.
  TensorDesc other{};               ///< The operand, broadcast to the shape of the problem's output.
  PostForm form = PostForm::value;  ///< Only values are ever `reversed`.

  /// Such a step is never the last, and no other reads its operand.
  [[nodiscard]] bool keeps() const { return form == PostForm::kept; }
};

/// The operand of step i is the problem's operand kFirstOther + i.
using PostChain = std::vector<PostStep>;

}  // namespace fusium

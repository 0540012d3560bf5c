#pragma once

#include "core/portable/prelude.hpp"
#include "fusium/op_list.hpp"

namespace fusium {

/// fusium::Op as kernels see it.
enum class PostKind : u8 { FUSIUM_POST_OPS(FUSIUM_ENUMERATOR) };

/// What a step computes of its operation.
enum class PostForm : u8 {
  value,
  slope,        ///< The derivative with respect to x, or to the left operand.
  right_slope,  ///< That with respect to the right one.
  chain_rule,   ///< Of `mul` only: a slope times a gradient, but zero wherever the slope is.
  kept,         ///< Nothing: x goes on unrounded, and is also written to the operand. The kind is a unary one.
};

FUSIUM_PORTABLE constexpr bool is_binary(PostKind kind) { return kind >= PostKind::add; }

}  // namespace fusium

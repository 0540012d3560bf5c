#pragma once

#include "core/portable/prelude.hpp"

namespace fusium::cuda {

/// CUtensorMap, for code that cannot include cuda.h.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// Shared tiles are stacks of rows this long, which is the widest swizzle.
constexpr int kPanelBytes = 128;
/// The swizzle repeats after eight rows, so tiles start on multiples of this.
constexpr int kTileAlignment = 8 * kPanelBytes;

}  // namespace fusium::cuda

#pragma once

#include "core/portable/prelude.hpp"

namespace fusium::cuda {

/// How a matrix kernel multiplies f32.
enum class F32Math : u8 {
  native,  ///< Not f32 at all.
  tf32,
  split,   ///< As a TF32 product and one of bf16 corrections.
  triple,  ///< As three TF32 products.
};

/// Of the packed weight: its leading bits, and its corrections.
FUSIUM_PORTABLE constexpr int planes_of(F32Math math) { return math >= F32Math::split ? 2 : 1; }

}  // namespace fusium::cuda

#pragma once

#include "core/portable/prelude.hpp"

namespace fusium::cuda {

/// How a matrix kernel multiplies f32.
enum class F32Math : u8 {
  native,  ///< Not f32 at all.
  tf32,
  split,  ///< As a TF32 product and one of bf16 corrections. The packed weight has a plane for each.
};

}  // namespace fusium::cuda

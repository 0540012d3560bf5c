#pragma once

#include "core/portable/prelude.hpp"

namespace fusium::cuda {

/// All that planning may know of a GPU. It can be written down for one that is not there.
struct GpuInfo {
  int arch = 0;  ///< The compute capability times ten.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most that one block may have.
  i64 l2_bytes = 0;
};

constexpr GpuInfo kH100{.arch = 90, .multiprocessors = 132, .shared_bytes = 232448, .l2_bytes = 50 << 20};
constexpr GpuInfo kA100{.arch = 80, .multiprocessors = 108, .shared_bytes = 166912, .l2_bytes = 40 << 20};
constexpr GpuInfo kA10{.arch = 86, .multiprocessors = 72, .shared_bytes = 101376, .l2_bytes = 6 << 20};

}  // namespace fusium::cuda

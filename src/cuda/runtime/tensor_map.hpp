#pragma once

#include <array>
#include <fusium/tensor.hpp>

#include "cuda/kernels/tensor_map.hpp"

namespace fusium::cuda {

/// A tensor as Hopper's copy engine (TMA) sees it, all but its address. Loads fill what lies outside with zeros, and
/// stores drop it.
class TensorMapShape {
 public:
  struct Axis {
    i64 size;
    i64 stride;    ///< In elements. The first axis has 1. Stride 0 makes an axis of size 1: index it with 0.
    int box;       ///< How much of the axis one copy moves; at most 256.
    int step = 1;  ///< A copy takes every step-th element of its box; at most 8.
  };

  /// Steps between rows must be multiples of this many bytes, as must the address.
  static constexpr i64 kAlignment = 16;
  static constexpr i64 kMaxStrideBytes = i64{1} << 40;

  TensorMapShape() = default;
  /// Up to five `axes`, innermost first. A box's rows are `swizzle_bytes` long (32, 64 or 128) and are swizzled in
  /// shared memory; with 0 they lie as they are. With `tf32`, loads round f32 to it.
  TensorMapShape(DType dtype, std::initializer_list<Axis> axes, int swizzle_bytes = 128, bool tf32 = false);

  [[nodiscard]] TensorMap at(const void* address) const;

 private:
  DType dtype_ = DType::f32;
  u32 rank_ = 0;
  int swizzle_bytes_ = 0;
  bool tf32_ = false;
  std::array<u64, 5> sizes_{};
  std::array<u64, 5> byte_strides_{};
  std::array<u32, 5> box_{};
  std::array<u32, 5> steps_{};
};

}  // namespace fusium::cuda

// Moves matrices between the user's tensors, of any type and strides, and the kernels' scratch.
#pragma once

#include <cstddef>
#include <fusium/tensor.hpp>

#include "core/portable/prelude.hpp"

namespace fusium::cpu {

/// A pointer whose type is known at run time, so that the loops around the kernels are compiled once for all types.
struct Elements {
  std::byte* data;
  DType dtype;

  [[nodiscard]] Elements operator+(i64 count) const { return {data + count * static_cast<i64>(size_of(dtype)), dtype}; }
  template <class T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

struct Matrix {
  Elements start;
  i64 row_stride;
  i64 column_stride;

  [[nodiscard]] Matrix transposed() const { return {start, column_stride, row_stride}; }
};

/// The type that sums and post-ops of `dtype` are computed in.
constexpr DType sum_type(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

/// Converts and transposes as needed, and touches nothing outside the two. One has the sum type of the other.
void copy(const Matrix& from, const Matrix& to, int rows, int columns);

/// Joins each element of `from` with the one `partner` after it, into a word of `to`. They are bf16, or were widened
/// from it.
void copy_pairs(const Matrix& from, i64 partner, const Matrix& to, int rows, int columns);

}  // namespace fusium::cpu

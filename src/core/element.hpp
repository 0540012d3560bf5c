// Single elements on the host, for code that need not be fast.
#pragma once

#include <fusium/tensor.hpp>
#include <span>

#include "core/portable/prelude.hpp"

namespace fusium {

double load_element(const void* data, DType dtype, i64 index);
/// Fills `values` from elements `stride` apart.
void load_elements(const void* data, DType dtype, i64 first, i64 stride, std::span<double> values);
/// Rounds to nearest, ties to even.
void store_element(void* data, DType dtype, i64 index, double value);

}  // namespace fusium

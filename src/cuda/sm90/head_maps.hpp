// Attention's tensors as TMA sees them.
#pragma once

#include "core/engine.hpp"
#include "cuda/kernels/sdpa_sm90_config.hpp"
#include "cuda/runtime/tensor_map.hpp"

namespace fusium::cuda::sm90 {

/// Whether TMA can describe it, if one of its steps spans `heads_per_step` heads.
Refusal check_layout(std::string_view name, const HeadLayout& layout, int rows, i64 heads_per_step, DType dtype);

/// A tensor map without its address.
struct HeadMapShape {
  TensorMapShape shape;
  int head = 0;
  int batch = 0;
  i64 offset = 0;  ///< In bytes, of the first column.

  [[nodiscard]] HeadMap at(const std::byte* address) const {
    return {.map = shape.at(address + offset), .head = head, .batch = batch};
  }
};

struct HeadCounts {
  int batch;
  int heads;
  int rows;
};

/// As (column, row, head, batch), in boxes of 64 columns and `box_rows`.
HeadMapShape rows_map(DType dtype, const HeadStrides& strides, Range columns, HeadCounts counts, int box_rows);

}  // namespace fusium::cuda::sm90

#pragma once

#include "cuda/kernels/chain_params.hpp"
#include "cuda/kernels/divisor.hpp"

namespace fusium::cuda {

constexpr int kElementwiseThreads = 256;
constexpr int kElementwiseRun = 8;

/// A block takes 2^lanes_log2 runs from each of as many rows as it has threads for.
struct ElementwiseGeometry {
  TensorRef x;
  TensorRef y;
  i64 length;  ///< Of a row, which is the last dimension.
  int rows;
  int lanes_log2;
  Divisor blocks_in_row;
  Divisor sizes[3];  ///< Of dimensions 1 to 3.
};

template <class Chain>
struct ElementwiseParams {
  ElementwiseGeometry geometry;
  Chain chain;
};

}  // namespace fusium::cuda

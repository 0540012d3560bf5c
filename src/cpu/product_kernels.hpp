// The inner loops of linear layers and convolution.
#pragma once

#include "cpu/patch.hpp"

namespace fusium::cpu {

/// For each row: sums[row.sum ...] = the sum over steps s of x[row.x + offsets[s]] times the weights of step s.
struct Product {
  Elements x;
  const Row* rows;
  int row_count;
  const int* offsets;
  int steps;
  Elements weights;
  Elements sums;
};

struct ProductKernels {
  int lanes;
  int tile_rows;
  int panel;   ///< The output channels in a full tile.
  bool pairs;  ///< Whether a word of x and of the weights holds two bf16 channels.

  /// The matrix main loop: x is a scalar, and a step's weights are `vectors` vectors. With `add`, it adds to the sums.
  /// Meanwhile it fetches as many weights from `next` on.
  void (*multiply)(const Product& product, int vectors, bool add, const std::byte* next);

  /// Here x is a vector. Each row is `count` vectors that follow each other in x, and lie `sum_step` apart in the sums.
  using Lanewise = void(const Product& product, int count, int sum_step);
  /// A step's weight is one scalar.
  Lanewise* scale;
  /// A step's weight is a vector. Entry i expects steps in runs of 2 i + 1 that read neighbouring vectors, and loads
  /// each of those once.
  std::array<Lanewise*, 4> slide;

  /// Makes a vector of each of `pixels` pixels, whose lane i is channel `channels[i]`. Those never fall.
  void (*spread)(Elements patch, i64 pitch, i64 pixels, const int* channels, Elements target);
};

/// Those of the best instruction set, for x and weights of `dtype`.
ProductKernels product_kernels(DType dtype, bool may_pair);

/// The dot product of each row of `x`, which is f32, with each row of `weight`. Both have a column stride of 1.
void dot_products(const Matrix& x, int rows, const Matrix& weight, int outputs, int depth, const Matrix& sums);

}  // namespace fusium::cpu

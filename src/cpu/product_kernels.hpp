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

/// Evenly spaced vectors in x and in the sums.
struct Line {
  int count;
  i64 x_step;
  i64 sum_step;
  int run_step;  ///< From one step of a run to the next.
};

/// Enough sums to hide the latency of two multipliers.
constexpr int kLineTile = 10;

struct ProductKernels {
  int lanes;
  int tile_rows;
  int panel;   ///< The output channels in a full tile.
  bool pairs;  ///< Whether a word of x and of the weights holds two bf16 channels.

  /// The matrix main loop: x is a scalar, and a step's weights are `vectors` vectors. With `add`, it adds to the sums.
  /// Meanwhile it fetches as many weights from `next` on.
  void (*multiply)(const Product& product, int vectors, bool add, const std::byte* next);

  /// Here x is a vector, and each row is the start of a Line. Entry i expects the steps to come in runs of 2 i + 1 that
  /// read neighbours along the line, and loads each of those once.
  using Lanewise = std::array<void (*)(const Product& product, const Line& line), 4>;
  /// A step's weight is a vector.
  Lanewise vector_weights;
  /// A step's weight is one scalar.
  Lanewise scalar_weights;

  /// Makes `planes` planes of a vector for each pixel of a patch. Lane i of plane p is channel `channels[i] + p`.
  void (*spread)(const Matrix& patch, i64 pixels, const int* channels, i64 planes, Elements target, i64 plane_pitch);
};

/// Those of the best instruction set, for x and weights of `dtype`.
ProductKernels product_kernels(DType dtype, bool may_pair);

/// The dot product of each row of `x`, which is f32, with each row of `weight`. Both have a column stride of 1.
void dot_products(const Matrix& x, int rows, const Matrix& weight, int outputs, int depth, const Matrix& sums);

}  // namespace fusium::cpu

// The inner loops of linear layers and convolution.
#pragma once

#include <span>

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
  int x_pitch = 0;                  ///< Between neighbouring pixels. Only AMX needs it.
  bool x_ends = false;              ///< Whether nothing may be read after the last row. The rows are then neighbours.
  const std::byte* bias = nullptr;  ///< Sums that `multiply` does not add to start from these, except on AMX.
};

/// Evenly spaced vectors in x and in the sums.
struct Line {
  int count;
  i64 x_step;
  i64 sum_step;
  int run_step;         ///< From one step of a run to the next.
  int channels = 0;     ///< Of a patch of pointers. Any other has one vector.
  i64 weight_step = 0;  ///< From one vector of them to the next.
  /// Where to go on fetching from, by this many bytes for each vector of sums and each run of steps.
  const std::byte* next = nullptr;
  i64 next_step = 0;
};

/// Enough sums to hide the latency of two multipliers.
constexpr int kLineTile = 10;

struct ProductKernels {
  int lanes;
  int tile_rows;
  int panel;   ///< The output channels in a full tile.
  bool pairs;  ///< Whether a word of x and of the weights holds two bf16 channels.
  int unit;    ///< The neighbouring words of a pixel that `multiply` takes together: 1, or a row of AMX.

  [[nodiscard]] bool amx() const { return unit > 1; }

  /// The matrix main loop: x is a scalar, and a step's weights are `vectors` vectors. With `add`, it adds to the sums.
  /// Except on AMX, it takes three vectors even if a panel is two, and then has four rows in a tile.
  /// Meanwhile it fetches as many weights from `next` on, unless that is null.
  void (*multiply)(const Product& product, int vectors, bool add, const std::byte* next);
  /// Makes the `steps` of such weights from the f32 at source + offsets[i]. After the last offset come zeros.
  void (*gather)(const float* source, std::span<const int> offsets, int steps, int vectors, float* target);

  /// Here x is a vector, and each row is the start of a Line. Entry i expects the steps to come in runs of 2 i + 1 that
  /// read neighbours along the line, and loads each of those once.
  using Lanewise = std::array<void (*)(const Product& product, const Line& line), 4>;
  /// A step's weight is a vector.
  Lanewise vector_weights;
  /// A step's weight is one scalar.
  Lanewise scalar_weights;
  /// As vector_weights, but x is a patch of pointers. Not for f64.
  Lanewise indirect;
  /// The transpose of `indirect`, for f64 too: it reads the sums, and adds to the weights.
  Lanewise indirect_gradient;

  /// Makes `planes` planes of a vector for each pixel of a patch. Lane i of plane p is channel `channels[i] + p`.
  void (*spread)(const Matrix& patch, i64 pixels, const int* channels, i64 planes, Elements target, i64 plane_pitch);
};

/// Those of the best instruction set, for x and weights of `dtype`.
ProductKernels product_kernels(DType dtype, bool may_pair);

/// The dot product of each row of `x`, which is f32, with each row of `weight`. `x` has a column stride of 1, and
/// `weight` that or a row stride of 1. In the second case the rows of `sums` are written in whole vectors.
void dot_products(const Matrix& x, int rows, const Matrix& weight, int outputs, int depth, const Matrix& sums);

}  // namespace fusium::cpu

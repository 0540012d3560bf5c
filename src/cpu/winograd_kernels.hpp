// The three transforms of Winograd's F(4x4, 3x3), with channels across the lanes. A tile of 4x4 outputs reads 6x6
// inputs, and is 36 independent products: one for each point.
#pragma once

#include "core/portable/prelude.hpp"

namespace fusium::cpu {

constexpr int kWinogradTile = 4;
constexpr int kWinogradPoints = 36;

/// An array of pixels, each some whole vectors of channels.
struct Image {
  float* data;
  i64 row_pitch;
  i64 pixel_pitch;
};

/// For each point, an array of tiles, each some whole vectors of channels.
struct Points {
  float* data;
  i64 point_pitch;
  i64 tile_pitch;
};

/// `height` and `width` count a plane's outputs, and tiles go row by row.
struct WinogradKernels {
  void (*inputs)(Image patch, int height, int width, int channels, Points target);
  /// Each of the `count` filters is nine pixels, and becomes a tile.
  void (*filters)(const float* filters, int count, int channels, Points target);
  /// Returns whether all results are finite.
  bool (*outputs)(Points products, int height, int width, int channels, Image target);
};

/// Those of the best instruction set.
WinogradKernels winograd_kernels();

}  // namespace fusium::cpu

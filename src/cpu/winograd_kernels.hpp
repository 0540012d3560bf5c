// The three transforms of Winograd's method, with channels across the lanes. A tile of outputs becomes independent
// products, one for each of some points.
#pragma once

#include "core/portable/prelude.hpp"

namespace fusium::cpu {

/// The outputs of a tile, along each axis that is transformed.
constexpr int kWinogradTile = 4;

/// An array of pixels, each some whole vectors of channels. `height` and `width` count outputs; an image of inputs has
/// their halo too. Tiles go row by row. Along a row, those of a tile lie `spacing` apart, and that many tiles
/// interleave.
struct Image {
  float* data;
  i64 row_pitch;
  i64 pixel_pitch;
  i64 height;
  i64 width;
  i64 spacing;
};

/// For each point, an array of tiles, each some whole vectors of channels.
struct Points {
  float* data;
  i64 point_pitch;
  i64 tile_pitch;
};

struct WinogradKernels {
  int points;
  int taps;
  void (*inputs)(Image source, i64 channels, Points target);
  /// Makes one tile of a filter's taps.
  void (*filter)(const float* const* taps, i64 channels, Points target);
  /// Returns whether all results are finite.
  bool (*outputs)(Points products, i64 channels, Image target);
};

/// Those of the best instruction set: F(4x4, 3x3) if `square`, or else F(4, 4) along the width.
WinogradKernels winograd_kernels(bool square);

}  // namespace fusium::cpu

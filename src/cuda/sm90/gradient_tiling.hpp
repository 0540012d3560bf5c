// Chooses the tiles and the boxes of a weight's gradient on Hopper, by a cost model.
#pragma once

#include <array>
#include <limits>

#include "cuda/gpu_info.hpp"
#include "cuda/gradient_planning.hpp"

namespace fusium::cuda::sm90 {

/// Along an axis, the taps of a tile that lie a whole number of strides apart read the same patch.
struct TapSharing {
  TapSharing() = default;
  TapSharing(const ConvAxis& axis, int taps, int box);
  /// Along contiguous pixels, one patch has them all, from a multiple of `aligned` on.
  static TapSharing contiguous(const ConvAxis& axis, int taps, int box, int aligned);

  /// How many of its patch's pixels come before the first that a tap reads. The patch is number tap % period.
  [[nodiscard]] int shift(int tap) const { return tap / period * step; }

  int period = 1;
  int step = 0;
  int patches = 1;
  int extent = 1;   ///< Of a patch.
  int spacing = 1;  ///< The inputs from one of its pixels to the next.
};

struct GradientTiling {
  GradientSm90Config config{};
  DType dtype = DType::bf16;  ///< The operands'.
  int channel_panels = 1;     ///< In a tile.
  std::array<int, 3> taps{};
  std::array<int, 3> box{};  ///< It has an even number of steps, and each half of one lies in a line.
  std::array<TapSharing, 3> sharing{};
  int dy_lines = 0;  ///< A box's, and those that shifts add.
  int stages = 0;
  int splits = 1;
  i64 tiles = 1;
  i64 boxes = 1;
  double cycles = std::numeric_limits<double>::infinity();

  [[nodiscard]] int pixels() const { return box[0] * box[1] * box[2]; }
  [[nodiscard]] int element_bytes() const { return static_cast<int>(size_of(dtype)); }
  [[nodiscard]] int steps() const { return pixels() * element_bytes() / 32; }
  [[nodiscard]] int patches() const {
    return channel_panels * sharing[0].patches * sharing[1].patches * sharing[2].patches;
  }
  [[nodiscard]] int patch_bytes() const {
    return sharing[0].extent * sharing[1].extent * sharing[2].extent * config.panel * element_bytes();
  }
  [[nodiscard]] int patch_pitch() const { return round_up(patch_bytes(), kTileAlignment); }
  [[nodiscard]] int dy_bytes() const { return box[0] * dy_lines * box[2] * config.columns * element_bytes(); }
  [[nodiscard]] int plane_bytes() const { return patches() * patch_pitch() + round_up(dy_bytes(), kTileAlignment); }
  [[nodiscard]] int arriving_bytes() const { return config.planes * (patches() * patch_bytes() + dy_bytes()); }
};

/// The axes along which boxes are cut and x is shifted.
std::array<ConvAxis, 3> row_axes(const ConvForm& form, int shifts);

std::pair<ConvForm, GradientTiling> choose_gradient_tiling(const ConvProblem& problem, const GpuInfo& gpu);

}  // namespace fusium::cuda::sm90

// The ways to sum the gradient of a weight or of a bias over a box of pixels. One loop runs them all, adds up the
// threads' sums and writes the result.
#pragma once

#include "cpu/conv_method.hpp"

namespace fusium::cpu {

/// A tile of the gradient is some groups, output channels and input channels, with all their taps.
using TileGrid = Grid<3>;
enum TileDimension : u8 { kGroups, kOutputs, kInputs };

/// Times the pixels in a box. The kernels count a patch's elements and a tile's sums in ints.
constexpr int kMostGradientTaps = 1 << 22;

/// A task sums one tile over one of `splits` runs of boxes. Its sums are (panel, input channel, tap, lane). A panel is
/// of output channels or, if the problem is depthwise as a bias's is, one vector of groups.
struct GradientBlocking {
  GradientBlocking(const WeightGradientProblem& problem, int most_threads);

  [[nodiscard]] TileDimension lane_dimension() const { return depthwise ? kGroups : kOutputs; }
  [[nodiscard]] i64 panel_sums() const { return tiles.box[kInputs] * p.taps() * panel; }
  [[nodiscard]] i64 tile_sums() const { return ceil_div(tiles.box[lane_dimension()], panel) * panel_sums(); }

  ConvProblem p;
  bool bias;
  bool depthwise;
  DType real;
  ProductKernels kernels;
  i64 panel;
  PixelGrid pixels;
  Patch patch;
  Taps taps;
  int threads;
  TileGrid tiles{};
  i64 splits = 1;
  double cycles = Blocking().cycles;
};

struct GradientTask {
  TileGrid::Box tile;
  Elements x;   ///< From the tile's first input channel on.
  Elements dy;  ///< From its first output channel on.
  Elements sums;
  std::byte* scratch;  ///< Starts as zeros, since lanes past the last channel are multiplied too.
};

class GradientMethod {
 public:
  virtual ~GradientMethod() = default;
  /// Adds the boxes from `first` to before `end` to the task's sums.
  virtual void add(const GradientTask& task, i64 first, i64 end) const = 0;

  ScratchLayout scratch;
};

/// The method refers to the blocking.
std::unique_ptr<GradientMethod> make_gradient_method(const GradientBlocking& blocking);

/// The same gradient as a linear layer, or null unless it is one that takes fewer than `cycles`.
std::unique_ptr<Step> prepare_as_linear(const WeightGradientProblem& problem, int threads, double cycles);

}  // namespace fusium::cpu

// A patch holds what a box of output pixels reads: converted, with its padding written out as zeros, and arranged so
// that each tap is a fixed offset from a pixel and neighbouring outputs read neighbouring pixels. The kernels therefore
// know nothing of layout, type, stride, dilation or padding.
#pragma once

#include <vector>

#include "core/conv_problem.hpp"
#include "cpu/copy.hpp"
#include "cpu/grid.hpp"

namespace fusium::cpu {

/// Over batch, depth, height and width.
using PixelGrid = Grid<4>;
using Pixels = PixelGrid::Index;
using PixelBox = PixelGrid::Box;

/// Along an axis, a patch is some segments of evenly spaced inputs. Taps whose inputs overlap share one; where a wide
/// dilation would leave most of it unread, each tap has its own.
struct PatchAxis {
  PatchAxis(const ConvAxis& axis, bool transposed, i64 outputs);

  /// The first input that `tap` joins to an output from `origin` on.
  [[nodiscard]] i64 first_input(i64 origin, i64 tap) const;
  [[nodiscard]] i64 segment_start(i64 origin, i64 segment) const;
  [[nodiscard]] i64 input_step() const { return transposed ? 1 : axis.stride; }
  [[nodiscard]] i64 output_step() const { return transposed ? axis.stride : 1; }
  /// From one tap of a phase to the next.
  [[nodiscard]] int tap_step() const { return transposed ? period : 1; }
  [[nodiscard]] int phases() const { return lesser(tap_step(), axis.taps); }

  ConvAxis axis;
  bool transposed;
  int period;  ///< Taps this far apart read inputs of the same spacing.
  i64 segments;
  i64 length;
};

/// The outputs of a transposed convolution fall into phases, each an ordinary convolution with some of the taps. Any
/// other convolution has one phase.
struct Phase {
  std::array<int, 4> first_tap;
  int begin;  ///< Its range in Taps::list.
  int count;
};

struct Tap {
  i64 weight;  ///< In elements, from the filter's first.
  i64 pixel;   ///< In the patch, from where the phase's first tap reads.
};

struct Taps {
  std::vector<Phase> phases;
  std::vector<Tap> list;
};

/// Where one output pixel, or a run of them, starts in a patch and in the sums, in elements.
struct Row {
  int x;
  int sum;
};

/// How a patch or a block of sums lies in memory.
struct Pitches {
  i64 pixel;
  i64 channel;
};

class Patch {
 public:
  Patch(const ConvProblem& problem, const Pixels& box);

  /// A double, since a box that is only being considered may have more than an integer counts.
  [[nodiscard]] double volume() const;
  [[nodiscard]] i64 pixels() const { return static_cast<i64>(volume()); }
  /// In pixels, within a segment.
  [[nodiscard]] Pixels strides() const;
  [[nodiscard]] const PatchAxis& axis(int index) const { return axes_[index]; }
  /// Whether some outputs belong to no phase. Their sums are zero.
  [[nodiscard]] bool has_gaps() const;
  [[nodiscard]] Taps taps(const TensorDesc& weight) const;

  /// Zeros the patch if it has padding. Staging leaves the padding alone, so once serves all of a box's channels.
  void clear(const PixelBox& box, Elements target, i64 elements) const;
  /// Copies `channels` channels from `x` on. With `pairs`, they are pairs of bf16.
  void stage(const PixelBox& box, Elements x, i64 channels, bool pairs, Elements target, Pitches pitches) const;

  /// The outputs of a phase in a box.
  struct Outputs {
    Pixels first;  ///< From the box's origin.
    Pixels count;
    i64 pixel;  ///< Where the first reads the phase's first tap.
  };
  [[nodiscard]] Outputs outputs(const PixelBox& box, const Phase& phase) const;
  /// Writes a Row for each of `outputs`, which lie `spacing` apart along the width, and returns how many.
  int list_rows(const Outputs& outputs, i64 pixel_pitch, const Pixels& sum_strides, Row* rows, i64 spacing = 1) const;

 private:
  [[nodiscard]] i64 pixel_of(const Pixels& origin, const std::array<int, 4>& tap) const;

  std::array<PatchAxis, 4> axes_;
  std::array<i64, 5> x_strides_{};
};

/// Those of a dense array of `size` pixels, `pitch` apart.
constexpr Pixels dense_strides(const Pixels& size, i64 pitch) {
  return {size[1] * size[2] * size[3] * pitch, size[2] * size[3] * pitch, size[3] * pitch, pitch};
}

/// For each of `channels` channels and each tap of a phase, in that order, the offset in a patch. Those of a phase
/// start at phase.begin * channels.
std::vector<int> tap_offsets(const Taps& taps, i64 channels, Pitches pitches);

}  // namespace fusium::cpu

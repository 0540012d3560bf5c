// A patch holds what a box of output pixels reads: converted, with its padding written out as zeros, and arranged so
// that each tap is a fixed offset from a pixel and neighbouring outputs read neighbouring pixels. The kernels therefore
// know nothing of layout, type, stride, dilation or padding.
#pragma once

#include <optional>
#include <vector>

#include "core/conv_problem.hpp"
#include "cpu/copy.hpp"
#include "cpu/grid.hpp"

namespace fusium::cpu {

/// Over batch, depth, height and width.
using PixelGrid = Grid<4>;
using Pixels = PixelGrid::Index;
using PixelBox = PixelGrid::Box;

constexpr i64 dot(const Pixels& a, const Pixels& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]; }

/// A tensor's strides from pixel to pixel.
inline Pixels pixel_strides(const TensorDesc& tensor) {
  return {tensor.strides[0], tensor.strides[1], tensor.strides[2], tensor.strides[3]};
}

/// Calls body(index) for each index below `counts`, the last dimension fastest.
template <class Body>
void for_each_index(const Pixels& counts, const Body& body) {
  for (i64 n = 0; n < counts[0]; ++n) {
    for (i64 d = 0; d < counts[1]; ++d) {
      for (i64 h = 0; h < counts[2]; ++h) {
        for (i64 w = 0; w < counts[3]; ++w) body(Pixels{n, d, h, w});
      }
    }
  }
}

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
  i64 segment = 0;  ///< If not 0, a patch's segments interleave, and do not follow each other.
};

class Patch {
 public:
  Patch(const ConvProblem& problem, const Pixels& box);

  /// A double, since a box that is only being considered may have more than an integer counts.
  [[nodiscard]] double volume() const;
  [[nodiscard]] i64 pixels() const { return static_cast<i64>(volume()); }
  [[nodiscard]] i64 segments() const { return axes_[1].segments * axes_[2].segments * axes_[3].segments; }
  /// In pixels, within a segment.
  [[nodiscard]] Pixels strides() const;
  /// The pixels from the first output of a box of this size to its last.
  [[nodiscard]] i64 span(const Pixels& size) const {
    return dot({size[0] - 1, size[1] - 1, size[2] - 1, size[3] - 1}, strides()) + 1;
  }
  [[nodiscard]] const PatchAxis& axis(int index) const { return axes_[index]; }
  /// Whether some outputs belong to no phase. Their sums are zero.
  [[nodiscard]] bool has_gaps() const;
  [[nodiscard]] Taps taps(const TensorDesc& weight) const;

  /// Zeros the patch if it has padding. Staging leaves the padding alone, so once serves all of a box's channels,
  /// and the next box too if the patch was `last` staged for a box with the same padding.
  void clear(const PixelBox& box, Elements target, i64 elements, const std::optional<PixelBox>& last = {}) const;
  /// Copies `channels` channels from `x` on. With `pairs`, they are pairs of bf16.
  void stage(const PixelBox& box, Elements x, i64 channels, bool pairs, Elements target, Pitches pitches) const;

  /// The inputs that enclose those of a box's patch, and a bound on their size.
  [[nodiscard]] PixelBox inputs(const PixelBox& box) const;
  [[nodiscard]] Pixels most_inputs() const;
  /// Makes a patch of pointers instead: into `source`, which is the input at `origin`, or for padding to `zeros`.
  void point(const PixelBox& box, const float* source, const Pixels& origin, const Pixels& source_strides,
             const float* zeros, const float** target) const;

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
  /// Calls body(first input, counts, first pixel in the patch) for what is not padding in each segment.
  template <class Body>
  void for_each_segment(const PixelBox& box, const Body& body) const;
  [[nodiscard]] i64 pixel_of(const Pixels& origin, const std::array<int, 4>& tap) const;

  std::array<PatchAxis, 4> axes_;
  Pixels x_strides_;
  i64 channel_stride_;
};

/// Those of a dense array of `size` pixels, `pitch` apart.
constexpr Pixels dense_strides(const Pixels& size, i64 pitch) {
  return {size[1] * size[2] * size[3] * pitch, size[2] * size[3] * pitch, size[3] * pitch, pitch};
}

/// The offset in a patch for each row of a panel that has `channels` channels. Those of a phase start at
/// phase.begin * channels.
std::vector<int> tap_offsets(const Taps& taps, i64 channels, Pitches pitches, int unit = 1);

}  // namespace fusium::cpu

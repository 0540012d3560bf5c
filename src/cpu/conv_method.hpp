// The ways to compute a convolution's sums. Each says what it would cost, and the cheapest is run by one loop, which
// also packs the weights and applies the post-ops.
#pragma once

#include <cmath>
#include <limits>
#include <memory>
#include <string>

#include "core/engine.hpp"
#include "cpu/epilogue.hpp"
#include "cpu/instruction_sets.hpp"
#include "cpu/product_kernels.hpp"

namespace fusium::cpu {

/// The tasks of the busiest thread. Many threads never quite keep pace, and then wait for part of a task.
inline double rounds_of(i64 tasks, int threads) {
  return static_cast<double>(ceil_div(tasks, threads)) + (threads > 2 ? 0.25 : 0);
}

/// A task is a box of pixels, a group, and a range of that group's output channels, the last running fastest.
struct Blocking {
  PixelGrid pixels{};
  i64 groups = 1;
  i64 channels = 1;  ///< In a group.
  i64 range = 1;
  i64 chunk = 1;  ///< The input channels in a patch.
  /// What the whole is expected to take. Infinite if the method cannot run the problem.
  double cycles = std::numeric_limits<double>::infinity();

  [[nodiscard]] i64 ranges() const { return ceil_div(channels, range); }
  [[nodiscard]] i64 tasks() const { return pixels.count() * groups * ranges(); }
  [[nodiscard]] double rounds(int threads) const { return rounds_of(tasks(), threads); }
};

struct ConvTask {
  PixelBox box;
  i64 group;
  i64 channel;  ///< The first, within the group.
  i64 channels;
  std::optional<PixelBox> last_box;  ///< Of this thread's last task, whose scratch is as it left it.
  bool same_input;                   ///< Whether that had the same box and group.
  Elements x;
  Elements y;  ///< Only for a method that writes_y.
  Elements weight;
  Elements bias;    ///< Only for a method that adds_bias.
  Elements packed;  ///< Null if the weight is not packed ahead.
  std::byte* scratch;
};

/// Lays out a thread's scratch.
class ScratchLayout {
 public:
  /// Returns the offset. A spare cache line follows, which a load of a whole vector may reach into.
  i64 reserve(i64 count, std::size_t size) {
    const i64 offset = bytes_;
    bytes_ += round_up(count * static_cast<i64>(size), 64) + 64;
    return offset;
  }
  [[nodiscard]] i64 bytes() const { return bytes_; }

 private:
  i64 bytes_ = 0;
};

/// A weight's packed form, of the sum type.
struct Packing {
  std::string format;
  i64 pieces = 0;  ///< None if the weight is read where it is.
  i64 elements = 0;
};

class ConvMethod {
 public:
  virtual ~ConvMethod() = default;
  /// Packs one piece. `packed` is the start of the whole form.
  virtual void pack(i64 piece, Elements weight, Elements packed) const = 0;
  /// Leaves the sums in the task's scratch or in y, and sets `values` and `strides` to them.
  virtual void compute(const ConvTask& task, Block& sums) const = 0;

  Packing packing;
  ScratchLayout scratch;
  bool writes_y = false;
  bool adds_bias = false;  ///< Which is the only post-op.
};

struct ConvAlgorithm {
  Blocking (*plan)(const ConvProblem& problem, int threads);
  std::unique_ptr<ConvMethod> (*make)(const ConvProblem& problem, const Blocking& blocking);
};

template <class Method, auto... kOptions>
std::unique_ptr<ConvMethod> make_method(const ConvProblem& problem, const Blocking& blocking) {
  return std::make_unique<Method>(problem, blocking, kOptions...);
}

extern const ConvAlgorithm kDirect;
extern const ConvAlgorithm kPixelPanels;
extern const ConvAlgorithm kWinogradSquares;
extern const ConvAlgorithm kWinogradLines;
extern const ConvAlgorithm kChannelLanes;
extern const ConvAlgorithm kDepthwise;
extern const ConvAlgorithm kPixelLanes;
extern const ConvAlgorithm kFewRows;
extern const ConvAlgorithm kScatter;
inline constexpr std::array kConvAlgorithms{&kDirect,        &kPixelPanels,  &kWinogradSquares,
                                            &kWinogradLines, &kChannelLanes, &kDepthwise,
                                            &kPixelLanes,    &kFewRows,      &kScatter};

struct ConvChoice {
  const ConvAlgorithm* algorithm;
  Blocking blocking;
};
/// The cheapest.
ConvChoice choose_method(const ConvProblem& problem, int threads);

/// Whether y can hold the sums in place of scratch. The stores then overlap with the products.
bool y_takes_sums(const ConvProblem& problem);

/// The same, for a method that stores whole vectors to runs of `channels`, in one phase.
inline bool can_sum_in_y(const ConvProblem& problem, i64 channels, int lanes) {
  return !problem.transposed && channels % lanes == 0 && y_takes_sums(problem);
}

/// The step that runs a blocking of `algorithm`'s.
std::unique_ptr<Step> make_step(const ConvProblem& problem, const ConvAlgorithm& algorithm, const Blocking& blocking,
                                int threads);

/// The direct method, packing each panel as it comes to it.
std::unique_ptr<ConvMethod> make_unpacked_direct(const ConvProblem& problem, const Blocking& blocking);

/// The cost model, in cycles of one core.
namespace cost {
constexpr double kMultiplyAdd = 0.5;  ///< Of a vector.
constexpr double kCopy = 2;           ///< A vector, from L2 or beyond.
constexpr double kTranspose = 4;      ///< The same, turned on its way.
constexpr double kCall = 40;          ///< Of a kernel.
constexpr double kTask = 600;
constexpr double kCacheBytes = 12 << 20;  ///< What is larger comes from memory.
constexpr double kLatency = 4.5;          ///< Of a multiply-add, which a step of a tile takes at least.
constexpr double kAmxStep = 1.4;          ///< Of a square of sums. It would be 1 if all operands were in L1.
constexpr double kAmxCall = 200;          ///< Storing four squares of sums.

/// The matrix main loop, for sums that are `rows` by `columns` and whose `steps` come in `pieces`.
inline double products(const ProductKernels& kernels, double rows, i64 columns, double steps, double pieces) {
  const double vectors = ceil_div(columns, kernels.lanes);
  const double tiles = std::ceil(rows / kernels.tile_rows) * ceil_div(columns, kernels.panel);
  if (kernels.amx()) return steps * std::ceil(rows / kernels.unit) * vectors * kAmxStep + tiles * pieces * kAmxCall;
  return steps * greater(rows * vectors * kMultiplyAdd, tiles * kLatency) + tiles * pieces * kCall;
}

/// Copying a vector's worth of elements that lie `stride` apart.
inline double gather(i64 stride, int lanes) { return stride == 1 ? kCopy : stride == 2 ? 2 * kCopy : 1.5 * lanes; }

/// Staging a vector's worth of x, with channels across the lanes.
inline double stage(const ConvProblem& p, int lanes) {
  if (p.x.strides[ConvProblem::kChannel] == 1) return kCopy;
  return lesser(
      kTranspose / kCopy * gather(p.x.strides[ConvProblem::kWidth] * (p.transposed ? 1 : p.axes[2].stride), lanes),
      1.5 * lanes);
}

/// The epilogue of a task whose sums have channels across the lanes. Each run of the output begins with a wait for
/// memory.
inline double finish(const ConvProblem& p, const Blocking& b, int lanes) {
  const i64 pixels = b.pixels.box_volume();
  const i64 run = p.y.strides[ConvProblem::kChannel] != 1       ? pixels
                  : b.range == p.y.strides[ConvProblem::kWidth] ? b.range * b.pixels.box[ConvProblem::kWidth]
                                                                : b.range;
  return static_cast<double>(pixels * ceil_div(b.range, lanes)) *
         (kCopy + kCall * lanes / static_cast<double>(greater(run, lanes)));
}

/// Fetching a byte from L3, which is further away in processors that have many cores.
inline double shared_byte(int threads) { return threads > 4 || instruction_set().amx ? 0.18 : 0.08; }

/// Products that take `cycles`, while `bytes` of weights that are `total` in all stream in behind them.
inline double streaming(double cycles, double bytes, double total, int threads) {
  const double fetching = bytes * (total > kCacheBytes ? 0.2 : shared_byte(threads));
  return greater(cycles, fetching) + lesser(cycles, fetching) / 4;
}
}  // namespace cost

/// Boxes of about `pixels` outputs, as wide as `widest` allows. Where they cut an axis, they do so at multiples of
/// `unit`.
PixelGrid pixel_grid(const ConvProblem& problem, i64 pixels, i64 widest, const Pixels& unit = {1, 1, 1, 1});

/// An odd number of cache lines if it is more than one, so that a column uses every set of L1.
constexpr i64 staggered(i64 elements) { return elements <= 16 ? elements : (ceil_div(elements, 16) | 1) * 16; }

inline void set_sums(Block& block, Elements values, const Pixels& strides, i64 channel_stride) {
  block.values = values;
  block.strides = {strides[0], strides[1], strides[2], strides[3], channel_stride};
}

}  // namespace fusium::cpu

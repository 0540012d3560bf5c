// Runs the tasks of a weight's or a bias's gradient, adds up their sums and writes them.
#include <cstring>
#include <tuple>
#include <utility>

#include "core/parallel.hpp"
#include "cpu/gradient_method.hpp"
#include "cpu/panels.hpp"
#include "cpu/planners.hpp"

namespace fusium::cpu {
namespace {

using enum ConvProblem::Dimension;
using enum ConvProblem::Operand;

template <class Real>
void add_to(Elements sums, Elements part, i64 count) {
  Real* __restrict const target = sums.as<Real>();
  const Real* __restrict const source = part.as<Real>();
  for (i64 i = 0; i < count; ++i) target[i] += source[i];
}

class WeightGradientStep final : public Step {
 public:
  explicit WeightGradientStep(GradientBlocking blocking) : b_(std::move(blocking)), method_(make_gradient_method(b_)) {
    ScratchLayout layout = method_->scratch;
    sums_at_ = layout.reserve(b_.splits == 1 ? b_.tile_sums() : 0, size_of(b_.real));
    thread_bytes_ = layout.bytes();
  }

  [[nodiscard]] std::size_t workspace_size() const override {
    const i64 parts = b_.splits > 1 ? b_.tiles.count() * b_.splits : 0;
    return b_.threads * thread_bytes_ + parts * b_.tile_sums() * size_of(b_.real);
  }

  void run(const Arguments& arguments) const override {
    const ConvProblem& p = b_.p;
    parallel_for(b_.splits * b_.tiles.count(), b_.threads, [&](i64 task, int worker) {
      const i64 index = task % b_.tiles.count();
      const i64 split = task / b_.tiles.count();
      const TileGrid::Box tile = b_.tiles.at(index);
      const i64 input = tile.origin[kGroups] * p.in_channels() + tile.origin[kInputs];
      const i64 output = tile.origin[kGroups] * p.out_channels() + tile.origin[kOutputs];
      std::byte* const scratch = arguments.workspace + worker * thread_bytes_;
      const Elements sums = b_.splits > 1 ? part(arguments, index, split) : Elements{scratch + sums_at_, b_.real};
      std::memset(sums.data, 0, b_.tile_sums() * size_of(b_.real));
      std::memset(scratch, 0, sums_at_);
      method_->add(
          {.tile = tile,
           .x = b_.bias ? Elements{} : Elements{arguments.operands[kX], p.dtype()} + input * p.x.strides[kChannel],
           .dy = Elements{arguments.operands[kY], p.dtype()} + output * p.y.strides[kChannel],
           .sums = sums,
           .scratch = scratch},
          b_.pixels.count() * split / b_.splits, b_.pixels.count() * (split + 1) / b_.splits);
      if (b_.splits == 1) write(arguments, tile, sums);
    });
    if (b_.splits > 1) join_splits(arguments);
  }

 private:
  [[nodiscard]] Elements part(const Arguments& arguments, i64 tile, i64 split) const {
    return Elements{arguments.workspace + b_.threads * thread_bytes_, b_.real} +
           (tile * b_.splits + split) * b_.tile_sums();
  }

  /// Few tiles would leave threads idle, so the splits are added up for a few rows of a panel at a time.
  void join_splits(const Arguments& arguments) const {
    const auto add = b_.real == DType::f64 ? add_to<double> : add_to<float>;
    const i64 input_sums = b_.p.taps() * b_.panel;
    const Grid<3> pieces{.shape = {b_.tiles.count(), b_.tiles.box[b_.lane_dimension()], b_.tiles.box[kInputs]},
                         .box = {1, b_.panel, b_.p.taps() == 1 ? 64 : 16}};
    parallel_for(pieces.count(), b_.threads, [&](i64 task, int) {
      const auto [index, output, input] = pieces.at(task).origin;
      TileGrid::Box piece = b_.tiles.at(index);
      for (const auto& [d, first, most] :
           {std::tuple(b_.lane_dimension(), output, b_.panel), std::tuple(kInputs, input, pieces.box[2])}) {
        piece.origin[d] += first;
        piece.size[d] = lesser(piece.size[d] - first, most);
        if (piece.size[d] <= 0) return;
      }
      const i64 start = output / b_.panel * b_.panel_sums() + input * input_sums;
      const Elements sums = part(arguments, index, 0) + start;
      for (i64 split = 1; split < b_.splits; ++split)
        add(sums, part(arguments, index, split) + start, piece.size[kInputs] * input_sums);
      write(arguments, piece, sums);
    });
  }

  void write(const Arguments& arguments, const TileGrid::Box& tile, Elements sums) const {
    const Dims& strides = b_.p.weight.strides;
    const i64 lane_stride = strides[b_.depthwise ? ConvProblem::kGroup : ConvProblem::kOut];
    const Elements corner =
        Elements{arguments.operands[kWeight], b_.p.weight.dtype} +
        (tile.origin[kGroups] * strides[ConvProblem::kGroup] + tile.origin[kOutputs] * strides[ConvProblem::kOut] +
         tile.origin[kInputs] * strides[ConvProblem::kIn]);
    const i64 outputs = tile.size[b_.lane_dimension()];
    // With channels first, the weight has its rows in the order of the sums.
    const bool in_order = (tile.size[kInputs] == 1 || strides[ConvProblem::kIn] == b_.p.taps()) && taps_adjoin(b_.p);
    const i64 passes = in_order ? 1 : b_.p.taps();
    for (i64 output = 0; output < outputs; output += b_.panel, sums = sums + b_.panel_sums()) {
      for (i64 tap = 0; tap < passes; ++tap) {
        copy({sums + tap * b_.panel, passes * b_.panel, 1},
             {corner + (output * lane_stride + b_.taps.list[tap].weight), in_order ? 1 : strides[ConvProblem::kIn],
              lane_stride},
             static_cast<int>(tile.size[kInputs] * b_.p.taps() / passes),
             static_cast<int>(lesser(outputs - output, b_.panel)));
      }
    }
  }

  GradientBlocking b_;
  std::unique_ptr<GradientMethod> method_;
  i64 sums_at_;  ///< In a thread's scratch, after the method's.
  i64 thread_bytes_;
};

}  // namespace

Refusal check(const WeightGradientProblem& problem) {
  if (problem.conv.taps() > kMostGradientTaps) return "it has more than 2^22 taps";
  return std::nullopt;
}

std::unique_ptr<Step> prepare(const WeightGradientProblem& problem, int threads) {
  GradientBlocking blocking(problem, threads);
  if (auto linear = prepare_as_linear(problem, threads, blocking.cycles * (threads > 2 ? 1 : 1.1))) return linear;
  return std::make_unique<WeightGradientStep>(std::move(blocking));
}

}  // namespace fusium::cpu

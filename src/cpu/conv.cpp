// Chooses a method for a convolution or a linear layer, and runs its tasks.
#include <utility>

#include "core/parallel.hpp"
#include "cpu/conv_method.hpp"
#include "cpu/elementwise.hpp"
#include "cpu/planners.hpp"

namespace fusium::cpu {
namespace {

/// The cycles that it takes to wake the other threads and to wait for the last of them.
constexpr double kWaking = 1.2e4;
/// Fewer elements are packed sooner than other threads can be woken.
constexpr i64 kWorthThreads = 20'000;

class ConvStep final : public Step {
 public:
  ConvStep(const ConvProblem& p, const ConvAlgorithm& algorithm, const Blocking& blocking, int threads)
      : blocking_(blocking),
        method_(algorithm.make(p, blocking)),
        epilogue_(p.y, p.post),
        constant_(p.constant),
        dtype_(p.dtype()),
        finishes_(!method_->writes_y || (!p.post.empty() && !method_->adds_bias)),
        threads_(threads) {
    ScratchLayout layout = method_->scratch;
    epilogue_scratch_ = layout.reserve(1, Epilogue::kScratchBytes);
    last_input_ = layout.reserve(1, sizeof(i64));
    thread_bytes_ = layout.bytes();
    if (constant_ != nullptr && method_->packing.pieces > 0) {
      packed_ = p.packed_constant(
          method_->packing.format, packed_bytes(),
          [&](const std::byte* weight, std::byte* target) { pack(const_cast<std::byte*>(weight), target); });
    }
  }

  [[nodiscard]] std::size_t workspace_size() const override {
    return threads_ * thread_bytes_ + (packed_ == nullptr ? packed_bytes() : 0);
  }

  void run(const Arguments& arguments) const override {
    std::byte* packed = packed_;
    if (packed == nullptr && method_->packing.pieces > 0) {
      packed = arguments.workspace + threads_ * thread_bytes_;
      pack(arguments.operands[ConvProblem::kWeight], packed);
    }
    const auto last_input_of = [&](int worker) -> i64& {
      return *reinterpret_cast<i64*>(arguments.workspace + worker * thread_bytes_ + last_input_);
    };
    for (int worker = 0; worker < threads_; ++worker) last_input_of(worker) = -1;

    const i64 ranges = blocking_.ranges();
    parallel_for(blocking_.tasks(), threads_, [&](i64 index, int worker) {
      const i64 input = index / ranges;
      const i64 last = std::exchange(last_input_of(worker), input);
      const i64 group = input % blocking_.groups;
      const i64 channel = index % ranges * blocking_.range;
      const ConvTask task{
          .box = blocking_.pixels.at(input / blocking_.groups),
          .group = group,
          .channel = channel,
          .channels = lesser(blocking_.range, blocking_.channels - channel),
          .last_box = last < 0 ? std::nullopt : std::optional(blocking_.pixels.at(last / blocking_.groups)),
          .same_input = last == input,
          .x = {arguments.operands[ConvProblem::kX], dtype_},
          .y = {arguments.operands[ConvProblem::kY], sum_type(dtype_)},
          .weight = {arguments.operands[ConvProblem::kWeight], dtype_},
          .bias = {method_->adds_bias ? arguments.operands[ConvProblem::kFirstOther] : nullptr, sum_type(dtype_)},
          .packed = {packed, sum_type(dtype_)},
          .scratch = arguments.workspace + worker * thread_bytes_};
      Block sums{};
      std::ranges::copy(task.box.origin, sums.origin.begin());
      std::ranges::copy(task.box.size, sums.size.begin());
      sums.origin[ConvProblem::kChannel] = group * blocking_.channels + channel;
      sums.size[ConvProblem::kChannel] = task.channels;
      method_->compute(task, sums);
      if (!finishes_) return;
      epilogue_.run(sums, arguments.operands[ConvProblem::kY], arguments.operands.subspan(ConvProblem::kFirstOther),
                    task.scratch + epilogue_scratch_);
    });
  }

 private:
  [[nodiscard]] std::size_t packed_bytes() const { return method_->packing.elements * size_of(sum_type(dtype_)); }

  void pack(std::byte* weight, std::byte* target) const {
    parallel_for(method_->packing.pieces, method_->packing.elements > kWorthThreads ? threads_ : 1,
                 [&](i64 piece, int) { method_->pack(piece, {weight, dtype_}, {target, sum_type(dtype_)}); });
  }

  Blocking blocking_;
  std::unique_ptr<ConvMethod> method_;
  Epilogue epilogue_;
  std::shared_ptr<ConstantStore> constant_;  ///< Owns packed_.
  DType dtype_;
  bool finishes_;  ///< Whether the method leaves anything to the epilogue.
  int threads_;
  std::byte* packed_ = nullptr;
  i64 epilogue_scratch_ = 0;
  i64 last_input_ = 0;
  i64 thread_bytes_ = 0;
};

/// With channels last, the taps of windows that do not overlap along the width are just more channels, which are staged
/// in longer runs.
std::optional<ConvProblem> fold_width(const ConvProblem& p) {
  using enum ConvProblem::Dimension;
  const ConvAxis& axis = p.axes[2];
  const i64 channels = p.in_channels();
  if (p.transposed || p.groups() > 1 || axis.taps == 1 || axis.taps > axis.stride || axis.dilation > 1 ||
      axis.before != 0 || axis.span(axis.out) > axis.in || p.x.strides[kChannel] != 1 ||
      p.x.strides[kWidth] != channels || p.weight.strides[ConvProblem::kIn] != 1 ||
      p.weight.strides[kWidth + 1] != channels)
    return std::nullopt;
  ConvProblem folded = p;
  folded.axes[2] = {.in = axis.out, .out = axis.out};
  folded.x.shape[kWidth] = axis.out;
  folded.x.strides[kWidth] = axis.out > 1 ? channels * axis.stride : 0;
  folded.x.shape[kChannel] = folded.weight.shape[ConvProblem::kIn] = channels * axis.taps;
  folded.weight.shape[kWidth + 1] = 1;
  folded.weight.strides[kWidth + 1] = 0;
  return folded;
}

}  // namespace

PixelGrid pixel_grid(const ConvProblem& problem, i64 pixels, i64 widest, const Pixels& unit) {
  PixelGrid grid{};
  for (int d = 3; d >= 0; --d) {
    grid.shape[d] = problem.y.shape[d];
    // The axes still to come take at least a unit each.
    i64 most = pixels;
    for (int outer = 0; outer < d; ++outer) most /= lesser(unit[outer], problem.y.shape[outer]);
    if (d == ConvProblem::kWidth && problem.axes[1].taps > 1) most = lesser(most, widest);
    grid.box[d] = lesser(even_piece(grid.shape[d], most, unit[d]), grid.shape[d]);
    pixels /= grid.box[d];
  }
  return grid;
}

bool y_takes_sums(const ConvProblem& p) {
  // An operand that differs from pixel to pixel may be y itself, as it was before.
  const auto spares_y = [](const PostStep& step) {
    return !step.keeps() && (!is_binary(step.kind) || pixel_strides(step.other) == Pixels{});
  };
  return p.y.dtype == sum_type(p.dtype()) && p.y.strides[ConvProblem::kChannel] == 1 &&
         p.y.bytes() <= std::numeric_limits<int>::max() && p.y.elements() > p.y.shape[ConvProblem::kChannel] &&
         std::ranges::all_of(p.post, spares_y);
}

std::unique_ptr<Step> make_step(const ConvProblem& problem, const ConvAlgorithm& algorithm, const Blocking& blocking,
                                int threads) {
  return std::make_unique<ConvStep>(problem, algorithm, blocking, threads);
}

Refusal check(const ConvProblem&) { return std::nullopt; }

ConvChoice choose_method(const ConvProblem& problem, int threads) {
  ConvChoice best{.algorithm = &kDirect, .blocking = {}};
  for (const ConvAlgorithm* algorithm : kConvAlgorithms) {
    if (const Blocking blocking = algorithm->plan(problem, threads); blocking.cycles < best.blocking.cycles)
      best = {.algorithm = algorithm, .blocking = blocking};
  }
  return best;
}

std::unique_ptr<Step> prepare(const ConvProblem& problem, int threads) {
  if (problem.x.elements() == 0) return prepare_empty_sum(problem, threads);
  if (const auto folded = fold_width(problem)) return prepare(*folded, threads);
  const auto [best, blocking] = choose_method(problem, threads);
  if (threads > 1 && blocking.cycles < 2 * kWaking) {
    const ConvChoice alone = choose_method(problem, 1);
    if (alone.blocking.cycles < blocking.cycles + kWaking)
      return make_step(problem, *alone.algorithm, alone.blocking, 1);
  }
  return make_step(problem, *best, blocking, threads);
}

}  // namespace fusium::cpu

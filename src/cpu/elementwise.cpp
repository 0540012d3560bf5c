// A post-op chain that has no producer: the epilogue, run on boxes of a tensor.
#include "cpu/elementwise.hpp"

#include <algorithm>
#include <numeric>

#include "core/parallel.hpp"
#include "cpu/epilogue.hpp"
#include "cpu/grid.hpp"
#include "cpu/planners.hpp"

namespace fusium::cpu {
namespace {

/// Enough to hide the cost of starting a task, and few enough to stay in L2 while they are transposed.
constexpr i64 kTaskElements = 1 << 14;

class ElementwiseStep final : public Step {
 public:
  /// Without an `x`, the chain starts from zero.
  ElementwiseStep(const TensorDesc* x, const TensorDesc& y, const PostChain& post, int first_other, int threads)
      : epilogue_(y, post),
        from_zero_(x == nullptr),
        x_type_(from_zero_ ? sum_type(y.dtype) : x->dtype),
        first_other_(first_other),
        threads_(y.elements() > kTaskElements ? threads : 1) {
    std::ranges::copy(y.shape, grid_.shape.begin());
    if (!from_zero_) std::ranges::copy(x->strides, x_strides_.begin());

    // Where x runs along another dimension than y, a box takes whole cache lines of both.
    i64 room = kTaskElements;
    const auto take = [&](int d, i64 most) {
      grid_.box[d] = even_piece(grid_.shape[d], most);
      room /= grid_.box[d];
    };
    const auto x_inner = static_cast<int>(std::ranges::find(x_strides_, 1) - x_strides_.begin());
    if (x_inner < 5 && x_inner != epilogue_.order()[0]) take(x_inner, 64);
    for (const int d : epilogue_.order()) {
      if (grid_.box[d] == 0) take(d, room);
    }
  }

  [[nodiscard]] std::size_t workspace_size() const override { return threads_ * Epilogue::kScratchBytes; }

  void run(const Arguments& arguments) const override {
    static_assert(int{ElementwiseProblem::kY} == int{ConvProblem::kY});
    alignas(double) std::array<std::byte, sizeof(double)> zero{};
    const Elements x{from_zero_ ? zero.data() : arguments.operands[ElementwiseProblem::kX], x_type_};
    parallel_for(grid_.count(), threads_, [&](i64 index, int worker) {
      const auto [origin, size] = grid_.at(index);
      const i64 offset = std::inner_product(origin.begin(), origin.end(), x_strides_.begin(), i64{0});
      epilogue_.run({.origin = origin, .size = size, .values = x + offset, .strides = x_strides_},
                    arguments.operands[ElementwiseProblem::kY], arguments.operands.subspan(first_other_),
                    arguments.workspace + worker * Epilogue::kScratchBytes);
    });
  }

 private:
  Epilogue epilogue_;
  bool from_zero_;
  DType x_type_;
  int first_other_;
  int threads_;
  Extents x_strides_{};
  Grid<5> grid_{};
};

}  // namespace

Refusal check(const ElementwiseProblem&) { return std::nullopt; }

std::unique_ptr<Step> prepare(const ElementwiseProblem& problem, int threads) {
  return std::make_unique<ElementwiseStep>(&problem.x, problem.y, problem.post, ElementwiseProblem::kFirstOther,
                                           threads);
}

std::unique_ptr<Step> prepare_empty_sum(const ConvProblem& problem, int threads) {
  return std::make_unique<ElementwiseStep>(nullptr, problem.y, problem.post, ConvProblem::kFirstOther, threads);
}

}  // namespace fusium::cpu

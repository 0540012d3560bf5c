// Problems that run better as other problems, on either engine.
#pragma once

#include <functional>

#include "cuda/program.hpp"

namespace fusium::cuda {

using ConvPlanner = std::function<Program(const ConvProblem&)>;

/// Whether a linear layer should trade its operands, and compute y^T = W x^T: the operand in the weight's place may
/// have to be packed, and that should be the small one.
bool should_trade_operands(const ConvProblem& problem);
Program plan_traded(const ConvProblem& problem, const ConvPlanner& plan);

/// A weight's gradient as the linear layer dy^T x, if it is one in 16 bits. `problem` is as in WeightGradientProblem.
std::optional<ConvProblem> gradient_as_product(const ConvProblem& problem);
Program plan_gradient_product(const ConvProblem& product, const ConvPlanner& plan);

/// The most parts that the sum over the channels can be cut into, a power of two. It is 1 unless the output is too
/// small to occupy the GPU.
int most_splits(const ConvProblem& problem, int multiprocessors);
/// The grouped convolution whose groups are the parts of the sum, in f32.
ConvProblem split_problem(const ConvProblem& problem, int splits);
/// That convolution, and then the elementwise kernel, which adds the parts and applies the post-ops.
Program plan_split(const ConvProblem& problem, int splits, const ConvPlanner& plan);

}  // namespace fusium::cuda

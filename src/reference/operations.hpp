#pragma once

#include <array>
#include <functional>

#include "core/engine.hpp"

namespace fusium::reference {

void run(const SdpaProblem& problem, const Arguments& arguments, int threads);
void run(const SdpaBackwardProblem& problem, const Arguments& arguments, int threads);
void run(const ConvProblem& problem, const Arguments& arguments, int threads);
void run(const WeightGradientProblem& problem, const Arguments& arguments, int threads);
void run(const ElementwiseProblem& problem, const Arguments& arguments, int threads);
void run(const StoreProblem& problem, const Arguments& arguments, int threads);
void run(const CalibrateProblem& problem, const Arguments& arguments, int threads);
void run(const MergeProblem& problem, const Arguments& arguments, int threads);

using Index = std::array<i64, 6>;
i64 offset_of(const TensorDesc& desc, const Index& index);

/// Sets each element of the five-dimensional y to post(value_at(its index)).
void for_each_output(const TensorDesc& y, std::byte* data, const PostChain& post, std::span<std::byte* const> others,
                     int threads, const std::function<double(const Index&)>& value_at);

}  // namespace fusium::reference

#include "cuda/conv_rewrites.hpp"

#include <algorithm>

#include "core/tensor.hpp"
#include "cuda/conv_planning.hpp"
#include "cuda/elementwise_planning.hpp"

namespace fusium::cuda {

using enum ConvProblem::Dimension;

bool should_trade_operands(const ConvProblem& p) {
  const i64 rows = p.y.shape[kWidth];
  if (!p.pointwise() || p.groups() > 1 || rows * p.out_channels() != p.y.elements()) return false;
  const bool split = planes_of(math_of(p)) > 1;
  if (!split && runs_aligned(p.weight, ConvProblem::kIn, 16)) return false;
  // A constant is packed already, but split f32 is twice the bytes, which matters where memory sets the pace.
  return p.constant ? split && rows <= 32 && rows < p.out_channels() : 2 * rows < p.out_channels();
}

Program plan_traded(const ConvProblem& p, const ConvPlanner& plan) {
  constexpr std::array kTransposed{0, 1, 2, 4, 3};
  ConvProblem traded{.x = permuted(p.weight, std::array{-1, -1, -1, 1, 5}),
                     .y = permuted(p.y, kTransposed),
                     .weight = permuted(p.x, std::array{-1, 3, -1, -1, -1, 4}),
                     .tf32 = p.tf32,
                     .post = p.post};
  traded.axes[2] = {.in = p.out_channels(), .out = p.out_channels()};
  for (PostStep& step : traded.post) step.other = permuted(step.other, kTransposed);

  Program program = plan(traded);
  program.rebind([](const Arguments&, Operands& operands) {
    std::swap(operands[ConvProblem::kX], operands[ConvProblem::kWeight]);
  });
  return program;
}

std::optional<ConvProblem> gradient_as_product(const ConvProblem& p) {
  const auto is_matrix = [](const TensorDesc& t) {
    return t.shape[kWidth] * t.shape[kChannel] == t.elements() && runs_aligned(t, kChannel, 16) &&
           has_ordinary_strides(t);
  };
  if (!p.pointwise() || p.groups() > 1 || size_of(p.dtype()) != 2 || !is_matrix(p.x) || !is_matrix(p.y))
    return std::nullopt;
  ConvProblem product{.x = permuted(p.y, std::array{0, 1, 2, 4, 3}),
                      .y = permuted(p.weight, std::array{-1, -1, -1, 1, 5}),
                      .weight = permuted(p.x, std::array{-1, 4, -1, -1, -1, 3})};
  product.axes[2] = {.in = p.out_channels(), .out = p.out_channels()};
  return product;
}

Program plan_gradient_product(const ConvProblem& product, const ConvPlanner& plan) {
  Program program = plan(product);
  program.rebind([](const Arguments& arguments, Operands& operands) {
    operands[ConvProblem::kX] = arguments.operands[ConvProblem::kY];
    operands[ConvProblem::kY] = arguments.operands[ConvProblem::kWeight];
    operands[ConvProblem::kWeight] = arguments.operands[ConvProblem::kX];
  });
  return program;
}

int most_splits(const ConvProblem& p, int multiprocessors) {
  constexpr i64 kOutputsInTile = 128 * 256;
  constexpr i64 kFewestBytes = 512;  // Of a part's sum.
  const i64 channel_bytes = p.in_channels() * static_cast<i64>(size_of(p.dtype()));
  if (p.groups() > 1 || p.transposed || p.dtype() == DType::f64) return 1;
  int splits = 1;
  const auto may_have = [&](int parts) {
    return channel_bytes % (parts * 128) == 0 && channel_bytes / parts * p.taps() >= kFewestBytes &&
           p.y.elements() * parts <= 2 * kOutputsInTile * multiprocessors &&
           std::ssize(p.post) + parts - 1 <= kMaxSteps;
  };
  while (splits < 16 && may_have(2 * splits)) splits *= 2;
  return splits;
}

ConvProblem split_problem(const ConvProblem& p, int splits) {
  ConvProblem parts = p;
  parts.post.clear();
  parts.weight.shape[ConvProblem::kGroup] = splits;
  parts.weight.shape[ConvProblem::kIn] /= splits;
  parts.weight.strides[ConvProblem::kGroup] = parts.in_channels() * p.weight.strides[ConvProblem::kIn];

  // The parts lie as y does, so that the second kernel reads and writes the same way.
  Dims shape = p.y.shape;
  shape[kChannel] *= splits;
  TensorDesc model = p.y;
  model.shape[kChannel] = shape[kChannel];
  model.strides[kChannel] =
      p.out_channels() == 1 ? p.y.elements() * std::ranges::max(p.y.strides) : p.y.strides[kChannel];
  parts.y = broadcast_to({DType::f32, shape, dense_strides_like(shape, model)}, shape);
  return parts;
}

Program plan_split(const ConvProblem& p, int splits, const ConvPlanner& plan) {
  const ConvProblem parts = split_problem(p, splits);
  Program program = plan(parts);
  const std::size_t offset = program.reserve(parts.y.bytes());
  program.rebind(
      [=](const Arguments& arguments, Operands& operands) { operands[ConvProblem::kY] = arguments.workspace + offset; },
      program.packing && p.constant ? program.packing->launches : 0);

  const i64 part_bytes = p.out_channels() * parts.y.strides[kChannel] * static_cast<i64>(sizeof(float));
  const TensorDesc part =
      broadcast_to({DType::f32, p.y.shape, parts.y.strides, alignment_after(16, part_bytes)}, p.y.shape);
  ElementwiseProblem sum{
      .x = part, .y = p.y, .post = PostChain(splits - 1, {.kind = PostKind::add, .a = 1, .other = part})};
  sum.post.insert(sum.post.end(), p.post.begin(), p.post.end());
  std::array order{0, 1, 2, 3, 4};
  std::ranges::sort(order, std::greater<>(), [&](int d) { return p.y.shape[d] == 1 ? ~u64{0} : p.y.strides[d]; });
  for (TensorDesc* desc : {&sum.x, &sum.y}) *desc = permuted(*desc, order);
  for (PostStep& step : sum.post) step.other = permuted(step.other, order);

  Program finish = plan_elementwise(sum);
  finish.rebind([=, steps = p.post.size()](const Arguments& arguments, Operands& operands) {
    std::ranges::copy(arguments.operands.subspan(ConvProblem::kFirstOther, steps),
                      operands.begin() + ElementwiseProblem::kFirstOther + splits - 1);
    for (int i = 0; i < splits; ++i) {
      operands[i == 0 ? ElementwiseProblem::kX : ElementwiseProblem::kFirstOther + i - 1] =
          arguments.workspace + offset + i * part_bytes;
    }
  });
  program.launches.push_back(std::move(finish.launches.front()));
  return program;
}

}  // namespace fusium::cuda

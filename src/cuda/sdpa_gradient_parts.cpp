#include "cuda/sdpa_gradient_parts.hpp"

#include <fmt/format.h>

namespace fusium::cuda {

GradientParts::GradientParts(int operand, const HeadStrides& strides, std::array<int, 4> shape, int parts,
                             Program& program)
    : operand_(operand), strides_(strides), shape_(shape), parts_(parts) {
  const std::array steps{strides.batch, strides.head, strides.row, strides.column};
  for (int i = 0; i < 4; ++i) shape_[i] = steps[i] != 0 ? shape[i] : lesser(shape[i], 1);
  if (parts > 1) offset_ = program.reserve(sizeof(float) * parts * count());
}

GradientOutput GradientParts::whole(const Arguments& arguments) const {
  if (parts_ == 0) return {};
  return {.data = arguments.operands[operand_], .strides = strides_, .columns = shape_[3], .part_stride = 0};
}

GradientOutput GradientParts::output(const Arguments& arguments) const {
  if (count() == 0) return whole(arguments);
  const i64 row = shape_[3];
  const i64 head = row * shape_[2];
  return {.data = arguments.workspace + offset_,
          .strides = {strides_.batch != 0 ? head * shape_[1] : 0, strides_.head != 0 ? head : 0,
                      strides_.row != 0 ? row : 0, strides_.column != 0 ? 1 : 0},
          .columns = shape_[3],
          .part_stride = count()};
}

SdpaJoinParams::Gradient GradientParts::to_join(const Arguments& arguments) const {
  return {.parts = reinterpret_cast<const float*>(arguments.workspace + offset_),
          .count = count(),
          .heads = shape_[1],
          .rows = shape_[2],
          .columns = shape_[3],
          .output = whole(arguments)};
}

void GradientParts::join(const GradientParts& first, const GradientParts& second, DType dtype, bool vectors,
                         Program& program) {
  const int columns = vectors ? 4 : 1;
  const int first_blocks = ceil_div(first.count(), columns * SdpaJoinParams::kThreads);
  const int blocks = first_blocks + ceil_div(second.count(), columns * SdpaJoinParams::kThreads);
  if (blocks == 0) return;
  program.add({.name = "sdpa_join", .type = fmt::format("SdpaJoin<{}, {}>", to_string(dtype), columns)},
              {.blocks = blocks, .threads = SdpaJoinParams::kThreads}, [=](const Arguments& arguments) {
                return SdpaJoinParams{.gradients = {first.to_join(arguments), second.to_join(arguments)},
                                      .first_blocks = first_blocks,
                                      .parts = greater(first.parts_, second.parts_)};
              });
}

}  // namespace fusium::cuda

#include "graph/outer_loop.hpp"

#include <algorithm>

#include "core/tensor.hpp"

namespace fusium::detail {

OuterLoop::OuterLoop(std::span<TensorDesc> operands, int dimensions) {
  // Runs of neighbours that merge, each known by its innermost dimension.
  Dims innermost;
  Dims sizes;
  for (int d = 0; d < dimensions; ++d) {
    const i64 size = operands[0].shape[d];
    if (size == 1) continue;
    const auto continues = [&](const TensorDesc& t) {
      return t.strides[static_cast<int>(innermost[-1])] == t.strides[d] * size;
    };
    if (!sizes.empty() && std::ranges::all_of(operands, continues)) {
      innermost[-1] = d;
      sizes[-1] *= size;
    } else {
      innermost.push_back(d);
      sizes.push_back(size);
    }
  }

  const auto largest = static_cast<int>(std::ranges::max_element(sizes) - sizes.begin());
  for (int run = 0; run < sizes.size(); ++run) {
    if (run == largest) continue;
    Level& level = levels_.emplace_back(Level{.size = sizes[run], .byte_strides = {}});
    for (TensorDesc& t : operands) {
      level.byte_strides.push_back(t.strides[static_cast<int>(innermost[run])] * static_cast<i64>(size_of(t.dtype)));
      t.alignment = alignment_after(t.alignment, level.byte_strides.back());
    }
  }

  for (TensorDesc& t : operands) {
    Dims shape{sizes.empty() ? 1 : sizes[largest]};
    Dims strides{sizes.empty() ? 0 : t.strides[static_cast<int>(innermost[largest])]};
    for (int d = dimensions; d < t.rank(); ++d) {
      shape.push_back(t.shape[d]);
      strides.push_back(t.strides[d]);
    }
    t.shape = shape;
    t.strides = strides;
  }
}

i64 OuterLoop::count() const {
  i64 count = 1;
  for (const Level& level : levels_) count *= level.size;
  return count;
}

i64 OuterLoop::byte_offset(int operand, i64 index) const {
  i64 offset = 0;
  for (const Level& level : levels_) {
    offset += index % level.size * level.byte_strides[operand];
    index /= level.size;
  }
  return offset;
}

}  // namespace fusium::detail

#include "graph/outer_loop.hpp"

#include <algorithm>
#include <numeric>

#include "core/tensor.hpp"

namespace fusium::detail {

OuterLoop::OuterLoop(std::span<TensorDesc> operands, int dimensions, int kept) {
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

  std::vector<int> runs(sizes.size());
  std::iota(runs.begin(), runs.end(), 0);
  while (std::ssize(runs) > kept) {
    const auto smallest = std::ranges::min_element(runs, {}, [&](int run) { return sizes[run]; });
    Level& level = levels_.emplace_back(Level{.size = sizes[*smallest], .byte_strides = {}});
    for (TensorDesc& t : operands) {
      level.byte_strides.push_back(byte_offset_of(t.strides[static_cast<int>(innermost[*smallest])], t.dtype));
      t.alignment = alignment_after(t.alignment, level.byte_strides.back());
    }
    runs.erase(smallest);
  }

  const int spare = kept - static_cast<int>(runs.size());
  std::vector<int> order(spare, -1);
  for (const int run : runs) order.push_back(static_cast<int>(innermost[run]));
  for (int d = dimensions; d < operands[0].rank(); ++d) order.push_back(d);
  for (TensorDesc& t : operands) {
    t = permuted(t, order);
    for (int d = spare; d < kept; ++d) t.shape[d] = sizes[runs[d - spare]];
  }
}

i64 OuterLoop::count() const {
  i64 count = 1;
  for (const Level& level : levels_) count *= level.size;
  return count;
}

i64 OuterLoop::byte_offset(std::size_t operand, i64 index) const {
  i64 offset = 0;
  for (const Level& level : levels_) {
    offset += index % level.size * level.byte_strides[operand];
    index /= level.size;
  }
  return offset;
}

void OuterLoop::emit(const std::string& node, const Problem& problem, std::span<const Value* const> values,
                     std::vector<Call>& calls) const {
  for (i64 index = 0; index < count(); ++index) {
    std::vector<OperandRef> operands(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (values[i] != nullptr) operands[i] = values[i]->locate(byte_offset(i, index));
    }
    calls.push_back({.node = node, .problem = problem, .operands = std::move(operands)});
  }
}

}  // namespace fusium::detail

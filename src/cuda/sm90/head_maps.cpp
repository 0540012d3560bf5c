#include "cuda/sm90/head_maps.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace fusium::cuda::sm90 {

Refusal check_layout(std::string_view name, const HeadLayout& layout, int rows, i64 heads_per_step, DType dtype) {
  const HeadStrides& s = layout.strides;
  if (!layout.rows_aligned(TensorMapShape::kAlignment, dtype)) {
    return fmt::format("the rows of {} are not contiguous and aligned to 16 bytes, as TMA needs", name);
  }
  if (s.row == 0 && rows > 1) return fmt::format("{} repeats one row, which TMA cannot", name);
  if (std::max({s.batch, s.head * heads_per_step, s.row}) * 2 >= TensorMapShape::kMaxStrideBytes) {
    return fmt::format("{} has a stride of 2^40 bytes or more, which is past TMA's limit", name);
  }
  return std::nullopt;
}

HeadMapShape rows_map(DType dtype, const HeadStrides& s, Range columns, HeadCounts counts, int box_rows) {
  return {.shape = {dtype,
                    {{columns.end - columns.begin, 1, 64},
                     {counts.rows, s.row, box_rows},
                     {counts.heads, s.head, 1},
                     {counts.batch, s.batch, 1}}},
          .head = s.head != 0,
          .batch = s.batch != 0,
          .offset = i64{2} * columns.begin};
}

}  // namespace fusium::cuda::sm90

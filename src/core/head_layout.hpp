// Where the tensors of attention and its caches lie, all but their addresses.
#pragma once

#include <fusium/tensor.hpp>
#include <optional>
#include <span>

#include "core/portable/kv_cache.hpp"

namespace fusium {

constexpr Kind kind_of(DType dtype) { return static_cast<Kind>(dtype); }
static_assert(kind_of(DType::boolean) == Kind::boolean && kind_of(DType::s64) == Kind::s64);

/// A (batch, head, row, column) tensor. A dimension of size 1 has stride 0, but a single column has stride 1.
struct HeadLayout {
  HeadStrides strides{};
  std::size_t alignment = TensorDesc::default_alignment;

  /// Whether every row is contiguous and starts on a multiple of `bytes`.
  [[nodiscard]] bool rows_aligned(i64 bytes, DType dtype) const {
    const i64 steps = (strides.batch | strides.head | strides.row) % (8 * bytes) * bits_of(dtype);
    return strides.column == 1 && static_cast<i64>(alignment) >= bytes && steps % (8 * bytes) == 0;
  }
};

/// One with a type of its own. Every dimension along which it is broadcast has stride 0.
struct SideLayout : HeadLayout {
  DType dtype = DType::f32;
};

/// K or V. In a paged cache the batch strides step from page to page.
struct KvLayout : HeadLayout {
  DType dtype = DType::f32;            ///< Q's, unless it is quantized. 4-bit rows are contiguous and start on a byte.
  std::optional<SideLayout> scales{};  ///< Their columns are groups.
  std::optional<SideLayout> zero_points{};
  int group = 1;  ///< The columns that share a scale and a zero point.
};

struct PageLayout {
  SideLayout table;
  int size_log2 = 0;
  int pool = 1;
};

inline SideTensor bind_to(const std::optional<SideLayout>& layout, const void* data) {
  return layout ? SideTensor{.data = data, .strides = layout->strides, .kind = kind_of(layout->dtype)} : SideTensor{};
}

inline IndexTensor bind_indices(const std::optional<SideLayout>& layout, const void* data) {
  if (!layout) return {};
  return {.data = data,
          .batch_stride = layout->strides.batch,
          .column_stride = layout->strides.column,
          .wide = layout->dtype == DType::s64};
}

inline PageTable bind_to(const std::optional<PageLayout>& layout, const void* data) {
  if (!layout) return {};
  return {.pages = bind_indices(layout->table, data), .size_log2 = layout->size_log2, .pool = layout->pool};
}

/// `data` begins with the values, the scales and the zero points.
inline KvTensor bind_to(const KvLayout& layout, int columns, std::span<std::byte* const> data) {
  return {.values = {.data = data[0], .strides = layout.strides, .kind = kind_of(layout.dtype)},
          .scales = bind_to(layout.scales, data[1]),
          .zero_points = bind_to(layout.zero_points, data[2]),
          .columns = columns,
          .group = layout.group};
}

}  // namespace fusium

#include "core/tensor.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/fail.hpp"

namespace fusium {
namespace {

using Order = std::array<int, Dims::max_rank>;

Order natural_order() {
  Order order{};
  std::iota(order.begin(), order.end(), 0);
  return order;
}

/// `order` lists the dimensions from outermost to innermost. Sizes that are invalid wrap, and are refused later.
Dims dense_strides(const Dims& shape, const Order& order) {
  Dims strides = shape;
  u64 stride = 1;
  for (int i = shape.size() - 1; i >= 0; --i) {
    strides[order[i]] = static_cast<i64>(stride);
    stride *= greater(shape[order[i]], 1);
  }
  return strides;
}

/// Dimensions from largest stride to smallest. Those whose stride says nothing keep their place.
Order memory_order(const TensorDesc& desc) {
  const auto tells = [&](int d) { return desc.shape[d] > 1 && desc.strides[d] > 0; };
  Order order = natural_order();
  for (int i = 0; i < desc.rank(); ++i) {
    for (int j = i + 1; j < desc.rank(); ++j) {
      if (tells(i) && tells(j) && desc.strides[order[j]] > desc.strides[order[i]]) std::swap(order[i], order[j]);
    }
  }
  return order;
}

}  // namespace

std::string_view to_string(DType dtype) {
  constexpr std::array<std::string_view, 11> names{"f16", "bf16", "f32", "f64", "boolean", "u8",
                                                   "s8",  "u4",   "s4",  "s32", "s64"};
  return names.at(static_cast<std::size_t>(dtype));
}

Dims::Dims(std::span<const i64> values) {
  for (const i64 value : values) push_back(value);
}

void Dims::push_back(i64 value) {
  if (size_ == max_rank) fail(ErrorCode::unsupported, "a tensor has more than {} dimensions", max_rank);
  values_[size_++] = value;
}

std::string to_string(const Dims& dims) { return fmt::format("({})", fmt::join(dims, ", ")); }

TensorDesc::TensorDesc(DType dtype, const Dims& shape, Layout layout) : dtype(dtype), shape(shape) {
  Order order = natural_order();
  if (layout == Layout::bshd) {
    if (rank() < 3) invalid("layout bshd needs at least 3 dimensions, but the shape is {}", to_string(shape));
    std::swap(order[rank() - 3], order[rank() - 2]);
  }
  if (layout == Layout::channels_last && rank() > 2)
    std::rotate(order.begin() + 1, order.begin() + 2, order.begin() + rank());
  strides = dense_strides(shape, order);
}

i64 TensorDesc::elements() const { return std::accumulate(shape.begin(), shape.end(), i64{1}, std::multiplies<>()); }

std::size_t TensorDesc::bytes() const {
  i64 last = 0;
  for (int d = 0; d < rank(); ++d) {
    if (shape[d] == 0) return 0;
    last += (shape[d] - 1) * strides[d];
  }
  return bits_of(dtype) == 4 ? last / 2 + 1 : (last + 1) * size_of(dtype);
}

void validate_desc(std::string_view name, const TensorDesc& desc) {
  if (desc.strides.size() != desc.rank()) {
    invalid("'{}' has shape {} and strides {}; expected one stride per dimension", name, to_string(desc.shape),
            to_string(desc.strides));
  }
  if (!std::has_single_bit(desc.alignment))
    invalid("'{}' has alignment {}; expected a power of two", name, desc.alignment);
  double elements = 1;
  double extent = 1;
  for (int d = 0; d < desc.rank(); ++d) {
    if (desc.shape[d] < 0) invalid("'{}' has shape {}; expected no negative size", name, to_string(desc.shape));
    elements *= static_cast<double>(greater(desc.shape[d], 1));
    extent += static_cast<double>(greater(desc.shape[d] - 1, 0)) * static_cast<double>(desc.strides[d]);
  }
  if (std::max(elements, extent) * static_cast<double>(size_of(desc.dtype)) >= 0x1p62) {
    invalid("'{}' with shape {} is too large: it spans 2^62 bytes or more", name, to_string(desc.shape));
  }
  for (int d = 0; d < desc.rank(); ++d) {
    if (desc.strides[d] < 0 && desc.shape[d] > 1) {
      invalid("'{}' has strides {}; expected no negative stride", name, to_string(desc.strides));
    }
  }
}

i64 byte_offset_of(i64 elements, DType dtype) {
  if (bits_of(dtype) != 4) return elements * static_cast<i64>(size_of(dtype));
  if (elements % 2 != 0) {
    fail(ErrorCode::unsupported, "a view or batch entry of a {} tensor starts at element {}, in the middle of a byte",
         to_string(dtype), elements);
  }
  return elements / 2;
}

bool overlaps_itself(const TensorDesc& desc) {
  if (desc.elements() == 0) return false;
  const Order order = memory_order(desc);
  i64 extent = 1;
  for (int i = desc.rank() - 1; i >= 0; --i) {
    const int d = order[i];
    if (desc.shape[d] == 1) continue;
    if (desc.strides[d] < extent) return true;
    extent += (desc.shape[d] - 1) * desc.strides[d];
  }
  return false;
}

Dims dense_strides_like(const Dims& shape, const TensorDesc& model) {
  const Order inner = memory_order(model);
  const int extra = shape.size() - model.rank();
  Order order = natural_order();
  for (int i = 0; i < model.rank(); ++i) order[extra + i] = extra + inner[i];
  return dense_strides(shape, order);
}

std::optional<Dims> broadcast_shapes(const Dims& a, const Dims& b) {
  Dims shape = a.size() >= b.size() ? a : b;
  for (int d = -1; d >= -std::min(a.size(), b.size()); --d) {
    if (a[d] != b[d] && a[d] != 1 && b[d] != 1) return std::nullopt;
    shape[d] = a[d] == 1 ? b[d] : a[d];
  }
  return shape;
}

TensorDesc permuted(const TensorDesc& desc, std::span<const int> order) {
  TensorDesc result(desc.dtype, Dims(), Dims(), desc.alignment);
  for (const int d : order) {
    result.shape.push_back(d < 0 ? 1 : desc.shape[d]);
    result.strides.push_back(d < 0 ? 0 : desc.strides[d]);
  }
  return result;
}

TensorDesc broadcast_to(const TensorDesc& desc, const Dims& shape) {
  TensorDesc result(desc.dtype, shape, shape, desc.alignment);
  for (int d = -1; d >= -shape.size(); --d) {
    result.strides[d] = d >= -desc.rank() && desc.shape[d] != 1 ? desc.strides[d] : 0;
  }
  return result;
}

}  // namespace fusium

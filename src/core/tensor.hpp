// Rules about tensor descriptions that several operations share.
#pragma once

#include <fusium/tensor.hpp>
#include <optional>
#include <string_view>

#include "core/portable/prelude.hpp"

namespace fusium {

/// Throws unless sizes, strides and alignment are usable and the tensor's extent fits in 62 bits.
void validate_desc(std::string_view name, const TensorDesc& desc);

/// Whether two indices might reach the same element. Rare interleavings that do not are counted too.
bool overlaps_itself(const TensorDesc& desc);

/// Dense strides for `shape`, ordered in memory as the trailing dimensions of `model` are.
Dims dense_strides_like(const Dims& shape, const TensorDesc& model);

/// The shape that both broadcast to by NumPy's rule, if there is one.
std::optional<Dims> broadcast_shapes(const Dims& a, const Dims& b);

/// `desc` seen as `shape`, to which it must broadcast. Dimensions that it lacks or has once get stride 0.
TensorDesc broadcast_to(const TensorDesc& desc, const Dims& shape);

/// The dimensions of `desc` that `order` lists. A negative entry makes a new one, of size 1.
TensorDesc permuted(const TensorDesc& desc, std::span<const int> order);

/// Dimensions [begin, end) of `dims`.
inline Dims subrange(const Dims& dims, int begin, int end) {
  return std::span(dims.begin() + begin, dims.begin() + end);
}

/// The bytes in this many elements. Throws for an odd number of 4-bit ones.
i64 byte_offset_of(i64 elements, DType dtype);

/// What is still known of an address's alignment after it moves by `bytes`.
inline std::size_t alignment_after(std::size_t alignment, i64 bytes) {
  const auto both = alignment | static_cast<std::size_t>(bytes);
  return both & -both;
}

}  // namespace fusium

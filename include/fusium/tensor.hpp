#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <fusium/export.hpp>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace fusium {

/// Operations compute in the first four. The others are for attention's masks, lengths and quantized caches.
enum class DType : std::uint8_t {
  f16,
  bf16,
  f32,
  f64,
  boolean,  ///< A byte; anything but 0 is true.
  u8,
  s8,
  u4,  ///< Shapes and strides count elements, of which the even one is a byte's low nibble.
  s4,
  s32,
  s64,
};

constexpr bool is_floating(DType dtype) { return dtype <= DType::f64; }
constexpr int bits_of(DType dtype) {
  constexpr std::array bits{16, 16, 32, 64, 8, 8, 8, 4, 4, 32, 64};
  return bits.at(static_cast<std::size_t>(dtype));
}
/// The bytes that one element touches.
constexpr std::size_t size_of(DType dtype) { return (bits_of(dtype) + 7) / 8; }
FUSIUM_API std::string_view to_string(DType dtype);

/// Converts `count` consecutive elements in host memory, rounding to nearest. Integers saturate.
FUSIUM_API void convert(const void* source, DType source_type, void* target, DType target_type, std::size_t count);

/// A shape or a list of strides, held without allocating.
class FUSIUM_API Dims {
 public:
  static constexpr int max_rank = 8;

  Dims() = default;
  Dims(std::span<const std::int64_t> values);
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }

  /// A negative index counts from the end.
  std::int64_t& operator[](int index) { return values_[index < 0 ? index + size_ : index]; }
  std::int64_t operator[](int index) const { return values_[index < 0 ? index + size_ : index]; }

  void push_back(std::int64_t value);

  friend bool operator==(const Dims& a, const Dims& b) { return std::ranges::equal(a, b); }

 private:
  std::array<std::int64_t, max_rank> values_{};
  int size_ = 0;
};

FUSIUM_API std::string to_string(const Dims& dims);

/// Common orders in memory. A layout only chooses strides: the shape is always given in the operation's own order.
enum class Layout : std::uint8_t {
  contiguous,
  bhsd = contiguous,            ///< Attention's (B, H, L, D) as it stands.
  channels_first = contiguous,  ///< A convolution's (N, C, ...) as it stands.
  bshd,                         ///< Attention's (B, H, L, D), with the heads of one token side by side.
  channels_last,                ///< A convolution's (N, C, ...) or its weight, with dimension 1 innermost.
};

struct FUSIUM_API TensorDesc {
  static constexpr std::size_t default_alignment = 16;

  TensorDesc() = default;
  TensorDesc(DType dtype, const Dims& shape, Layout layout = Layout::contiguous);
  TensorDesc(DType dtype, const Dims& shape, const Dims& strides, std::size_t alignment = default_alignment)
      : dtype(dtype), shape(shape), strides(strides), alignment(alignment) {}

  [[nodiscard]] int rank() const { return shape.size(); }
  [[nodiscard]] std::int64_t elements() const;
  /// The bytes from the first element to the end of the last: the least that a buffer must hold.
  [[nodiscard]] std::size_t bytes() const;

  friend bool operator==(const TensorDesc&, const TensorDesc&) = default;

  DType dtype = DType::f32;
  Dims shape;
  Dims strides;                               ///< In elements. Zero repeats an element; negative ones are refused.
  std::size_t alignment = default_alignment;  ///< What the buffer's address is a multiple of, in bytes.
};

namespace detail {
struct Value;
}

/// Names a tensor of a Graph. It holds no data: that is bound in Plan::execute.
class FUSIUM_API Tensor {
 public:
  Tensor() = default;

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] const TensorDesc& desc() const;

 private:
  friend class Graph;
  friend class Plan;
  explicit Tensor(std::shared_ptr<detail::Value> value) : value_(std::move(value)) {}
  [[nodiscard]] detail::Value& value() const;

  std::shared_ptr<detail::Value> value_;
};

}  // namespace fusium

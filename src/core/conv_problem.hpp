#pragma once

#include <array>
#include <functional>
#include <memory>

#include "core/constant_store.hpp"
#include "core/portable/conv_axis.hpp"
#include "core/post_ops.hpp"

namespace fusium {

/// A convolution with its post-ops, validated, and with an output that is not empty. A linear layer is the convolution
/// that has one tap, so engines need no problem of its own for it. Where every axis is pointwise, batch and spatial
/// dimensions are merged into the last of them as far as strides allow.
///
/// The weight's strides along its taps may be negative.
///
/// Padding counts as zeros, so whether an infinite weight makes NaN of it is not defined.
struct ConvProblem {
  enum Operand : u8 { kX, kY, kWeight, kFirstOther };
  /// The dimensions of x, y and the post-ops' operands. Any of size 1 has stride 0.
  enum Dimension : u8 { kBatch, kDepth, kHeight, kWidth, kChannel };
  /// The weight's, whether it is transposed or not. Its taps are at kDepth + 1 to kWidth + 1.
  enum WeightDimension : u8 { kGroup, kOut, kIn = 5 };

  /// The limit on each size, padded or not, on the taps times the channels, and on the pixels in x and in y.
  static constexpr int kMaxSize = 1 << 30;

  TensorDesc x;
  TensorDesc y;
  TensorDesc weight;               ///< (groups, out_channels(), depth, height, width, in_channels()), of x's type.
  std::array<ConvAxis, 3> axes{};  ///< Depth, height and width.
  bool transposed = false;
  bool tf32 = false;
  PostChain post{};

  /// Set if the weight never changes. It then starts `constant_offset` bytes into the store's data.
  std::shared_ptr<ConstantStore> constant{};
  i64 constant_offset = 0;

  [[nodiscard]] DType dtype() const { return x.dtype; }
  [[nodiscard]] int batch() const { return static_cast<int>(y.shape[kBatch]); }
  [[nodiscard]] int groups() const { return static_cast<int>(weight.shape[kGroup]); }
  /// Both count one group's. There may be no input channels.
  [[nodiscard]] int in_channels() const { return static_cast<int>(weight.shape[kIn]); }
  [[nodiscard]] int out_channels() const { return static_cast<int>(weight.shape[kOut]); }
  [[nodiscard]] int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  [[nodiscard]] bool pointwise() const { return axes[0].pointwise() && axes[1].pointwise() && axes[2].pointwise(); }

  /// The constant weight in the form that `format` names; the name need not describe the weight itself. The first to
  /// ask calls pack(weight, target). The memory lives as long as `constant` does.
  [[nodiscard]] std::byte* packed_constant(std::string_view format, std::size_t bytes,
                                           const std::function<void(const std::byte*, std::byte*)>& pack) const;
};

/// The gradient of the weight of `conv`, whose x and y (the result's gradient) are read, and whose weight is written,
/// in a type of its own. None of them is empty. It has no post-ops and is not transposed: there, x and y trade places.
///
/// The sum always runs in the same order. A NaN or an infinity may spoil any tap of its own channel.
struct WeightGradientProblem {
  ConvProblem conv;
  bool bias = false;  ///< If so, `conv` is depthwise and pointwise, and x is absent and counts as ones.
};

/// y = post(x), or a copy if there are no post-ops. All tensors have y's five dimensions, none of them empty, merged
/// and sorted so that y's strides fall. Any of size 1 has stride 0.
struct ElementwiseProblem {
  enum Operand : u8 { kX, kY, kFirstOther };

  TensorDesc x;
  TensorDesc y;
  PostChain post{};
};

}  // namespace fusium

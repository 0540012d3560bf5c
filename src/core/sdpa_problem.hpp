#pragma once

#include <fusium/options.hpp>
#include <fusium/tensor.hpp>

#include "core/portable/attention.hpp"

namespace fusium {

/// Where one of attention's tensors lies. A dimension of size 1 has stride 0, but a single column has stride 1.
struct HeadLayout {
  HeadStrides strides{};
  std::size_t alignment = TensorDesc::default_alignment;

  /// Whether every row is contiguous and starts on a multiple of `bytes`.
  [[nodiscard]] bool rows_aligned(i64 bytes, DType dtype) const {
    const auto steps = (strides.batch | strides.head | strides.row) * static_cast<i64>(size_of(dtype));
    return strides.column == 1 && static_cast<i64>(alignment) >= bytes && steps % bytes == 0;
  }
};

/// Attention with one batch dimension, validated. Batch, heads and q_len are at least 1.
struct SdpaProblem {
  enum Operand : u8 { kQ, kK, kV, kO, kLse };

  static constexpr int kMaxHeadSize = 576;
  /// The limit on batch, heads and each length: a row plus the diagonal plus a tile then fits in an int.
  static constexpr int kMaxSize = 1 << 29;

  DType dtype = DType::f32;
  DType out_dtype = DType::f32;
  int batch = 1;
  int heads = 1;
  int kv_heads = 1;
  int q_len = 1;
  int kv_len = 1;
  int head_dim = 1;
  int v_dim = 1;
  HeadLayout q, k, v, o, lse;
  bool has_lse = false;
  Causal causal = Causal::none;
  double scale = 1;

  /// The query heads that share a KV head.
  [[nodiscard]] int group() const { return heads / kv_heads; }
  [[nodiscard]] Visibility visibility() const;
  [[nodiscard]] ScoreScale score_scale() const;
};

}  // namespace fusium

#pragma once

#include <fusium/options.hpp>
#include <fusium/tensor.hpp>
#include <optional>
#include <span>

#include "core/head_layout.hpp"
#include "core/portable/attention.hpp"

namespace fusium {

/// Attention with one batch dimension, validated. Batch, heads and q_len are at least 1.
struct SdpaProblem {
  /// K's and V's scales and zero points are the two operands after them.
  enum Operand : u8 {
    kQ,
    kO,
    kLse,
    kLseRest,
    kK,
    kKScales,
    kKZeroPoints,
    kV,
    kVScales,
    kVZeroPoints,
    kMask,
    kScale,
    kSlopes,
    kSinks,
    kQExtents,
    kKvExtents,
    kPageTable,
    kSeed,
    kOperands
  };
  using Operands = std::span<std::byte* const>;

  static constexpr int kMaxHeadSize = 576;
  /// The limit on batch, heads and each length: a row plus the diagonal plus a tile then fits in an int.
  static constexpr int kMaxSize = 1 << 29;

  DType dtype = DType::f32;
  DType out_dtype = DType::f32;
  int batch = 1;
  int heads = 1;
  int kv_heads = 1;
  int q_len = 1;   ///< Of all sequences together, if they are packed; the batch strides are then 0.
  int kv_len = 1;  ///< The same, or what the page table has room for.
  int head_dim = 1;
  int v_dim = 1;
  HeadLayout q{}, o{}, lse{};
  KvLayout k{}, v{};
  bool v_in_k = false;  ///< V is the first columns of K, in the same memory.
  bool has_lse = false;
  /// f32: what the exact LSE exceeds the stored one by, and 0 where that is not finite. Only beside the LSE.
  std::optional<SideLayout> lse_rest{};

  // The band. Causal attention has window_right = 0.
  bool bottom_right = false;
  int window_left = Sequences::kUnbounded;
  int window_right = Sequences::kUnbounded;
  std::optional<SideLayout> q_extents{}, kv_extents{};
  bool q_packed = false;  ///< Whether the extents are offsets, rather than lengths.
  bool kv_packed = false;
  std::optional<PageLayout> pages{};

  double scale = 1;  ///< Unless there is a device_scale.
  std::optional<SideLayout> device_scale{};
  bool invert_device_scale = false;
  double softcap = 0;
  std::optional<SideLayout> slopes{}, mask{}, sinks{};
  Dropout dropout{};  ///< All but the device's seed.
  std::optional<SideLayout> device_seed{};

  /// The query heads that share a KV head.
  [[nodiscard]] int group() const { return heads / kv_heads; }
  /// Whether the band hides any key from any row, whatever the lengths.
  [[nodiscard]] bool banded() const { return lesser(window_left, window_right) < Sequences::kUnbounded; }
  /// That of a sequence that fills the tensors.
  [[nodiscard]] Visibility visibility() const;
  /// Only without a device_scale.
  [[nodiscard]] ScoreScale score_scale() const;

  // The options, with one run's addresses.
  [[nodiscard]] Sequences sequences(Operands operands) const;
  [[nodiscard]] ScoreRules score_rules(Operands operands) const;
  [[nodiscard]] PageTable page_table(Operands operands) const { return bind_to(pages, operands[kPageTable]); }
  [[nodiscard]] KvTensor keys(Operands operands) const { return bind_to(k, head_dim, operands.subspan(kK)); }
  [[nodiscard]] KvTensor values(Operands operands) const { return bind_to(v, v_dim, operands.subspan(kV)); }
};

/// The gradients of attention that is neither quantized nor paged. It reads `forward`'s operands, with O and the LSE.
///
/// With P the weights, dP = dO V^T under dropout's mask and gain, and D = dO . O - dLSE for each row, a score's
/// gradient is P * (dP - D). A sink's is the sum over its rows of -D times its own weight.
struct SdpaBackwardProblem {
  enum Operand : u8 { kDO = SdpaProblem::kOperands, kDLse, kDQ, kDK, kDV, kDMask, kDSinks, kOperands };

  SdpaProblem forward;                ///< Its kv_heads are those of dK and dV.
  HeadLayout d_o{};                   ///< In Q's type.
  std::optional<SideLayout> d_lse{};  ///< f32.

  // Those that are wanted. Every element is written, with zeros outside the sequences.
  std::optional<HeadLayout> dq{}, dk{}, dv{};  ///< In Q's type. None is broadcast.
  std::optional<SideLayout> d_mask{};          ///< Summed along the dimensions in which its stride is 0.
  std::optional<SideLayout> d_sinks{};         ///< By batch and head; not broadcast.
  bool deterministic = false;
};

}  // namespace fusium

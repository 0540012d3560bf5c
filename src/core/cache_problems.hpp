// What surrounds attention: writing its caches, and joining its partial results. All are validated, and none is empty.
#pragma once

#include <optional>
#include <vector>

#include "core/head_layout.hpp"

namespace fusium {

/// The (batch, head, token, column) tensor of numbers that goes into a cache.
struct NewTokens : HeadLayout {
  DType dtype = DType::f32;
  int batch = 1;
  int heads = 1;
  int tokens = 1;
  int columns = 1;  ///< At most SdpaProblem::kMaxHeadSize.

  [[nodiscard]] i64 rows() const { return i64{batch} * heads * tokens; }
};

/// Writes tokens into a cache, converted or quantized. Each row of 4-bit elements that it writes starts on a byte.
struct StoreProblem {
  enum Operand : u8 { kNew, kPositions, kPageTable, kCache, kScales, kZeroPoints, kOperands };

  NewTokens source{};
  KvLayout cache{};
  int capacity = 1;                       ///< The tokens that a sequence has room for.
  std::optional<SideLayout> positions{};  ///< By batch and, as columns, token. Without them, token t goes to row t.
  bool consecutive = true;                ///< Only the first token's position is given.
  std::optional<PageLayout> pages{};
  bool fits_scales = false;  ///< Whether they are written for each token, rather than read.
  bool fits_zero_points = false;
};

/// Writes the scales and zero points that all tokens and batch entries share.
struct CalibrateProblem {
  enum Operand : u8 { kSource, kScales, kZeroPoints, kOperands };

  NewTokens source{};  ///< It may have no batch entries or no tokens.
  KvLayout cache{};    ///< Its group is one column or all of them.
  bool by_head = false;
};

/// Joins the outputs of attention over separate keys by their LSEs. All tensors are (batch, head, row, column).
struct MergeProblem {
  /// Part i's output and LSE are the operands kFirstPart + 2 i and the one after it.
  enum Operand : u8 { kO, kLse, kFirstPart };
  static constexpr int kMaxParts = 16;

  struct Part {
    HeadLayout o;
    HeadLayout lse;
  };

  DType dtype = DType::f32;
  DType out_dtype = DType::f32;
  i64 batch = 1;
  i64 heads = 1;
  i64 rows = 1;
  i64 columns = 1;  ///< May be 0.
  std::vector<Part> parts{};
  Part result{};
  bool has_lse = false;
};

}  // namespace fusium

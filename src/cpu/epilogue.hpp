// Applies a post-op chain to a block of values and writes it to the output, whatever the layouts are.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "cpu/post_kernels.hpp"

namespace fusium::cpu {

using Extents = std::array<i64, 5>;

/// The values for a box of the output.
struct Block {
  Extents origin;
  Extents size;
  Elements values;
  Extents strides;
};

class Epilogue {
 public:
  /// A strip and an operand's copy of it take half of L1 in f32.
  static constexpr int kStripElements = 2048;
  static constexpr std::size_t kScratchBytes = sizeof(double) * 2 * kStripElements;

  Epilogue(const TensorDesc& y, PostChain post);

  void run(const Block& block, std::byte* y, std::span<std::byte* const> others, std::byte* scratch) const;

  /// The output's dimensions, from the smallest stride up.
  [[nodiscard]] const std::array<int, 5>& order() const { return order_; }

 private:
  struct Loop {
    int dimension;
    i64 size;
  };
  struct Walk;
  struct Strip;

  [[nodiscard]] std::array<Loop, 5> loops_for(const Block& block) const;
  void finish(const Walk& walk, const Extents& position, const Strip& strip) const;

  TensorDesc y_;
  PostChain post_;
  PostKernels kernels_;
  std::array<int, 5> order_{};
};

}  // namespace fusium::cpu

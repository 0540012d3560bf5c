// Random choices for the property tests.
#pragma once

#include <initializer_list>
#include <random>

#include "support/trial.hpp"

namespace fusium::test {

class Dice {
 public:
  explicit Dice(u64 seed) : generator_(seed) {}

  /// Both ends are included.
  i64 between(i64 low, i64 high) { return low + static_cast<i64>(generator_() % (high - low + 1)); }
  bool percent(int chance) { return between(0, 99) < chance; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[generator_() % choices.size()];
  }
  /// From 1 to `most`, and often small or within one of a multiple of 16.
  i64 length(i64 most);
  /// The same, but now and then 0.
  i64 length_or_none(i64 most) { return percent(2) ? 0 : length(most); }
  std::vector<int> permutation(int count);

 private:
  std::mt19937_64 generator_;
};

/// Dimensions from the outermost in memory to the innermost.
using Order = std::vector<int>;
Order row_major(int rank);

enum class Use : u8 {
  read,      ///< Its elements may share memory.
  distinct,  ///< They may not.
};

/// The making of one random trial. What a GPU kernel is compiled for is drawn from `kind`, in a way that does not
/// depend on `size`, so that trials which differ in only their size's seed share most of their kernels.
class Draw {
 public:
  Draw(u64 kind_seed, u64 size_seed, const Device& device);

  /// In a tidy trial, tensors are in their usual order and aligned, as the fastest kernels need them. In others each
  /// may have any order, gaps, stride 0 and a start anywhere.
  TensorDesc laid_out(DType dtype, const Dims& shape, Order usual, Use use);
  TensorDesc laid_out(DType dtype, const Dims& shape, Use use) {
    return laid_out(dtype, shape, row_major(shape.size()), use);
  }
  /// Adds an input of normal numbers.
  Tensor normal(const std::string& name, const TensorDesc& desc, double deviation = 1);
  /// Mostly `dtype`, but sometimes another type that an output or an operand may have beside it.
  DType beside(DType dtype);

  Dice kind;
  Dice size;
  bool tidy;
  Device device;
  Trial trial;
};

/// Each draws a trial of one family of operations.
void draw_linear(Draw& draw);
void draw_conv(Draw& draw);
void draw_depthwise(Draw& draw);
void draw_large_filter(Draw& draw);
void draw_linear_backward(Draw& draw);
void draw_conv_backward(Draw& draw);
void draw_long_gradient(Draw& draw);
void draw_elementwise(Draw& draw);
void draw_prefill(Draw& draw);
void draw_long_prefill(Draw& draw);
void draw_decode(Draw& draw);
void draw_sdpa_backward(Draw& draw);
void draw_mask_gradient(Draw& draw);
void draw_f32_backward(Draw& draw);
void draw_shared_bias(Draw& draw);
void draw_store(Draw& draw);
void draw_quantize(Draw& draw);
void draw_merge(Draw& draw);
/// Both passes over more than 65535 tiny sequences, or heads.
void draw_crowded_attention(Draw& draw, bool sequences);

/// The families take turns, and start again after this many.
constexpr u64 kTrialTurns = 33;
/// Trials whose seeds have the same quotient by `trials_of_a_kind` differ in only their sizes and data.
Trial draw_trial(u64 seed, u64 trials_of_a_kind, const Device& device);

}  // namespace fusium::test

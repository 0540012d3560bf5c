// Matrix products on Intel's AMX. Its registers are squares of 32-bit words: sums in f32, or pairs of bf16 that are two
// steps of a sum. So it takes the operands of the kernels for pairs, in whole squares.
#pragma once

#include "cpu/product_kernels.hpp"

namespace fusium::cpu {

/// The rows of a square, and the words in a row: a vector of AVX-512.
constexpr int kAmxSide = 16;

/// Asks Linux for the registers, and returns whether the process has them.
bool enable_amx();

/// Sets up this thread's registers, which another library may have changed, if they are `wanted`. The products below
/// need one.
class AmxScope {
 public:
  explicit AmxScope(bool wanted);
  ~AmxScope();
  AmxScope(const AmxScope&) = delete;
  AmxScope& operator=(const AmxScope&) = delete;

 private:
  bool wanted_;
};

/// sums = left times right or, with `add`, sums += that. Pitches are in words. It reads and writes whole squares, so
/// steps past the last must be zero in one operand and finite in the other.
struct AmxProduct {
  const void* left;
  i64 left_pitch;
  const float* right;
  i64 right_pitch;
  float* sums;
  i64 sum_pitch;
  int rows;
  int steps;
  int columns;
  bool add;
};
void amx_multiply(const AmxProduct& product);

/// ProductKernels::multiply, for steps that come in runs of kAmxSide neighbouring words. It may read kAmxSide pixels
/// from any row on or, if x ends, up to the last.
void amx_multiply_rows(const Product& product, int vectors, bool add, const std::byte* next);

}  // namespace fusium::cpu

// Attention as a user would write it: sums in f32, and each step's result rounded to the type. Its error sets the
// tests' tolerance. It shares nothing with the reference, and so checks that too.
#pragma once

#include "support/sdpa_inputs.hpp"

namespace fusium::test {

/// In row-major order. `lse` and `lse_rest` are empty unless the case asks for them; the formula has no rest.
struct SdpaOutputs {
  std::vector<double> o;
  std::vector<double> lse;
  std::vector<double> lse_rest{};
};

SdpaOutputs plain_formula(const SdpaCase& c, const SdpaInputs& inputs);

/// In row-major order, by the letters of BackwardCase::wanted.
using SdpaGradientValues = std::map<char, std::vector<double>>;

/// What differentiating each of the formula's steps gives. All that there are, wanted or not.
SdpaGradientValues plain_gradients(const SdpaCase& c, const SdpaInputs& inputs);

}  // namespace fusium::test

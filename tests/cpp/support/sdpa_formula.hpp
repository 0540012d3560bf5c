// Attention as a user would write it: sums in f32, and each step's result rounded to the type. Its error sets the
// tests' tolerance. It shares nothing with the reference, and so checks that too.
#pragma once

#include "support/sdpa_inputs.hpp"

namespace fusium::test {

/// In row-major order. `lse` is empty unless the case asks for it.
struct SdpaOutputs {
  std::vector<double> o;
  std::vector<double> lse;
};

SdpaOutputs plain_formula(const SdpaCase& c, const SdpaInputs& inputs);

}  // namespace fusium::test

// The data of an attention case.
#pragma once

#include "support/host_tensor.hpp"
#include "support/sdpa_cases.hpp"

namespace fusium::test {

/// By the names of SdpaCase::inputs().
using SdpaInputs = std::map<std::string, HostTensor>;

SdpaInputs make_inputs(const SdpaCase& c);

/// The first and third index, in K and V, of a sequence's key.
std::pair<i64, i64> slot_of(const SdpaCase& c, const SdpaInputs& inputs, i64 sequence, i64 key);

}  // namespace fusium::test

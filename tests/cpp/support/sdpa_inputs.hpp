// The data of an attention case.
#pragma once

#include "support/run.hpp"
#include "support/sdpa_cases.hpp"

namespace fusium::test {

/// By the names of SdpaCase::inputs().
using SdpaInputs = std::map<std::string, HostTensor>;

SdpaInputs make_inputs(const SdpaCase& c);
HostBindings bindings_of(const SdpaCase::Added& added, SdpaInputs& inputs);

/// The first and third index, in K and V, of a sequence's key.
std::pair<i64, i64> slot_of(const SdpaCase& c, const SdpaInputs& inputs, i64 sequence, i64 key);

}  // namespace fusium::test

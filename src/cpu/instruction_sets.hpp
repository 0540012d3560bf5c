// Which of the kernels' compiled copies runs.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace fusium::cpu {

struct InstructionSet {
  std::string_view name;
  std::size_t index;  ///< In the tables that HWY_EXPORT makes.
  bool amx;           ///< Whether products of bf16 go to the matrix unit.
};

/// Those that this processor runs, the best first.
std::span<const InstructionSet> instruction_sets();

/// The best, unless a test has chosen another.
const InstructionSet& instruction_set();
/// One of instruction_sets(). Plans that were built before must not run again.
void choose_instruction_set(const InstructionSet& set);

template <class Function, std::size_t kCopies>
Function chosen_copy(const Function (&table)[kCopies]) {
  return table[kCopies == 1 ? 0 : instruction_set().index];
}

}  // namespace fusium::cpu

/// The chosen copy of a function that HWY_EXPORT has listed. Highway's own choice would keep the copy with bf16
/// instructions, which it names after Zen 4, from Intel's processors.
#define FUSIUM_DISPATCH(function) chosen_copy(HWY_DISPATCH_TABLE(function))

#include "cpu/instruction_sets.hpp"

#include <hwy/targets.h>

#include <vector>

#include "cpu/amx.hpp"

namespace fusium::cpu {
namespace {

std::size_t index_of(std::int64_t target) {
  hwy::ChosenTarget chosen;
  chosen.Update(target);
  return chosen.GetIndex();
}

const InstructionSet*& chosen_set() {
  static const InstructionSet* set = instruction_sets().data();
  return set;
}

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
    if ((HWY_TARGETS & HWY_AVX3_ZEN4) != 0 && (hwy::SupportedTargets() & HWY_AVX3_DL) != 0 && enable_amx()) {
      found.push_back({.name = "AMX", .index = index_of(HWY_AVX3_ZEN4), .amx = true});
      found.push_back({.name = "AVX3_BF16", .index = index_of(HWY_AVX3_ZEN4), .amx = false});
    }
    for (const std::int64_t target : hwy::SupportedAndGeneratedTargets())
      found.push_back({.name = hwy::TargetName(target), .index = index_of(target), .amx = false});
    return found;
  }();
  return sets;
}

const InstructionSet& instruction_set() { return *chosen_set(); }

void choose_instruction_set(const InstructionSet& set) { chosen_set() = &set; }

}  // namespace fusium::cpu

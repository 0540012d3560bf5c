#include "cpu/panels.hpp"

#include <fmt/format.h>

#include <cstring>

namespace fusium::cpu {

using enum ConvProblem::WeightDimension;

PanelPacker::PanelPacker(const ConvProblem& problem, const Patch& patch, bool pairs)
    : weight_(problem.weight),
      taps_(patch.taps(problem.weight)),
      phases_{patch.axis(1).phases(), patch.axis(2).phases(), patch.axis(3).phases()},
      pairs_(pairs),
      inputs_(problem.in_channels() / (pairs ? 2 : 1)) {}

void PanelPacker::pack(Elements weight, const Panel& panel, const Phase& phase, i64 first_input, i64 inputs,
                       Elements target) const {
  if (panel.outputs < panel.width)
    std::memset(target.data, 0, inputs * phase.count * panel.width * size_of(target.dtype));
  const auto taps = std::span(taps_.list).subspan(phase.begin, phase.count);
  const i64 input_stride = weight_.strides[kIn] * (pairs_ ? 2 : 1);
  // In a channels-first weight, the rows of a panel lie in their order already.
  bool in_order = inputs == 1 || input_stride == phase.count;
  for (int i = 1; i < phase.count && in_order; ++i) in_order = taps[i].weight == taps[0].weight + i;

  const i64 per_group = weight_.shape[kOut];
  const i64 output_stride = weight_.strides[per_group == 1 ? kGroup : kOut];
  const bool evenly_spaced = weight_.strides[kGroup] == per_group * output_stride;
  for (i64 lane = 0; lane < panel.outputs;) {
    const i64 group = (panel.first_output + lane) / per_group;
    const i64 output = (panel.first_output + lane) % per_group;
    const i64 lanes = evenly_spaced ? panel.outputs : lesser(per_group - output, panel.outputs - lane);
    const Elements start =
        weight + (group * weight_.strides[kGroup] + output * output_stride + first_input * input_stride);
    const auto copy_rows = [&](int tap, i64 rows, i64 from_stride, i64 to_stride) {
      const Matrix from{start + taps[tap].weight, from_stride, output_stride};
      const Matrix to{target + (tap * panel.width + lane), to_stride * panel.width, 1};
      if (pairs_) return copy_pairs(from, weight_.strides[kIn], to, static_cast<int>(rows), static_cast<int>(lanes));
      copy(from, to, static_cast<int>(rows), static_cast<int>(lanes));
    };
    if (in_order) {
      copy_rows(0, inputs * phase.count, 1, 1);
    } else {
      for (int tap = 0; tap < phase.count; ++tap) copy_rows(tap, inputs, input_stride, phase.count);
    }
    lane += lanes;
  }
}

void PanelPacker::pack(Elements weight, const Panel& panel, Elements target) const {
  for (const Phase& phase : taps_.phases)
    pack(weight, panel, phase, 0, inputs_, target + phase.begin * inputs_ * panel.width);
}

std::string PanelPacker::format(std::string_view name, i64 width, i64 lanes) const {
  return fmt::format("{} {}/{} in {}x{}x{} phases{}", name, width, lanes, phases_[0], phases_[1], phases_[2],
                     pairs_ ? ", paired" : "");
}

}  // namespace fusium::cpu

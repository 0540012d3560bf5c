#include "cpu/panels.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

namespace fusium::cpu {

using enum ConvProblem::WeightDimension;

namespace {
constexpr int kMostMixedTaps = 128;
constexpr std::size_t kMostRowBytes = 256;
}  // namespace

bool taps_adjoin(const ConvProblem& p) {
  i64 taps = 1;
  for (int axis = 2; axis >= 0; taps *= p.axes[axis--].taps) {
    if (p.axes[axis].taps > 1 && p.weight.strides[2 + axis] != taps) return false;
  }
  return true;
}

bool mixes_phases(const ConvProblem& p) {
  const auto has_phases = [](const ConvAxis& axis) { return axis.taps > 1 && axis.dilation % axis.stride != 0; };
  return p.transposed && p.groups() == 1 && p.taps() >= 4 && p.taps() <= kMostMixedTaps && taps_adjoin(p) &&
         std::ranges::any_of(p.axes, has_phases);
}

PanelPacker::PanelPacker(const ConvProblem& problem, const Patch& patch, bool pairs, int unit)
    : weight_(problem.weight),
      taps_(patch.taps(problem.weight)),
      phases_{patch.axis(1).phases(), patch.axis(2).phases(), patch.axis(3).phases()},
      mixes_phases_(mixes_phases(problem)),
      pairs_(pairs),
      unit_(unit),
      inputs_(problem.in_channels() / (pairs ? 2 : 1)) {}

void PanelPacker::pack(Elements weight, const Panel& panel, const Phase& phase, i64 first_input, i64 inputs,
                       Elements target) const {
  const i64 row_bytes = panel.width * static_cast<i64>(size_of(target.dtype));
  const i64 end = inputs * phase.count * row_bytes;
  inputs = lesser(inputs, inputs_ - first_input);
  const i64 filled = panel.outputs < panel.width ? 0 : inputs / unit_ * unit_ * phase.count * row_bytes;
  std::memset(target.data + filled, 0, end - filled);
  const auto taps = std::span(taps_.list).subspan(phase.begin, phase.count);
  const i64 input_stride = weight_.strides[kIn] * (pairs_ ? 2 : 1);
  const auto taps_follow = [&](i64 step) {
    return std::ranges::adjacent_find(taps, [&](const Tap& a, const Tap& b) { return b.weight != a.weight + step; }) ==
           taps.end();
  };
  // In a channels-first weight, the rows of a panel lie in their order already, or at least a filter's taps adjoin.
  const bool forwards = taps_follow(1);
  const bool in_order = forwards && unit_ == 1 && (inputs == 1 || input_stride == phase.count);
  const bool by_filter = phase.count >= 8 && (forwards || taps_follow(-1));

  const i64 per_group = weight_.shape[kOut];
  const i64 output_stride = weight_.strides[per_group == 1 ? kGroup : kOut];
  const bool evenly_spaced = weight_.strides[kGroup] == per_group * output_stride;
  for (i64 lane = 0; lane < panel.outputs;) {
    const i64 group = (panel.first_output + lane) / per_group;
    const i64 output = (panel.first_output + lane) % per_group;
    const i64 lanes = evenly_spaced ? panel.outputs : lesser(per_group - output, panel.outputs - lane);
    const Elements start =
        weight + (group * weight_.strides[kGroup] + output * output_stride + first_input * input_stride);
    const auto copy_rows = [&](i64 input, int tap, i64 rows, i64 from_stride, i64 to_stride) {
      const i64 row = (input / unit_ * phase.count + tap) * unit_ + input % unit_;
      const Matrix from{start + (input * input_stride + taps[tap].weight), from_stride, output_stride};
      const Matrix to{target + (row * panel.width + lane), to_stride * panel.width, 1};
      if (pairs_) return copy_pairs(from, weight_.strides[kIn], to, static_cast<int>(rows), static_cast<int>(lanes));
      copy(from, to, static_cast<int>(rows), static_cast<int>(lanes));
    };
    if (in_order) {
      copy_rows(0, 0, inputs * phase.count, 1, 1);
    } else if (by_filter) {
      for (i64 input = 0; input < inputs; ++input)
        copy_rows(input, forwards ? 0 : phase.count - 1, phase.count, 1, forwards ? unit_ : -unit_);
    } else {
      const i64 run = unit_ == 1 || phase.count == 1 ? inputs : unit_;  // Of inputs whose rows are evenly spaced.
      for (i64 input = 0; input < inputs; input += run) {
        for (int tap = 0; tap < phase.count; ++tap)
          copy_rows(input, tap, lesser(run, inputs - input), input_stride, unit_ == 1 ? phase.count : 1);
      }
    }
    lane += lanes;
  }
}

void PanelPacker::pack(Elements weight, const Panel& panel, i64 first_input, i64 inputs, Elements target) const {
  if (mixes_phases_) return pack_filters(weight, panel, first_input, inputs, target);
  for (const Phase& phase : taps_.phases) {
    pack(weight, panel, phase, first_input, inputs,
         target + (phase.begin * this->inputs() + first_input * phase.count) * panel.width);
  }
}

/// Transposes the filters of one input channel at a time, and deals their taps out to the phases.
void PanelPacker::pack_filters(Elements weight, const Panel& panel, i64 first_input, i64 inputs,
                               Elements target) const {
  alignas(64) std::array<std::byte, kMostMixedTaps * kMostRowBytes> room;
  const auto taps = static_cast<int>(taps_.list.size());
  const auto outputs = static_cast<int>(panel.outputs);
  const std::size_t row_bytes = panel.width * size_of(target.dtype);
  const Matrix rows{{room.data(), target.dtype}, panel.width, 1};
  for (i64 input = first_input; input < first_input + inputs; ++input) {
    if (input == first_input || input == inputs_) std::memset(room.data(), 0, taps * row_bytes);
    if (input < inputs_) {
      const i64 offset = panel.first_output * weight_.strides[kOut] + input * weight_.strides[kIn] * (pairs_ ? 2 : 1);
      const Matrix filters{weight + offset, 1, weight_.strides[kOut]};
      pairs_ ? copy_pairs(filters, weight_.strides[kIn], rows, taps, outputs) : copy(filters, rows, taps, outputs);
    }
    for (const Phase& phase : taps_.phases) {
      for (int tap = 0; tap < phase.count; ++tap) {
        const i64 row = phase.begin * this->inputs() + (input / unit_ * phase.count + tap) * unit_ + input % unit_;
        std::memcpy(target.data + row * row_bytes, room.data() + taps_.list[phase.begin + tap].weight * row_bytes,
                    row_bytes);
      }
    }
  }
}

std::string PanelPacker::format(std::string_view name, i64 width, i64 lanes) const {
  return fmt::format("{} {}/{} in {}x{}x{} phases, by {}{}", name, width, lanes, phases_[0], phases_[1], phases_[2],
                     unit_, pairs_ ? " pairs" : "");
}

}  // namespace fusium::cpu

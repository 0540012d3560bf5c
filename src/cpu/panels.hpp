// Weights as the kernels read them. A panel is some output channels side by side; its rows go by phase, then by input
// channel, then by tap, so that any range of input channels is one piece of memory and the form suits any blocking.
// Where a kernel takes a unit of several input channels together, each tap has a row for each of them.
#pragma once

#include <string>

#include "cpu/patch.hpp"

namespace fusium::cpu {

/// Output channels count through all groups. Lanes past `outputs` are zero.
struct Panel {
  i64 first_output;
  i64 outputs;
  i64 width;
};

/// Cuts each group's output channels into panels for the matrix kernel. The last is only as wide as it has to be.
struct PanelGrid {
  i64 groups;
  i64 outputs;  ///< In a group.
  i64 lanes;
  i64 width;

  [[nodiscard]] Panel at(i64 group, i64 output) const {
    const i64 count = lesser(outputs - output, width);
    return {.first_output = group * outputs + output, .outputs = count, .width = round_up(count, lanes)};
  }
  [[nodiscard]] i64 count() const { return groups * ceil_div(outputs, width); }
  [[nodiscard]] Panel at(i64 index) const {
    return at(index / ceil_div(outputs, width), index % ceil_div(outputs, width) * width);
  }
  /// The widths of the panels before this one, added up.
  [[nodiscard]] i64 start(const Panel& panel) const {
    return panel.first_output / outputs * round_up(outputs, lanes) + panel.first_output % outputs;
  }
  [[nodiscard]] i64 total_width() const { return groups * round_up(outputs, lanes); }
};

/// Whether a filter's taps follow each other in the weight, as they do with channels first.
bool taps_adjoin(const ConvProblem& problem);

/// Whether a dense filter's taps adjoin and belong to several phases, so that packing one phase reads all the weight.
bool mixes_phases(const ConvProblem& problem);

class PanelPacker {
 public:
  /// With `pairs`, an input channel here is two of the problem's. Zeros complete the last unit.
  PanelPacker(const ConvProblem& problem, const Patch& patch, bool pairs = false, int unit = 1);

  /// Packs whole units of input channels, of one phase.
  void pack(Elements weight, const Panel& panel, const Phase& phase, i64 first_input, i64 inputs,
            Elements target) const;
  /// The same of every phase, into their places among the depth() rows from `target` on.
  void pack(Elements weight, const Panel& panel, i64 first_input, i64 inputs, Elements target) const;
  /// Packs all depth() rows.
  void pack(Elements weight, const Panel& panel, Elements target) const { pack(weight, panel, 0, inputs(), target); }

  [[nodiscard]] const Taps& taps() const { return taps_; }
  [[nodiscard]] i64 inputs() const { return round_up(inputs_, unit_); }
  [[nodiscard]] i64 depth() const { return inputs() * std::ssize(taps_.list); }
  /// Names a form that is made of such panels.
  [[nodiscard]] std::string format(std::string_view name, i64 width, i64 lanes) const;

 private:
  void pack_filters(Elements weight, const Panel& panel, i64 first_input, i64 inputs, Elements target) const;

  TensorDesc weight_;
  Taps taps_;
  std::array<int, 3> phases_;
  bool mixes_phases_;
  bool pairs_;
  i64 unit_;
  i64 inputs_;
};

}  // namespace fusium::cpu

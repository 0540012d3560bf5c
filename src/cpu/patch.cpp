#include "cpu/patch.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace fusium::cpu {
namespace {

/// Rounds up, negative values too.
i64 divide_up(i64 value, i64 divisor) {
  if (divisor == 1) return value;
  return value > 0 ? ceil_div(value, divisor) : value / divisor;
}

template <class Value>
Pixels per_axis(const Value& value) {
  return {value(0), value(1), value(2), value(3)};
}

}  // namespace

PatchAxis::PatchAxis(const ConvAxis& axis, bool transposed, i64 outputs) : axis(axis), transposed(transposed) {
  const int common = std::gcd(axis.stride, axis.dilation);
  period = axis.stride / common;
  const i64 reach = axis.taps - 1;
  segments = transposed ? 1 : lesser(period, axis.taps);
  length = transposed ? (outputs - 1 + reach * axis.dilation) / axis.stride + 1
                      : outputs + reach / period * (axis.dilation / common);
  if (const i64 own = ceil_div(outputs, output_step()); axis.taps * own < segments * length) {
    segments = axis.taps;
    length = own;
  }
}

i64 PatchAxis::first_input(i64 origin, i64 tap) const {
  if (transposed) return divide_up(origin + axis.before - tap * axis.dilation, axis.stride);
  return axis.source(static_cast<int>(origin), static_cast<int>(tap));
}

i64 PatchAxis::segment_start(i64 origin, i64 segment) const {
  return first_input(origin, transposed && segments == 1 ? axis.taps - 1 : segment);
}

Patch::Patch(const ConvProblem& p, const Pixels& box)
    : axes_{PatchAxis({.in = p.batch(), .out = p.batch()}, false, box[0]), PatchAxis(p.axes[0], p.transposed, box[1]),
            PatchAxis(p.axes[1], p.transposed, box[2]), PatchAxis(p.axes[2], p.transposed, box[3])},
      x_strides_(pixel_strides(p.x)),
      channel_stride_(p.x.strides[ConvProblem::kChannel]) {}

double Patch::volume() const {
  double product = 1;
  for (const PatchAxis& axis : axes_) product *= static_cast<double>(axis.segments * axis.length);
  return product;
}

Pixels Patch::strides() const {
  return dense_strides(per_axis([&](int i) { return axes_[i].length; }), 1);
}

bool Patch::has_gaps() const {
  return std::ranges::any_of(axes_, [](const PatchAxis& axis) { return axis.phases() < axis.output_step(); });
}

i64 Patch::pixel_of(const Pixels& origin, const std::array<int, 4>& tap) const {
  i64 segments = 0;
  i64 within = 0;
  i64 segment_pixels = 1;
  for (int i = 0; i < 4; ++i) {
    const PatchAxis& axis = axes_[i];
    const int segment = tap[i] % static_cast<int>(axis.segments);
    segments = segments * axis.segments + segment;
    within = within * axis.length +
             divide_up(axis.first_input(origin[i], tap[i]) - axis.segment_start(origin[i], segment), axis.input_step());
    segment_pixels *= axis.length;
  }
  return segments * segment_pixels + within;
}

Taps Patch::taps(const TensorDesc& weight) const {
  Taps taps;
  for_each_index(per_axis([&](int i) { return i64{axes_[i].phases()}; }), [&](const Pixels& first) {
    Phase phase{.first_tap = {}, .begin = static_cast<int>(taps.list.size()), .count = 0};
    std::ranges::copy(first, phase.first_tap.begin());
    const i64 start = pixel_of({}, phase.first_tap);
    for_each_index(per_axis([&](int i) { return ceil_div(axes_[i].axis.taps - first[i], axes_[i].tap_step()); }),
                   [&](const Pixels& index) {
                     std::array<int, 4> tap{};
                     i64 offset = 0;
                     for (int i = 1; i < 4; ++i) {
                       tap[i] = static_cast<int>(first[i] + index[i] * axes_[i].tap_step());
                       offset += tap[i] * weight.strides[i + 1];
                     }
                     taps.list.push_back({.weight = offset, .pixel = pixel_of({}, tap) - start});
                     ++phase.count;
                   });
    taps.phases.push_back(phase);
  });
  return taps;
}

void Patch::clear(const PixelBox& box, Elements target, i64 elements, const std::optional<PixelBox>& last) const {
  const auto pads = [](const PatchAxis& axis, i64 origin) {
    const auto [low, high] =
        std::minmax({axis.segment_start(origin, 0), axis.segment_start(origin, axis.segments - 1)});
    return low < 0 || high + (axis.length - 1) * axis.input_step() >= axis.axis.in;
  };
  for (int i = 0; i < 4; ++i) {
    // Along an axis where the last box had the same origin, it left the same zeros.
    if (!(last && last->origin[i] == box.origin[i]) && pads(axes_[i], box.origin[i])) {
      std::memset(target.data, 0, elements * size_of(target.dtype));
      return;
    }
  }
}

template <class Body>
void Patch::for_each_segment(const PixelBox& box, const Body& body) const {
  const Pixels within = strides();
  i64 next = 0;
  for_each_index(per_axis([&](int i) { return axes_[i].segments; }), [&](const Pixels& segment) {
    i64 corner = std::exchange(next, next + within[0] * axes_[0].length);
    PixelBox inputs{};
    for (int i = 0; i < 4; ++i) {
      const PatchAxis& axis = axes_[i];
      const i64 start = axis.segment_start(box.origin[i], segment[i]);
      const i64 skipped = greater(divide_up(-start, axis.input_step()), 0);
      inputs.size[i] = lesser(divide_up(axis.axis.in - start, axis.input_step()), axis.length) - skipped;
      if (inputs.size[i] <= 0) return;
      inputs.origin[i] = start + skipped * axis.input_step();
      corner += skipped * within[i];
    }
    body(inputs.origin, inputs.size, corner);
  });
}

Pixels Patch::most_inputs() const {
  return per_axis([&](int i) {
    const PatchAxis& axis = axes_[i];
    const i64 reach = (axis.axis.taps - 1) * i64{axis.axis.dilation};
    return lesser<i64>(axis.axis.in, axis.length * axis.input_step() + (axis.segments > 1 ? reach : 0));
  });
}

PixelBox Patch::inputs(const PixelBox& box) const {
  Pixels low = per_axis([&](int i) { return i64{axes_[i].axis.in}; });
  Pixels high{};
  for_each_segment(box, [&](const Pixels& first, const Pixels& counts, i64) {
    for (int i = 0; i < 4; ++i) {
      low[i] = lesser(low[i], first[i]);
      high[i] = greater(high[i], first[i] + (counts[i] - 1) * axes_[i].input_step() + 1);
    }
  });
  return {.origin = low, .size = per_axis([&](int i) { return greater(high[i] - low[i], 0); })};
}

void Patch::point(const PixelBox& box, const float* source, const Pixels& origin, const Pixels& source_strides,
                  const float* zeros, const float** target) const {
  const Pixels within = strides();
  const Pixels from = per_axis([&](int i) { return source_strides[i] * axes_[i].input_step(); });
  const float** done = target;  // Lines come in order, with the padding between them.
  for_each_segment(box, [&](const Pixels& first, const Pixels& counts, i64 corner) {
    const float* const start = source + (dot(first, source_strides) - dot(origin, source_strides));
    for_each_index({counts[0], counts[1], counts[2], 1}, [&](const Pixels& at) {
      const float* const line = start + dot(at, from);
      const float** const pointers = target + corner + dot(at, within);
      std::fill(std::exchange(done, pointers + counts[3]), pointers, zeros);
#pragma GCC unroll 4
      for (i64 i = 0; i < counts[3]; ++i) pointers[i] = line + i * from[3];
    });
  });
  std::fill(done, target + pixels(), zeros);
}

void Patch::stage(const PixelBox& box, Elements x, i64 channels, bool pairs, Elements target, Pitches pitches) const {
  const Pixels within = strides();
  const Pixels from = per_axis([&](int i) { return x_strides_[i] * axes_[i].input_step(); });
  const Pixels to = per_axis([&](int i) { return within[i] * pitches.pixel; });
  const i64 segment_pixels = within[0] * axes_[0].length;
  for_each_segment(box, [&](const Pixels& first, const Pixels& counts, i64 pixel) {
    const Elements source = x + dot(first, x_strides_);
    const i64 segment = pitches.segment == 0 ? 0 : pixel / segment_pixels;
    const Elements corner = target + ((pixel - segment * segment_pixels) * pitches.pixel + segment * pitches.segment);
    const auto height = static_cast<int>(counts[2]);
    const auto width = static_cast<int>(counts[3]);
    if (pitches.channel != 1 && (channel_stride_ != 1 || channels < 8)) {
      if (counts[0] * counts[1] * height == 1)
        return copy({source, channel_stride_, from[3]}, {corner, pitches.channel, to[3]}, static_cast<int>(channels),
                    width);
      for_each_index({channels, counts[0], counts[1], 1}, [&](const Pixels& at) {
        copy({source + dot(at, {channel_stride_, from[0], from[1], 0}), from[2], from[3]},
             {corner + dot(at, {pitches.channel, to[0], to[1], 0}), to[2], to[3]}, height, width);
      });
      return;
    }
    for_each_index({counts[0], counts[1], counts[2], 1}, [&](const Pixels& at) {
      const Matrix row{source + dot(at, from), from[3], channel_stride_ * (pairs ? 2 : 1)};
      const Matrix staged{corner + dot(at, to), to[3], pitches.channel};
      if (pitches.channel != 1) return copy(row.transposed(), staged.transposed(), static_cast<int>(channels), width);
      if (pairs) return copy_pairs(row, channel_stride_, staged, width, static_cast<int>(channels));
      copy(row, staged, width, static_cast<int>(channels));
    });
  });
}

Patch::Outputs Patch::outputs(const PixelBox& box, const Phase& phase) const {
  Outputs result{.first = {}, .count = box.size, .pixel = 0};
  if (!axes_[1].transposed) return result;
  for (int i = 1; i < 4; ++i) {
    const PatchAxis& axis = axes_[i];
    const i64 input = axis.first_input(box.origin[i], phase.first_tap[i]);
    result.first[i] = axis.axis.source(0, phase.first_tap[i]) + input * axis.axis.stride - box.origin[i];
    result.count[i] = divide_up(box.size[i] - result.first[i], axis.axis.stride);
  }
  result.pixel = pixel_of(box.origin, phase.first_tap);
  return result;
}

int Patch::list_rows(const Outputs& outputs, i64 pixel_pitch, const Pixels& sum_strides, Row* rows, i64 spacing) const {
  const Pixels within = strides();
  const Pixels steps = per_axis([&](int i) { return sum_strides[i] * axes_[i].output_step(); });
  const i64 first_sum = dot(outputs.first, sum_strides);
  Row* end = rows;
  for_each_index({outputs.count[0], outputs.count[1], outputs.count[2], 1}, [&](const Pixels& at) {
    i64 x = (outputs.pixel + dot(at, within)) * pixel_pitch;
    i64 sum = first_sum + dot(at, steps);
    for (i64 i = 0; i < outputs.count[3]; ++i, x += spacing * pixel_pitch, sum += spacing * steps[3]) {
      *end++ = {.x = static_cast<int>(x), .sum = static_cast<int>(sum)};
    }
  });
  return static_cast<int>(end - rows);
}

std::vector<int> tap_offsets(const Taps& taps, i64 channels, Pitches pitches, int unit) {
  std::vector<int> offsets;
  offsets.reserve(taps.list.size() * channels);
  for (const Phase& phase : taps.phases) {
    for (i64 first = 0; first < channels; first += unit) {
      for (const Tap& tap : std::span(taps.list).subspan(phase.begin, phase.count)) {
        for (i64 channel = first; channel < first + unit; ++channel)
          offsets.push_back(static_cast<int>(tap.pixel * pitches.pixel + channel * pitches.channel));
      }
    }
  }
  return offsets;
}

}  // namespace fusium::cpu

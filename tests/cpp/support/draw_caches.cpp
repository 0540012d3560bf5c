// Random store, quantize and merge.
#include <cmath>

#include "support/draw.hpp"

namespace fusium::test {
namespace {

using enum DType;

DType draw_float(Draw& draw) { return draw.kind.pick({f16, bf16, f32}); }
DType draw_integer(Draw& draw) { return draw.kind.pick({s8, u8, s4, u4}); }

/// An even head size, and a divisor of it.
std::pair<i64, i64> draw_columns(Draw& draw) {
  const i64 group = draw.kind.pick({1, 3, 8, 24, 32, 32, 64});
  return {group * round_up(draw.kind.length(lesser(288 / group, 12) * 2), group % 2 + 1), group};
}

Order draw_order(Draw& draw) { return draw.kind.percent(50) ? Order{0, 1, 2, 3} : Order{0, 2, 1, 3}; }

Tensor add_indices(Draw& draw, const std::string& name, const Dims& shape, const std::vector<double>& values) {
  return draw.trial.read(name, draw.laid_out(draw.kind.pick({s32, s64}), shape, Use::distinct), values);
}

/// All the numbers from -2 to count + 1, shuffled.
std::vector<double> places_and_strays(Draw& draw, i64 count) {
  std::vector<double> places;
  for (const int place : draw.size.permutation(static_cast<int>(count) + 4)) places.push_back(place - 2);
  return places;
}

}  // namespace

void draw_store(Draw& draw) {
  Trial& trial = draw.trial;
  const auto [columns, group] = draw_columns(draw);
  const i64 batch = draw.size.length_or_none(4);
  const i64 heads = draw.size.length(5);
  const i64 count = draw.size.length_or_none(20);
  const i64 page_size = draw.kind.pick({0, 0, 1, 4, 16});
  const i64 capacity = round_up(count + draw.size.length(20), greater(page_size, 1));
  const Order order = draw_order(draw);
  const Tensor tokens =
      draw.normal("tokens", draw.laid_out(draw_float(draw), {batch, heads, count, columns}, order, Use::read));

  StoreOptions options;
  Dims shape{batch, heads, capacity, columns};
  if (page_size > 0) {
    shape = {batch * capacity / page_size + 1, heads, page_size, columns};
    options.page_table = add_indices(draw, "table", {batch, capacity / page_size}, places_and_strays(draw, shape[0]));
  }
  std::vector<double> places = places_and_strays(draw, capacity);
  const Tensor positions =
      add_indices(draw, "positions", draw.kind.percent(50) ? Dims{batch, count} : Dims{batch}, places);

  const bool quantized = draw.kind.percent(70);
  const Tensor cache = trial.cache(
      "cache", draw.laid_out(quantized ? draw_integer(draw) : draw_float(draw), shape, order, Use::distinct));
  if (quantized) {
    shape[3] /= group;
    const bool fitted = draw.kind.percent(70);
    const auto add = [&](const std::string& name, DType dtype, const std::vector<double>& given) {
      return fitted ? trial.cache(name, draw.laid_out(dtype, shape, order, Use::distinct))
                    : trial.read(name, draw.laid_out(dtype, {shape[3]}, Use::distinct), given);
    };
    options.quantization = {.scales = add("scales", draw_float(draw), {0.25, -0.03, 0.01})};
    if (draw.kind.percent(60))
      options.quantization->zero_points = add("zero_points", draw.kind.pick({s4, u4, s8, u8, s32}), {3, 0, 7});
  }
  trial.graph.store(cache, tokens, positions, options);
}

void draw_quantize(Draw& draw) {
  Dice& kind = draw.kind;
  const auto [columns, group] = draw_columns(draw);
  const Dims shape{draw.size.length_or_none(3), draw.size.length(4), draw.size.length_or_none(100), columns};
  const Order order = draw_order(draw);
  const Tensor x =
      draw.normal("x", draw.laid_out(draw_float(draw), shape, order, Use::read), draw.size.pick({1e-3, 1.0, 500.0}));
  QuantizeOptions options{.group = kind.pick({Per::token, Per::channel, Per::channel, Per::head, Per::tensor}),
                          .scale_dtype = draw_float(draw)};
  if (kind.percent(10)) options.group = group;
  if (kind.percent(40)) options.zero_point_dtype = kind.pick({s4, u4, s8, u8, s32});
  const auto [data, quantization] = draw.trial.graph.quantize(x, draw_integer(draw), options);
  for (const std::optional<Tensor>& part : {{data}, {quantization.scales}, quantization.zero_points}) {
    if (part) draw.trial.output(*part, draw.laid_out(part->desc().dtype, part->desc().shape, order, Use::distinct));
  }
}

void draw_merge(Draw& draw) {
  const DType dtype = draw_float(draw);
  const i64 columns = round_up(draw.kind.length_or_none(draw.kind.pick({130, 576})), draw.tidy ? 8 : 1);
  const Dims rows{draw.size.length_or_none(3), draw.size.length(3), draw.size.length(20)};
  const Dims shape{rows[0], rows[1], rows[2], columns};
  const Order order = draw_order(draw);
  std::vector<SdpaResult> parts(draw.kind.pick({1, 2, 2, 3, 5, 18}));
  for (SdpaResult& part : parts) {
    part.o = draw.normal("o", draw.laid_out(dtype, shape, order, Use::read));
    part.lse = draw.normal("lse", draw.laid_out(f32, rows, Use::read), 4);
    draw.trial.inputs.back().second.transform([](const Dims&, double lse) { return lse < -3 ? -HUGE_VAL : lse; });
  }
  const auto [o, lse] = draw.trial.graph.merge(parts);
  draw.trial.noise = 1e-5;
  draw.trial.output(o, draw.laid_out(draw.beside(dtype), shape, order, Use::distinct));
  if (draw.kind.percent(60)) draw.trial.output(lse, draw.laid_out(f32, rows, Use::distinct));
}

}  // namespace fusium::test

// Random attention, forward and backward.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "support/draw.hpp"
#include "support/sdpa_formula.hpp"

namespace fusium::test {
namespace {

using enum DType;

/// Types and head sizes, and lengths of at most these.
SdpaCase draw_shape(Draw& draw, i64 most_rows, i64 most_keys) {
  Dice& kind = draw.kind;
  SdpaCase c{.name = "", .dtype = kind.pick({f16, f16, bf16, bf16, f32})};
  const auto head_size = [&] {
    return kind.percent(60) ? kind.pick({32, 64, 64, 128})
                            : round_up(kind.length_or_none(kind.pick({100, 100, 576})), draw.tidy ? 8 : 1);
  };
  c.head_dim = head_size();
  c.v_dim = kind.percent(75) ? c.head_dim : head_size();
  c.v_in_k = c.v_dim <= c.head_dim && kind.percent(8);
  c.kv_heads = kind.between(1, 2);
  c.heads = c.kv_heads * kind.pick({1, 1, 1, 2, 3, 4, 7});
  c.batch = draw.size.length(3);
  c.kv_len = draw.size.length_or_none(most_keys);
  const i64 work = draw.size.pick({100'000, 2'000'000, 6'000'000});
  c.q_len = draw.size.length_or_none(
      lesser(most_rows, work / (c.batch * c.heads * (c.kv_len + 8) * (c.head_dim + c.v_dim + 32))));
  c.lse = kind.percent(60);
  return c;
}

ExtentsCase draw_extents(Draw& draw, i64 batch, i64 size, bool packed) {
  ExtentsCase extents{.values = {}, .packed = packed, .dtype = draw.kind.pick({s32, s64})};
  for (i64 i = packed ? -1 : 0; i < batch; ++i) {
    const i64 inside = draw.size.between(0, size);
    extents.values.push_back(draw.size.pick<i64>({inside, inside, inside, inside, size, 0, -3, size + 1000}));
  }
  if (packed) std::ranges::sort(extents.values);
  return extents;
}

MaskCase draw_mask(Draw& draw, bool additive) {
  using enum Pattern;
  Dice& kind = draw.kind;
  return {.pattern = draw.size.pick({all, padding, left_padding, documents, window, blocks, scattered, corner}),
          .type = additive || kind.percent(50) ? kind.pick({MaskType::f32, MaskType::like_q}) : MaskType::boolean,
          .spans = kind.pick<std::string_view>({"qk", "qk", "bqk", "hqk", "bhqk", "bk", "k", "hq", "bh"}),
          .shown = draw.size.pick({Shown::zero, Shown::bias}),
          .lowest = draw.size.percent(20)};
}

/// Adds the options that both passes have.
SdpaCase with_options(Draw& draw, SdpaCase c) {
  Dice& kind = draw.kind;
  SdpaOptions& o = c.options;
  o.causal = kind.pick({Causal::none, Causal::none, Causal::top_left, Causal::bottom_right});
  if (kind.percent(15)) o.window.left = draw.size.length_or_none(150);
  if (kind.percent(10)) o.window.right = draw.size.length_or_none(150);
  if (kind.percent(25)) o.scale = draw.size.pick({-0.125, -0.0625, 0.0, 0.03125});
  if (o.scale && kind.percent(40)) c.device_scale = kind.pick({f16, bf16, f32, f64});
  if (kind.percent(12)) o.softcap = draw.size.pick({3, 30});
  if (kind.percent(12)) c.alibi = {.dtype = kind.pick({f32, c.dtype}), .by_batch = kind.percent(50)};
  if (kind.percent(15)) c.sinks = {.dtype = kind.pick({f32, c.dtype}), .by_batch = kind.percent(50)};
  if (kind.percent(35)) c.mask = draw_mask(draw, false);
  if (kind.percent(12)) {
    o.dropout = draw.size.pick({0.1, 0.5});
    o.seed = draw.size.between(0, 1000);
    c.device_seed = kind.percent(50);
  }
  if (kind.percent(25)) c.queries = draw_extents(draw, c.batch, c.q_len, kind.percent(50));
  if (kind.percent(c.queries ? 80 : 35)) c.keys = draw_extents(draw, c.batch, c.kv_len, kind.percent(30));
  draw.trial.notes += fmt::format("causal {}, window ({}, {}), scale {}, softcap {}, dropout {}",
                                  fmt::underlying(o.causal), o.window.left.value_or(-1), o.window.right.value_or(-1),
                                  o.scale.value_or(NAN), o.softcap.value_or(0), o.dropout);
  return c;
}

QuantizationCase draw_quantization(Draw& draw, i64 columns) {
  Dice& kind = draw.kind;
  QuantizationCase q{.dtype = columns % 2 == 0 ? kind.pick({s8, u8, s4, u4}) : kind.pick({s8, u8}),
                     .scales = kind.pick({f16, bf16, f32}),
                     .spans = kind.pick<std::string_view>({"bhl", "bhl", "bhl", "h", "bh", "l", ""})};
  if (q.dtype == u8 || q.dtype == u4 || kind.percent(20)) q.zero_points = kind.pick({q.dtype, q.dtype, s8, s32});
  q.group = kind.pick({0, 0, 1, 3, 8, 32});
  if (q.group > columns || columns % greater(q.group, 1) != 0) q.group = 0;
  return q;
}

void draw_cache(Draw& draw, SdpaCase& c, int quantized_percent) {
  if (draw.kind.percent(30) && !(c.keys && c.keys->packed)) {
    c.pages = {.size = draw.kind.pick({1, 4, 16, 16, 64, 256}),
               .dtype = draw.kind.pick({s32, s64}),
               .stray = draw.size.percent(20)};
    c.kv_len = round_up(c.kv_len, c.pages->size);
  }
  if (c.v_in_k || !draw.kind.percent(quantized_percent)) return;
  const int which = draw.kind.pick({1, 2, 3, 3});
  if (which != 2) c.k_quantization = draw_quantization(draw, c.head_dim);
  if (which != 1) c.v_quantization = draw_quantization(draw, c.v_dim);
}

/// Lays the inputs out, fills them and adds the forward node. Returns that, and the usual order of Q and its like.
std::pair<SdpaCase::Added, Order> add_forward(Draw& draw, SdpaCase& c) {
  const Order order = draw.kind.percent(50) ? Order{0, 1, 2, 3} : Order{0, 2, 1, 3};
  // NaN is put outside the sequences, so there no two elements may be one.
  const Use use = c.queries || c.keys || c.pages ? Use::distinct : Use::read;
  for (const auto& [name, desc] : c.inputs()) {
    Draw own(draw.kind.between(0, 1 << 30), draw.size.between(0, 1 << 30),
             draw.device);  // A rank may depend on the size.
    own.tidy = draw.tidy;
    const bool by_head = name == "q" || name == "k" || name == "v" || name == "d_o";
    c.layouts[name] = own.laid_out(desc.dtype, desc.shape, by_head ? order : row_major(desc.rank()),
                                   name == "scale" ? Use::distinct : use);
  }
  const SdpaCase::Added added = c.add_to(draw.trial.graph);
  for (const auto& [name, host] : make_inputs(c)) draw.trial.inputs.emplace_back(added.inputs.at(name), host);
  draw.trial.noise = c.dtype == f32 ? 1e-5 : epsilon_of(c.dtype);
  return {added, order};
}

void forward(Draw& draw, SdpaCase c, int quantized_percent) {
  draw_cache(draw, c, quantized_percent);
  const auto [added, order] = add_forward(draw, c);
  const auto& [o, lse] = added.result;
  draw.trial.output(o, draw.laid_out(draw.beside(c.dtype), o.desc().shape, order, Use::distinct));
  if (c.lse) draw.trial.output(lse, draw.laid_out(f32, lse.desc().shape, Use::distinct));
  draw.trial.plain_formula = [c] {
    SdpaOutputs plain = plain_formula(c, make_inputs(c));
    return Results{std::move(plain.o), std::move(plain.lse)};
  };
}

/// Both passes, in one graph.
void backward(Draw& draw, SdpaCase c, bool of_mask) {
  Trial& trial = draw.trial;
  c.backward = {.d_lse = draw.kind.percent(25)};
  c.options.deterministic = draw.kind.percent(30);
  const auto [added, order] = add_forward(draw, c);
  const auto& in = added.inputs;
  const SdpaGradients all =
      trial.graph.sdpa_backward(in.at("q"), in.at("k"), added.v, added.result, in.at("d_o"), added.options,
                                in.contains("d_lse") ? std::optional(in.at("d_lse")) : std::nullopt);
  const std::map<char, std::optional<Tensor>> gradients{
      {'q', all.dq}, {'k', all.dk}, {'v', all.dv}, {'m', all.d_mask}, {'s', all.d_sinks}};
  std::string wanted = draw.kind.pick({"qkv", "qkv", "qkv", "q", "k", "v", "kv", "qv"});
  if (of_mask) wanted += 'm';
  if (c.sinks) wanted += 's';
  for (const char letter : wanted) {
    const Tensor gradient = gradients.at(letter).value_or(Tensor());
    const TensorDesc& desc = gradient.desc();
    trial.output(gradient,
                 draw.laid_out(desc.dtype, desc.shape, letter == 'm' || letter == 's' ? row_major(desc.rank()) : order,
                               Use::distinct));
  }
  trial.noise *= 2;
  // With one key, or a mask that is the same for all keys, a gradient is a sum over the rows of terms that cancel.
  trial.least_scale = std::max(std::sqrt(static_cast<double>(c.q_len * c.heads) / 16), 1.0);
  trial.plain_formula = [c, wanted] {
    SdpaGradientValues plain = plain_gradients(c, make_inputs(c));
    Results results;
    for (const char letter : wanted) results.push_back(std::move(plain.at(letter)));
    return results;
  };
}

}  // namespace

void draw_prefill(Draw& draw) { forward(draw, with_options(draw, draw_shape(draw, 400, 600)), 20); }

void draw_decode(Draw& draw) {
  SdpaCase c = with_options(draw, draw_shape(draw, 4, 2500));
  if (!c.keys && draw.kind.percent(40)) c.keys = draw_extents(draw, c.batch, c.kv_len, false);
  forward(draw, c, 40);
}

void draw_long_prefill(Draw& draw) {
  SdpaCase c = draw_shape(draw, 1, 40);
  c.q_len = ceil_div(1024 * c.kv_heads, c.heads) + draw.size.length(30);
  c.v_in_k = false;
  forward(draw, with_options(draw, c), 100);
}

void draw_sdpa_backward(Draw& draw) { backward(draw, with_options(draw, draw_shape(draw, 400, 400)), false); }

void draw_f32_backward(Draw& draw) {
  draw.tidy = true;
  SdpaCase c = draw_shape(draw, 400, 400);
  c.dtype = f32;
  for (i64* size : {&c.head_dim, &c.v_dim}) *size = std::clamp<i64>(*size, 8, 64);
  backward(draw, with_options(draw, c), false);
}

void draw_mask_gradient(Draw& draw) {
  SdpaCase c = with_options(draw, draw_shape(draw, 400, 400));
  c.mask = draw_mask(draw, true);
  for (std::optional<ExtentsCase>* extents : {&c.queries, &c.keys}) {
    if (*extents && (*extents)->packed) extents->reset();  // A GPU refuses those.
  }
  backward(draw, c, true);
}

void draw_shared_bias(Draw& draw) {
  draw.tidy = true;
  SdpaCase c = with_options(draw, {.name = "",
                                   .batch = draw.size.between(4, 5),
                                   .heads = 2,
                                   .kv_heads = draw.kind.between(1, 2),
                                   .q_len = 64 + draw.size.length(70),
                                   .kv_len = 64 + draw.size.length(70),
                                   .head_dim = draw.kind.pick({16, 16, 24, 32, 72}),
                                   .dtype = draw.kind.pick({f16, bf16})});
  c.queries.reset();
  c.keys.reset();
  MaskCase& mask = c.mask.emplace(draw_mask(draw, true));
  mask.spans = draw.kind.pick<std::string_view>({"qk", "qk", "qk", "k", "hqk"});
  backward(draw, c, true);
}

void draw_crowded_attention(Draw& draw, bool sequences) {
  constexpr i64 kMany = 66000;
  const SdpaCase c = with_options(draw, {.name = "",
                                         .batch = sequences ? kMany : 1,
                                         .heads = sequences ? 1 : kMany,
                                         .q_len = 2,
                                         .head_dim = 8,
                                         .dtype = bf16});
  backward(draw, c, false);
}

}  // namespace fusium::test

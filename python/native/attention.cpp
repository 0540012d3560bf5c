// Attention and its caches, as functions on arrays and as nodes.
#include "bindings.hpp"
#include "call.hpp"

namespace fusium::python {
namespace {

std::optional<Tensor> find(const NamedTensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found != tensors.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<Quantization> quantization_of(const NamedTensors& tensors, const std::string& name) {
  const std::optional<Tensor> scales = find(tensors, name + ".scales");
  if (!scales) return std::nullopt;
  return Quantization{.scales = *scales, .zero_points = find(tensors, name + ".zero_points")};
}

NamedTensors by_name(std::span<const Tensor> inputs) {
  NamedTensors tensors;
  for (const Tensor& tensor : inputs) tensors.emplace(tensor.name(), tensor);
  return tensors;
}

SdpaOptions sdpa_options(const NamedTensors& tensors, const AttentionSpec& spec, const Seed& seed,
                         const std::string& name) {
  const auto& [causal, scale, invert_scale, left, right, softcap, dropout] = spec;
  return {.causal = static_cast<Causal>(causal),
          .window = {.left = left, .right = right},
          .mask = find(tensors, "mask"),
          .scale = scale,
          .scale_tensor = find(tensors, "scale"),
          .invert_scale = invert_scale,
          .softcap = softcap,
          .alibi = find(tensors, "alibi"),
          .sinks = find(tensors, "sinks"),
          .q_lengths = find(tensors, "q_lengths"),
          .kv_lengths = find(tensors, "kv_lengths"),
          .q_offsets = find(tensors, "q_offsets"),
          .kv_offsets = find(tensors, "kv_offsets"),
          .page_table = find(tensors, "page_table"),
          .k_quantization = quantization_of(tensors, "k"),
          .v_quantization = quantization_of(tensors, "v"),
          .dropout = dropout,
          .seed = std::get<0>(seed),
          .offset = std::get<1>(seed),
          .seed_tensor = find(tensors, "seed"),
          .name = name};
}

/// Returns the first `count` of the output, the LSE and its rest.
nb::object sdpa(nb::handle host, const nb::dict& arrays, const nb::dict& nibbles, const AttentionSpec& spec, int count,
                nb::handle out) {
  Call call("sdpa", host);
  call.option(spec);
  call.option(count);
  call.inputs(arrays, nibbles);
  const std::optional<std::int64_t> v_columns = call.drop_if_columns_of("v", "k");
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> inputs) {
    NamedTensors tensors = by_name(inputs);
    if (v_columns) tensors.emplace("v", graph.slice(tensors.at("k"), -1, 0, *v_columns));
    std::vector<Tensor> results = add_sdpa(graph, tensors, spec, {}, "sdpa");
    results.resize(count);
    return results;
  });
}

/// Returns the gradients of the `wanted` arrays.
nb::object sdpa_backward(nb::handle host, const nb::dict& arrays, const AttentionSpec& spec,
                         const std::vector<std::string>& wanted, bool deterministic) {
  Call call("sdpa_backward", host);
  call.option(spec);
  call.option(deterministic);
  call.option(wanted.size());
  for (const std::string& name : wanted) call.option(name[0]);
  call.inputs(arrays, nb::dict());
  return call.run([&](Graph& graph, std::span<const Tensor> inputs) {
    const NamedTensors gradients = add_sdpa_backward(graph, by_name(inputs), spec, {}, deterministic, "sdpa_backward");
    std::vector<Tensor> results;
    results.reserve(wanted.size());
    for (const std::string& name : wanted) results.push_back(gradients.at(name));
    return results;
  });
}

nb::object store(nb::handle host, const nb::dict& arrays, const nb::dict& nibbles) {
  Call call("store", host);
  call.inputs(arrays, nibbles);
  return call.run([&](Graph& graph, std::span<const Tensor> inputs) {
    add_store(graph, by_name(inputs), "");
    return std::vector<Tensor>();
  });
}

nb::object quantize(nb::handle host, nb::handle x, const QuantizeSpec& spec) {
  Call call("quantize", host);
  call.option(spec);
  call.input("x", x);
  return call.run(
      [&](Graph& graph, std::span<const Tensor> in) { return add_quantize(graph, in[0], spec, "quantize"); });
}

nb::object merge(nb::handle host, const nb::dict& arrays, nb::handle out) {
  Call call("merge", host);
  call.inputs(arrays, nb::dict());
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> inputs) { return add_merge(graph, inputs, ""); });
}

}  // namespace

std::vector<Tensor> add_sdpa(Graph& graph, const NamedTensors& tensors, const AttentionSpec& spec, const Seed& seed,
                             const std::string& name) {
  const SdpaResult result =
      graph.sdpa(tensors.at("q"), tensors.at("k"), tensors.at("v"), sdpa_options(tensors, spec, seed, name));
  return {result.o, result.lse, result.lse_rest};
}

NamedTensors add_sdpa_backward(Graph& graph, const NamedTensors& tensors, const AttentionSpec& spec, const Seed& seed,
                               bool deterministic, const std::string& name) {
  SdpaOptions options = sdpa_options(tensors, spec, seed, name);
  options.deterministic = deterministic;
  const SdpaResult forward{
      .o = tensors.at("o"), .lse = tensors.at("lse"), .lse_rest = find(tensors, "lse_rest").value_or(Tensor())};
  const SdpaGradients all = graph.sdpa_backward(tensors.at("q"), tensors.at("k"), tensors.at("v"), forward,
                                                tensors.at("d_o"), options, find(tensors, "d_lse"));
  NamedTensors gradients{{"q", all.dq}, {"k", all.dk}, {"v", all.dv}};
  if (all.d_mask) gradients.emplace("mask", *all.d_mask);
  if (all.d_sinks) gradients.emplace("sinks", *all.d_sinks);
  return gradients;
}

void add_store(Graph& graph, const NamedTensors& tensors, const std::string& name) {
  graph.store(
      tensors.at("cache"), tensors.at("new"), tensors.at("positions"),
      {.page_table = find(tensors, "page_table"), .quantization = quantization_of(tensors, "cache"), .name = name});
}

std::vector<Tensor> add_quantize(Graph& graph, const Tensor& x, const QuantizeSpec& spec, const std::string& name) {
  const auto& [dtype, per, columns, scale_dtype, zero_point_dtype] = spec;
  QuantizeOptions options{.group = columns,
                          .scale_dtype = static_cast<DType>(scale_dtype),
                          .zero_points = zero_point_dtype.has_value(),
                          .name = name};
  if (per) options.group = static_cast<Per>(*per);
  if (zero_point_dtype) options.zero_point_dtype = static_cast<DType>(*zero_point_dtype);
  const auto [data, quantization] = graph.quantize(x, static_cast<DType>(dtype), options);
  std::vector results{data, quantization.scales};
  if (quantization.zero_points) results.push_back(*quantization.zero_points);
  return results;
}

std::vector<Tensor> add_merge(Graph& graph, std::span<const Tensor> parts, const std::string& name) {
  std::vector<SdpaResult> pairs;
  for (std::size_t i = 0; i + 1 < parts.size(); i += 2) pairs.push_back({.o = parts[i], .lse = parts[i + 1]});
  const auto [o, lse] = graph.merge(pairs, name);
  return {o, lse};
}

void bind_attention(nb::module_& module) {
  const auto any = [] { return nb::arg().none(); };
  const nb::arg arg;
  module.def("sdpa", sdpa, any(), arg, arg, arg, arg, any());
  module.def("sdpa_backward", sdpa_backward);
  module.def("store", store);
  module.def("quantize", quantize);
  module.def("merge", merge, any(), arg, any());
}

}  // namespace fusium::python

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

nb::object sdpa(nb::handle host, const nb::dict& arrays, const nb::dict& nibbles, const AttentionSpec& spec,
                bool return_lse, nb::handle out) {
  Call call("sdpa", host);
  call.option(spec);
  call.option(return_lse);
  call.inputs(arrays, nibbles);
  const std::optional<std::int64_t> v_columns = call.drop_if_columns_of("v", "k");
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> inputs) {
    NamedTensors tensors = by_name(inputs);
    if (v_columns) tensors.emplace("v", graph.slice(tensors.at("k"), -1, 0, *v_columns));
    const auto [o, lse] = add_sdpa(graph, tensors, spec, "sdpa");
    return return_lse ? std::vector{o, lse} : std::vector{o};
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

std::tuple<Tensor, Tensor> add_sdpa(Graph& graph, const NamedTensors& tensors, const AttentionSpec& spec,
                                    const std::string& name) {
  const auto& [causal, scale, invert_scale, left, right, softcap] = spec;
  const auto [o, lse] = graph.sdpa(tensors.at("q"), tensors.at("k"), tensors.at("v"),
                                   {.causal = static_cast<Causal>(causal),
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
                                    .name = name});
  return {o, lse};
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
  module.def("store", store);
  module.def("quantize", quantize);
  module.def("merge", merge, any(), arg, any());
}

}  // namespace fusium::python

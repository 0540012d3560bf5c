// Linear layers and convolution as functions on arrays.
#include <algorithm>

#include "bindings.hpp"
#include "call.hpp"

namespace fusium::python {
namespace {

/// Only a call that builds a plan pays for this.
std::optional<Geometry> to_geometry(nb::handle geometry) { return nb::cast<std::optional<Geometry>>(geometry); }

/// Applies the post-ops to `value` as nodes. Returns the result, and then the inputs of those whose indices are `kept`,
/// which become outputs that `desc` describes.
std::vector<Tensor> add_keeping(Graph& graph, Tensor value, const PostSpec& post, std::span<const Tensor> others,
                                const std::vector<std::size_t>& kept, const TensorDesc& desc) {
  std::vector<Tensor> results(1);
  for (std::size_t i = 0, other = 0; i < post.size(); ++i) {
    if (std::ranges::count(kept, i) > 0) graph.output(results.emplace_back(value), desc);
    const auto& [name, a, b] = post[i];
    const Op op = op_named(name);
    value = op < Op::add ? graph.unary(op, value, a, b) : graph.binary(op, value, others[other++], a.value_or(1));
  }
  results[0] = value;
  return results;
}

/// After the result come the inputs of the post-ops whose indices are `kept`, laid out like `out`.
nb::object weighted(nb::handle host, nb::handle x, nb::handle weight, nb::handle bias, const PostSpec& post,
                    const nb::list& others, nb::handle geometry, bool tf32, nb::handle out,
                    const std::vector<std::size_t>& kept) {
  Call call(geometry.is_none() ? "linear" : "conv", host);
  call.option(tf32);
  call.option(bias.is_none());
  call.option(kept.size());
  for (const std::size_t index : kept) call.option(index);
  call.option(post.size());
  for (const auto& [name, a, b] : post) {
    call.option(op_named(name));
    call.option(a);
    call.option(b);
  }
  if (!geometry.is_none()) call.integers(geometry);
  call.input("x", x);
  const nb::handle weight_array = call.weight(weight);
  if (!bias.is_none()) call.input("bias", bias);
  for (const nb::handle other : others) call.input("operand", other);
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> in) {
    call.ask_rule(x, weight_array, geometry);
    const auto add = [&](const PostSpec& steps) {
      return add_weighted(graph, in[0], in[1], bias.is_none() ? std::nullopt : std::optional(in[2]), steps,
                          in.last(others.size()), to_geometry(geometry), tf32, "");
    };
    const Tensor whole = add(post);  // It checks the post-ops even where it is not used.
    if (kept.empty()) return std::vector{whole};
    return add_keeping(graph, add({}), post, in.last(others.size()), kept, Array("out", out).desc());
  });
}

/// The gradient of x, the weight or the bias, as `which` is 0, 1 or 2.
nb::object weighted_gradient(nb::handle host, std::size_t which, nb::handle dy, nb::handle x, nb::handle weight,
                             nb::handle geometry, bool tf32, nb::handle out) {
  Call call(geometry.is_none() ? "linear_backward" : "conv_backward", host);
  call.option(which);
  call.option(tf32);
  if (!geometry.is_none()) call.integers(geometry);
  call.input("dy", dy);
  call.input("x", x);
  call.input("weight", weight);
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> in) {
    call.ask_rule(x, weight, geometry);
    return std::vector{add_weighted_backward(graph, in[0], in[1], in[2], to_geometry(geometry), tf32, "").at(which)};
  });
}

/// The gradient of a post-op's input x, or that of its operand.
nb::object post_op_gradient(nb::handle host, const PostSpec::value_type& spec, nb::handle x, nb::handle other,
                            nb::handle dy, bool of_other, nb::handle out) {
  const Op op = op_named(std::get<0>(spec));
  const std::optional<double> a = std::get<1>(spec);
  const std::optional<double> b = std::get<2>(spec);
  Call call("post_op_gradient", host);
  call.option(std::tuple(op, a, b, other.is_none(), of_other));
  call.input("x", x);
  call.input("dy", dy);
  if (!other.is_none()) call.input("operand", other);
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> in) -> std::vector<Tensor> {
    if (other.is_none()) return {graph.unary_backward(op, in[1], in[0], a, b)};
    const BinaryGradients gradients = graph.binary_backward(op, in[1], in[0], in[2], a.value_or(1));
    return {of_other ? gradients.other : gradients.x};
  });
}

}  // namespace

void bind_functions(nb::module_& module) {
  const auto any = [] { return nb::arg().none(); };
  module.def("weighted", weighted, any(), any(), any(), any(), nb::arg(), nb::arg(), any(), nb::arg(), any(),
             nb::arg("kept") = nb::tuple());
  module.def("weighted_gradient", weighted_gradient, any(), nb::arg(), any(), any(), any(), any(), nb::arg(), any());
  module.def("post_op_gradient", post_op_gradient, any(), nb::arg(), any(), any(), any(), nb::arg(), any());
  nb::enum_<Layout>(module, "Layout")
      .value("channels_first", Layout::channels_first)
      .value("channels_last", Layout::channels_last);
  nb::class_<ConstantArray>(module, "Constant")
      .def(nb::init<nb::handle>())
      .def_prop_ro("packed_bytes", [](const ConstantArray& self) { return self.constant.packed_bytes(); });
}

}  // namespace fusium::python

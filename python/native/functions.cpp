// Linear layers and convolution as functions on arrays.
#include "bindings.hpp"
#include "call.hpp"
#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium::python {
namespace {

void add_options(Call& call, const Geometry& geometry) {
  const auto& [stride, before, after, dilation, extra, groups, transposed] = geometry;
  for (const Sizes* sizes : {&stride, &before, &after, &dilation, &extra}) {
    call.option(sizes->size());
    for (const std::int64_t size : *sizes) call.option(size);
  }
  call.option(groups);
  call.option(transposed);
}

nb::object weighted(nb::handle host, nb::handle x, nb::handle weight, nb::handle bias, const PostSpec& post,
                    const nb::list& others, const std::optional<Geometry>& geometry, bool tf32, nb::handle out) {
  Call call(geometry ? "conv" : "linear", host);
  call.option(tf32);
  call.option(bias.is_none());
  call.option(post.size());
  for (const auto& [name, a, b] : post) {
    call.option(op_named(name));
    call.option(a);
    call.option(b);
  }
  if (geometry) add_options(call, *geometry);
  call.input("x", x);
  call.weight(weight);
  if (!bias.is_none()) call.input("bias", bias);
  for (const nb::handle other : others) call.input("operand", other);
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> in) {
    return std::vector{add_weighted(graph, in[0], in[1], bias.is_none() ? std::nullopt : std::optional(in[2]), post,
                                    in.last(others.size()), geometry, tf32, "")};
  });
}

/// The gradient of x, the weight or the bias, as `which` is 0, 1 or 2.
nb::object weighted_gradient(nb::handle host, std::size_t which, nb::handle dy, nb::handle x, nb::handle weight,
                             const std::optional<Geometry>& geometry, bool tf32, nb::handle out) {
  Call call(geometry ? "conv_backward" : "linear_backward", host);
  call.option(which);
  call.option(tf32);
  if (geometry) add_options(call, *geometry);
  call.input("dy", dy);
  call.input("x", x);
  call.input("weight", weight);
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> in) {
    return std::vector{add_weighted_backward(graph, in[0], in[1], in[2], geometry, tf32, "").at(which)};
  });
}

/// One post-op on its own. Given dy, the gradient of x instead, or that of `other`.
nb::object post_op(nb::handle host, const PostSpec::value_type& spec, nb::handle x, nb::handle other, nb::handle dy,
                   bool of_other, nb::handle out) {
  const Op op = op_named(std::get<0>(spec));
  const std::optional<double> a = std::get<1>(spec);
  const std::optional<double> b = std::get<2>(spec);
  if (b && !other.is_none()) invalid("{} is given 2 parameter(s); expected at most 1", to_string(op));
  Call call("post_op", host);
  call.option(std::tuple(op, a, b, other.is_none(), dy.is_none(), of_other));
  call.input("x", x);
  if (!other.is_none()) call.input("operand", other);
  if (!dy.is_none()) call.input("dy", dy);
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> in) -> std::vector<Tensor> {
    if (other.is_none())
      return {dy.is_none() ? graph.unary(op, in[0], a, b) : graph.unary_backward(op, in[1], in[0], a, b)};
    if (const Dims& shape = in[0].desc().shape; broadcast_shapes(in[1].desc().shape, shape) != shape) {
      invalid("the operand of {}, {}, does not broadcast to the result's shape {}", to_string(op),
              to_string(in[1].desc().shape), to_string(shape));
    }
    if (dy.is_none()) return {graph.binary(op, in[0], in[1], a.value_or(1))};
    const BinaryGradients gradients = graph.binary_backward(op, in[2], in[0], in[1], a.value_or(1));
    return {of_other ? gradients.other : gradients.x};
  });
}

}  // namespace

void bind_functions(nb::module_& module) {
  const auto any = [] { return nb::arg().none(); };
  module.def("weighted", weighted, any(), any(), any(), any(), nb::arg(), nb::arg(), any(), nb::arg(), any());
  module.def("weighted_gradient", weighted_gradient, any(), nb::arg(), any(), any(), any(), any(), nb::arg(), any());
  module.def("post_op", post_op, any(), nb::arg(), any(), any(), any(), nb::arg(), any());
  nb::class_<ConstantArray>(module, "Constant")
      .def(nb::init<nb::handle>())
      .def_prop_ro("packed_bytes", [](const ConstantArray& self) { return self.constant.packed_bytes(); });
}

}  // namespace fusium::python

// Linear layers and convolution as functions on arrays.
#include "bindings.hpp"
#include "call.hpp"

namespace fusium::python {
namespace {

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
  if (geometry) {
    const auto& [stride, before, after, dilation, extra, groups, transposed] = *geometry;
    for (const Sizes* sizes : {&stride, &before, &after, &dilation, &extra}) {
      call.option(sizes->size());
      for (const std::int64_t size : *sizes) call.option(size);
    }
    call.option(groups);
    call.option(transposed);
  }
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

}  // namespace

void bind_functions(nb::module_& module) {
  const auto any = [] { return nb::arg().none(); };
  module.def("weighted", weighted, any(), any(), any(), any(), nb::arg(), nb::arg(), any(), nb::arg(), any());
  nb::class_<ConstantArray>(module, "Constant")
      .def(nb::init<nb::handle>())
      .def_prop_ro("packed_bytes", [](const ConstantArray& self) { return self.constant.packed_bytes(); });
}

}  // namespace fusium::python

// The graph API, which fusium._graph wraps.
#include <fusium/fusium.hpp>

#include "bindings.hpp"
#include "call.hpp"
#include "core/fail.hpp"

namespace fusium::python {
namespace {

Dims dims(const Sizes& sizes) { return std::span(sizes); }
Sizes sizes(const Dims& dims) { return {dims.begin(), dims.end()}; }

TensorDesc describe(int dtype, const Sizes& shape, const std::optional<Sizes>& strides, int layout) {
  if (strides) return {static_cast<DType>(dtype), dims(shape), dims(*strides)};
  return {static_cast<DType>(dtype), dims(shape), static_cast<Layout>(layout)};
}

ConvOptions conv_options(const Geometry& geometry, bool tf32, const std::string& name) {
  const auto& [stride, before, after, dilation, extra, groups, transposed] = geometry;
  return {.stride = dims(stride),
          .padding = dims(before),
          .padding_after = dims(after),
          .dilation = dims(dilation),
          .groups = groups,
          .transposed = transposed,
          .output_padding = dims(extra),
          .tf32 = tf32,
          .name = name};
}

/// A negative index is the CPU.
Device device_at(int index, int threads) { return index < 0 ? Device::cpu({.threads = threads}) : Device::cuda(index); }

void execute_on_arrays(const Plan& plan, nb::handle host, const std::vector<std::tuple<Tensor, nb::handle>>& arrays) {
  std::vector<Binding> bindings;
  Stream stream = nullptr;
  for (const auto& [tensor, object] : arrays) {
    const TensorDesc& wanted = tensor.desc();
    Array array(tensor.name(), object);
    if (bits_of(wanted.dtype) == 4 && wanted.rank() > 0)
      array.split_bytes(tensor.name(), wanted.dtype, wanted.shape[-1]);
    const TensorDesc& given = array.desc();
    bool same = given.dtype == wanted.dtype && given.shape == wanted.shape;
    for (int d = 0; same && d < given.rank(); ++d)
      same = given.strides[d] == wanted.strides[d] || given.shape[d] == 1 || given.elements() == 0;
    if (!same) {
      invalid("'{}' is {} {} with strides {}; expected {} {} with strides {}", tensor.name(), to_string(given.dtype),
              to_string(given.shape), to_string(given.strides), to_string(wanted.dtype), to_string(wanted.shape),
              to_string(wanted.strides));
    }
    if (!array.writable() && plan.writes(tensor)) invalid("'{}' is read-only", tensor.name());
    bindings.push_back({tensor, array.data()});
    bindings.back().memory.device = array.device();
    stream = array.stream();
  }
  execute(plan, bindings, host, std::get<1>(arrays.front()), stream);
}

}  // namespace

Tensor add_weighted(Graph& graph, const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                    const PostSpec& post, std::span<const Tensor> others, const std::optional<Geometry>& geometry,
                    bool tf32, const std::string& name) {
  std::vector<PostOp> ops;
  auto other = others.begin();
  for (const auto& [op_name, a, b] : post) {
    PostOp& op = ops.emplace_back(op_named(op_name), a, b);
    if (op.op >= Op::add && op.op != Op::accumulate && other != others.end()) op.other = *other++;
  }
  if (!geometry) return graph.linear(x, weight, {.bias = bias, .post = ops, .tf32 = tf32, .name = name});
  ConvOptions options = conv_options(*geometry, tf32, name);
  options.bias = bias;
  options.post = std::move(ops);
  return graph.conv(x, weight, options);
}

std::vector<Tensor> add_weighted_backward(Graph& graph, const Tensor& dy, const Tensor& x, const Tensor& weight,
                                          const std::optional<Geometry>& geometry, bool tf32, const std::string& name) {
  const WeightedGradients gradients = geometry ? graph.conv_backward(dy, x, weight, conv_options(*geometry, tf32, name))
                                               : graph.linear_backward(dy, x, weight, {.tf32 = tf32, .name = name});
  return {gradients.x, gradients.weight, gradients.bias};
}

void bind_graph(nb::module_& module) {
  using Names = std::vector<std::string>;
  const auto any = [] { return nb::arg().none(); };
  const nb::arg arg;

  nb::class_<TensorDesc>(module, "TensorDesc")
      .def(
          "__init__",
          [](TensorDesc* self, int dtype, const Sizes& shape, const std::optional<Sizes>& strides, int layout) {
            new (self) TensorDesc(describe(dtype, shape, strides, layout));
          },
          arg, arg, any(), arg)
      .def_static("of", [](nb::handle object) { return Array("like", object).desc(); })
      .def_static("of", [](nb::handle object, int dtype, std::int64_t columns) {
        Array array("like", object);
        array.split_bytes("like", static_cast<DType>(dtype), columns);
        return array.desc();
      });

  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("name", &Tensor::name)
      .def_prop_ro("dtype", [](const Tensor& self) { return to_string(self.desc().dtype); })
      .def_prop_ro("shape", [](const Tensor& self) { return nb::tuple(nb::cast(sizes(self.desc().shape))); })
      .def_prop_ro("strides", [](const Tensor& self) { return nb::tuple(nb::cast(sizes(self.desc().strides))); });

  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("workspace_size", &Plan::workspace_size)
      .def_prop_ro("steps",
                   [](const Plan& self) {
                     std::vector<std::tuple<std::string, std::string_view>> steps;
                     for (const StepInfo& step : self.steps()) steps.emplace_back(step.node, step.engine);
                     return steps;
                   })
      .def("writes", &Plan::writes)
      .def("execute", execute_on_arrays);

  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("input", &Graph::input)
      .def("constant", [](Graph& self, std::string name,
                          const ConstantArray& weight) { return self.constant(std::move(name), weight.constant); })
      .def("sdpa", add_sdpa)
      .def("sdpa_backward", add_sdpa_backward)
      .def("store", add_store)
      .def("quantize", add_quantize)
      .def("merge", [](Graph& self, const std::vector<Tensor>& parts,
                       const std::string& name) { return add_merge(self, parts, name); })
      .def(
          "weighted",
          [](Graph& self, const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
             const PostSpec& post, const std::vector<Tensor>& others, const std::optional<Geometry>& geometry,
             bool tf32, const std::string& name) {
            return add_weighted(self, x, weight, bias, post, others, geometry, tf32, name);
          },
          arg, arg, any(), arg, arg, any(), arg, arg)
      .def(
          "unary",
          [](Graph& self, std::string_view op, const Tensor& x, std::optional<double> a, std::optional<double> b) {
            return self.unary(op_named(op), x, a, b);
          },
          arg, arg, any(), any())
      .def("binary", [](Graph& self, std::string_view op, const Tensor& x, const Tensor& other,
                        double alpha) { return self.binary(op_named(op), x, other, alpha); })
      .def("weighted_backward", add_weighted_backward, arg, arg, arg, any(), arg, arg)
      .def(
          "unary_backward",
          [](Graph& self, std::string_view op, const Tensor& dy, const Tensor& x, std::optional<double> a,
             std::optional<double> b) { return self.unary_backward(op_named(op), dy, x, a, b); },
          arg, arg, arg, any(), any())
      .def("binary_backward",
           [](Graph& self, std::string_view op, const Tensor& dy, const Tensor& x, const Tensor& other, double alpha) {
             const BinaryGradients gradients = self.binary_backward(op_named(op), dy, x, other, alpha);
             return std::tuple(gradients.x, gradients.other);
           })
      .def("reshape", [](Graph& self, const Tensor& x, const Sizes& shape) { return self.reshape(x, dims(shape)); })
      .def("permute", [](Graph& self, const Tensor& x, const Sizes& order) { return self.permute(x, dims(order)); })
      .def("slice", &Graph::slice)
      .def(
          "output",
          [](Graph& self, const Tensor& tensor, const std::optional<TensorDesc>& desc) {
            desc ? self.output(tensor, *desc) : self.output(tensor);
          },
          arg, any())
      .def("explain",
           [](const Graph& self, int device, const std::string& engine, const Names& prefer, const Names& disable) {
             Names lines;
             for (const EngineAnswer& answer : self.explain(device_at(device, 0), {engine, prefer, disable}))
               lines.push_back(to_string(answer));
             return lines;
           })
      .def("build", [](const Graph& self, int device, int threads, const std::string& engine, const Names& prefer,
                       const Names& disable) {
        const nb::gil_scoped_release unlocked;  // It may wait for another thread's compilation, which may log.
        return self.build(device_at(device, threads), {engine, prefer, disable});
      });
}

}  // namespace fusium::python

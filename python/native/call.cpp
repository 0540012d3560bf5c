#include "call.hpp"

#include "core/fail.hpp"
#include "core/portable/prelude.hpp"

namespace fusium::python {
namespace {

nb::object to_tuple(const Dims& dims) {
  nb::object tuple = nb::steal(PyTuple_New(dims.size()));
  for (int i = 0; i < dims.size(); ++i) PyTuple_SET_ITEM(tuple.ptr(), i, PyLong_FromLong(dims[i]));
  return tuple;
}

}  // namespace

BuildOptions& engine_choice() {
  static BuildOptions options;
  return options;
}

const Array& Call::add_array(std::string_view name, nb::handle object) {
  if (arrays_.empty()) {
    first_input_ = object;
    arrays_.reserve(6);
    bindings_.reserve(6);
  }
  const Array& array = arrays_.emplace_back(name, object);
  if (const Device device = arrays_.front().device(); array.device() != device) {
    invalid("'{}' is on {}; expected {}, where '{}' is", name, array.device().name(), device.name(), bindings_.front().tensor.name());
  }
  return array;
}

Tensor Call::input(std::string_view name, nb::handle object) {
  const Array& array = add_array(name, object);
  return bindings_.emplace_back(Binding{graph_.input(std::string(name), array.desc()), array.data()}).tensor;
}

nb::object Call::allocate(const TensorDesc& desc) const {
  return host_.attr("empty")(first_input_, to_tuple(desc.shape), to_tuple(desc.strides), static_cast<int>(desc.dtype));
}

nb::object Call::output(const Tensor& tensor, nb::handle out) {
  nb::object object = out.is_none() ? allocate(tensor.desc()) : nb::borrow(out);
  const Array& array = add_array("out", object);
  if (!array.writable()) invalid("'out' is read-only");
  graph_.output(tensor, array.desc());
  bindings_.push_back({tensor, array.data()});
  return object;
}

std::string_view Call::run() {
  const bool on_cpu = arrays_.front().device().kind() == DeviceKind::cpu;
  const Device device = arrays_.front().device(on_cpu ? nb::cast<int>(host_.attr("threads")()) : 0);
  const Stream stream = arrays_.front().stream();
  const BuildOptions options = engine_choice();

  nb::object scratch;  // Declared first, so that it is dropped with the GIL held.
  const nb::gil_scoped_release unlocked;
  const Plan plan = graph_.build(device, options);
  if (on_cpu || plan.workspace_size() == 0) {
    plan.execute(bindings_, Buffer(device, plan.workspace_size()), stream);
  } else {
    // The framework's allocator knows not to reuse the memory before the stream has done with it.
    void* workspace = nullptr;
    {
      const nb::gil_scoped_acquire locked;
      scratch = allocate({DType::f32, {ceil_div(static_cast<i64>(plan.workspace_size()), 4)}});
      workspace = Array("workspace", scratch).data();
    }
    plan.execute(bindings_, workspace, stream);
  }
  const std::vector<StepInfo> steps = plan.steps();
  return steps.empty() ? "none" : steps.back().engine;
}

}  // namespace fusium::python

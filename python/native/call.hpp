#pragma once

#include <optional>
#include <vector>

#include "array.hpp"

namespace fusium::python {

/// The engines that Python's functions may use. Only code that holds the GIL touches it.
BuildOptions& engine_choice();

/// One call of a Python function: a graph over its arrays, built and run at once.
class Call {
 public:
  /// `host` is a fusium._arrays.Host, which makes arrays of the caller's kind.
  explicit Call(nb::handle host) : host_(host) {}

  [[nodiscard]] Graph& graph() { return graph_; }

  /// The first input decides the device.
  Tensor input(std::string_view name, nb::handle object);
  /// Sends `tensor` into `out`, or into a new array if that is None. Returns the array.
  nb::object output(const Tensor& tensor, nb::handle out = nb::none());

  /// Returns the name of the engine that ran the last step, or "none" if there was nothing to compute.
  std::string_view run();

 private:
  const Array& add_array(std::string_view name, nb::handle object);
  [[nodiscard]] nb::object allocate(const TensorDesc& desc) const;

  nb::handle host_;
  nb::handle first_input_;
  Graph graph_;
  std::vector<Array> arrays_;
  std::vector<Binding> bindings_;
};

}  // namespace fusium::python

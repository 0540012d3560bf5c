#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "array.hpp"

namespace fusium::python {

/// Sets the engines that Python's functions may use, and returns the choice that was in force.
BuildOptions exchange_engine_choice(const BuildOptions& choice);

/// One call of a Python function. Calls that agree in their arrays' descriptions and in their options share a plan.
class Call {
 public:
  /// Adds nodes to a graph whose inputs are the call's, and returns the results.
  using Define = std::function<std::vector<Tensor>(Graph&, std::span<const Tensor> inputs)>;

  /// `host` is a fusium._arrays.Host, which makes arrays of the caller's kind.
  Call(std::string_view function, nb::handle host);

  /// The first input decides the device. `name` must outlive the call.
  void input(std::string_view name, nb::handle object);
  /// After the inputs: where the first result goes, unless it is None.
  void output(nb::handle out);

  /// Whatever else `define` depends on.
  template <class T>
    requires std::is_scalar_v<T>
  void option(T value) {
    key_.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  /// Returns a list of the results, and last the name of the engine that ran the last step ("none" if there was none).
  nb::object run(const Define& define);

  struct Prepared;

 private:
  struct Argument {
    std::string_view name;
    nb::handle object;
    Array array;
  };

  [[nodiscard]] std::shared_ptr<const Prepared> prepare(const Define& define, const Device& device) const;

  nb::handle host_;
  std::string key_;
  std::vector<Argument> arguments_;
  bool has_output_ = false;
};

}  // namespace fusium::python

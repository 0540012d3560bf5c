#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "array.hpp"

namespace fusium::python {

/// Sets the engines that Python's functions may use, and returns the choice that was in force.
BuildOptions exchange_engine_choice(const BuildOptions& choice);

struct PreparedCall;
using PlanCache = std::unordered_map<std::string, std::shared_ptr<const PreparedCall>>;

/// fusium.constant's result. The plans that use it are kept in it, so that they do not keep its packed forms alive.
struct ConstantArray {
  explicit ConstantArray(nb::handle object);
  ConstantArray(nb::handle object, const Array& memory);

  nb::object array;
  void* data;
  Constant constant;
  PlanCache plans;
};

/// Runs a plan on the stream of `like`, an array on its device, with a workspace from `host`.
void execute(const Plan& plan, std::span<const Binding> bindings, nb::handle host, nb::handle like, Stream stream);

/// One call of a Python function. Calls that agree in their arrays' descriptions and in their options share a plan.
class Call {
 public:
  /// Adds nodes to a graph whose inputs are the call's, and returns the results.
  using Define = std::function<std::vector<Tensor>(Graph&, std::span<const Tensor> inputs)>;

  /// `host` is a fusium._arrays.Host, which makes arrays of the caller's kind.
  Call(std::string_view function, nb::handle host);

  /// The first input decides the device. `name` must outlive the call.
  void input(std::string_view name, nb::handle object);
  /// Inputs by name. `nibbles` has the type and the columns of those whose bytes hold 4-bit elements.
  void inputs(const nb::dict& arrays, const nb::dict& nibbles);
  /// If the floating input `part` is the first columns of the input `whole`, forgets it and returns how many.
  std::optional<std::int64_t> drop_if_columns_of(std::string_view part, std::string_view whole);
  /// An input that may be a ConstantArray. A call has at most one. Returns the array.
  nb::handle weight(nb::handle object);
  /// After the inputs: where the first result goes; or the Layout that it gets; or None; or a rule, see `ask_rule`.
  void output(nb::handle out);
  /// For `define`. If the output is a Python function, has it choose the Layout. Calls share a plan only if they have
  /// the same function, so its answer must follow from what else they agree in.
  template <class... Arguments>
  void ask_rule(const Arguments&... arguments) {
    if (rule_.is_valid()) layout_ = nb::cast<Layout>(rule_(arguments...));
  }

  /// Whatever else `define` depends on.
  template <class T>
    requires std::is_scalar_v<T>
  void option(T value) {
    key_.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  template <class T>
  void option(const std::optional<T>& value) {
    option(value.has_value());
    if (value) option(*value);
  }
  template <class... Ts>
  void option(const std::tuple<Ts...>& values) {
    std::apply([&](const auto&... value) { (option(value), ...); }, values);
  }
  /// An option that is a Python integer, or nested lists and tuples of them.
  void integers(nb::handle values);

  /// Returns a list of the results, and last the name of the engine that ran the last step ("none" if there was none).
  nb::object run(const Define& define);

 private:
  struct Argument {
    std::string_view name;
    nb::handle object;
    Array array;
  };

  void add(Argument&& argument);
  [[nodiscard]] std::shared_ptr<const PreparedCall> prepare(const Define& define, const Device& device) const;

  nb::handle host_;
  std::string key_;
  std::vector<Argument> arguments_;
  ConstantArray* constant_ = nullptr;
  std::size_t constant_index_ = 0;
  bool has_output_ = false;
  std::optional<Layout> layout_;
  nb::handle rule_;
};

}  // namespace fusium::python

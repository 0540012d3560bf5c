// fusium._native. Its signatures are in _native.pyi.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings.hpp"
#include "call.hpp"
#include "core/fail.hpp"
#include "graph/engines.hpp"

namespace fusium::python {
namespace {

void translate_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    constexpr std::array codes{"invalid_argument", "unsupported", "device", "out_of_memory"};
    const nb::object type = nb::module_::import_("fusium._errors").attr("Error");
    PyErr_SetObject(type.ptr(), type(error.what(), codes.at(static_cast<std::size_t>(error.code()))).ptr());
  }
}

std::vector<std::pair<std::string, std::string>> list_devices() {
  std::vector<std::pair<std::string, std::string>> listed;
  for (const Device& device : devices()) listed.emplace_back(device.name(), device.description());
  return listed;
}

std::vector<std::string_view> binary_ops() {
  std::vector<std::string_view> names;
  for (int op = fmt::underlying(Op::add); op < fmt::underlying(Op::accumulate); ++op)
    names.push_back(to_string(static_cast<Op>(op)));
  return names;
}

nb::object choose_engines(std::string engine, std::vector<std::string> prefer, std::vector<std::string> disable) {
  const BuildOptions choice{.engine = std::move(engine), .prefer = std::move(prefer), .disable = std::move(disable)};
  detail::check_engine_names(choice);
  const BuildOptions before = exchange_engine_choice(choice);
  return nb::make_tuple(before.engine, before.prefer, before.disable);
}

}  // namespace
}  // namespace fusium::python

NB_MODULE(_native, module) {
  using namespace fusium::python;
  nb::register_exception_translator(translate_error);
  module.attr("VERSION") = FUSIUM_VERSION;
  module.attr("MAX_HEAD_SIZE") = fusium::SdpaProblem::kMaxHeadSize;
  module.attr("BINARY_OPS") = binary_ops();
  bind_attention(module);
  bind_functions(module);
  bind_graph(module);
  bind_kernels(module);
  bind_timing(module);
  module.def("devices", list_devices);
  module.def("exchange_engine_choice", choose_engines);
}

// fusium._native. Its signatures are in _native.pyi.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "call.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/compiler.hpp"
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

nb::object sdpa(nb::handle host, nb::handle q, nb::handle k, nb::handle v, int causal, std::optional<double> scale,
                bool invert_scale, bool return_lse, nb::handle out) {
  Call call("sdpa", host);
  call.option(causal);
  call.option(scale.has_value());
  call.option(scale.value_or(0));
  call.option(invert_scale);
  call.option(return_lse);
  call.input("q", q);
  call.input("k", k);
  call.input("v", v);
  call.output(out);
  return call.run([&](Graph& graph, std::span<const Tensor> in) {
    const auto [o, lse] = graph.sdpa(
        in[0], in[1], in[2], {.causal = static_cast<Causal>(causal), .scale = scale, .invert_scale = invert_scale});
    return return_lse ? std::vector{o, lse} : std::vector{o};
  });
}

std::vector<std::pair<std::string, std::string>> list_devices() {
  std::vector<std::pair<std::string, std::string>> listed;
  for (const Device& device : devices()) listed.emplace_back(device.name(), device.description());
  return listed;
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
  using nb::literals::operator""_a;
  nb::register_exception_translator(translate_error);
  module.def("sdpa", sdpa, "host"_a, "q"_a.none(), "k"_a.none(), "v"_a.none(), "causal"_a, "scale"_a.none(),
             "invert_scale"_a, "return_lse"_a, "out"_a.none());
  module.def("devices", list_devices);
  module.def("exchange_engine_choice", choose_engines);
  module.def("add_compiler_folders", fusium::cuda::add_compiler_folders);
}

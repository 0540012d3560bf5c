// The parts of the module, and the options as both of them take them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <fusium/fusium.hpp>
#include <span>

namespace fusium::python {

namespace nb = nanobind;

/// Post-ops as fusium._options.PostOps has them: a name, a and b. Binary ones take their operands from a list, in
/// order.
using PostSpec = std::vector<std::tuple<std::string_view, std::optional<double>, std::optional<double>>>;

/// fusium._options.Geometry: stride, padding before and after, dilation, output padding, groups, and whether
/// transposed.
using Sizes = std::vector<std::int64_t>;
using Geometry = std::tuple<Sizes, Sizes, Sizes, Sizes, Sizes, std::int64_t, bool>;

/// Adds a conv node, or a linear one if there is no geometry.
Tensor add_weighted(Graph& graph, const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                    const PostSpec& post, std::span<const Tensor> others, const std::optional<Geometry>& geometry,
                    bool tf32, const std::string& name);

void bind_functions(nb::module_& module);
void bind_graph(nb::module_& module);

}  // namespace fusium::python

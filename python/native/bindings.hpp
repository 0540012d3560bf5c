// The parts of the module, and the options as both of them take them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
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

/// Adds a conv_backward node, or a linear_backward one. Returns the gradients of x, the weight and the bias.
std::vector<Tensor> add_weighted_backward(Graph& graph, const Tensor& dy, const Tensor& x, const Tensor& weight,
                                          const std::optional<Geometry>& geometry, bool tf32, const std::string& name);

/// A node's tensors, by the names of Python's arguments. Quantized ones add "<name>.scales" and "<name>.zero_points".
using NamedTensors = std::map<std::string, Tensor>;

/// fusium._attention.Settings: causal, scale, invert_scale, the window's two sides, softcap and dropout.
using AttentionSpec = std::tuple<int, std::optional<double>, bool, std::optional<std::int64_t>,
                                 std::optional<std::int64_t>, std::optional<double>, double>;
/// Dropout's seed and offset, to which a tensor "seed" is added.
using Seed = std::tuple<std::uint64_t, std::uint64_t>;

/// fusium._quantized.Format: the data's type, a Per or else the columns of a group, and the scales' and zero points'
/// types.
using QuantizeSpec = std::tuple<int, std::optional<int>, std::int64_t, int, std::optional<int>>;

/// Returns the output, the LSE and its rest.
std::vector<Tensor> add_sdpa(Graph& graph, const NamedTensors& tensors, const AttentionSpec& spec, const Seed& seed,
                             const std::string& name);
/// `tensors` also has "o", "lse" and "d_o", and may have "lse_rest" and "d_lse". The gradients have their inputs'
/// names.
NamedTensors add_sdpa_backward(Graph& graph, const NamedTensors& tensors, const AttentionSpec& spec, const Seed& seed,
                               bool deterministic, const std::string& name);
void add_store(Graph& graph, const NamedTensors& tensors, const std::string& name);
/// Returns the data, the scales and any zero points.
std::vector<Tensor> add_quantize(Graph& graph, const Tensor& x, const QuantizeSpec& spec, const std::string& name);
/// `parts` has each one's output and LSE in turn, and so has the result.
std::vector<Tensor> add_merge(Graph& graph, std::span<const Tensor> parts, const std::string& name);

void bind_attention(nb::module_& module);
void bind_functions(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_timing(nb::module_& module);

}  // namespace fusium::python

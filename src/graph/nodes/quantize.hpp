#pragma once

#include <fusium/options.hpp>

#include "graph/nodes/kv_cache.hpp"

namespace fusium::detail {

KvValues add_quantize(GraphState& graph, const Value& x, DType dtype, const QuantizeOptions& options);

}  // namespace fusium::detail

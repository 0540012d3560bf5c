#include "graph/nodes/zeros.hpp"

#include "core/tensor.hpp"
#include "graph/nodes/weighted.hpp"

namespace fusium::detail {

// Zeros are what a linear layer makes of no inputs, so engines need no problem of their own for them.
void lower_zeros(const Value& value, std::vector<Call>& calls) {
  const auto view = [&](const TensorDesc& desc) {
    return Value{.name = value.name, .desc = desc, .viewed = value.locate()};
  };
  const Value y = view(value.desc.rank() > 0 ? value.desc : broadcast_to(value.desc, {1}));
  Dims rows = y.desc.shape;
  rows[-1] = 0;
  const Value x = view(broadcast_to({y.desc.dtype, {}, Dims(), y.desc.alignment}, rows));
  const Value weight = view(broadcast_to({y.desc.dtype, {}, Dims(), y.desc.alignment}, {y.desc.shape[-1], 0}));

  GraphState scratch;
  add_linear(scratch, value.name, {.x = x, .weight = weight, .bias = nullptr, .post = {}}, false);
  dynamic_cast<const ChainNode&>(*scratch.nodes.back())
      .lower_with({.name = value.name, .links = {}, .result = &y}, calls);
}

}  // namespace fusium::detail

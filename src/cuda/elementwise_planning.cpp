#include "cuda/elementwise_planning.hpp"

#include <fmt/format.h>

#include <bit>

#include "cuda/chain_planning.hpp"
#include "cuda/kernels/elementwise_config.hpp"

namespace fusium::cuda {

Program plan_elementwise(const ElementwiseProblem& p) {
  ElementwiseGeometry g{};
  g.x = tensor_ref(p.x);
  g.y = tensor_ref(p.y);
  g.length = p.y.shape[4];
  g.rows = static_cast<int>(p.y.elements() / g.length);
  const i64 runs = ceil_div(g.length, kElementwiseRun);
  g.lanes_log2 = std::bit_width(static_cast<u32>(lesser(runs, kElementwiseThreads) - 1));
  g.blocks_in_row = static_cast<int>(ceil_div(runs, 1 << g.lanes_log2));
  for (int d = 1; d < 4; ++d) g.sizes[d - 1] = static_cast<int>(p.y.shape[d]);

  const auto access_of = [](const TensorDesc& tensor) {
    return runs_aligned(tensor, 4, 16) ? Access::vectors : Access::elements;
  };
  Program program;
  program.add({.name = "elementwise",
               .type = fmt::format("Elementwise<{}, {}, {}, {}, {}>", to_string(p.x.dtype), to_source(access_of(p.x)),
                                   to_string(p.y.dtype), to_source(access_of(p.y)), chain_type(p.post, access_of))},
              {.blocks = ceil_div(g.rows, kElementwiseThreads >> g.lanes_log2) * g.blocks_in_row.value,
               .threads = kElementwiseThreads},
              [g, chain = ChainBinder(p.post, p.y.dtype)](const Arguments& arguments) {
                ElementwiseParams<HostChain> params;
                params.geometry = g;
                params.geometry.x.data = arguments.operands[ElementwiseProblem::kX];
                params.geometry.y.data = arguments.operands[ElementwiseProblem::kY];
                chain.bind(arguments.operands.subspan(ElementwiseProblem::kFirstOther), params.chain);
                return params;
              });
  return program;
}

}  // namespace fusium::cuda

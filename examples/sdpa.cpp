// Attention through the graph API.
//
//   sdpa [--dtype f32|f16|bf16] [--layout bhsd|bshd] [--device cpu|cuda|cuda:N] [--engine NAME] [--verify-cpu]
#include <fusium/fusium.hpp>

#include "common.hpp"

namespace {

example::Result attend(fusium::DType dtype, fusium::Layout layout, const fusium::Device& device,
                       const std::string& engine) {
  const fusium::TensorDesc desc(dtype, {2, 4, 128, 128}, layout);  // Batch, heads, length, head size.

  fusium::Graph graph;
  const auto q = graph.input("q", desc);
  const auto k = graph.input("k", desc);
  const auto v = graph.input("v", desc);
  const auto o = graph.sdpa(q, k, v).o;
  graph.output(o);
  const fusium::Plan plan = graph.build(device, {.engine = engine});

  const fusium::Buffer q_data = example::random_buffer(device, desc, 1);
  const fusium::Buffer k_data = example::random_buffer(device, desc, 2);
  const fusium::Buffer v_data = example::random_buffer(device, desc, 3);
  const fusium::Buffer o_data(device, o.desc().bytes());
  const fusium::Buffer workspace(device, plan.workspace_size());
  const double microseconds =
      example::time_calls(plan, [&] { plan.execute({{q, q_data}, {k, k_data}, {v, v_data}, {o, o_data}}, workspace); });
  return {example::engines_of(plan), microseconds, example::read(o_data, o.desc())};
}

}  // namespace

int main(int argc, char** argv) {
  return example::run_all({{"Attention", attend, {{"bhsd", fusium::Layout::bhsd}, {"bshd", fusium::Layout::bshd}}}},
                          argc, argv);
}

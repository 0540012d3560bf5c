#include <cstdio>
#include <fusium/fusium.hpp>

int main() {
  fusium::Graph graph;
  const auto x = graph.input("x", {fusium::DType::f32, {1, 2}});
  const auto weight = graph.input("weight", {fusium::DType::f32, {1, 2}});
  const auto y = graph.linear(x, weight);
  graph.output(y);
  const fusium::Plan plan = graph.build(fusium::Device::cpu());
  alignas(16) const float numbers[] = {3, 4};
  alignas(16) float result = 0;
  const fusium::Buffer workspace(plan.device(), plan.workspace_size());
  plan.execute({{x, {numbers}}, {weight, {numbers}}, {y, {&result}}}, workspace);
  try {
    graph.reshape(x, {3});
  } catch (const fusium::Error&) {
    std::printf("%g, and an error is caught\n", result);
  }
}

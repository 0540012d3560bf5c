// What Plan::execute costs the host, beside the launch that it ends in.
#include <algorithm>
#include <chrono>
#include <limits>

#include "bindings.hpp"
#include "cuda/engines.hpp"
#include "cuda/runtime/launcher.hpp"
#include "graph/engines.hpp"
#include "graph/lower.hpp"

namespace fusium::python {
namespace {

/// Makes too few calls to fill the GPU's queue, so that none waits.
template <class Enqueue>
double microseconds_to(const Device& device, const Enqueue& enqueue) {
  constexpr int kCalls = 200;
  device.synchronize();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kCalls; ++i) enqueue();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / kCalls;
}

/// Returns the least times of `execute` and of its launches with their parameters ready, for a small attention.
std::tuple<double, double> time_execute(int index) {
  const Device device = Device::cuda(index);
  const TensorDesc desc(DType::f16, {2, 4, 128, 128});
  Graph graph;
  const Tensor q = graph.input("q", desc), k = graph.input("k", desc), v = graph.input("v", desc);
  const Tensor o = graph.sdpa(q, k, v).o;
  graph.output(o);
  const Plan plan = graph.build(device);
  const Buffer input(device, desc.bytes()), output(device, desc.bytes()), workspace(device, plan.workspace_size());

  cuda::Gpu& gpu = cuda::Gpu::at(index);
  const cuda::Gpu::Scope scope(gpu);
  const detail::Call call = detail::lower(detail::state_of(graph)).front();
  const auto& engine = dynamic_cast<const cuda::GpuEngine&>(detail::EngineOrder(device, {}).choose(call));
  cuda::Operands operands{};
  for (const auto operand : {SdpaProblem::kQ, SdpaProblem::kK, SdpaProblem::kV})
    operands[operand] = static_cast<std::byte*>(input.data());
  operands[SdpaProblem::kO] = static_cast<std::byte*>(output.data());
  struct Ready {
    alignas(128) std::array<std::byte, cuda::kMaxParamBytes> params;
    CUfunction function;
    cuda::Grid grid;
  };
  std::vector<Ready> launches;
  for (const cuda::Launch& launch : engine.plan(call.problem, gpu.info()).launches) {
    Ready& ready =
        launches.emplace_back(Ready{.params = {}, .function = gpu.function(launch.kernel), .grid = launch.grid});
    launch.write_params({.operands = operands, .workspace = static_cast<std::byte*>(workspace.data())},
                        ready.params.data());
  }

  const auto execute = [&] { plan.execute({{q, input}, {k, input}, {v, input}, {o, output}}, workspace); };
  const auto launch = [&] {
    for (Ready& ready : launches) cuda::enqueue(gpu, ready.function, ready.grid, ready.params.data(), nullptr);
  };
  double whole = std::numeric_limits<double>::infinity();
  double bare = whole;
  for (int round = 0; round < 50; ++round) {
    whole = std::min(whole, microseconds_to(device, execute));
    bare = std::min(bare, microseconds_to(device, launch));
  }
  device.synchronize();
  return {whole, bare};
}

}  // namespace

void bind_timing(nb::module_& module) { module.def("time_execute", time_execute); }

}  // namespace fusium::python

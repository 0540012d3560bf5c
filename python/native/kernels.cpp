// The GPU kernels that a graph needs, their compiler and their cache. The GPU need not be there.
#include "bindings.hpp"
#include "cuda/engines.hpp"
#include "cuda/runtime/compiler.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/gpu.hpp"
#include "graph/engines.hpp"
#include "graph/lower.hpp"

namespace fusium::python {
namespace {

/// fusium._kernels.Gpu.
using GpuSpec = std::tuple<int, int, int, i64>;
/// fusium._kernels.Launch: the kernel's type and source, blocks, threads and shared bytes.
using LaunchSpec = std::tuple<std::string, std::string, int, int, int>;
/// Each engine's answer, and the launches of the first that accepts.
using StepSpec = std::tuple<std::vector<std::string>, std::vector<LaunchSpec>>;

GpuSpec spec_of(const cuda::GpuInfo& gpu) { return {gpu.arch, gpu.multiprocessors, gpu.shared_bytes, gpu.l2_bytes}; }

std::vector<StepSpec> outline(const Graph& graph, const GpuSpec& spec) {
  const auto gpu = std::make_from_tuple<cuda::GpuInfo>(spec);
  std::vector<StepSpec> steps;
  for (const detail::Call& call : detail::lower(detail::state_of(graph))) {
    auto& [answers, launches] = steps.emplace_back();
    for (const Engine* any : detail::gpu_engines()) {
      const auto& engine = dynamic_cast<const cuda::GpuEngine&>(*any);
      const Refusal refusal = engine.check(call.problem, gpu);
      answers.push_back(to_string(EngineAnswer{
          .node = call.node, .engine = engine.name(), .accepted = !refusal, .reason = refusal.value_or("")}));
      if (refusal || !launches.empty()) continue;
      for (const auto& [kernel, grid, write_params] : engine.plan(call.problem, gpu).launches)
        launches.emplace_back(kernel.type, kernel.text(), grid.blocks, grid.threads, grid.shared_bytes);
    }
  }
  return steps;
}

/// Only for graphs that are never built.
Tensor constant_without_data(Graph& graph, std::string name, const TensorDesc& desc) {
  alignas(TensorDesc::default_alignment) static constexpr std::byte kUnread{};
  return graph.constant(std::move(name), Constant(desc, Device::cpu(), &kUnread));
}

std::vector<std::string> cache_files() {
  const std::vector<std::filesystem::path> files = cuda::DiskCache().files();
  return {files.begin(), files.end()};
}

void announce_compilation() {
  const nb::gil_scoped_acquire locked;
  nb::module_::import_("fusium._runtime").attr("announce_compilation")();
}

}  // namespace

void bind_kernels(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  cuda::before_next_compilation(announce_compilation);
  module.def("add_compiler_folders", cuda::add_compiler_folders);
  module.def("describe_compiler", cuda::describe_compiler);
  module.def("start_driver", [] { cuda::driver(); });
  module.def("engines", [](int device) { return engines(device < 0 ? Device::cpu() : Device::cuda(device)); });
  module.def("synchronize", [](int gpu) { Device::cuda(gpu).synchronize(); }, unlocked);
  module.def("cache_folder", [] { return cuda::DiskCache::default_folder().string(); });
  module.def("cache_files", cache_files);
  module.def("describe_gpu", [](int index) { return spec_of(cuda::Gpu::at(index).info()); });
  module.def("known_gpus", [] {
    return std::map<std::string, GpuSpec>{
        {"h100", spec_of(cuda::kH100)}, {"a100", spec_of(cuda::kA100)}, {"a10", spec_of(cuda::kA10)}};
  });
  module.def("constant_without_data", constant_without_data);
  module.def("outline", outline);
  module.def("is_compiled", [](const std::string& source, int arch) { return cuda::is_compiled(source, arch); });
  module.def("compile", [](const std::string& source, int arch) { cuda::compile(source, arch); }, unlocked);
}

}  // namespace fusium::python

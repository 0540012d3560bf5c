#include "cuda/runtime/launcher.hpp"

#include <array>

#include "cuda/runtime/driver.hpp"

namespace fusium::cuda {
namespace {

class LoadedProgram final : public Step {
 public:
  LoadedProgram(Program program, Gpu& gpu) : program_(std::move(program)), gpu_(gpu) {
    for (const Launch& launch : program_.launches) functions_.push_back(gpu.function(launch.kernel));
  }

  [[nodiscard]] std::size_t workspace_size() const override { return program_.workspace_size; }

  void run(const Arguments& arguments) const override {
    const Gpu::Scope scope(gpu_);
    for (std::size_t i = 0; i < functions_.size(); ++i) {
      alignas(128) std::array<std::byte, kMaxParamBytes> params;
      program_.launches[i].write_params(arguments, params.data());
      enqueue(gpu_, functions_[i], program_.launches[i].grid, params.data(), arguments.stream);
    }
  }

 private:
  Program program_;
  Gpu& gpu_;
  std::vector<CUfunction> functions_;
};

}  // namespace

std::unique_ptr<Step> load_program(Program program, Gpu& gpu) {
  return std::make_unique<LoadedProgram>(std::move(program), gpu);
}

void enqueue(const Gpu& gpu, CUfunction function, const Grid& grid, void* params, Stream stream) {
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (gpu.info().arch >= 90) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {.x = static_cast<unsigned>(grid.cluster), .y = 1, .z = 1};
  }
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(grid.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(grid.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = attributes.data(),
                              .numAttrs = count};
  check(driver().cuLaunchKernelEx(&config, function, &params, nullptr), "launch a kernel");
}

}  // namespace fusium::cuda

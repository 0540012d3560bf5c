#include "cuda/runtime/launcher.hpp"

#include <array>

#include "cuda/runtime/driver.hpp"

namespace fusium::cuda {
namespace {

class LoadedProgram final : public Step {
 public:
  LoadedProgram(Program program, Gpu& gpu) : program_(std::move(program)), gpu_(gpu) {
    for (const Launch& launch : program_.launches) functions_.push_back(gpu.function(launch.kernel));
    if (program_.packing && program_.packing->problem.constant) pack_constant(*program_.packing);
  }

  [[nodiscard]] std::size_t workspace_size() const override { return program_.workspace_size; }

  void run(const Arguments& given) const override {
    Arguments arguments = given;
    if (program_.packing)
      arguments.packed_weight = constant_ != nullptr ? constant_ : given.workspace + program_.packing->offset;
    launch(first_launch_, functions_.size(), arguments);
  }

 private:
  void launch(std::size_t begin, std::size_t end, const Arguments& arguments) const {
    const Gpu::Scope scope(gpu_);
    for (std::size_t i = begin; i < end; ++i) {
      alignas(128) std::array<std::byte, kMaxParamBytes> params;
      program_.launches[i].write_params(arguments, params.data());
      enqueue(gpu_, functions_[i], program_.launches[i].grid, params.data(), arguments.stream);
    }
  }

  void pack_constant(const Packing& packing) {
    const Gpu::Aside aside(gpu_);
    constant_ =
        packing.problem.packed_constant(packing.format, packing.bytes, [&](const std::byte* weight, std::byte* target) {
          std::array<std::byte*, ConvProblem::kFirstOther> operands{};
          operands[ConvProblem::kWeight] = const_cast<std::byte*>(weight);
          launch(0, packing.launches, {.operands = operands, .stream = aside.stream(), .packed_weight = target});
          gpu_.synchronize(aside.stream());
        });
    first_launch_ = packing.launches;
  }

  Program program_;
  Gpu& gpu_;
  std::vector<CUfunction> functions_;
  std::byte* constant_ = nullptr;
  std::size_t first_launch_ = 0;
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

// Runs graphs on host tensors, on any engine.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <fusium/fusium.hpp>
#include <string>
#include <vector>

#include "support/host_tensor.hpp"

#define REQUIRE_GPU() \
  if (fusium::devices().size() < 2) GTEST_SKIP() << "there is no GPU here"

namespace fusium::test {

struct Target {
  Device device;
  std::string engine;
};

inline Target reference() { return {.device = Device::cpu(), .engine = "reference"}; }

/// Calls `body` for the simd engine on each instruction set that this processor runs, with various thread counts.
void for_each_cpu_target(const std::function<void(const Target&)>& body);
/// Calls `body` for each engine of the first GPU.
void for_each_gpu_target(const std::function<void(const Target&)>& body);

/// A copy of the tensor's whole storage.
Buffer upload(const Device& device, const HostTensor& tensor);

using HostBindings = std::vector<std::pair<Tensor, HostTensor*>>;

/// Builds the graph and runs it twice on copies of the tensors, with a workspace full of NaN and then a used one.
/// Checks that both runs give the same bits, where that is promised, and that nothing else is written. Returns false if
/// the engine refuses.
bool run(const Graph& graph, const Target& target, const HostBindings& inputs, const HostBindings& outputs);

/// Whether `call` throws an Error with this code, whose message has all these parts.
testing::AssertionResult throws(const std::function<void()>& call, ErrorCode code,
                                const std::vector<std::string>& parts);

}  // namespace fusium::test

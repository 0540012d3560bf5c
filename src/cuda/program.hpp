// What a planner returns: the launches that solve a problem. Making one needs no GPU.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <new>
#include <vector>

#include "core/engine.hpp"
#include "cuda/kernel_source.hpp"

namespace fusium::cuda {

/// The most that a kernel's parameters may take.
constexpr std::size_t kMaxParamBytes = 4096;

struct Grid {
  int blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  int cluster = 1;  ///< Blocks in a cluster.
};

/// On Hopper and later a launch may begin before the one ahead of it has ended, so every kernel calls
/// wait_for_previous_kernel() before it touches global memory.
struct Launch {
  KernelSource kernel;
  Grid grid;
  std::function<void(const Arguments&, void* params)> write_params;
};

/// A weight's packed form, which the program's first launches write.
struct Packing {
  ConvProblem problem;
  std::string format;
  std::size_t bytes;
  std::size_t launches;
  std::size_t offset;  ///< In the workspace, unless the weight is a constant.
};

using Operands = std::array<std::byte*, kMaxOperands>;

struct Program {
  std::vector<Launch> launches;
  std::optional<Packing> packing;
  std::size_t workspace_size = 0;

  /// `make_params` maps one run's Arguments to the kernel's Params.
  template <class MakeParams>
  void add(KernelSource kernel, Grid grid, const MakeParams& make_params) {
    using Params = std::invoke_result_t<MakeParams, const Arguments&>;
    static_assert(sizeof(Params) <= kMaxParamBytes && std::is_trivially_copyable_v<Params>);
    launches.push_back({std::move(kernel), grid, [=](const Arguments& arguments, void* params) {
                          new (params) Params(make_params(arguments));
                        }});
  }

  /// Has the launches from `first` on see other operands: change(arguments, operands) edits a copy of a run's own.
  template <class Change>
  void rebind(Change change, std::size_t first = 0) {
    for (Launch& launch : std::span(launches).subspan(first)) {
      launch.write_params = [change, write = std::move(launch.write_params)](const Arguments& given, void* params) {
        Operands operands{};
        std::ranges::copy(given.operands, operands.begin());
        change(given, operands);
        Arguments arguments = given;
        arguments.operands = operands;
        write(arguments, params);
      };
    }
  }

  /// Says that the launches so far pack the weight into Arguments::packed_weight. A constant is packed once, when the
  /// program is loaded, and any other weight on every run.
  void end_packing(const ConvProblem& problem, std::string format, std::size_t bytes) {
    packing = {problem, std::move(format), bytes, launches.size(), problem.constant ? 0 : reserve(bytes)};
  }

  /// Sets `bytes` of the workspace aside, and returns their offset.
  std::size_t reserve(std::size_t bytes) {
    const std::size_t offset = round_up(workspace_size, kWorkspaceAlignment);
    workspace_size = offset + bytes;
    return offset;
  }
};

}  // namespace fusium::cuda

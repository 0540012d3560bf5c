// CUDA C++ to machine code, by NVRTC. Needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/cache.hpp"

namespace fusium::cuda {

/// Compiles `source`, which may include the embedded headers, unless the cache has the result.
Binary compile(const std::string& source, int arch, const DiskCache& cache = DiskCache());

/// Whether `compile` would find the result in the cache.
bool is_compiled(const std::string& source, int arch, const DiskCache& cache = DiskCache());

/// Has `listener` called once, on the compiling thread, before the next kernel that is not in the cache.
void before_next_compilation(void (*listener)());

/// Loads NVRTC, and returns its version and path.
std::string describe_compiler();

/// Adds folders in which to look for libnvrtc, before the system's. Has no effect once it is loaded.
void add_compiler_folders(const std::vector<std::string>& folders);

}  // namespace fusium::cuda

// CUDA C++ to machine code, by NVRTC. Needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/cache.hpp"

namespace fusium::cuda {

/// Compiles `source`, which may include the embedded headers, unless the cache has the result.
Binary compile(const std::string& source, int arch, const DiskCache& cache = DiskCache());

/// Adds folders in which to look for libnvrtc, before the system's. Has no effect once it is loaded.
void add_compiler_folders(const std::vector<std::string>& folders);

}  // namespace fusium::cuda

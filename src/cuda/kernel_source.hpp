#pragma once

#include <fusium/tensor.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace fusium::cuda {

/// A warpgroup matrix instruction, 64 rows by `columns`. Its wrapper names each accumulator register, so it is
/// generated.
struct WgmmaShape {
  DType dtype;  ///< f32 stands for TF32.
  int columns;

  friend bool operator==(const WgmmaShape&, const WgmmaShape&) = default;
};

/// One instantiation of a kernel template. Nothing in it comes from users' text.
struct KernelSource {
  std::string_view name;  ///< The kernel is in cuda/kernels/<name>.cuh, and profilers show it as fusium_<name>.
  std::string type;       ///< The template with its arguments. It has Params, kMaxThreads, kMinBlocks and run().
  std::vector<WgmmaShape> wgmma{};

  /// The translation unit.
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string entry_point() const;
};

}  // namespace fusium::cuda

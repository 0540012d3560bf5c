#include "cuda/kernel_source.hpp"

#include <fmt/ranges.h>

#include <algorithm>

namespace fusium::cuda {
namespace {

/// `pattern` for each index in [begin, end), with commas between.
std::string repeat(fmt::format_string<int&> pattern, int begin, int end) {
  std::vector<std::string> items;
  for (int i = begin; i < end; ++i) items.push_back(fmt::format(pattern, i));
  return fmt::format("{}", fmt::join(items, ", "));
}

std::string wgmma_wrapper(const WgmmaShape& shape) {
  const bool tf32 = shape.dtype == DType::f32;
  const int n = shape.columns / 2;  // The accumulators are operands 0 to n - 1.
  const std::string instruction =
      fmt::format("wgmma.mma_async.sync.aligned.m64n{0}k{1}.f32.{2}.{2} {{{3}}}", shape.columns, tf32 ? 8 : 16,
                  tf32 ? "tf32" : to_string(shape.dtype), repeat("%{}", 0, n));
  return fmt::format(
      R"(
template <>
struct Wgmma<{type}, {columns}> {{
  template <Major kA, Major kB>
  static __device__ __forceinline__ void run(float* d, u64 a, u64 b, bool add) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{n}, 0; {instruction}, %{a}, %{b}, p, 1, 1{both_majors}; }}"
                 : {outputs} : "r"(int(add)), "n"(int(kB)), "l"(b), "l"(a), "n"(int(kA)));
  }}
  template <Major kB>
  static __device__ __forceinline__ void run(float* d, const u32* a, u64 b, bool add) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{n}, 0; {instruction}, {{{fragment}}}, %{b}, p, 1, 1{b_major}; }}"
                 : {outputs} : "r"(int(add)), "n"(int(kB)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }}
}};
)",
      fmt::arg("type", to_string(shape.dtype)), fmt::arg("columns", shape.columns), fmt::arg("n", n),
      fmt::arg("instruction", instruction), fmt::arg("b", n + 2), fmt::arg("a", n + 3),
      fmt::arg("fragment", repeat("%{}", n + 3, n + 7)), fmt::arg("outputs", repeat("\"+f\"(d[{}])", 0, n)),
      fmt::arg("both_majors", tf32 ? "" : fmt::format(", %{}, %{}", n + 4, n + 1)),
      fmt::arg("b_major", tf32 ? "" : fmt::format(", %{}", n + 1)));
}

}  // namespace

std::string KernelSource::entry_point() const { return fmt::format("fusium_{}", name); }

std::string KernelSource::text() const {
  std::string wrappers;
  for (auto shape = wgmma.begin(); shape != wgmma.end(); ++shape) {
    if (std::find(wgmma.begin(), shape, *shape) == shape) wrappers += wgmma_wrapper(*shape);
  }
  return fmt::format(R"(#include "cuda/kernels/{}.cuh"

namespace fusium::cuda {{
{}
using Kernel = {};

extern "C" __global__ void __launch_bounds__(Kernel::kMaxThreads, Kernel::kMinBlocks)
    {}(const __grid_constant__ Kernel::Params params) {{
  Kernel::run(params);
}}

}}
)",
                     name, wrappers, type, entry_point());
}

}  // namespace fusium::cuda

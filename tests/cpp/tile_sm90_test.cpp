// TMA's swizzle and wgmma's descriptors, on their own: small integer matrices, whose products are exact.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include "cuda/runtime/launcher.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "support/run.hpp"

namespace fusium::test {
namespace {

constexpr int kRows = 64;
constexpr int kDepth = 80;  // One panel and a part of the next.

// Computes A B four ways: A from shared memory or from registers, and B stored as (N, K) or as (K, N).
constexpr const char* kProbe = R"(
#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/tile_sm90.cuh"
namespace fusium::cuda {
template <int N, int K>
struct Probe {
  struct Params { TensorMap a, b_nk, b_kn; float* c; };
  static constexpr int kMaxThreads = 128, kMinBlocks = 1;
  static __device__ void run(const Params& p) {
    const SwizzledTile<f16, 64, K> a(0);
    const SwizzledTile<f16, N, K> nk(a.kBytes);
    const SwizzledTile<f16, K, N> kn(a.kBytes + nk.kBytes);
    const Barrier done{kn.panel(kn.kPanels)};
    wait_for_previous_kernel();
    if (threadIdx.x == 0) {
      done.init(1);
      publish_barriers();
      done.arrive_expecting(a.kBytes + nk.kBytes + kn.kBytes);
      for (int i = 0; i < a.kPanels; ++i) tma_load(a.panel(i), done, p.a, 64 * i, 0, 0, 0);
      for (int i = 0; i < nk.kPanels; ++i) tma_load(nk.panel(i), done, p.b_nk, 64 * i, 0, 0, 0);
      for (int i = 0; i < kn.kPanels; ++i) tma_load(kn.panel(i), done, p.b_kn, 64 * i, 0, 0, 0);
    }
    __syncthreads();
    done.wait(0);
    for (int way = 0; way < 4; ++way) {
      float c[N / 2] = {};
      for (int step = 0; step < K / 16; ++step) {
        u32 r[4];
        load_matrices(r, a.chunk(16 * warp_index() + lane_index() % 16, 2 * step + lane_index() / 16));
        begin_products();
        using Product = Wgmma<f16, N>;
        if (way == 0) Product::template run<Major::k, Major::k>(c, a.k_major(step), nk.k_major(step), true);
        if (way == 1) Product::template run<Major::k, Major::mn>(c, a.k_major(step), kn.mn_major(step), true);
        if (way == 2) Product::template run<Major::k>(c, r, nk.k_major(step), true);
        if (way == 3) Product::template run<Major::mn>(c, r, kn.mn_major(step), true);
        commit_products();
        wait_for_products<0>();
        pin(c);
      }
      for (int half = 0; half < 2; ++half) {
        store_row<true>(p.c + (64 * way + 16 * warp_index() + lane_row(half)) * N, 1, N, c, half);
      }
    }
  }
};
}
)";

struct ProbeParams {
  cuda::TensorMap a, b_nk, b_kn;
  void* c;
};

int a_at(int row, int k) { return (row * 7 + k * 3 + row * k) % 17 - 8; }
int b_at(int k, int column) { return (k * 5 + column * 11 + k * column) % 13 - 6; }

Buffer matrix(int rows, int columns, const std::function<int(int, int)>& at) {
  std::vector<float> values(rows * columns);
  for (int i = 0; i < rows * columns; ++i) values[i] = static_cast<float>(at(i / columns, i % columns));
  std::vector<u16> halves(values.size());
  convert(values.data(), DType::f32, halves.data(), DType::f16, values.size());
  Buffer buffer(Device::cuda(), 2 * halves.size());
  buffer.copy_from_host(halves.data(), buffer.size());
  return buffer;
}

cuda::TensorMap map_of(const Buffer& buffer, int rows, int columns) {
  return cuda::TensorMapShape(DType::f16, {{columns, 1, 64}, {rows, columns, rows}, {1, 0, 1}, {1, 0, 1}})
      .at(buffer.data());
}

class GpuTiles : public testing::TestWithParam<int> {};

TEST_P(GpuTiles, MultiplyExactly) {
  REQUIRE_GPU();
  cuda::Gpu& gpu = cuda::Gpu::at(0);
  if (gpu.info().arch != 90) GTEST_SKIP() << "the GPU is not a Hopper";
  const int columns = GetParam();
  const Buffer a = matrix(kRows, kDepth, a_at);
  const Buffer b_kn = matrix(kDepth, columns, b_at);
  const Buffer b_nk = matrix(columns, kDepth, [](int column, int k) { return b_at(k, column); });
  std::vector<float> c(std::size_t{4} * kRows * columns);
  const Buffer c_data(Device::cuda(), c.size() * sizeof(float));

  const cuda::KernelSource kernel{
      .name = "fragment", .type = fmt::format("Probe<{}, {}>", columns, kDepth), .wgmma = {{DType::f16, columns}}};
  CUfunction function = gpu.load(kProbe + kernel.text(), kernel.entry_point());
  const cuda::Gpu::Scope scope(gpu);
  ProbeParams params{map_of(a, kRows, kDepth), map_of(b_nk, columns, kDepth), map_of(b_kn, kDepth, columns),
                     c_data.data()};
  cuda::enqueue(gpu, function, {.threads = 128, .shared_bytes = 128 << 10}, &params, nullptr);
  c_data.copy_to_host(c.data(), c_data.size());

  for (int i = 0; i < std::ssize(c); ++i) {
    int expected = 0;
    for (int k = 0; k < kDepth; ++k) expected += a_at(i / columns % kRows, k) * b_at(k, i % columns);
    ASSERT_EQ(c[i], expected) << "way " << i / columns / kRows << ", row " << i / columns % kRows << ", column "
                              << i % columns;
  }
}

INSTANTIATE_TEST_SUITE_P(Columns, GpuTiles, testing::Values(40, 64, 72, 128, 256));

}  // namespace
}  // namespace fusium::test

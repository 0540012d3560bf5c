// What the CPU's attention promises beyond its results.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <span>

#include "support/run.hpp"
#include "support/sdpa_inputs.hpp"

namespace fusium::test {
namespace {

/// Floats that fault when they are read, except those that have been shown.
class HiddenFloats {
 public:
  explicit HiddenFloats(i64 count)
      : floats_(
            static_cast<float*>(mmap(nullptr, count * sizeof(float), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
            count) {}
  HiddenFloats(const HiddenFloats&) = delete;
  HiddenFloats& operator=(const HiddenFloats&) = delete;
  ~HiddenFloats() { munmap(floats_.data(), floats_.size_bytes()); }

  [[nodiscard]] float* data() const { return floats_.data(); }
  /// Whole pages.
  void show(i64 first, i64 count, float value) const {
    ASSERT_EQ(mprotect(&floats_[first], count * sizeof(float), PROT_READ | PROT_WRITE), 0);
    std::ranges::fill(floats_.subspan(first, count), value);
  }

 private:
  std::span<float> floats_;
};

TEST(CpuSdpa, DoesNotReadWhatAMaskHides) {
  constexpr i64 kKeys = 8192;
  constexpr i64 kColumns = 64;
  const HiddenFloats cache(kKeys * kColumns);
  std::vector<u8> shown(kKeys);
  for (const i64 first : {512, 4096}) {
    cache.show(first * kColumns, 1024 * kColumns, 2);
    std::fill_n(shown.begin() + first, 1024, 1);
  }

  for (const i64 rows : {1, 100}) {
    Graph graph;
    const Tensor q = graph.input("q", {DType::f32, {rows, kColumns}});
    const Tensor k = graph.input("k", {DType::f32, {kKeys, kColumns}});
    const Tensor v = graph.input("v", k.desc());
    const Tensor mask = graph.input("mask", {DType::boolean, {kKeys}});
    const Tensor o = graph.sdpa(q, k, v, {.mask = mask}).o;
    graph.output(o);
    for_each_cpu_target([&](const Target& target) {
      const Plan plan = graph.build(target.device, {.engine = target.engine});
      const std::vector<float> queries(rows * kColumns, 1);
      std::vector<float> result(rows * kColumns);
      plan.execute(
          {{q, queries.data()}, {k, cache.data()}, {v, cache.data()}, {mask, shown.data()}, {o, result.data()}},
          Buffer(target.device, plan.workspace_size()));
      EXPECT_EQ(result, std::vector<float>(rows * kColumns, 2));
    });
  }
}

TEST(CpuSdpa, GivesARowThatTwoSequencesClaimToTheFirst) {
  const SdpaCase c{.name = "",
                   .batch = 3,
                   .q_len = 200,
                   .options = {.causal = Causal::bottom_right},
                   .queries = ExtentsCase{.values = {0, 120, 50, 190}, .packed = true}};
  SdpaInputs inputs = make_inputs(c);
  Graph graph;
  const SdpaCase::Added added = c.add_to(graph);
  graph.output(added.result.o);
  const auto attend = [&](const Target& target) {
    HostTensor o(added.result.o.desc());
    EXPECT_TRUE(run(graph, target, bindings_of(added, inputs), {{added.result.o, &o}}));
    return o.values();
  };
  const std::vector<double> expected = attend(reference());
  for_each_cpu_target([&](const Target& target) { EXPECT_LE(relative_error(attend(target), expected), 3e-6); });
}

TEST(CpuSdpa, TheWorkspaceHoldsNeitherScoresNorACopyOfTheCache) {
  constexpr i64 kLength = 1 << 17;
  for (const i64 q_len : {i64{1}, kLength}) {
    const SdpaCase c{.name = "",
                     .heads = 32,
                     .kv_heads = 8,
                     .q_len = q_len,
                     .kv_len = kLength,
                     .mask = MaskCase{.pattern = Pattern::window},
                     .pages = PagesCase{.size = 16},
                     .k_quantization = QuantizationCase{.dtype = DType::u4}};
    Graph graph;
    graph.output(c.add_to(graph).result.o);
    EXPECT_LE(graph.build(Device::cpu({.threads = 2})).workspace_size(), (2U << 20) + 32 * q_len);
  }
}

}  // namespace
}  // namespace fusium::test

// store and quantize. Every engine must write the same bytes as the reference.
#include <gtest/gtest.h>

#include <cmath>

#include "support/kernels.hpp"
#include "support/trial.hpp"

namespace fusium::test {
namespace {

using enum DType;
constexpr ErrorCode kInvalid = ErrorCode::invalid_argument;

/// With `gap` elements between rows.
TensorDesc spaced(DType dtype, const Dims& shape, i64 gap, Layout layout = Layout::contiguous) {
  Dims wider = shape;
  wider[-1] += gap;
  return {dtype, shape, TensorDesc(dtype, wider, layout).strides};
}

struct Scene : Trial {
  /// Rows of very different sizes and, if `special`, some that are constant or not finite.
  Tensor tokens(const TensorDesc& desc, bool special = true) {
    const Tensor tensor = read("tokens", desc);
    HostTensor& x = inputs.back().second;
    x.fill_normal(1);
    x.transform([&](const Dims& at, double value) {
      const std::array ordinary{value, value + 5, value - 5, 1e-6 * value, 3e3 * value};
      const std::array odd{
          0.0, -2.5, at[-1] == 1 ? std::nan("") : value, at[-1] == 0 ? -HUGE_VAL : value, 1e37 * value, 1e-37 * value};
      const auto kind = static_cast<std::size_t>(at[-2] + (at.size() > 2 ? 3 * at[-3] : 0)) % (special ? 11 : 3);
      return kind < ordinary.size() ? ordinary[kind] : odd[kind - ordinary.size()];
    });
    return tensor;
  }
};

struct Case {
  std::string name;
  std::function<void(Scene&)> build;
};

Case quantizing(std::string name, const TensorDesc& x, DType dtype, const QuantizeOptions& options) {
  const auto build = [=](Scene& s) {
    const Per* per = std::get_if<Per>(&options.group);
    const Quantized result = s.graph.quantize(s.tokens(x, per == nullptr || *per == Per::token), dtype, options);
    s.output(result.data);
    s.output(result.quantization.scales);
    if (result.quantization.zero_points) s.output(*result.quantization.zero_points);
  };
  return {.name = std::move(name), .build = build};
}

/// Seven tokens of four sequences go into a pool of six pages of four, or into caches of sixteen.
struct Storing {
  TensorDesc cache;
  DType source = bf16;
  bool paged = false;
  bool by_token = false;
  std::function<Quantization(Scene&)> quantization{};

  void operator()(Scene& s) const {
    const Tensor tokens = s.tokens({source, {4, cache.shape[1], 7, cache.shape[3]}, Layout::bshd});
    const Tensor positions = by_token ? s.read("positions", {s32, {4, 7}}, {15, -1, 3, 16, 0, 9, -0x1p31, 0x1p31 - 1})
                                      : s.read("positions", {s64, {4}}, {2, -1, 11, 0x1p32 + 1});
    StoreOptions options;
    if (paged) options.page_table = s.read("table", {s32, {4, 4}}, {4, -1, 0, 6, 9, 9, 9, 3, 9, 9, 5, 1, 2, 9, 9, 9});
    if (quantization) options.quantization = quantization(s);
    s.graph.store(s.cache("cache", cache), tokens, positions, options);
  }
};

auto fitted(const TensorDesc& scales, const std::optional<TensorDesc>& zero_points = {}) {
  return [=](Scene& s) {
    Quantization result{.scales = s.cache("scales", scales)};
    if (zero_points) result.zero_points = s.cache("zero_points", *zero_points);
    return result;
  };
}

auto given(const TensorDesc& scales, const TensorDesc& zero_points) {
  return [=](Scene& s) {
    return Quantization{.scales = s.read("scales", scales, {0.25, 0.01, -0.3, 0, 2}),
                        .zero_points = s.read("zero_points", zero_points, {3, 0, 120, 7})};
  };
}

std::vector<Case> all_cases() {
  const auto around = [](double zero_point) {
    return [=](Scene& s) {
      return Quantization{.scales = s.cache("scales", {f16, {4, 3, 16, 2}}),
                          .zero_points = s.read("zero_point", {s32, {}}, {zero_point})};
    };
  };
  return {
      quantizing("u4_by_32", {bf16, {2, 3, 45, 128}, Layout::bshd}, u4, {.group = 32}),
      quantizing("odd_number_of_groups", {f16, {3, 45, 96}}, u4, {.group = 32}),
      quantizing("groups_of_three_runs", {f32, {3, 45, 72}}, s4, {.group = 24, .zero_points = true}),
      quantizing("groups_of_one_run", {f16, {45, 576}}, u8, {.group = 8, .zero_point_dtype = s4}),
      quantizing("widest_token", {bf16, {2, 23, 576}}, u4, {.scale_dtype = f16}),
      quantizing("s8_by_token", {f32, {2, 3, 45, 80}}, s8, {.scale_dtype = bf16}),
      quantizing("unsigned_without_zero_points", {f32, {45, 64}}, u8, {.zero_points = false}),
      quantizing("wide_zero_points", {f32, {45, 128}}, s8, {.group = 64, .zero_point_dtype = s32}),
      quantizing("groups_that_share_bytes", {f16, {3, 45, 90}}, u4, {.group = 3}),
      quantizing("transposed_and_odd", {f32, {3, 45, 7}, {315, 1, 45}, 4}, s8, {.group = 1, .zero_point_dtype = u4}),
      quantizing("batches_that_do_not_merge", {f16, {2, 3, 2, 5, 16}, {160, 320, 80, 16, 1}}, u4, {.group = 16}),
      quantizing("by_channel", {f16, {2, 3, 300, 72}, Layout::bshd}, u4, {.group = Per::channel}),
      quantizing("by_odd_channels", {f32, {9, 7}}, u8, {.group = Per::channel, .zero_point_dtype = u4}),
      quantizing("by_head", {bf16, {2, 3, 2, 50, 16}, {1600, 3200, 800, 16, 1}}, s4, {.group = Per::head}),
      quantizing("by_tensor", {f32, {2, 5, 700, 24}}, u8, {.group = Per::tensor}),
      quantizing("by_tensor_of_nothing", {f32, {2, 0, 3, 8}}, u4, {.group = Per::tensor}),
      quantizing("batch_past_65535", {f32, {66000, 1, 1, 2}}, s8, {}),
      quantizing("heads_past_65535", {f32, {66000, 1, 2}}, s8, {.group = Per::head}),
      {"plain", Storing{.cache = {bf16, {4, 3, 16, 128}}}},
      {"plain_converted", Storing{.cache = {f16, {6, 3, 4, 40}, Layout::bshd}, .source = f32, .paged = true}},
      {"plain_transposed", Storing{.cache = {f32, {4, 3, 16, 21}, {1008, 336, 1, 16}, 4}, .by_token = true}},
      {"paged_u4", Storing{.cache = spaced(u4, {6, 3, 4, 96}, 8, Layout::bshd),
                           .paged = true,
                           .by_token = true,
                           .quantization = fitted(spaced(f16, {6, 3, 4, 3}, 2), spaced(u4, {6, 3, 4, 3}, 3))}},
      {"misaligned_s8", Storing{.cache = spaced(s8, {6, 3, 4, 64}, 3),
                                .paged = true,
                                .quantization = fitted({f32, {6, 3, 4, 2}, Layout::channels_last})}},
      {"around_eight", Storing{.cache = {u4, {4, 3, 16, 64}}, .quantization = around(8)}},
      {"around_no_level", Storing{.cache = {u4, {4, 3, 16, 64}}, .quantization = around(-20)}},
      {"given_by_channel",
       Storing{.cache = {u8, {4, 3, 16, 64}}, .quantization = given({f32, {3, 1, 64}}, {s8, {64}})}},
      {"given_by_page", Storing{.cache = {s4, {6, 3, 4, 64}},
                                .source = f16,
                                .paged = true,
                                .quantization = given({bf16, {6, 3, 1, 2}}, {s4, {3, 1, 2}})}},
      {"given_for_odd_rows",
       Storing{.cache = {u4, {4, 3, 16, 10}}, .by_token = true, .quantization = given({f16, {4, 1, 1, 1}}, {u8, {}})}},
  };
}

class Store : public testing::TestWithParam<Case> {
 protected:
  Store() { GetParam().build(scene_); }

  void expect_the_references_bytes(const Target& target) {
    if (expected_.empty()) expected_ = scene_.run_on(reference());
    const auto values = scene_.run_on(target);
    ASSERT_EQ(values.size(), target.engine == "sm90" ? 0 : expected_.size());
    for (std::size_t i = 0; i < values.size(); ++i)
      EXPECT_EQ(relative_error(values[i], expected_[i]), 0) << scene_.written[i].first.name();
  }

  Scene scene_;
  Results expected_;
};

TEST_P(Store, OnCpu) {
  for_each_cpu_target([&](const Target& target) { expect_the_references_bytes(target); });
}

TEST_P(Store, OnGpu) {
  REQUIRE_GPU();
  for_each_gpu_target([&](const Target& target) { expect_the_references_bytes(target); });
}

TEST_P(Store, KernelsCompileCleanly) { expect_clean_kernels(scene_.graph); }

INSTANTIATE_TEST_SUITE_P(Cases, Store, testing::ValuesIn(all_cases()), [](const auto& c) { return c.param.name; });

TEST(StoreOrder, EarlierNodesSeeTheOldCacheEvenIfTheyCouldBeFusedWithLaterOnes) {
  Scene s;
  const Tensor both = s.cache("cache", {f32, {2, 3, 1}});
  const Tensor second = s.graph.slice(both, 0, 1, 2);
  s.graph.store(both, s.read("old", {f32, {2, 3, 1}}, {1, 2, 3, 4, 5, 6}), s.read("zero", {s32, {}}, {0}));
  const Tensor before = s.graph.unary(Op::square, second);
  s.graph.store(second, s.read("new", {f32, {1, 1, 1}}, {100}), s.read("one", {s32, {}}, {1}));
  s.output(s.graph.binary(Op::add, before, second));
  const Results expected{{1, 2, 3, 4, 100, 6}, {20, 125, 42}};
  EXPECT_EQ(s.run_on({Device::cpu(), "simd"}), expected);

  const Plan plan = s.graph.build(Device::cpu());
  EXPECT_TRUE(plan.writes(both));
  EXPECT_FALSE(plan.writes(s.inputs[0].first));
}

TEST(StoreErrors, NameTheArgumentAndWhatIsAllowed) {
  Graph g;
  const Tensor x = g.input("x", {f16, {2, 3, 1, 8}});
  const Tensor at = g.input("at", {s32, {2}});
  const Tensor plain = g.input("plain", {f16, {2, 3, 4, 8}});
  const Tensor bytes = g.input("bytes", {u4, {2, 3, 4, 8}});
  const Tensor scales = g.input("scales", {f16, {2, 3, 4, 1}});
  const auto refuses = [&](const Tensor& cache, const StoreOptions& options, const std::vector<std::string>& parts) {
    return throws([&] { g.store(cache, x, at, options); }, kInvalid, parts);
  };
  EXPECT_TRUE(refuses(g.unary(Op::abs, plain), {}, {"'abs' is written in place", "an input"}));
  EXPECT_TRUE(refuses(bytes, {}, {"'bytes' is u4", "with scales"}));
  EXPECT_TRUE(refuses(x, {}, {"'x' is written", "another argument"}));
  EXPECT_TRUE(refuses(g.slice(plain, 1, 0, 2), {.page_table = g.input("table", {s32, {2, 1}})}, {"the pool's heads"}));
  EXPECT_TRUE(refuses(plain, {.page_table = g.input("table", {s32, {3, 1}})}, {"'table' (3, 1)", "(batch, pages)"}));
  EXPECT_TRUE(refuses(bytes, {.quantization = Quantization{scales, g.input("zeros", {u4, {2, 3, 4, 1}})}},
                      {"'zeros'", "rows that start on bytes"}));
  EXPECT_TRUE(refuses(bytes,
                      {.quantization = Quantization{g.input("one", {f16, {}}), g.input("z", {u8, {2, 3, 4, 1}})}},
                      {"'z'", "vary by token", "'one'"}));

  const Tensor view = g.slice(plain, 2, 0, 2);
  g.store(view, x, at);
  EXPECT_TRUE(throws([&] { g.output(view); }, kInvalid, {"is stored into"}));
  EXPECT_TRUE(throws([&] { g.quantize(x, f16); }, kInvalid, {"is f16", "s8, u8, s4, u4"}));
  EXPECT_TRUE(throws([&] { g.quantize(x, u4, {.group = 3}); }, kInvalid, {"group is 3", "divisor of 8"}));
  EXPECT_TRUE(throws([&] { g.quantize(x, u4, {.scale_dtype = s8}); }, kInvalid, {"the scales", "f16, bf16, f32"}));
  EXPECT_TRUE(throws([&] { g.quantize(x, u4, {.zero_point_dtype = f16}); }, kInvalid, {"the zero points", "s32"}));
}

}  // namespace
}  // namespace fusium::test

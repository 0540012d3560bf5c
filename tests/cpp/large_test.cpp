// More batch entries than a GPU's grid has rows, and more elements than 32 bits count.
#include <gtest/gtest.h>

#include "support/far_apart.hpp"

namespace fusium::test {
namespace {

void check_crowded_attention(const Device& device) {
  for (u64 seed = 0; seed < 2; ++seed) {
    Draw draw(seed, seed, Device::cpu());
    draw_crowded_attention(draw, seed == 0);
    EXPECT_TRUE(Judge(draw.trial).accepts(draw.trial.run_on({.device = device, .engine = ""})))
        << draw.trial.described();
  }
}

TEST(CrowdedAttention, BothPassesOnCpu) { check_crowded_attention(Device::cpu()); }

TEST(CrowdedAttention, BothPassesOnGpu) {
  REQUIRE_GPU();
  check_crowded_attention(Device::cuda());
}

/// Adds inputs to a graph. Those that have a batch repeat one entry.
struct Inputs {
  Tensor shared(const Dims& shape) { return draw.normal("shared", {DType::bf16, shape}); }
  Tensor batched(const Dims& entry, Layout layout = Layout::contiguous, DType dtype = DType::bf16) {
    Dims shape{1};
    for (const i64 size : entry) shape.push_back(size);
    HostTensor one({dtype, shape, layout});
    one.fill_normal(static_cast<unsigned>(draw.trial.inputs.size()));
    TensorDesc desc = one.desc();
    desc.shape[0] = batch;
    desc.strides[0] = 0;
    return draw.trial.inputs.emplace_back(draw.trial.graph.input("batched", desc), one).first;
  }

  i64 batch;
  Draw& draw;
};

struct HugeCase {
  std::string name;
  i64 batch;
  std::function<Tensor(Inputs&, Graph&)> build;
  bool sums = false;  ///< Whether the result is a sum over the batch, rather than an entry for each.
};

/// The tests take minutes and several gigabytes, so they run only on request.
class Huge : public testing::TestWithParam<HugeCase> {
 protected:
  static void check(const Target& target) {
    const HugeCase& c = GetParam();
    Draw small(0, 0, Device::cpu());
    Inputs one{.batch = 1, .draw = small};
    small.trial.output(c.build(one, small.trial.graph));
    std::vector<double> expected = small.trial.run_on(reference()).at(0);
    for (double& value : expected) value *= c.sums ? static_cast<double>(c.batch) : 1;

    Draw large(0, 0, Device::cpu());
    Inputs many{.batch = c.batch, .draw = large};
    const Tensor result = c.build(many, large.trial.graph);
    large.trial.graph.output(result);
    const Plan plan = large.trial.graph.build(target.device, {.engine = target.engine});
    const SparseBuffer output(target.device, result.desc().bytes());
    std::vector<Buffer> buffers;
    std::vector<Binding> bindings{{result, output.data()}};
    for (const auto& [tensor, host] : large.trial.inputs) {
      buffers.push_back(upload(target.device, host));
      bindings.push_back({tensor, static_cast<const std::byte*>(buffers.back().data()) + host.start()});
    }
    const Buffer workspace(target.device, plan.workspace_size());
    plan.execute(bindings, workspace);
    target.device.synchronize();

    HostTensor entry = small.trial.written[0].second;
    const std::size_t bytes = entry.desc().bytes();
    for (i64 i = c.sums ? 0 : c.batch - 1; i >= 0; i -= c.batch / 50) {
      output.copy(entry.storage().data() + entry.start(), output.data() + i * bytes, bytes);
      ASSERT_LE(relative_error(entry.values(), expected), 3 * epsilon_of(DType::bf16)) << "entry " << i;
    }
  }
};

TEST_P(Huge, DISABLED_OnCpu) { check({.device = Device::cpu(), .engine = "simd"}); }

TEST_P(Huge, DISABLED_OnGpu) {
  REQUIRE_GPU();
  for (const char* engine : {"sm80", ""}) check({.device = Device::cuda(), .engine = engine});
}

/// Each has a tensor of a tenth more than 2^31 elements.
std::vector<HugeCase> huge_cases() {
  constexpr i64 kElements = (i64{11} << 31) / 10;
  const auto conv = [](std::string name, const Dims& weight, Layout layout, const ConvOptions& options) {
    return HugeCase{std::move(name), kElements >> 14, [=](Inputs& in, Graph& graph) {
                      const i64 side = options.transposed ? 8 : 16;
                      const Tensor x = in.batched({options.groups > 1 ? 64 : 8, side, side}, layout);
                      return graph.conv(x, in.shared(weight), options);
                    }};
  };
  const auto gradient = [](std::string name, Tensor WeightedGradients::* which) {
    return HugeCase{std::move(name), kElements >> 14,
                    [=](Inputs& in, Graph& graph) {
                      const Tensor dy = in.batched({64, 256});
                      const Tensor x = in.batched({8, 256});
                      return graph.conv_backward(dy, x, in.shared({64, 8, 1})).*which;
                    },
                    true};
  };
  const auto attention = [](std::string name, bool backward) {
    return HugeCase{std::move(name), kElements >> 14, [=](Inputs& in, Graph& graph) {
                      const Tensor q = in.batched({2, 128, 64});
                      const Tensor kv = in.shared({2, 8, 64});
                      const SdpaResult result = graph.sdpa(q, kv, kv);
                      return backward ? graph.sdpa_backward(q, kv, kv, result, q).dq : result.o;
                    }};
  };
  return {
      {"elementwise", kElements >> 10,
       [](Inputs& in, Graph& graph) { return graph.unary(Op::gelu, in.batched({1024})); }},
      {"linear", kElements >> 10,
       [](Inputs& in, Graph& graph) {
         const Tensor x = in.batched({8});
         return graph.linear(x, in.shared({1024, 8}));
       }},
      conv("conv", {64, 8, 3, 3}, Layout::channels_last, {.padding = 1}),
      conv("transposed", {8, 64, 2, 2}, Layout::channels_first, {.stride = 2, .transposed = true}),
      conv("depthwise", {64, 1, 3, 3}, Layout::channels_first, {.padding = 1, .groups = 64}),
      gradient("weight_gradient", &WeightedGradients::weight),
      gradient("bias_gradient", &WeightedGradients::bias),
      attention("attention", false),
      attention("attention_gradient", true),
      {"quantize", kElements >> 14,
       [](Inputs& in, Graph& graph) { return graph.quantize(in.batched({2, 128, 64}), DType::s8).data; }},
      {"merge", kElements >> 14,
       [](Inputs& in, Graph& graph) {
         const Tensor o = in.batched({2, 128, 64});
         const Tensor lse = in.batched({2, 128}, Layout::contiguous, DType::f32);
         return graph.merge({{.o = o, .lse = lse}, {.o = o, .lse = lse}}).o;
       }},
  };
}

INSTANTIATE_TEST_SUITE_P(Cases, Huge, testing::ValuesIn(huge_cases()), [](const auto& c) { return c.param.name; });

}  // namespace
}  // namespace fusium::test

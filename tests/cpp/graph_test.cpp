// The graph API: inference, validation, the choice of engines, and plans.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <thread>

#include "support/run.hpp"

namespace fusium::test {
namespace {

constexpr auto kInvalid = ErrorCode::invalid_argument;
constexpr auto kUnsupported = ErrorCode::unsupported;

TensorDesc f32(const Dims& shape, Layout layout = Layout::contiguous) { return {DType::f32, shape, layout}; }

struct Attention {
  Graph graph;
  Tensor q, k, v;
  SdpaResult result;

  Attention(const TensorDesc& q_desc, const TensorDesc& k_desc, const TensorDesc& v_desc,
            const SdpaOptions& options = {})
      : q(graph.input("q", q_desc)),
        k(graph.input("k", k_desc)),
        v(graph.input("v", v_desc)),
        result(graph.sdpa(q, k, v, options)) {
    graph.output(result.o);
  }
  explicit Attention(const TensorDesc& desc = f32({1, 2, 20, 16})) : Attention(desc, desc, desc) {}
};

std::vector<double> attend(const Target& target, HostTensor& q, HostTensor& k, HostTensor& v) {
  const Attention a(q.desc(), k.desc(), v.desc());
  HostTensor o(a.result.o.desc());
  EXPECT_TRUE(run(a.graph, target, {{a.q, &q}, {a.k, &k}, {a.v, &v}}, {{a.result.o, &o}}));
  return o.values();
}

TEST(Graph, InfersShapesAndFollowsTheLayoutOfQ) {
  const Attention a({DType::bf16, {2, 8, 5, 16}, Layout::bshd}, {DType::bf16, {2, 2, 7, 16}},
                    {DType::bf16, {1, 2, 7, 24}});
  EXPECT_EQ(a.result.o.desc(), TensorDesc(DType::bf16, {2, 8, 5, 24}, Layout::bshd));
  EXPECT_EQ(a.result.lse.desc(), f32({2, 8, 5}));
  EXPECT_EQ(a.result.o.name(), "sdpa.o");
}

TEST(Graph, LeadingDimensionsMayBeMissingOrMore) {
  EXPECT_EQ(Attention(f32({5, 8}), f32({7, 8}), f32({7, 4})).result.o.desc(), f32({5, 4}));
  EXPECT_EQ(Attention(f32({5, 8}), f32({3, 7, 8}), f32({7, 4})).result.o.desc(), f32({3, 5, 4}));
  EXPECT_EQ(Attention(f32({2, 1, 3, 5, 8}), f32({4, 3, 7, 8}), f32({7, 4})).result.o.desc(), f32({2, 4, 3, 5, 4}));
}

void check_broadcast_batches(const Target& target) {
  HostTensor q(f32({2, 1, 3, 2, 5, 8}));
  HostTensor k(f32({4, 1, 2, 7, 8}));
  HostTensor v(f32({2, 4, 3, 1, 7, 3}));
  q.fill_normal(1);
  k.fill_normal(2);
  v.fill_normal(3);
  HostTensor full_q(f32({24, 2, 5, 8}));
  HostTensor full_k(f32({24, 2, 7, 8}));
  HostTensor full_v(f32({24, 2, 7, 3}));
  full_q.fill([&](const Dims& i) { return q.at({i[0] / 12, 0, i[0] % 3, i[1], i[2], i[3]}); });
  full_k.fill([&](const Dims& i) { return k.at({i[0] / 3 % 4, 0, i[1], i[2], i[3]}); });
  full_v.fill([&](const Dims& i) { return v.at({i[0] / 12, i[0] / 3 % 4, i[0] % 3, 0, i[2], i[3]}); });
  EXPECT_LT(relative_error(attend(target, q, k, v), attend(reference(), full_q, full_k, full_v)), 3e-6);
}

TEST(Graph, BroadcastsBatchDimensionsThatDoNotMerge) {
  check_broadcast_batches({.device = Device::cpu(), .engine = "simd"});
}

TEST(GpuGraph, BroadcastsBatchDimensionsThatDoNotMerge) {
  REQUIRE_GPU();
  check_broadcast_batches({.device = Device::cuda(), .engine = "sm80"});
}

TEST(Graph, ChainsNodesThroughTheWorkspace) {
  HostTensor x(f32({2, 2, 300, 16}));
  x.fill_normal(1);
  Graph graph;
  const Tensor input = graph.input("x", x.desc());
  Tensor last = input;
  HostTensor expected = x;
  for (int i = 0; i < 6; ++i) {
    last = graph.sdpa(last, input, input).o;
    const std::vector<double> values = attend(reference(), expected, x, x);
    expected.fill([at = values.begin()](const Dims&) mutable { return *at++; });
  }
  graph.sdpa(input, input, input);  // No output depends on it.
  graph.output(last);

  HostTensor result(last.desc());
  ASSERT_TRUE(run(graph, reference(), {{input, &x}}, {{last, &result}}));
  EXPECT_EQ(result.values(), expected.values());
  const Plan plan = graph.build(Device::cpu(), {.engine = "reference"});
  EXPECT_EQ(plan.steps().size(), 6U);
  EXPECT_LT(plan.workspace_size(), 2 * x.desc().bytes() + 1024);
}

TEST(Graph, ErrorsNameTheArgumentAndWhatWasExpected) {
  const TensorDesc good = f32({2, 4, 8, 16});
  EXPECT_TRUE(
      throws([&] { Attention(good, f32({2, 4, 8, 12}), good); }, kInvalid, {"'k'", "head size 12", "expected 16"}));
  EXPECT_TRUE(throws([&] { Attention(good, good, f32({2, 4, 9, 16})); }, kInvalid, {"'v'", "length 9", "expected 8"}));
  EXPECT_TRUE(
      throws([&] { Attention(good, f32({2, 3, 8, 16}), f32({2, 3, 8, 16})); }, kInvalid, {"3 heads", "divisor of 4"}));
  EXPECT_TRUE(throws([&] { Attention(good, f32({2, 0, 8, 16}), f32({2, 0, 8, 16})); }, kInvalid, {"'k'", "0 heads"}));
  EXPECT_TRUE(throws([&] { Attention(good, good, f32({2, 2, 8, 16})); }, kInvalid, {"'v'", "2 heads", "expected 4"}));
  EXPECT_TRUE(throws([&] { Attention(good, f32({3, 4, 8, 16}), good); }, kInvalid, {"(3, 4, 8, 16)", "broadcast"}));
  EXPECT_TRUE(
      throws([&] { Attention(good, {DType::f16, good.shape}, good); }, kInvalid, {"'k' is f16", "expected f32"}));
  EXPECT_TRUE(throws([&] { Attention(f32({16}), good, good); }, kInvalid, {"'q'", "too few dimensions"}));
  EXPECT_TRUE(throws([&] { Attention(good, good, good, {.scale = 0, .invert_scale = true, .name = "layer 3"}); },
                     kInvalid, {"layer 3", "invert_scale"}));
  EXPECT_TRUE(throws([&] { Attention(good, good, good, {.scale = std::nan("")}); }, kInvalid, {"scale is nan"}));
  EXPECT_TRUE(throws([&] { Attention(f32({1, 1, 1, 577})); }, kUnsupported, {"577", "576"}));
  EXPECT_TRUE(throws([&] { Attention(f32({1, 1, i64{1} << 31, 1})); }, kUnsupported, {"2147483648", "limit"}));
}

TEST(Graph, RefusesBadDescriptions) {
  Graph graph;
  EXPECT_TRUE(throws([&] { graph.input("a", f32({2, -1})); }, kInvalid, {"'a'", "negative size"}));
  EXPECT_TRUE(throws([&] { graph.input("b", {DType::f32, {2, 2}, {2, -1}}); }, kInvalid, {"'b'", "negative stride"}));
  EXPECT_TRUE(
      throws([&] { graph.input("c", {DType::f32, {2, 2}, Dims{1}}); }, kInvalid, {"'c'", "one stride per dimension"}));
  EXPECT_TRUE(throws([&] { graph.input("d", {DType::f32, {2}, {1}, 3}); }, kInvalid, {"'d'", "alignment 3"}));
  EXPECT_TRUE(throws([&] { graph.input("e", f32({i64{1} << 40, i64{1} << 40})); }, kInvalid, {"'e'", "too large"}));
  EXPECT_TRUE(throws([&] { f32({1, 1, 1, 1, 1, 1, 1, 1, 1}); }, kUnsupported, {"more than 8 dimensions"}));
  EXPECT_TRUE(throws([&] { (void)graph.build(Device::cpu()); }, kInvalid, {"no output"}));
}

TEST(Graph, RefusesBadOutputs) {
  Attention a;
  const Dims shape = a.q.desc().shape;
  EXPECT_TRUE(throws([&] { a.graph.output(a.q); }, kInvalid, {"'q' is an input"}));
  EXPECT_TRUE(throws([&] { a.graph.output(Attention().result.o); }, kInvalid, {"another graph"}));
  EXPECT_TRUE(throws([&] { a.graph.output(Tensor()); }, kInvalid, {"default-constructed"}));
  EXPECT_TRUE(throws([&] { a.graph.output(a.result.o, f32({1, 2})); }, kInvalid, {"(1, 2)", "(1, 2, 20, 16)"}));
  EXPECT_TRUE(
      throws([&] { a.graph.output(a.result.o, {DType::f32, shape, {0, 320, 8, 1}}); }, kInvalid, {"overlaps itself"}));
  EXPECT_TRUE(throws([&] { a.graph.output(a.result.lse, {DType::f16, {1, 2, 20}}); }, kInvalid, {"expected f32"}));
}

TEST(Graph, RefusesToConvertAViewOfIntegers) {
  Graph graph;
  const Tensor view = graph.slice(graph.input("lengths", {DType::s32, {8}}), 0, 0, 4);
  EXPECT_TRUE(throws([&] { graph.output(view, f32({4})); }, kInvalid, {"is s32"}));
}

TEST(Graph, RefusesAWorkspaceWhoseSizeOverflows) {
  Graph graph;
  const Tensor x = graph.input("x", {DType::f32, {i64{1} << 59}, Dims{0}});
  std::vector<Tensor> parts(8);
  for (Tensor& part : parts) part = graph.slice(graph.unary(Op::abs, x), 0, 0, 1);
  for (const Tensor& part : parts) graph.output(graph.unary(Op::abs, part));
  EXPECT_TRUE(throws([&] { (void)graph.build(Device::cpu()); }, kUnsupported, {"workspace", "2^62"}));
}

TEST(Graph, RefusesABatchWhoseSizeOverflows) {
  const auto repeated = [](i64 outer, i64 inner) {
    return TensorDesc(DType::f32, {outer, inner, 1, 1, 1}, {0, 0, 0, 0, 0});
  };
  constexpr i64 kLarge = i64{1} << 32;
  EXPECT_TRUE(
      throws([&] { Attention(repeated(kLarge, 1), repeated(1, kLarge), repeated(1, 1)); }, kInvalid, {"too large"}));
}

TEST(Engines, AreTriedInOrderAndAsAsked) {
  const Attention a;
  const auto chosen = [&](const BuildOptions& options) {
    return a.graph.build(Device::cpu(), options).steps().at(0).engine;
  };
  EXPECT_EQ(chosen({}), "simd");
  EXPECT_EQ(chosen({.engine = "reference"}), "reference");
  EXPECT_EQ(chosen({.prefer = {"sm90", "reference"}}), "reference");
  EXPECT_TRUE(throws([&] { chosen({.disable = {"simd"}}); }, kUnsupported,
                     {"simd: it is disabled", "reference: it runs only when asked"}));
  EXPECT_TRUE(throws([&] { chosen({.engine = "sm90"}); }, kUnsupported, {"'sm90' does not run on cpu"}));
  EXPECT_TRUE(throws([&] { chosen({.prefer = {"fast"}}); }, kInvalid, {"'fast'", "sm90, sm80, simd, reference"}));
}

TEST(Engines, ExplainTheirAnswers) {
  const Attention a({DType::f64, {4, 4}});
  const std::vector<EngineAnswer> answers = a.graph.explain(Device::cpu(), {.prefer = {"simd", "reference"}});
  ASSERT_EQ(answers.size(), 2U);
  EXPECT_EQ(to_string(answers[0]), "sdpa: simd refuses: it has no f64 attention");
  EXPECT_EQ(to_string(answers[1]), "sdpa: reference accepts");
}

TEST(Plan, RefusesMisuseBeforeWritingAnything) {
  const Attention a;
  const Device cpu = Device::cpu();
  const Plan plan = a.graph.build(cpu);
  const Buffer in(cpu, a.q.desc().bytes());
  const Buffer small(cpu, 16);
  const Buffer workspace(cpu, plan.workspace_size());
  const std::vector<float> before(a.q.desc().elements() + 1, 7);
  std::vector<float> out = before;
  const Tensor o = a.result.o;
  const auto refuses = [&](const std::vector<Binding>& more, const Memory& scratch,
                           const std::vector<std::string>& parts) {
    std::vector<Binding> bindings{{a.q, in}, {a.k, in}};
    bindings.insert(bindings.end(), more.begin(), more.end());
    return throws([&] { plan.execute(bindings, scratch); }, kInvalid, parts);
  };
  EXPECT_TRUE(refuses({{o, out.data()}}, workspace, {"'v' is not bound"}));
  EXPECT_TRUE(refuses({{a.v, nullptr}, {o, out.data()}}, workspace, {"'v'", "null"}));
  EXPECT_TRUE(refuses({{a.v, small}, {o, out.data()}}, workspace, {"'v' is bound to 16 bytes", "2560"}));
  EXPECT_TRUE(refuses({{a.v, in}, {a.v, in}}, workspace, {"'v' is bound twice"}));
  EXPECT_TRUE(refuses({{a.v, in}, {o, out.data() + 1}}, workspace, {"'sdpa.o'", "multiple of 16"}));
  EXPECT_TRUE(refuses({{a.v, out.data()}, {o, out.data()}}, workspace, {"'sdpa.o' overlaps 'v'"}));
  EXPECT_TRUE(refuses({{a.v, in}, {o, out.data()}}, small, {"'workspace' is bound to 16 bytes"}));
  EXPECT_TRUE(refuses({{a.v, in}, {o, out.data()}}, out.data(), {"overlaps the workspace"}));
  EXPECT_TRUE(refuses({{a.v, in}, {o, out.data()}, {a.result.lse, small}}, workspace,
                      {"'sdpa.lse'", "not an input or output"}));
  EXPECT_EQ(out, before);
}

TEST(Plan, RefusesToWriteOverAConstantOrACachesOtherArguments) {
  const Device cpu = Device::cpu();
  alignas(16) std::array<float, 8> memory{};
  alignas(16) std::array<float, 8> other{};
  Graph graph;
  const Tensor x = graph.input("x", f32({1, 2}));
  const Tensor cache = graph.input("cache", f32({2, 2}));
  const Tensor position = graph.input("position", {DType::s32, {}});
  const Tensor w = graph.constant("w", Constant(f32({2, 2}), cpu, memory.data()));
  const Tensor y = graph.linear(x, w, {.post = {{Op::linear, 1, 1}}});
  graph.output(y);
  graph.store(cache, y, position);
  const Plan plan = graph.build(cpu);
  const Buffer spare(cpu, 16);
  const Buffer workspace(cpu, plan.workspace_size());
  const auto refuses = [&](const void* y_data, const void* cache_data, const std::string& message) {
    return throws(
        [&] { plan.execute({{x, other.data()}, {position, &other[4]}, {y, y_data}, {cache, cache_data}}, workspace); },
        kInvalid, {message});
  };
  EXPECT_TRUE(refuses(memory.data(), spare.data(), "output 'linear' overlaps 'w'"));
  EXPECT_TRUE(refuses(&memory[4], &other[4], "cache 'cache' overlaps 'position'"));
  EXPECT_TRUE(throws([&] { plan.execute({{w, spare}}, workspace); }, kInvalid, {"'w'", "not an input"}));
  EXPECT_EQ(memory, decltype(memory)());
  EXPECT_EQ(other, decltype(other)());
}

void check_many_threads(const Device& device) {
  const Attention a(f32({1, 1, 600, 32}));
  HostTensor x(a.q.desc());
  x.fill_normal(1);
  const std::vector<double> expected = attend(reference(), x, x, x);
  Buffer input(device, x.desc().bytes());
  input.copy_from_host(&x.storage()[x.start()], input.size());
  const Plan plan = a.graph.build(device);

  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      HostTensor o(x.desc());
      const Buffer output(device, input.size());
      const Buffer workspace(device, plan.workspace_size());
      for (int run = 0; run < 10; ++run)
        plan.execute({{a.q, input}, {a.k, input}, {a.v, input}, {a.result.o, output}}, workspace);
      output.copy_to_host(&o.storage()[o.start()], output.size());
      EXPECT_LT(relative_error(o.values(), expected), 3e-6);
    });
  }
}

TEST(Plan, RunsOnManyThreadsAtOnce) { check_many_threads(Device::cpu({.threads = 2})); }

TEST(GpuPlan, RunsOnManyThreadsAtOnce) {
  REQUIRE_GPU();
  check_many_threads(Device::cuda());
}

TEST(GpuPlan, RefusesABufferOfAnotherDevice) {
  REQUIRE_GPU();
  const Attention a;
  const Buffer host(Device::cpu(), a.q.desc().bytes());
  EXPECT_TRUE(
      throws([&] { a.graph.build(Device::cuda()).execute({{a.q, host}}); }, kInvalid, {"'q' is on cpu", "cuda:0"}));
  EXPECT_TRUE(throws([] { Buffer(Device::cuda(), std::size_t{1} << 50); }, ErrorCode::out_of_memory, {"cuda:0"}));
}

TEST(Device, ChecksItsArguments) {
  EXPECT_EQ(devices().front().name(), "cpu");
  EXPECT_TRUE(throws([] { Device::cpu({.threads = -1}); }, kInvalid, {"threads is -1"}));
  EXPECT_THROW(Device::cuda(1000), Error);
  EXPECT_TRUE(throws([] { Buffer(Device::cpu(), std::size_t{1} << 63); }, ErrorCode::out_of_memory, {"cpu"}));
  EXPECT_TRUE(throws([] { Buffer(Device::cpu(), 2).copy_to_host(nullptr, 2); }, kInvalid, {"null"}));
  EXPECT_TRUE(throws([] { Buffer(Device::cpu(), 2).copy_from_host("abcd", 4); }, kInvalid, {"4 bytes", "2"}));
}

}  // namespace
}  // namespace fusium::test

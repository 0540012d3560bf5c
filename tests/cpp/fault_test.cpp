// Trouble from outside ends in the right result or a clear error, and leaves the library usable.
#include <gtest/gtest.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "cuda/runtime/compiler.hpp"
#include "support/draw.hpp"

namespace fusium::test {
namespace {

namespace fs = std::filesystem;

/// Whether a trial of each kind, from `first` on, is right on the device.
testing::AssertionResult works(const Device& device, u64 first = 0, u64 count = kTrialTurns) {
  for (u64 seed = first; seed < first + count; ++seed) {
    Trial known = draw_trial(seed, 1, Device::cpu());
    const Results results = draw_trial(seed, 1, device).run_on({.device = device, .engine = ""});
    if (auto verdict = Judge(known).accepts(results); !verdict) return verdict << " in trial " << seed;
  }
  return testing::AssertionSuccess();
}

/// Runs `body` in a forked process, which a hang ends too.
class Child {
 public:
  explicit Child(const std::function<void()>& body) : process_((std::fflush(nullptr), fork())) {
    if (process_ != 0) return;
    alarm(120);
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }

  [[nodiscard]] bool passes() const {
    int status = 0;
    return process_ > 0 && waitpid(process_, &status, 0) == process_ && status == 0;
  }

 private:
  pid_t process_;
};

void limit(int resource, rlim_t bytes) {
  rlimit limits{};
  getrlimit(resource, &limits);
  limits.rlim_cur = lesser(bytes, limits.rlim_max);
  ASSERT_EQ(setrlimit(resource, &limits), 0);
}

Plan build_layer(const Constant& weight, i64 rows) {
  Graph graph;
  graph.output(
      graph.linear(graph.input("x", {DType::f32, {rows, weight.desc().shape[1]}}), graph.constant("w", weight)));
  return graph.build(weight.device());
}

void check_many_builders(const Device& device, u64 trials) {
  const TensorDesc desc(DType::f32, {256, 250});
  const Constant alone(desc, Buffer(device, desc.bytes()));
  const Constant shared(desc, Buffer(device, desc.bytes()));
  {
    std::array<std::jthread, 6> threads;
    for (u64 i = 0; i < threads.size(); ++i) {
      threads[i] = std::jthread([&, i] {
        build_layer(shared, 300);
        EXPECT_TRUE(works(device, i / 2 * trials, trials));  // Two threads want each kernel at once.
      });
    }
  }
  build_layer(alone, 300);
  EXPECT_EQ(shared.packed_bytes(), alone.packed_bytes());
}

TEST(Threads, ManyBuildAndExecuteAtOnce) { check_many_builders(Device::cpu({.threads = 2}), 8); }

TEST(GpuThreads, ManyBuildAndExecuteAtOnce) {
  REQUIRE_GPU();
  check_many_builders(Device::cuda(), 2);
}

TEST(Threads, ACallMayGetFewerThanItPlannedFor) {
#pragma omp parallel num_threads(2)
#pragma omp single
  EXPECT_TRUE(works(Device::cpu({.threads = 4})));
}

TEST(Threads, AnEnormousLimitIsNotTakenLiterally) { EXPECT_EQ(Device::cpu({.threads = 1 << 30}).threads(), 1024); }

TEST(Fork, TheChildOfAUserStillHasTheCpu) {
  const Device cpu = Device::cpu({.threads = 3});
  ASSERT_TRUE(works(cpu, 0, 4));
  EXPECT_TRUE(Child([&] { EXPECT_TRUE(works(cpu)); }).passes());
}

TEST(GpuFork, TheChildGetsAnErrorAndTheParentGoesOn) {
  REQUIRE_GPU();
  ASSERT_TRUE(works(Device::cuda(), 0, 1));
  EXPECT_TRUE(Child([] {
                EXPECT_TRUE(throws([] { Buffer(Device::cuda(), 256); }, ErrorCode::device, {}));
                EXPECT_TRUE(works(Device::cpu(), 0, 1));
              }).passes());
  EXPECT_TRUE(works(Device::cuda(), 0, 1));
}

TEST(Memory, ABuildThatRanOutCanBeRepeated) {
  const TensorDesc desc(DType::f32, {8192, 4096}, {0, 1});
  const Constant weight(desc, Buffer(Device::cpu(), desc.bytes()));
  EXPECT_TRUE(Child([&] {
                rlim_t pages = 0;
                std::ifstream("/proc/self/statm") >> pages;
                limit(RLIMIT_AS, pages * getpagesize() + (16 << 20));
                EXPECT_TRUE(throws([&] { build_layer(weight, 300); }, ErrorCode::out_of_memory, {"bytes on cpu"}));
                EXPECT_EQ(weight.packed_bytes(), 0);
                limit(RLIMIT_AS, RLIM_INFINITY);
                build_layer(weight, 300);
                EXPECT_GT(weight.packed_bytes(), 0);
              }).passes());
}

TEST(GpuMemory, RunningOutLeavesTheDeviceUsable) {
  REQUIRE_GPU();
  const TensorDesc desc(DType::f32, {1 << 22, 1 << 16}, {0, 1});
  const Constant weight(desc, Buffer(Device::cuda(), desc.bytes()));
  EXPECT_TRUE(throws([&] { build_layer(weight, 300); }, ErrorCode::out_of_memory, {"cuda:0"}));
  EXPECT_TRUE(works(Device::cuda(), 0, 1));
}

/// Plans and runs a layer and attention with `calls` different shapes.
void check_memory_is_bounded(i64 calls) {
  const Device cpu = Device::cpu({.threads = 1});
  const std::vector<float> zeros(1 << 16);
  std::vector<float> result(zeros.size());
  const Constant weight({DType::f32, {8, 8}}, cpu, zeros.data());
  std::size_t warm = 0;
  for (i64 call = 0; call < calls; ++call) {
    Graph graph;
    const Tensor x = graph.input("x", {DType::f32, {1 + call % 101, 8}, {8 + call / 101 % 100, 1}});
    const Tensor kv = graph.input("kv", {DType::f32, {1 + call / 10100, 8}});
    const Tensor y = graph.linear(graph.sdpa(x, kv, kv).o, graph.constant("w", weight));
    graph.output(y);
    const Plan plan = graph.build(cpu);
    plan.execute({{x, zeros.data()}, {kv, zeros.data()}, {y, result.data()}}, Buffer(cpu, plan.workspace_size()));
    if (call == 1000) warm = mallinfo2().uordblks;
  }
  EXPECT_LE(mallinfo2().uordblks, warm + (64 << 10));
}

TEST(Memory, DoesNotGrowWithNewShapes) { check_memory_is_bounded(10'000); }
TEST(Memory, DISABLED_DoesNotGrowInAMillionCalls) { check_memory_is_bounded(1'000'000); }

class SharedCache : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder); }
  [[nodiscard]] auto files() const { return std::distance(fs::directory_iterator(folder), {}); }

  fs::path folder = fs::path(testing::TempDir()) / ("fusium-shared-" + std::to_string(getpid()));
  cuda::DiskCache cache{folder};
};

TEST_F(SharedCache, NoProcessSeesAPartOfAnEntry) {
  std::vector<Child> children;
  for (const char filling : {'a', 'b', 'c', 'd'}) {
    children.emplace_back([&] {
      for (int turn = 0; turn < 50; ++turn) {
        cache.insert("key", {.cubin = std::string(100'000, filling), .log = {filling}});
        const cuda::Binary found = cache.find("key").value_or(cuda::Binary{.cubin = "", .log = "missing"});
        ASSERT_TRUE(found.cubin == std::string(100'000, found.log.at(0))) << found.log;
      }
    });
  }
  for (const Child& child : children) EXPECT_TRUE(child.passes());
  EXPECT_EQ(files(), 1);
}

TEST_F(SharedCache, AFullDiskKeepsNothingAndStopsNothing) {
  EXPECT_TRUE(Child([&] {
                std::signal(SIGXFSZ, SIG_IGN);
                limit(RLIMIT_FSIZE, 100);
                const cuda::Binary binary = cuda::compile("__global__ void kernel() {}", 80, cache);
                limit(RLIMIT_FSIZE, RLIM_INFINITY);
                EXPECT_GT(binary.cubin.size(), 100);
              }).passes());
  EXPECT_EQ(files(), 0);
}

/// Exits with 0 if the error says what is missing, and the CPU still works.
[[noreturn]] void compile_without_the_compiler() {
  setenv("FUSIUM_NVRTC", "/nowhere/libnvrtc.so", 1);
  const bool refused =
      throws([] { cuda::compile("", 80, cuda::DiskCache("")); }, ErrorCode::device, {"libnvrtc", "/nowhere"});
  _exit(refused && works(Device::cpu(), 0, 1) ? 0 : 1);
}

TEST(MissingLibrary, TheCompilerIsNamed) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, which has not loaded it.
  EXPECT_EXIT(compile_without_the_compiler(), testing::ExitedWithCode(0), "");
}

TEST(MissingLibrary, TheDriverIsNamed) {
  if (devices().size() > 1) GTEST_SKIP() << "there is a driver here";
  EXPECT_TRUE(throws([] { Device::cuda(); }, ErrorCode::device, {"NVIDIA driver"}));
  EXPECT_TRUE(works(Device::cpu(), 0, 1));
}

}  // namespace
}  // namespace fusium::test

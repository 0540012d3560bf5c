// The kernel compiler and its disk cache.
#include <gtest/gtest.h>

#include <fstream>

#include "cuda/runtime/compiler.hpp"
#include "support/run.hpp"

namespace fusium::test {
namespace {

namespace fs = std::filesystem;

class Cache : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder); }
  [[nodiscard]] std::vector<fs::path> files() const {
    return {fs::directory_iterator(folder), fs::directory_iterator()};
  }

  fs::path folder = fs::path(testing::TempDir()) / ("fusium-cache-" + std::to_string(getpid()));
  cuda::DiskCache cache{folder};
  cuda::Binary binary{.cubin = std::string("a\0b", 3), .log = "log"};
};

TEST_F(Cache, ReturnsWhatWasStoredUnderTheSameKeyOnly) {
  EXPECT_FALSE(cache.find("key"));
  cache.insert("key", binary);
  const cuda::Binary found = cache.find("key").value_or(cuda::Binary());
  EXPECT_EQ(found.cubin, binary.cubin);
  EXPECT_EQ(found.log, binary.log);
  EXPECT_FALSE(cache.find("other"));
  EXPECT_EQ(files().size(), 1U);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
}

TEST_F(Cache, TakesADamagedEntryForAMiss) {
  cache.insert("key", binary);
  const fs::path entry = files().at(0);
  std::fstream(entry, std::ios::in | std::ios::out).seekp(-1, std::ios::end).put('x');
  EXPECT_FALSE(cache.find("key"));
  cache.insert("key", binary);
  for (auto size = fs::file_size(entry); size > 0; --size) {
    fs::resize_file(entry, size - 1);
    EXPECT_FALSE(cache.find("key"));
  }
}

TEST_F(Cache, IsNotNeededToCompile) {
  EXPECT_FALSE(cuda::compile("__global__ void kernel() {}", 80, cuda::DiskCache("/dev/null/cache")).cubin.empty());
}

TEST_F(Cache, KeepsAnEntryForEachSourceAndArchitecture) {
  const std::string source = "#include \"cuda/kernels/ptx.cuh\"\n__global__ void kernel() {}";
  const cuda::Binary first = cuda::compile(source, 80, cache);
  const fs::file_time_type written = fs::last_write_time(files().at(0));
  EXPECT_EQ(cuda::compile(source, 80, cache).cubin, first.cubin);
  EXPECT_EQ(fs::last_write_time(files().at(0)), written);
  EXPECT_NE(cuda::compile(source, 90, cache).cubin, first.cubin);
  cuda::compile(source + " ", 80, cache);
  EXPECT_EQ(files().size(), 3U);
}

TEST_F(Cache, ACompilerErrorCarriesTheLog) {
  EXPECT_TRUE(throws([&] { cuda::compile("nonsense", 80, cache); }, ErrorCode::device, {"NVRTC", "nonsense"}));
}

}  // namespace
}  // namespace fusium::test

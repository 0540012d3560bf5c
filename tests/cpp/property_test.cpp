// Random trials of every operation against the reference. docs/testing.md says how to run more of them.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "core/parallel.hpp"
#include "cuda/runtime/compiler.hpp"
#include "cuda/runtime/embedded.hpp"
#include "graph/lower.hpp"
#include "support/far_apart.hpp"
#include "support/kernels.hpp"

namespace fusium::test {
namespace {

/// On a GPU this many trials in a row are of one kind, and so share most of their kernels.
constexpr u64 kTrialsOfAKind = 10;
constexpr int kParts = 16;

u64 setting(const char* variable, u64 otherwise) {
  const char* const value = std::getenv(variable);
  return value != nullptr ? std::stoull(value) : otherwise;
}

struct Seeds {
  explicit Seeds(u64 count) : first(setting("FUSIUM_FIRST_TRIAL", 0)), end(first + setting("FUSIUM_TRIALS", count)) {}
  u64 first;
  u64 end;
};

/// On a GPU the last trial of each kind is far apart.
bool move_far_apart_on_gpu(Trial& trial, u64 seed) {
  if (seed % kTrialsOfAKind != kTrialsOfAKind - 1) return false;
  Dice dice(seed);
  move_far_apart(trial, dice);
  return true;
}

/// Each test takes a part of the trials, so that they can be sharded.
class Property : public testing::TestWithParam<int> {
 protected:
  static void for_each_trial(const Seeds& seeds, u64 trials_of_a_kind,
                             const std::function<void(u64, Trial&, const Judge&)>& body) {
    for (u64 seed = seeds.first; seed < seeds.end; ++seed) {
      if (seed / trials_of_a_kind % kParts != static_cast<u64>(GetParam())) continue;
      SCOPED_TRACE(fmt::format("FUSIUM_FIRST_TRIAL={} FUSIUM_TRIALS=1", seed));
      try {
        Trial trial = draw_trial(seed, trials_of_a_kind, Device::cpu());
        SCOPED_TRACE(trial.described());
        body(seed, trial, Judge(trial));
      } catch (const Error& error) {
        ADD_FAILURE() << error.what();
        if (error.code() == ErrorCode::device) return;
      }
    }
  }
};

TEST_P(Property, OnCpu) {
  for_each_trial(Seeds(8 * kTrialTurns), 1, [](u64 seed, Trial& trial, const Judge& judge) {
    for_each_cpu_target([&](Target target) {
      target.device = Device::cpu({.threads = 1 + static_cast<int>((seed + target.device.threads()) % 5)});
      EXPECT_TRUE(judge.accepts(trial.run_on(target))) << target.device.threads() << " threads";
    });
    if (setting("FUSIUM_FAR_APART", 1) == 0) return;
    Dice dice(seed);
    move_far_apart(trial, dice);
    const auto edge = dice.pick({SparseBuffer::Edge::first, SparseBuffer::Edge::last});
    for_each_cpu_target([&](const Target& target) {
      EXPECT_TRUE(judge.accepts(run_far_apart(trial, target, edge))) << trial.described();
    });
  });
}

TEST_P(Property, OnGpu) {
  REQUIRE_GPU();
  for_each_trial(Seeds(kTrialsOfAKind * kTrialTurns), kTrialsOfAKind, [](u64 seed, Trial&, const Judge& judge) {
    Trial trial = draw_trial(seed, kTrialsOfAKind, Device::cuda());
    const bool far = move_far_apart_on_gpu(trial, seed);
    for (const char* engine : {"sm80", ""}) {
      const Target target{.device = Device::cuda(), .engine = engine};
      EXPECT_TRUE(judge.accepts(far ? run_far_apart(trial, target) : trial.run_on(target)))
          << "engine '" << engine << "'" << (far ? trial.described() : "");
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Parts, Property, testing::Range(0, kParts));

/// What the GPU's trials launch on an H100. Finding out needs no GPU.
struct Survey {
  explicit Survey(const Seeds& seeds) {
    for (const auto& [name, text] : cuda::embedded_headers()) {
      if (std::string_view(text).find("kMinBlocks") != std::string_view::npos)
        trials[std::filesystem::path(name).stem()] = 0;
    }
    for (u64 seed = seeds.first; seed < seeds.end; ++seed) {
      Trial trial = draw_trial(seed, kTrialsOfAKind, Device::cpu());
      move_far_apart_on_gpu(trial, seed);
      std::set<std::string> names;
      for (const detail::Call& call : detail::lower(detail::state_of(trial.graph))) {
        EXPECT_EQ(cuda::sm80_engine().check(call.problem, cuda::kH100), std::nullopt) << "trial " << seed;
        for (const cuda::GpuEngine* engine : {&cuda::sm80_engine(), &cuda::sm90_engine()}) {
          if (engine->check(call.problem, cuda::kH100)) continue;
          for (const cuda::Launch& launch : engine->plan(call.problem, cuda::kH100).launches) {
            EXPECT_TRUE(launch.grid.blocks > 0 && launch.grid.shared_bytes <= cuda::kH100.shared_bytes)
                << "trial " << seed << ": " << launch.kernel.type;
            names.emplace(launch.kernel.name);
            sources.emplace(launch.kernel.text(), seed);
          }
        }
      }
      for (const std::string& name : names) ++trials.at(name);
    }
  }

  std::map<std::string, int> trials;   ///< By kernel.
  std::map<std::string, u64> sources;  ///< Each with the first trial that needs it.
};

TEST(PropertyKernels, DISABLED_EachGetsOneTrialInTwenty) {
  const Seeds seeds(2000);
  const Survey survey(seeds);
  fmt::print("{} compilations\n", survey.sources.size());
  for (const auto& [name, count] : survey.trials) {
    fmt::print("{:24}{}\n", name, count);
    EXPECT_GE(count * 20, seeds.end - seeds.first) << name;
  }
}

TEST(PropertyKernels, DISABLED_CompileIntoTheCache) {
  const Survey survey(Seeds(2000));
  const std::vector<std::pair<std::string, u64>> sources(survey.sources.begin(), survey.sources.end());
  parallel_for(std::ssize(sources), default_threads(), [&](i64 i, int) {
    EXPECT_NO_THROW(cuda::compile(sources[i].first, cuda::kH100.arch)) << "trial " << sources[i].second;
  });
}

}  // namespace
}  // namespace fusium::test

// The rules that the fast engines share, against what they are shorthand for.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "core/portable/mask_summary.hpp"

namespace fusium::test {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

MaskSummary summarize(const std::vector<float>& row) {
  const auto keys = static_cast<int>(row.size());
  MaskSummary summary = MaskSummary::none();
  for (int key = 0; key < keys; ++key) {
    summary.add(key, 1, MaskSummary::is_live(row[key], Kind::f32) ? 1 : 0,
                MaskSummary::is_plain(row[key], Kind::f32) ? 1 : 0, granule_log2(keys));
    summary.flags |= MaskSummary::flags_of(row[key], Kind::f32);
  }
  return summary;
}

/// Softmax's weights, up to a common factor.
std::vector<double> weights_of(const std::vector<float>& scores) {
  const double max = std::ranges::max(scores);
  std::vector<double> weights(scores.size());
  if (max != kHidden) std::ranges::transform(scores, weights.begin(), [&](float x) { return std::exp(x - max); });
  return weights;
}

TEST(MaskSummary, SkipsOnlyWhatCannotChangeTheWeights) {
  std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int limit) { return static_cast<int>(generator() % limit); };
  const std::vector<float> values{0, 0, 0, kHidden, kHidden, kLowest, kLowest, 0.75F * kLowest, -1.5F};
  for (int trial = 0; trial < 3000; ++trial) {
    const int keys = 1 + below(trial % 20 == 0 ? 9000 : 400);
    std::vector<float> row(keys, values[below(9)]);
    for (int runs = below(4); runs > 0; --runs) {
      const int begin = below(keys);
      std::fill_n(row.begin() + begin, below(keys - begin + 1), values[below(9)]);
    }
    const int begin = below(2) * below(keys);
    const Range band{begin, keys - below(2) * below(keys - begin + 1)};

    const RowKeys visited = summarize(row).within(band);
    std::vector<float> all(keys, kHidden);
    std::vector<float> shortened(keys, kHidden);
    for (int key = 0; key < keys; ++key) {
      const u64 granule = granules_of({key, key + 1}, granule_log2(keys));
      if (band.holds(key)) all[key] = row[key];
      if (visited.range.holds(key) && (visited.occupied & granule) != 0)
        shortened[key] = (visited.uneven & granule) != 0 ? row[key] : 0;
    }
    ASSERT_EQ(weights_of(shortened), weights_of(all)) << "in trial " << trial;
  }
}

TEST(MaskSummary, NeedsNoSecondLookAtOneRun) {
  for (const float hidden : {kHidden, kLowest}) {
    std::vector<float> row(1000, hidden);
    std::fill(row.begin() + 130, row.begin() + 701, 0);
    const RowKeys keys = summarize(row).within({0, 600});
    EXPECT_EQ(std::pair(keys.range.begin, keys.range.end), std::pair(130, 600));
    EXPECT_EQ(keys.uneven, 0U);
  }
}

TEST(MaskSummary, FindsEmptyGranulesBetweenRuns) {
  std::vector<float> row(320, kHidden);
  std::fill_n(row.begin(), 64, 0);
  std::fill_n(row.begin() + 250, 70, 0);
  const RowKeys keys = summarize(row).within({0, 320});
  EXPECT_EQ(keys.occupied, 0b11001U);
  EXPECT_EQ(keys.uneven, 0b01110U);
}

TEST(MaskSummary, TakesAWordAtOnce) {
  MaskSummary summary = MaskSummary::none();
  summary.add(96, 32, 0x80000f00, 0x00000300, 6);
  EXPECT_EQ(std::tuple(summary.live.begin, summary.live.end, summary.plain), std::tuple(104, 128, 2));
  EXPECT_EQ(std::pair(summary.occupied, summary.impure), std::pair(u64{2}, u64{2}));
}

TEST(MaskSummary, KnowsEachTypesLowestNumber) {
  EXPECT_EQ(MaskSummary::lowest(Kind::f16), -65504);
  EXPECT_EQ(MaskSummary::lowest(Kind::bf16), -0x1.fep127F);
  EXPECT_EQ(MaskSummary::lowest(Kind::f32), kLowest);
  EXPECT_TRUE(MaskSummary::is_live(std::nanf(""), Kind::f32));
}

TEST(Granules, AreAtMost64) {
  EXPECT_EQ(granule_log2(0), 6);
  EXPECT_EQ(granule_log2(4096), 6);
  EXPECT_EQ(granule_log2(4097), 7);
  EXPECT_EQ(granule_log2(1 << 29), 23);
  EXPECT_EQ(granules_of({63, 129}, 6), 0b111U);
  EXPECT_EQ(granules_of({4032, 4200}, 6), u64{1} << 63);
}

TEST(Granules, NextOccupiedSkipsTheEmptyOnes) {
  const u64 occupied = u64{1} << 1 | u64{1} << 40 | u64{1} << 63;
  EXPECT_EQ(next_occupied(0, occupied, 6), 64);
  EXPECT_EQ(next_occupied(100, occupied, 6), 100);
  EXPECT_EQ(next_occupied(128, occupied, 6), 40 * 64);
  EXPECT_EQ(next_occupied(41 * 64, occupied, 6), 63 * 64);
  EXPECT_GE(next_occupied(64 * 64, occupied, 6), Sequences::kUnbounded);
  EXPECT_GE(next_occupied(128, 0b11, 6), Sequences::kUnbounded);
}

TEST(Sinks, JoinTheSum) {
  for (const float lse : {-200.0F, -3.0F, 0.0F, 2.5F, 200.0F}) {
    for (const float sink : {kHidden, -200.0F, -1.0F, 2.5F, 200.0F}) {
      const double total = std::exp(double{lse}) + std::exp(double{sink});
      const Sunk sunk = add_sink(lse, sink);
      EXPECT_FLOAT_EQ(sunk.lse, std::log(total)) << lse << ", " << sink;
      EXPECT_NEAR(sunk.factor, std::exp(double{lse}) / total, 2e-7) << lse << ", " << sink;
    }
  }
}

TEST(Sinks, AreAllThatAKeylessRowHas) {
  EXPECT_EQ(add_sink(kHidden, 2).lse, 2);
  EXPECT_EQ(add_sink(kHidden, 2).factor, 0);
  EXPECT_EQ(add_sink(kHidden, kHidden).lse, kHidden);
  EXPECT_TRUE(std::isnan(add_sink(std::nanf(""), 2).factor));
  EXPECT_TRUE(std::isnan(add_sink(2, std::nanf("")).factor));
}

}  // namespace
}  // namespace fusium::test

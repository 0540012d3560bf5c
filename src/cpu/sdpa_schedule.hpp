// Cuts attention into tasks. That is done on each run, since it depends on the lengths and the mask.
#pragma once

#include <span>

#include "cpu/sdpa_run.hpp"

namespace fusium::cpu {

class SdpaSchedule {
 public:
  /// How one sequence is cut. Each set of `kv_heads` has `blocks` blocks of rows, and each block `splits` tasks.
  struct Sequence {
    Visibility visibility;
    Range rows;  ///< The visibility's, less any that an earlier sequence has as well.
    int keys;    ///< About how many a row sees.
    int kv_heads;
    int block_rows;
    i64 blocks;
    int splits;
    int first_slot;
    i64 first_task;
  };

  /// The most tasks whose keys are split.
  static int slots(int threads) { return threads == 1 ? 0 : kTasksPerThread * threads; }

  /// `sequences` has room for the batch.
  SdpaSchedule(const SdpaRun& run, int threads, std::span<Sequence> sequences);

  [[nodiscard]] i64 tasks() const { return tasks_; }
  [[nodiscard]] SdpaTask task(i64 index) const;

 private:
  /// Enough to end together, if they differ in length.
  static constexpr int kTasksPerThread = 6;

  [[nodiscard]] i64 head_rows(const Sequence& sequence) const;
  [[nodiscard]] double work_of(const Sequence& sequence) const;
  [[nodiscard]] int heads_together(i64 rows) const;
  void cut(Sequence& sequence, i64 streams, bool alike) const;

  const SdpaRun& run_;
  int threads_;
  std::span<Sequence> sequences_;
  i64 tasks_ = 0;
};

}  // namespace fusium::cpu

// A task's rows: where they lie, and which keys they see, alone and together.
#pragma once

#include "cpu/sdpa_run.hpp"

namespace fusium::cpu {

/// Steps through a task's rows without dividing.
class RowCursor {
 public:
  RowCursor(const SdpaProblem& p, const SdpaTask& task, int row = 0)
      : batch_(task.batch),
        group_(p.group()),
        first_head_(task.kv_head * group_),
        member_(static_cast<int>((task.row + row) % group_)),
        position_(static_cast<int>((task.row + row) / group_)) {}

  [[nodiscard]] int batch() const { return batch_; }
  [[nodiscard]] int head() const { return first_head_ + member_; }
  [[nodiscard]] int position() const { return position_; }
  [[nodiscard]] i64 index_in(const HeadStrides& strides) const { return strides.at(batch_, head(), position_); }

  void advance() {
    if (++member_ < group_) return;
    member_ = 0;
    ++position_;
  }

 private:
  int batch_;
  int group_;
  int first_head_;
  int member_;
  int position_;
};

/// All that the changes to a row's scores depend on.
struct RowFacts {
  Range keys;
  int diagonal;  ///< The key from which ALiBi measures.
  float slope;
  i64 mask_start;
  DropoutRow draws;
};

/// The keys that a set of rows has to visit.
struct Reach {
  Range some{Sequences::kUnbounded, 0};  ///< From the first that any of the rows sees to the last.
  Range all{0, Sequences::kUnbounded};   ///< Those inside every row's range.
  u64 occupied = 0;                      ///< As in RowKeys.
  u64 uneven = 0;

  void add(const Reach& other) {
    all = all.within(other.all);
    if (other.some.empty()) return;
    some = {lesser(some.begin, other.some.begin), greater(some.end, other.some.end)};
    occupied |= other.occupied;
    uneven |= other.uneven;
  }

  /// The first unbroken run of them within `limits`, cut to `most` keys. It is empty if there is none.
  [[nodiscard]] Range first_run(Range limits, int most, int granule_log2) const {
    const Range rest = some.within(limits);
    if (rest.empty()) return rest;
    const int begin = next_occupied(rest.begin, occupied, granule_log2);
    return rest.within({begin, lesser(begin + most, next_occupied(begin, ~occupied, granule_log2))});
  }

  /// Whether the mask has to be read for these keys.
  [[nodiscard]] bool needs_mask(Range keys, int granule_log2) const {
    return (uneven & granules_of(keys, granule_log2)) != 0;
  }
};

/// Fills in the facts of a task's `count` rows from `row` on.
inline Reach describe_rows(const SdpaRun& run, const SdpaTask& task, int row, int count, RowFacts* facts) {
  const SideTensor& slopes = run.rules.slopes;
  const Dropout& dropout = run.rules.dropout;
  Reach reach;
  RowCursor cursor(run.problem, task, row);
  for (int i = 0; i < count; ++i, cursor.advance()) {
    const RowKeys keys = run.keys_of(task.visibility, task.batch, cursor.head(), cursor.position());
    facts[i] = {
        .keys = keys.range,
        .diagonal = cursor.position() + task.visibility.diagonal,
        .slope = slopes.data != nullptr ? slopes.at(task.batch, cursor.head()) : 0,
        .mask_start = cursor.index_in(run.rules.mask.strides),
        .draws = dropout.threshold != 0 ? dropout.row(task.batch, cursor.head(), cursor.position()) : DropoutRow{}};
    reach.add({.some = keys.range, .all = keys.range, .occupied = keys.occupied, .uneven = keys.uneven});
  }
  return reach;
}

}  // namespace fusium::cpu

#include "cpu/sdpa_schedule.hpp"

#include <algorithm>
#include <cmath>

namespace fusium::cpu {

SdpaSchedule::SdpaSchedule(const SdpaRun& run, int threads, std::span<Sequence> sequences)
    : run_(run), threads_(threads), sequences_(sequences) {
  const SdpaProblem& p = run.problem;
  double work = 0;
  bool alike = true;
  int next_row = 0;
  for (int batch = 0; batch < p.batch; ++batch) {
    Sequence& sequence = sequences[batch] = {};
    sequence.visibility = run.sequences.at(batch);
    sequence.rows = sequence.visibility.rows.within({next_row, p.q_len});
    if (p.q_packed) next_row = greater(next_row, sequence.rows.end);
    const Range keys =
        sequence.rows.empty() ? Range{} : run.keys_of(sequence.visibility, batch, 0, sequence.rows.end - 1).range;
    sequence.keys = greater(keys.end - keys.begin, 0);
    work += work_of(sequence);
    alike = alike && sequence.keys == sequences[0].keys && head_rows(sequence) == head_rows(sequences[0]);
  }

  int used_slots = 0;
  for (Sequence& sequence : sequences) {
    sequence.first_task = tasks_;
    sequence.first_slot = used_slots;
    if (sequence.rows.empty()) continue;
    const double copies = alike ? p.batch : work / work_of(sequence);
    sequence.kv_heads = heads_together(head_rows(sequence));
    const int sets = p.kv_heads / sequence.kv_heads;
    cut(sequence, static_cast<i64>(std::ceil(std::min(copies * sets, 1e9))), alike);
    const i64 unsplit = sets * sequence.blocks;
    sequence.splits = static_cast<int>(std::clamp<i64>((slots(threads) - used_slots) / unsplit, 1, sequence.splits));
    if (sequence.splits > 1) used_slots += static_cast<int>(unsplit) * sequence.splits;
    tasks_ += unsplit * sequence.splits;
  }
}

/// A head's tasks follow each other, so that its K and V stay in cache, and the longest causal ones come first.
SdpaTask SdpaSchedule::task(i64 index) const {
  const auto after = std::ranges::upper_bound(sequences_, index, {}, &Sequence::first_task);
  const Sequence& sequence = after[-1];
  const i64 own = index - sequence.first_task;
  const i64 unsplit = own / sequence.splits;
  const auto split = static_cast<int>(own % sequence.splits);
  const i64 row = (sequence.blocks - 1 - unsplit % sequence.blocks) * sequence.block_rows;
  return {.batch = static_cast<int>(after - sequences_.begin() - 1),
          .kv_head = static_cast<int>(unsplit / sequence.blocks) * sequence.kv_heads,
          .kv_heads = sequence.kv_heads,
          .visibility = sequence.visibility,
          .row = i64{sequence.rows.begin} * run_.problem.group() + row,
          .rows = static_cast<int>(lesser(head_rows(sequence) - row, sequence.block_rows)),
          .split = split,
          .splits = sequence.splits,
          .first_slot = sequence.splits == 1 ? 0 : sequence.first_slot + static_cast<int>(own) - split};
}

i64 SdpaSchedule::head_rows(const Sequence& sequence) const {
  return i64{greater(sequence.rows.end - sequence.rows.begin, 0)} * run_.problem.group();
}

/// Reading a key costs about as much as four rows do, and reading and writing a row as much as 16 keys.
double SdpaSchedule::work_of(const Sequence& sequence) const {
  return sequence.rows.empty() ? 0 : static_cast<double>(head_rows(sequence) + 4) * (sequence.keys + 16);
}

int SdpaSchedule::heads_together(i64 rows) const {
  const SdpaBlocking& blocking = run_.blocking;
  if (rows > blocking.few_rows) return 1;
  int heads = lesser(blocking.kv_heads, blocking.split_rows / static_cast<int>(rows));
  while (run_.problem.kv_heads % heads != 0) --heads;
  return heads;
}

/// All the work is as much as `streams` of this sequence's KV heads. More rows in a task spread the conversion of K and
/// V wider, but the threads need enough tasks to end together. Keys are split only when rows have run out.
void SdpaSchedule::cut(Sequence& sequence, i64 streams, bool alike) const {
  constexpr int kFewestKeys = 256;
  const SdpaBlocking& blocking = run_.blocking;
  const i64 rows = head_rows(sequence);
  const i64 wanted = i64{kTasksPerThread} * threads_;
  const auto balanced = [&](i64 blocks) {
    const bool equal = alike && (blocks == 1 || !(run_.problem.banded() || run_.problem.mask));
    return threads_ == 1 || streams * blocks >= wanted || (equal && streams * blocks % threads_ == 0);
  };
  i64 blocks = ceil_div(rows, blocking.rows);
  while (!balanced(blocks) && ceil_div(rows, blocks) > blocking.panel_rows) ++blocks;
  sequence.block_rows = static_cast<int>(round_up(ceil_div(rows, blocks), blocks == 1 ? 1 : blocking.panel_rows));
  sequence.blocks = ceil_div(rows, sequence.block_rows);
  const i64 splits = balanced(blocks) ? 1 : wanted / (streams * sequence.blocks);
  sequence.splits = static_cast<int>(std::clamp<i64>(splits, 1, greater(sequence.keys / kFewestKeys, 1)));
}

}  // namespace fusium::cpu

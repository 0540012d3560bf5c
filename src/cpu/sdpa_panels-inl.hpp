// Panels: up to three vectors of a task's rows, transposed so that the rows lie across the lanes.
#if defined(FUSIUM_CPU_SDPA_PANELS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_PANELS_INL
#undef FUSIUM_CPU_SDPA_PANELS_INL
#else
#define FUSIUM_CPU_SDPA_PANELS_INL
#endif

#include "cpu/amx.hpp"
#include "cpu/sdpa_common-inl.hpp"
#include "cpu/sdpa_lookahead-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

inline i64 width_of(const SdpaPanel& panel) { return round_up(panel.rows, kLanes); }

/// Cuts a task's rows into `panels`, and fills in their `facts`. A single vector makes a poor tile, so the last four
/// are two and two.
inline std::span<SdpaPanel> make_panels(const SdpaRun& run, const SdpaTask& task, SdpaPanel* panels, RowFacts* facts) {
  SdpaPanel* end = panels;
  for (int row = 0; row < task.rows;) {
    const int left = task.rows - row;
    const int rows = lesser(left, ceil_div(left, kLanes) == 4 ? 2 * kLanes : run.blocking.panel_rows);
    *end++ = {.row = row, .rows = rows, .reach = describe_rows(run, task, row, rows, facts + row), .started = false};
    row += rows;
  }
  return {panels, end};
}

/// The first run of keys within `limits` that some of the rows see, cut to a block.
inline Range first_run(const SdpaRun& run, const Reach& reach, Range limits) {
  return reach.first_run(limits, run.blocking.keys, run.summaries.granule_log2);
}

/// Calls body<vectors>(keys, offset) for each run of keys that the panel sees in a block. A run begins `offset` keys
/// into the block, on a whole word. start() comes just before the panel's first keys, and finish() just after its last,
/// while it is in cache; `rest` is the keys after the block.
template <Words32 kKind, class Start, class Body, class Finish>
HWY_INLINE void visit_runs(const SdpaRun& run, const SdpaTask& task, Lookahead& ahead, SdpaPanel& panel, Range block,
                           Range rest, const Start& start, const Body& body, const Finish& finish) {
  if (first_run(run, panel.reach, block).empty()) return;
  if (!panel.started) {
    start();
    const int next_row = panel.row + panel.rows;
    ahead.want_queries(next_row, lesser(run.blocking.panel_rows, task.rows - next_row));
  }
  const bool last = first_run(run, panel.reach, rest).empty();
  if (last) ahead.want_outputs(panel.row, panel.rows);
  for (Range keys = first_run(run, panel.reach, block); !keys.empty();
       keys = first_run(run, panel.reach, {keys.end, block.end})) {
    const int offset = (keys.begin - block.begin) / kPerWord<kKind> * kPerWord<kKind>;
    keys.begin = block.begin + offset;
    if (width_of(panel) == 3 * kLanes) body.template operator()<3>(keys, offset);
    if (width_of(panel) == 2 * kLanes) body.template operator()<2>(keys, offset);
    if (width_of(panel) == kLanes) body.template operator()<1>(keys, offset);
    panel.started = true;
  }
  if (last) finish();
}

/// Copies `columns` of kLanes rows into the lanes of one of a panel's vectors, and whatever completes the last square.
HWY_INLINE void rows_to_lanes(const float* rows, i64 pitch, int columns, float* lanes, i64 width) {
  for (int column = 0; column < columns; column += kLanes) {
    Vec square[kLanes];
    for (int i = 0; i < kLanes; ++i) square[i] = load(rows + i * pitch + column);
    transpose(square);
    for (int i = 0; i < kLanes; ++i) store(square[i], lanes + (column + i) * width);
  }
}

/// The reverse.
HWY_INLINE void lanes_to_rows(const float* lanes, i64 width, int columns, float* rows, i64 pitch) {
  for (int column = 0; column < columns; column += kLanes) {
    Vec square[kLanes];
    for (int i = 0; i < kLanes; ++i) square[i] = load(lanes + (column + i) * width);
    transpose(square);
    for (int i = 0; i < kLanes; ++i) store(square[i], rows + i * pitch + column);
  }
}

/// The same as rows_to_lanes for `count` rows of f32, in the words that the products take. Pairs are made in place.
template <Words32 kKind>
HWY_INLINE void pack_lanes(float* rows, i64 pitch, int count, int columns, float* lanes, i64 width) {
  if constexpr (kKind == Words32::pairs) pair_columns(rows, pitch, count, columns);
  std::fill(rows + count * pitch, rows + kLanes * pitch, 0.0F);
  rows_to_lanes(rows, pitch, ceil_div(columns, kPerWord<kKind>), lanes, width);
}

/// Whether these words' products go to AMX.
template <Words32 kKind>
HWY_INLINE bool uses_amx(const SdpaRun& run) {
  return kKind == Words32::pairs && run.blocking.amx;
}

/// Follows the pairs of `count` rows with zeros, up to a whole square of AMX. Returns the steps that there are then.
HWY_INLINE int complete_square(float* pairs, i64 pitch, int count) {
  const int steps = round_up(ceil_div(count, 2), kLanes);
  std::fill(pairs + ceil_div(count, 2) * pitch, pairs + steps * pitch, 0.0F);
  return steps;
}

/// Transposes the pairs of a block's `count` keys, since AMX takes the steps of its left operand side by side.
inline void pairs_to_columns(float* pairs, i64 pitch, int count, int columns, float* target) {
  const int steps = complete_square(pairs, pitch, count);
  for (int step = 0; step < steps; step += kLanes)
    rows_to_lanes(pairs + step * pitch, pitch, columns, target + step, kAmxColumnPitch);
  for (i64 column = 0; column < columns; ++column) store(hn::Zero(kF), target + column * kAmxColumnPitch + steps);
}

/// On AMX: `count` rows of K or V, of `columns` elements, times a panel.
inline void multiply_keys(const float* rows, i64 pitch, int count, int columns, const float* panel, i64 width,
                          float* target, Lookahead& ahead) {
  constexpr int kKeys = 2 * kLanes;
  for (int first = 0; first < count; first += kKeys) {
    amx_multiply({.left = rows + first * pitch,
                  .left_pitch = pitch,
                  .right = panel,
                  .right_pitch = width,
                  .sums = target + first * width,
                  .sum_pitch = width,
                  .rows = lesser(count - first, kKeys),
                  .steps = ceil_div(columns, 2),
                  .columns = static_cast<int>(width),
                  .add = false});
    for (int key = 0; key < kKeys; key += kMaxRows<kMaxVectors>) ahead.step();
  }
}

/// On AMX: what pairs_to_columns made, from a run's first key on, times the pairs of its `count` keys' factors.
inline void multiply_columns(const float* values, int columns, float* factors, int count, i64 width, float* sums,
                             bool add) {
  amx_multiply({.left = values,
                .left_pitch = kAmxColumnPitch,
                .right = factors,
                .right_pitch = width,
                .sums = sums,
                .sum_pitch = width,
                .rows = columns,
                .steps = complete_square(factors, width, count),
                .columns = static_cast<int>(width),
                .add = add});
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

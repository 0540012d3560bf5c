// Panels: up to three vectors of a task's rows, transposed so that the rows lie across the lanes.
#if defined(FUSIUM_CPU_SDPA_PANELS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_PANELS_INL
#undef FUSIUM_CPU_SDPA_PANELS_INL
#else
#define FUSIUM_CPU_SDPA_PANELS_INL
#endif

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
    const int rows = lesser(left, (ceil_div(left, kLanes) == 4 ? 2 : kMaxVectors) * kLanes);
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
    ahead.want_queries(next_row, lesser(kMaxVectors * kLanes, task.rows - next_row));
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

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

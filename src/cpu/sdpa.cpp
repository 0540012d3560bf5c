// Attention's plan: its block sizes, its workspace, and the stages of a run.
#include <algorithm>
#include <atomic>

#include "core/parallel.hpp"
#include "cpu/planners.hpp"
#include "cpu/sdpa_kernels.hpp"
#include "cpu/sdpa_planning.hpp"
#include "cpu/sdpa_schedule.hpp"

namespace fusium::cpu {
namespace {

SdpaBlocking choose_blocking(const SdpaProblem& p, const SdpaKernels& kernels) {
  SdpaBlocking b = begin_blocking(p, kernels.lanes);
  // A task's Q and O have to stay in L2, beside a block of K and V.
  const int floats = b.qk_pitch + b.v_pitch;
  const int most_rows = greater((b.amx ? 896 << 10 : 448 << 10) / floats / 4 / b.panel_rows, 1) * b.panel_rows;
  b.keys = keys_in_block(b, 320 << 10, floats);
  b.few_keys = lesser(2 * b.keys, kMaxBlockKeys);

  // With columns across the lanes each score ends in a horizontal sum, which wide heads afford best.
  b.few_rows = b.amx ? 8 : p.head_dim >= 256 ? 16 : 12;
  // Where a token's heads lie side by side, decoding one head at a time would read memory in scraps.
  const bool heads_adjoin = p.k.strides.column == 1 && p.k.strides.head < p.k.strides.row;
  b.kv_heads = heads_adjoin ? lesser(p.kv_heads, 32) : 1;
  const i64 head_rows = i64{p.q_len} * p.group();
  const auto few_rows_in_all = static_cast<int>(lesser(lesser(head_rows, b.few_rows) * b.kv_heads, 128));
  b.rows = static_cast<int>(round_up(lesser(greater(head_rows, few_rows_in_all), most_rows), kernels.lanes));
  b.split_rows = lesser(b.rows, greater(few_rows_in_all, b.panel_rows));
  return b;
}

class SdpaStep final : public Step {
 public:
  SdpaStep(const SdpaProblem& p, int threads)
      : problem_(p),
        kernels_(sdpa_kernels()),
        blocking_(choose_blocking(p, kernels_)),
        scan_(p),
        threads_(choose_threads(p, threads)),
        slots_(SdpaSchedule::slots(threads_)),
        slot_floats_(i64{blocking_.split_rows} * blocking_.v_pitch) {
    Carver carver;
    carve_scratch(carver);
    scratch_bytes_ = carver.used();
  }

  [[nodiscard]] std::size_t workspace_size() const override {
    Carver carver;
    carve_workspace(carver);
    return carver.used();
  }

  void run(const Arguments& arguments) const override {
    const SdpaProblem& p = problem_;
    Carver carver(arguments.workspace);
    const Workspace workspace = carve_workspace(carver);
    const SdpaRun run = begin_run(p, blocking_, arguments.operands, scan_, workspace.summaries, threads_);
    if (p.q_extents) clear_spare_rows(run);

    const SdpaSchedule schedule(run, threads_, std::span(workspace.sequences, p.batch));
    std::fill_n(workspace.arrivals, slots_, 0);
    parallel_for(schedule.tasks(), threads_,
                 [&](i64 index, int worker) { attend(run, schedule.task(index), workspace, worker); });
  }

 private:
  struct Workspace {
    std::byte* scratch;
    SdpaSchedule::Sequence* sequences;
    MaskSummary* summaries;
    int* arrivals;  ///< At a task's first slot: how many of its splits are done.
    float* parts;
  };

  Workspace carve_workspace(Carver& carver) const {
    return {.scratch = carver.take<std::byte>(threads_ * scratch_bytes_),
            .sequences = carver.take<SdpaSchedule::Sequence>(problem_.batch),
            .summaries = carver.take<MaskSummary>(scan_.rows()),
            .arrivals = carver.take<int>(slots_),
            .parts = carver.take<float>(slots_ * slot_floats_)};
  }

  SdpaScratch carve_scratch(Carver& carver) const {
    const SdpaBlocking& b = blocking_;
    return {.q = carver.take<float>(i64{b.rows} * b.qk_pitch),
            .o = carver.take<float>(i64{b.rows} * b.v_pitch),
            .max = carver.take<float>(b.rows),
            .sum = carver.take<float>(b.rows),
            .k = carver.take<float>(b.few_keys * greater(b.qk_pitch, b.v_pitch)),
            .v = carver.take<float>(greater(b.keys, b.split_rows) * b.v_pitch),
            .v_columns = carver.take<float>(b.amx ? b.v_pitch * kAmxColumnPitch : 0),
            .scores = carver.take<float>(kScorePitch * greater(b.panel_rows, b.few_rows)),
            .rows = carver.take<float>(kernels_.lanes * std::max({b.qk_pitch, b.v_pitch, kMaxBlockKeys})),
            .facts = carver.take<RowFacts>(b.rows),
            .panels = carver.take<SdpaPanel>(b.rows / kernels_.lanes)};
  }

  /// Whichever split ends last merges them all, always in the same order.
  void attend(const SdpaRun& run, const SdpaTask& task, const Workspace& workspace, int worker) const {
    Carver carver(workspace.scratch + worker * scratch_bytes_);
    float* const parts = workspace.parts + task.first_slot * slot_floats_;
    SdpaKernels::Attend* const kernel = task.rows <= blocking_.few_rows ? kernels_.few_rows : kernels_.many_rows;
    kernel(run, task, carve_scratch(carver), task.splits == 1 ? nullptr : parts + task.split * slot_floats_);
    if (task.splits > 1 && ++std::atomic_ref(workspace.arrivals[task.first_slot]) == task.splits)
      kernels_.merge(run, task, parts, slot_floats_);
  }

  void clear_spare_rows(const SdpaRun& run) const {
    const Extents& queries = run.sequences.queries;
    parallel_for(problem_.batch, queries.packed ? 1 : threads_, [&](i64 index, int) {
      const auto batch = static_cast<int>(index);
      const Range own = queries.at(batch);
      const Range written = queries.written(batch, problem_.batch);
      for (const Range spare : {Range{written.begin, own.begin}, Range{own.end, written.end}}) {
        for (int head = 0; head < problem_.heads && !spare.empty(); ++head) kernels_.clear(run, batch, head, spare);
      }
    });
  }

  SdpaProblem problem_;
  SdpaKernels kernels_;
  SdpaBlocking blocking_;
  MaskScan scan_;
  int threads_;
  int slots_;
  i64 slot_floats_;
  i64 scratch_bytes_ = 0;
};

}  // namespace

Refusal check(const SdpaProblem& problem) {
  if (problem.dtype == DType::f64 || problem.out_dtype == DType::f64) return "it has no f64 attention";
  return std::nullopt;
}

std::unique_ptr<Step> prepare(const SdpaProblem& problem, int threads) {
  return std::make_unique<SdpaStep>(problem, threads);
}

}  // namespace fusium::cpu

// The plan of attention's backward pass: its block sizes, its workspace, and the stages of a run.
#include <algorithm>
#include <atomic>

#include "core/element.hpp"
#include "core/parallel.hpp"
#include "cpu/amx.hpp"
#include "cpu/planners.hpp"
#include "cpu/sdpa_backward_kernels.hpp"
#include "cpu/sdpa_backward_schedule.hpp"
#include "cpu/sdpa_planning.hpp"

namespace fusium::cpu {
namespace {

using enum SdpaBackwardProblem::Operand;
using Share = BackwardSchedule::Share;

SdpaBlocking choose_blocking(const SdpaProblem& p, int lanes, int splits) {
  SdpaBlocking b = begin_blocking(p, lanes);
  // A task's Q and dO, twice each, and its dQ have to stay in L2, beside a block of K, V, dK and dV.
  const int fitting = (b.amx ? 768 << 10 : 384 << 10) / (3 * b.qk_pitch + 2 * b.v_pitch) / 4;
  const int most_rows = greater(fitting / b.panel_rows, 2) * b.panel_rows;
  b.keys = keys_in_block(b, 192 << 10, 2 * (b.qk_pitch + b.v_pitch));
  // Splits take tasks by turns. With several each, they get about as much of a causal triangle.
  const i64 rows = ceil_div(i64{p.q_len} * p.group(), splits == 1 ? 1 : 4 * splits);
  b.rows = static_cast<int>(round_up(lesser(rows, most_rows), b.panel_rows));
  return b;
}

/// Rows end in room for a vector, since a run of keys may begin anywhere.
HeadStrides mask_sum_strides(const SdpaBackwardProblem& problem) {
  if (!problem.d_mask) return {};
  const SdpaProblem& p = problem.forward;
  const HeadStrides& own = problem.d_mask->strides;
  const i64 row = round_up(own.column == 0 ? 1 : p.kv_len + kLineFloats, kLineFloats);
  const i64 head = own.row == 0 ? row : row * p.q_len;
  return {.batch = own.head == 0 ? head : head * p.group(),
          .head = own.head == 0 ? 0 : head,
          .row = own.row == 0 ? 0 : row,
          .column = own.column == 0 ? 0 : 1};
}

/// Sums of which each of several owners has some `copies`, that are added up by whoever finishes last. With only one
/// copy, and more owners than threads, each thread uses the same memory for one owner after another.
class Slots {
 public:
  struct Memory {
    float* sums;
    int* arrivals;
  };

  Slots(i64 owners, int copies, i64 floats, int threads)
      : copies_(copies),
        floats_(floats),
        by_thread_(copies == 1 && owners > threads),
        owners_(by_thread_ ? threads : owners) {}

  Memory carve(Carver& carver) const {
    return {.sums = carver.take<float>(owners_ * copies_ * floats_), .arrivals = carver.take<int>(owners_)};
  }
  void reset(const Memory& memory) const { std::fill_n(memory.arrivals, owners_, 0); }

  [[nodiscard]] i64 floats() const { return floats_; }
  /// The first of an owner's copies, which the others follow.
  [[nodiscard]] float* first(const Memory& memory, i64 owner, int worker) const {
    return memory.sums + (by_thread_ ? worker : owner) * copies_ * floats_;
  }
  /// Says that a copy is complete, and returns whether it was the last.
  [[nodiscard]] bool arrive(const Memory& memory, i64 owner) const {
    return copies_ == 1 || ++std::atomic_ref(memory.arrivals[owner]) == copies_;
  }

 private:
  int copies_;
  i64 floats_;
  bool by_thread_;
  i64 owners_;
};

class SdpaBackwardStep final : public Step {
 public:
  SdpaBackwardStep(const SdpaBackwardProblem& problem, int threads)
      : problem_(problem),
        p_(problem_.forward),
        kernels_(sdpa_backward_kernels()),
        threads_(choose_threads(p_, threads)),
        schedule_(problem, threads_, begin_blocking(p_, kernels_.lanes).panel_rows),
        blocking_(choose_blocking(p_, kernels_.lanes, schedule_.splits())),
        scan_(p_),
        mask_sums_(mask_sum_strides(problem)),
        dk_pitch_(problem.dk ? blocking_.qk_pitch : 0),
        dv_pitch_(problem.dv ? blocking_.v_pitch : 0),
        key_slots_(i64{p_.batch} * p_.kv_heads, schedule_.splits(), key_rows() * (dk_pitch_ + dv_pitch_), threads_),
        mask_slots_(schedule_.jobs() / schedule_.copies(), schedule_.copies(), mask_sums_.batch, threads_) {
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
    Carver carver(arguments.workspace);
    const Workspace workspace = carve_workspace(carver);
    const BackwardRun run{begin_run(p_, blocking_, arguments.operands, scan_, workspace.summaries, threads_), problem_,
                          mask_sums_};
    key_slots_.reset(workspace.keys);
    mask_slots_.reset(workspace.mask);
    std::fill_n(workspace.d_sinks, sink_sums(), 0.0);
    parallel_for(schedule_.jobs(), threads_, [&](i64 job, int worker) { run_job(run, workspace, job, worker); });
  }

 private:
  struct Workspace {
    std::byte* scratch;
    MaskSummary* summaries;
    Slots::Memory keys;  ///< dK's sums, and then dV's.
    Slots::Memory mask;
    double* d_sinks;  ///< By batch, KV head, split and the group's heads.
  };

  /// AMX's last square of a run reaches past its keys.
  [[nodiscard]] int spare_keys() const { return blocking_.amx ? kAmxSide : 0; }
  [[nodiscard]] i64 key_rows() const { return i64{p_.kv_len} + spare_keys(); }
  [[nodiscard]] i64 sink_sums() const { return problem_.d_sinks ? i64{p_.batch} * p_.heads * schedule_.splits() : 0; }

  Workspace carve_workspace(Carver& carver) const {
    return {.scratch = carver.take<std::byte>(threads_ * scratch_bytes_),
            .summaries = carver.take<MaskSummary>(scan_.rows()),
            .keys = key_slots_.carve(carver),
            .mask = mask_slots_.carve(carver),
            .d_sinks = carver.take<double>(sink_sums())};
  }

  BackwardScratch carve_scratch(Carver& carver) const {
    const SdpaBlocking& b = blocking_;
    const auto floats = [&](i64 rows, i64 pitch) { return carver.take<float>(rows * pitch); };
    return {.q_panels = floats(b.rows, b.qk_pitch),
            .q_rows = floats(b.rows, b.qk_pitch),
            .d_o_panels = floats(b.rows, b.v_pitch),
            .d_o_rows = floats(b.rows, b.v_pitch),
            .dq = floats(b.rows, b.qk_pitch),
            .lse = floats(b.rows, 1),
            .lse_rest = floats(b.rows, 1),
            .delta = floats(b.rows, 1),
            .facts = carver.take<RowFacts>(b.rows),
            .panels = carver.take<SdpaPanel>(b.rows / kernels_.lanes),
            .k = floats(b.keys + spare_keys(), b.qk_pitch),
            .v = floats(b.keys + spare_keys(), b.v_pitch),
            .k_pairs = floats(b.keys, b.qk_pitch),
            .k_columns = floats(b.amx ? b.qk_pitch : 0, kAmxColumnPitch),
            .weights = floats(kScorePitch, b.panel_rows),
            .d_scores = floats(kScorePitch, b.panel_rows),
            .spare = floats(kScorePitch, b.panel_rows),
            .rows = floats(kernels_.lanes + 1, std::max({b.qk_pitch, b.v_pitch, kMaxBlockKeys}))};
  }

  void run_job(const BackwardRun& run, const Workspace& workspace, i64 job, int worker) const {
    const i64 part = job / schedule_.copies();
    float* const mask_sums = mask_slots_.first(workspace.mask, part, worker);
    float* const own = mask_sums + job % schedule_.copies() * mask_slots_.floats();
    std::fill_n(own, mask_slots_.floats(), 0.0F);
    Share last{};
    schedule_.for_each_share(job, [&](const Share& share) { run_share(run, workspace, last = share, own, worker); });
    if (!problem_.d_mask || !mask_slots_.arrive(workspace.mask, part)) return;

    kernels_.add_copies(mask_sums, mask_slots_.floats(), schedule_.copies(), mask_slots_.floats());
    const SideLayout& layout = *problem_.d_mask;
    for (int member = 0; member < (mask_sums_.head == 0 ? 1 : p_.group()); ++member) {
      kernels_.store_rows(mask_sums + member * mask_sums_.head, mask_sums_.row, 1,
                          {0, mask_sums_.row == 0 ? 1 : p_.q_len}, mask_sums_.column == 0 ? 1 : p_.kv_len, layout,
                          head_of(run, kDMask, layout, last.batch, last.kv_head * p_.group() + member));
    }
  }

  void run_share(const BackwardRun& run, const Workspace& workspace, const Share& share, float* mask_sums,
                 int worker) const {
    const int splits = schedule_.splits();
    const int group = p_.group();
    const Visibility visibility = run.sequences.at(share.batch);
    const i64 keys = visibility.keys.end - visibility.keys.begin + spare_keys();
    const i64 owner = i64{share.batch} * p_.kv_heads + share.kv_head;
    const auto sums_of = [&](int split) -> BackwardSums {
      float* const dk = key_slots_.first(workspace.keys, owner, worker) + split * key_slots_.floats();
      return {.dk = dk,
              .dv = dk + keys * dk_pitch_,
              .d_mask = mask_sums,
              .d_sinks = problem_.d_sinks ? workspace.d_sinks + (owner * splits + split) * group : nullptr};
    };
    const BackwardSums sums = sums_of(share.split);
    std::fill_n(sums.dk, keys * (dk_pitch_ + dv_pitch_), 0.0F);

    Carver carver(workspace.scratch + worker * scratch_bytes_);
    const BackwardScratch scratch = carve_scratch(carver);
    SdpaTask task{};
    task.batch = share.batch;
    task.kv_head = share.kv_head;
    task.visibility = visibility;
    const i64 end = i64{visibility.rows.end} * group;
    const i64 step = blocking_.rows;
    for (task.row = i64{visibility.rows.begin} * group + share.split * step; task.row < end;
         task.row += splits * step) {
      task.rows = static_cast<int>(lesser(end - task.row, step));
      kernels_.differentiate(run, task, scratch, sums);
    }
    if (!key_slots_.arrive(workspace.keys, owner)) return;
    kernels_.add_copies(sums_of(0).dk, keys * (dk_pitch_ + dv_pitch_), splits, key_slots_.floats());
    finish(run, share, sums_of(0));
  }

  /// Writes all that is left of a sequence's and KV head's gradients, once its splits have been added up.
  void finish(const BackwardRun& run, const Share& share, const BackwardSums& sums) const {
    const auto write = [&](int operand, const HeadLayout& strides, int head, const Extents& extents, int columns,
                           const float* rows, i64 pitch, float factor) {
      const SideLayout layout{strides, p_.dtype};
      std::byte* const target = head_of(run, operand, layout, share.batch, head);
      const Range own = extents.at(share.batch);
      const Range written = extents.written(share.batch, p_.batch);
      if (rows != nullptr) kernels_.store_rows(rows, pitch, factor, own, columns, layout, target);
      for (const Range spare : {Range{written.begin, own.begin}, Range{own.end, written.end}})
        kernels_.store_rows(nullptr, 0, 0, spare, columns, layout, target);
    };
    const Extents& queries = run.sequences.queries;
    const Extents& keys = run.sequences.keys;
    if (problem_.dk)
      write(kDK, *problem_.dk, share.kv_head, keys, p_.head_dim, sums.dk, dk_pitch_, run.units.gain * run.units.unit);
    if (problem_.dv) write(kDV, *problem_.dv, share.kv_head, keys, p_.v_dim, sums.dv, dv_pitch_, p_.dropout.gain);

    for (int member = 0; member < p_.group(); ++member) {
      const int head = share.kv_head * p_.group() + member;
      if (problem_.dq) write(kDQ, *problem_.dq, head, queries, p_.head_dim, nullptr, 0, 0);
      if (!problem_.d_sinks) continue;
      double total = 0;
      for (int split = 0; split < schedule_.splits(); ++split) total += sums.d_sinks[split * p_.group() + member];
      store_element(head_of(run, kDSinks, *problem_.d_sinks, share.batch, head), problem_.d_sinks->dtype, 0, total);
    }
  }

  static std::byte* head_of(const SdpaRun& run, int operand, const SideLayout& layout, int batch, int head) {
    return run.operands[operand] + layout.strides.at(batch, head, 0) * static_cast<i64>(size_of(layout.dtype));
  }

  SdpaBackwardProblem problem_;
  const SdpaProblem& p_;
  BackwardKernels kernels_;
  int threads_;
  BackwardSchedule schedule_;
  SdpaBlocking blocking_;
  MaskScan scan_;
  HeadStrides mask_sums_;
  i64 dk_pitch_;  ///< 0 if it is not wanted.
  i64 dv_pitch_;
  Slots key_slots_;
  Slots mask_slots_;
  i64 scratch_bytes_ = 0;
};

}  // namespace

Refusal check(const SdpaBackwardProblem& problem) { return check(problem.forward); }

std::unique_ptr<Step> prepare(const SdpaBackwardProblem& problem, int threads) {
  return std::make_unique<SdpaBackwardStep>(problem, threads);
}

}  // namespace fusium::cpu

// Cuts attention into tasks and runs them.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/parallel.hpp"
#include "cpu/planners.hpp"
#include "cpu/sdpa_kernels.hpp"

namespace fusium::cpu {
namespace {

constexpr int kLineFloats = 16;
/// Less work than this, in multiply-adds, is done sooner than other threads can be woken.
constexpr double kWorthThreads = 1e5;

/// An odd number of cache lines, so that a column of rows uses every set of L1, with room for two floats at the end.
int pitch_for(int columns) { return (ceil_div(columns + 2, kLineFloats) | 1) * kLineFloats; }

class SdpaStep final : public Step {
 public:
  SdpaStep(const SdpaProblem& p, int threads)
      : problem_(p),
        kernels_(sdpa_kernels()),
        head_rows_(i64{p.q_len} * p.group()),
        kv_streams_(i64{p.batch} * p.kv_heads) {
    const double work = static_cast<double>(kv_streams_ * (head_rows_ + 2)) * p.kv_len * (p.head_dim + p.v_dim);
    threads_ = work < kWorthThreads ? 1 : threads;
    blocking_.qk_pitch = pitch_for(p.head_dim);
    blocking_.v_pitch = pitch_for(p.v_dim);
    if (head_rows_ <= greater(kernels_.lanes * 3 / 4, 8)) {
      kernel_ = kernels_.few_rows;
      blocking_.rows = blocking_.score_columns = static_cast<int>(head_rows_);
      blocking_.keys = 64;
    } else {
      kernel_ = kernels_.many_rows;
      blocking_.rows = choose_rows();
      blocking_.score_columns = kernels_.panel_rows;
      blocking_.keys = 144;
    }
    row_blocks_ = ceil_div(head_rows_, blocking_.rows);
    choose_splits();
  }

  [[nodiscard]] std::size_t workspace_size() const override {
    const i64 parts = blocking_.splits == 1 ? 0 : kv_streams_ * head_rows_ * blocking_.splits * blocking_.v_pitch;
    return (threads_ * scratch_floats() + parts) * sizeof(float);
  }

  void run(const Arguments& arguments) const override {
    auto* const memory = reinterpret_cast<float*>(arguments.workspace);
    const i64 stride = scratch_floats();
    const SdpaRun run{.problem = problem_,
                      .blocking = blocking_,
                      .operands = arguments.operands,
                      .parts = memory + threads_ * stride};
    const i64 unsplit = kv_streams_ * row_blocks_;
    parallel_for(unsplit * blocking_.splits, threads_,
                 [&](i64 index, int worker) { kernel_(run, task_at(index), scratch_at(memory + worker * stride)); });
    if (blocking_.splits == 1) return;
    parallel_for(unsplit, unsplit * blocking_.rows > 256 ? threads_ : 1, [&](i64 index, int worker) {
      kernels_.merge(run, task_at(index * blocking_.splits), scratch_at(memory + worker * stride));
    });
  }

 private:
  /// More rows spread the conversion of K and V wider. A task's Q and O have to stay in L2, though, and the threads
  /// need enough tasks to end together.
  [[nodiscard]] int choose_rows() const {
    constexpr i64 kL2Share = 448 << 10;
    const i64 most =
        greater(kL2Share / ((blocking_.qk_pitch + blocking_.v_pitch) * i64{sizeof(float)}), kernels_.panel_rows);
    i64 blocks = ceil_div(head_rows_, most);
    const auto balanced = [&] {
      const i64 tasks = kv_streams_ * blocks;
      return tasks >= i64{6} * threads_ || (tasks % threads_ == 0 && (!problem_.banded() || blocks == 1));
    };
    while (threads_ > 1 && !balanced() && ceil_div(head_rows_, blocks) > kernels_.panel_rows) ++blocks;
    return static_cast<int>(round_up(ceil_div(head_rows_, blocks), blocks == 1 ? kernels_.lanes : kernels_.panel_rows));
  }

  void choose_splits() {
    constexpr int kFewestKeys = 256;
    constexpr int kMostKeys =
        1 << 16;  // Blocks are summed one after another; this keeps the sum within f32's accuracy.
    const i64 tasks = kv_streams_ * row_blocks_;
    const int keys = greater(problem_.visibility().end(problem_.q_len - 1), 1);
    i64 splits = tasks % threads_ == 0 ? 1 : std::clamp<i64>(i64{4} * threads_ / tasks, 1, ceil_div(keys, kFewestKeys));
    if (kernel_ == kernels_.few_rows) splits = greater(splits, ceil_div(keys, kMostKeys));
    split_keys_ = round_up(ceil_div(keys, static_cast<int>(splits)), blocking_.keys);
    blocking_.splits = ceil_div(keys, split_keys_);
  }

  /// A head's tasks follow each other, so that its K and V stay in cache, and the longest causal ones come first.
  [[nodiscard]] SdpaTask task_at(i64 index) const {
    const i64 unsplit = index / blocking_.splits;
    const i64 stream = unsplit / row_blocks_;
    const i64 row = (row_blocks_ - 1 - unsplit % row_blocks_) * blocking_.rows;
    const auto rows = static_cast<int>(lesser(head_rows_ - row, blocking_.rows));
    const auto split = static_cast<int>(index % blocking_.splits);
    const int visible = problem_.visibility().end(static_cast<int>((row + rows - 1) / problem_.group()));
    return {.batch = static_cast<int>(stream / problem_.kv_heads),
            .kv_head = static_cast<int>(stream % problem_.kv_heads),
            .row = row,
            .rows = rows,
            .split = split,
            .key_begin = split * split_keys_,
            .key_end = lesser((split + 1) * split_keys_, visible)};
  }

  /// The floats in each member of SdpaScratch.
  [[nodiscard]] std::array<i64, 8> scratch_sizes() const {
    const i64 rows = round_up(blocking_.rows, kLineFloats);
    const i64 keys = round_up(blocking_.keys, kLineFloats);
    return {rows * blocking_.qk_pitch,
            rows * blocking_.v_pitch,
            rows,
            rows,
            keys * blocking_.qk_pitch,
            keys * blocking_.v_pitch,
            keys * blocking_.score_columns,
            i64{kernels_.lanes} * std::max(blocking_.qk_pitch, blocking_.v_pitch)};
  }

  [[nodiscard]] i64 scratch_floats() const {
    const auto sizes = scratch_sizes();
    return std::reduce(sizes.begin(), sizes.end());
  }

  [[nodiscard]] SdpaScratch scratch_at(float* memory) const {
    std::array<float*, 8> at{};
    std::ranges::transform(scratch_sizes(), at.begin(), [&](i64 size) { return std::exchange(memory, memory + size); });
    return {.q = at[0], .o = at[1], .max = at[2], .sum = at[3], .k = at[4], .v = at[5], .scores = at[6], .rows = at[7]};
  }

  SdpaProblem problem_;
  SdpaKernels kernels_;
  i64 head_rows_;
  i64 kv_streams_;
  SdpaKernels::Kernel* kernel_ = nullptr;
  SdpaBlocking blocking_{};
  i64 row_blocks_ = 0;
  int split_keys_ = 0;
  int threads_ = 1;
};

}  // namespace

Refusal check(const SdpaProblem& problem) {
  if (problem.dtype == DType::f64 || problem.out_dtype == DType::f64) return "it has no f64 attention";
  if (has_options(problem)) return "it takes no mask, window, lengths, pages, quantization or change to the scores";
  return std::nullopt;
}

std::unique_ptr<Step> prepare(const SdpaProblem& problem, int threads) {
  return std::make_unique<SdpaStep>(problem, threads);
}

}  // namespace fusium::cpu

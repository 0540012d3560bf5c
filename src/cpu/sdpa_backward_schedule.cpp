#include "cpu/sdpa_backward_schedule.hpp"

namespace fusium::cpu {
namespace {

/// Into how many pieces, at `most`, to cut each of `count` equal jobs so that the threads finish soonest. Each piece
/// has sums of its own, which cost memory and time, so there are at most a few pieces for each thread.
int pieces_for(i64 count, i64 most, int threads) {
  const auto time = [&](int pieces) {
    return static_cast<double>(ceil_div(count * pieces, threads)) / pieces * (1 + 0.01 * pieces);
  };
  int best = 1;
  for (int pieces = 2; pieces <= lesser(most, threads) && count * pieces <= 3 * i64{threads}; ++pieces) {
    if (time(pieces) < time(best)) best = pieces;
  }
  return best;
}

}  // namespace

BackwardSchedule::BackwardSchedule(const SdpaBackwardProblem& problem, int threads, int panel_rows) {
  const SdpaProblem& p = problem.forward;
  const i64 panels = ceil_div(i64{p.q_len} * p.group(), panel_rows);
  sizes_ = {p.batch, p.kv_heads, pieces_for(i64{p.batch} * p.kv_heads, panels / 2, threads)};
  if (problem.d_mask) summed_ = {problem.d_mask->strides.batch == 0, problem.d_mask->strides.head == 0, true};
  for (int d = 0; d < 3; ++d) (summed_[d] ? sharers_ : parts_) *= sizes_[d];
  copies_ = pieces_for(parts_, sharers_, threads);
}

BackwardSchedule::Share BackwardSchedule::share(i64 part, i64 sharer) const {
  std::array<int, 3> index{};
  for (int d = 2; d >= 0; --d) {
    i64& rest = summed_[d] ? sharer : part;
    index[d] = static_cast<int>(rest % sizes_[d]);
    rest /= sizes_[d];
  }
  return {.batch = index[0], .kv_head = index[1], .split = index[2]};
}

}  // namespace fusium::cpu

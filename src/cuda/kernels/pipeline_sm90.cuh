// How the warps of a specialized block wait for each other.
#pragma once

#include "cuda/kernels/ptx_sm90.cuh"

namespace fusium::cuda {

/// One arrival for the whole warp, at this barrier in each block of a cluster of kCluster.
template <int kCluster = 1>
FUSIUM_DEVICE void arrive_by_warp(Barrier barrier) {
  if constexpr (kCluster == 1) {
    barrier.arrive_by_one();
  } else {
    if (lane_index() < kCluster) barrier.arrive_in(lane_index());
  }
  __syncwarp();  // Costs nothing, and keeps the assembler from taking the loop around this for divergent.
}

/// One side's place in a ring of kStages buffers, which one thread fills and several warps drain. Producer and
/// consumers each have a copy, and step through the same sequence.
/// With kStages = 0, their number is given at run time.
template <int kStages = 0>
class Ring {
  static constexpr u32 kLap = kStages == 0 ? 32 : kStages <= 2 ? kStages : kStages <= 4 ? 4 : kStages <= 8 ? 8 : 16;

 public:
  static constexpr int kBarrierBytes = kStages * 16;

  FUSIUM_DEVICE explicit Ring(u32 barriers, int stages = kStages) : barriers_(barriers), stages_(stages) {}

  /// By one thread, before the block synchronizes.
  FUSIUM_DEVICE void init(int consumer_warps, int producers = 1) const {
    for (int stage = 0; stage < stages_; ++stage) {
      Barrier{barriers_ + 16 * stage}.init(producers);
      Barrier{barriers_ + 16 * stage + 8}.init(consumer_warps);
    }
    publish_barriers();
  }

  /// This ring, at the place that `other` has in its own.
  FUSIUM_DEVICE Ring at(Ring other) const {
    other.barriers_ = barriers_;
    return other;
  }

  /// The same, after `steps` from its start. Its number of stages is a power of two.
  FUSIUM_DEVICE Ring after(u32 steps) const {
    static_assert(kStages == kLap);
    Ring ring = *this;
    ring.count_ = steps;
    return ring;
  }

  FUSIUM_DEVICE int stage() const { return count_ % kLap; }
  FUSIUM_DEVICE Barrier full() const { return {barriers_ + 16 * stage()}; }
  FUSIUM_DEVICE Barrier empty() const { return {barriers_ + 16 * stage() + 8}; }

  FUSIUM_DEVICE void advance() { count_ += kStages < kLap && stage() == stages_ - 1 ? kLap - stages_ + 1 : 1; }

  FUSIUM_DEVICE void skip(u32 steps) {
    const u32 ahead = stage() + steps;
    count_ = (count_ / kLap + ahead / stages_) * kLap + ahead % stages_;
  }

  FUSIUM_DEVICE void wait_until_empty() const { empty().wait(parity() ^ 1); }
  /// For a producer that takes back what it has just offered, rather than the stage of the lap before.
  FUSIUM_DEVICE void wait_until_drained() const { empty().wait(parity()); }
  FUSIUM_DEVICE void wait_until_full() const { full().wait(parity()); }

  /// By a whole consumer warp, once it has done with the stage. Moves on to the next.
  FUSIUM_DEVICE void release() {
    arrive_by_warp(empty());
    advance();
  }

 private:
  FUSIUM_DEVICE u32 parity() const { return count_ / kLap % 2; }

  u32 barriers_;
  int stages_;
  u32 count_ = 0;  ///< kLap for each time round, plus the stage.
};

/// Has warpgroups issue their products in rotation. Left alone they fall into step, and then all want the tensor cores
/// at one moment and the other units at the next. Uses named barriers 1 to `count`.
class Turns {
 public:
  FUSIUM_DEVICE Turns(int warpgroup, int count)
      : mine_(1 + warpgroup), next_(warpgroup + 1 == count ? 1 : 2 + warpgroup) {
    if (next_ == 1) pass();
  }

  FUSIUM_DEVICE int warpgroup() const { return mine_ - 1; }

  FUSIUM_DEVICE void take() const {
    if (mine_ != next_) named_barrier_wait(mine_, 256);
  }
  FUSIUM_DEVICE void pass() const {
    if (mine_ != next_) named_barrier_arrive(next_, 256);
  }

 private:
  int mine_;
  int next_;
};

}  // namespace fusium::cuda

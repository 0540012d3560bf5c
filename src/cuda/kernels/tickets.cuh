// Hands out pieces of work to the blocks of a persistent grid as they come free.
#pragma once

#include "cuda/kernels/ptx.cuh"

namespace fusium::cuda {

/// A block begins with piece first(), and one of its warps calls next() after each piece that exists. A cluster counts
/// as one block.
///
/// The counter lives in the workspace, whose content is arbitrary, and a launch to zero it would cost microseconds. So
/// it counts up from a 64-bit constant: whoever finds it outside the range in use starts it, and whoever draws the last
/// ticket spoils it again. Random bytes fall in that range with a chance of count / 2^64.
template <int kCluster>
class Tickets {
 public:
  /// Without a `counter`, pieces are dealt in rotation, which is as good when they cost the same.
  FUSIUM_DEVICE explicit Tickets(void* counter) : counter_(static_cast<Word*>(counter)) {}

  FUSIUM_DEVICE int first() const { return static_cast<int>(blockIdx.x / kCluster); }

  /// Returns `count` or more when there are no pieces left.
  FUSIUM_DEVICE int next(u32 count) {
    const auto takers = static_cast<int>(gridDim.x / kCluster);
    ++round_;
    if (counter_ == nullptr) return round_ * takers + first();
    u32 ticket = 0;
    if (lane_index() == 0) {
      if (round_ == 1) {
        const Word found = *static_cast<volatile Word*>(counter_);
        if (found - kStart >= count) atomicCAS(counter_, found, kStart);
      }
      // Each piece is followed by one draw, so there are `count` draws in all.
      ticket = static_cast<u32>(atomicAdd(counter_, 1) - kStart);
      if (ticket == count - 1) *counter_ = 0;
    }
    __syncwarp();
    return takers + uniform(static_cast<int>(ticket));
  }

 private:
  using Word = unsigned long long;
  static constexpr Word kStart = 0x7fa5c3a1ffb96e4dULL;  // Two signalling NaNs: no arithmetic leaves it behind.

  Word* counter_;
  int round_ = 0;
};

}  // namespace fusium::cuda

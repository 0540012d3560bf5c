// Hands out pieces of work to the blocks of a persistent grid as they come free.
#pragma once

#include "cuda/kernels/ptx.cuh"

namespace fusium::cuda {

/// Block b begins with piece b, and then one of its threads calls next() until that returns `count` or more.
///
/// The counter lives in the workspace, whose content is arbitrary, and a launch to zero it would cost microseconds. So
/// it counts up from a 64-bit constant: whoever finds it outside the range in use starts it, and whoever draws the last
/// ticket spoils it again. Random bytes fall in that range with a chance of count / 2^64.
class Tickets {
 public:
  /// Without a `counter`, pieces are dealt in rotation, which is as good when they cost the same.
  FUSIUM_DEVICE Tickets(void* counter, int count)
      : counter_(static_cast<Word*>(counter)), count_(count), last_(blockIdx.x) {}

  FUSIUM_DEVICE int next() {
    if (counter_ == nullptr) return static_cast<int>(last_ += gridDim.x);
    if (last_ == blockIdx.x) {
      const Word found = *static_cast<volatile Word*>(counter_);
      if (found - kStart >= count_) atomicCAS(counter_, found, kStart);
    }
    // Each piece is followed by one draw, so there are `count` draws in all.
    const auto ticket = static_cast<u32>(atomicAdd(counter_, 1) - kStart);
    if (ticket == count_ - 1) *counter_ = 0;
    return static_cast<int>(last_ = gridDim.x + ticket);
  }

 private:
  using Word = unsigned long long;
  static constexpr Word kStart = 0x7fa5c3a1ffb96e4dULL;  // Two signalling NaNs: no arithmetic leaves it behind.

  Word* counter_;
  u32 count_;
  u32 last_;
};

}  // namespace fusium::cuda

// What the plans of attention's two passes share.
#pragma once

#include "cpu/sdpa_mask_scan.hpp"

namespace fusium::cpu {

constexpr int kLineBytes = 64;
constexpr int kLineFloats = kLineBytes / sizeof(float);

/// An odd number of cache lines, so that a column of rows uses every set of L1, with room for two floats at the end.
inline int pitch_for(int columns) { return (ceil_div(columns + 2, kLineFloats) | 1) * kLineFloats; }

/// A blocking with only its pitches, its panels and `amx` filled in.
SdpaBlocking begin_blocking(const SdpaProblem& p, int lanes);

/// As many keys as `bytes` hold at `floats` each, in whole tiles.
int keys_in_block(const SdpaBlocking& blocking, int bytes, int floats);

/// One, unless the problem is worth more.
int choose_threads(const SdpaProblem& p, int threads);

/// Binds the operands, and scans the mask into `summaries`.
SdpaRun begin_run(const SdpaProblem& p, const SdpaBlocking& blocking, SdpaProblem::Operands operands,
                  const MaskScan& scan, MaskSummary* summaries, int threads);

/// Hands out arrays that begin on cache lines. Without memory it only measures.
class Carver {
 public:
  explicit Carver(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(i64 count) {
    T* const array = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + used_);
    used_ += round_up(count * i64{sizeof(T)}, kLineBytes);
    return array;
  }
  [[nodiscard]] i64 used() const { return used_; }

 private:
  std::byte* memory_;
  i64 used_ = 0;
};

}  // namespace fusium::cpu

#pragma once

#include "core/portable/kv_cache.hpp"
#include "cuda/kernels/ptx.cuh"

namespace fusium::cuda {

/// Finds one head's tokens in K or V, or in their scales or zero points, with one instruction for each coordinate. The
/// strides between rows, columns and pages are below 2^29. Without pages the batch entry is fixed.
///
/// An address counts bytes or, if kNibbles, half bytes.
template <bool kPaged, int kBits, bool kNibbles = false>
class HeadTokens {
 public:
  /// Columns are counted from `first_column`.
  FUSIUM_DEVICE HeadTokens(const SideTensor& tensor, int batch, int head, int first_column) : strides_(tensor.strides) {
    const u64 first = strides_.at(kPaged ? 0 : batch, head, 0) + first_column * strides_.column;
    origin_ = reinterpret_cast<u64>(tensor.data) * (8 / kUnitBits) + units(first);
    asm("" : "+l"(origin_));  // Or the compiler takes it apart, and computes it anew for every token.
  }

  FUSIUM_DEVICE u64 at(TokenPlace place, u32 column = 0) const {
    const auto times = [](u32 index, i64 stride) { return u64{index} * units(static_cast<u32>(stride)); };
    return origin_ + times(place.row, strides_.row) + times(column, strides_.column) +
           (kPaged ? times(place.outer, strides_.batch) : 0);
  }

 private:
  static constexpr int kUnitBits = kNibbles ? 4 : 8;

  template <class Count>
  static FUSIUM_DEVICE Count units(Count elements) {
    return kBits < kUnitBits ? elements / 2 : elements * (kBits / kUnitBits);
  }

  const HeadStrides& strides_;
  u64 origin_;
};

}  // namespace fusium::cuda

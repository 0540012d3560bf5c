// Which keys the 16 rows of a strip see. Both kinds have:
//   all      the keys that every row sees, idle ones apart
//   any      those that some row sees
//   of(half) the keys of one of the lane's two rows
//   idle(half)  whether that row sees none, so that whatever is computed for it is dropped
//   masks(key)  whether the mask's values have to be applied to the tile at `key`, and ever_masks(), to any
#pragma once

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

/// Every row starts at the first key, and the host knows where it ends.
class PrefixKeys {
 public:
  static constexpr bool kFromZero = true;

  Range all;
  Range any;

  FUSIUM_DEVICE PrefixKeys(const SdpaCommon& c, u32) : schedule_(c.schedule) {}

  FUSIUM_DEVICE void begin(const SdpaWork&, int first) {
    const bool exists = first >= 0 && first < schedule_.packed_rows();
    first_ = first;
    all = {0, exists ? schedule_.key_end_of(first) : 0};
    any = {0, exists ? schedule_.key_end_of(lesser(first + 16, schedule_.packed_rows()) - 1) : 0};
  }

  FUSIUM_DEVICE Range of(int half) const { return {0, schedule_.key_end_of(first_ + lane_row(half))}; }
  FUSIUM_DEVICE bool idle(int) const { return false; }
  FUSIUM_DEVICE bool ever_masks() const { return true; }
  FUSIUM_DEVICE bool masks(int key) const { return key < any.end; }

 private:
  const SdpaSchedule& schedule_;
  int first_;
};

/// Each row has a range of its own, which waits in shared memory for the few tiles that cut it.
template <SdpaFeatures F, int kKeys>
class RangedKeys {
 public:
  static constexpr bool kFromZero = false;

  Range all;
  Range any;
  u64 uneven;  ///< The granules from which a tile of kKeys may reach a value of the mask that matters.

  FUSIUM_DEVICE RangedKeys(const SdpaCommon& c, u32 shared) : c_(c), shared_(shared) {}

  FUSIUM_DEVICE void begin(const RangedWork& work, int first) {
    const RowKeys own = Pieces<F>::row_keys(c_, work, Pieces<F>::query(c_, work, first + lane_index() % 16));
    const Range keys = own.range.within({work.key_begin, work.key_end});
    __syncwarp();
    shared_at<Range>(shared_ + lane_index() % 16 * 8) = keys;
    __syncwarp();
    any = warp_hull(hull(kNoKeys, keys));
    all = {__reduce_max_sync(kWholeWarp, keys.empty() ? 0 : keys.begin),
           __reduce_min_sync(kWholeWarp, keys.empty() ? any.end : keys.end)};
    uneven = F.masked() ? warp_or(keys.empty() ? 0 : own.uneven) : 0;
    uneven |= uneven >> 1 | uneven >> ceil_div(kKeys, 64);
    idle_ = __ballot_sync(kWholeWarp, keys.empty()) >> lane_row(0);
  }

  FUSIUM_DEVICE Range of(int half) const { return shared_at<Range>(shared_ + lane_row(half) * 8); }
  FUSIUM_DEVICE bool idle(int half) const { return (idle_ >> 8 * half & 1) != 0; }
  FUSIUM_DEVICE bool ever_masks() const { return uneven != 0; }
  FUSIUM_DEVICE bool masks(int key) const {
    return ever_masks() && key < any.end && (uneven >> (key >> c_.summaries.granule_log2) & 1) != 0;
  }

 private:
  const SdpaCommon& c_;
  u32 shared_;
  u32 idle_;
};

}  // namespace fusium::cuda

// Shares out attention's pieces among batch entries whose lengths only the device knows: tiles by their queries, and
// splits by their keys, so that all pieces are about equally long. It runs as one block.
#pragma once

#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

class SdpaShare {
 public:
  using Params = SdpaShareParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaCommon& c = p.common;
    const SdpaSchedule& s = c.schedule;
    const int thread = static_cast<int>(threadIdx.x);
    wait_for_previous_kernel();

    const Entry own = entry(c, thread);
    i64 keys = i64{own.tiles} * own.keys;
    for (int b = thread + kMaxThreads; b < s.batch; b += kMaxThreads) {
      const Entry more = entry(c, b);
      keys += i64{more.tiles} * more.keys;
    }
    const auto split_keys = static_cast<int>(
        lesser(greater(ceil_div(scan(keys).total * s.streams, p.pieces), Params::kFewestKeys), Sequences::kUnbounded));

    i64 before = 0;
    for (int first = 0; first <= s.batch; first += kMaxThreads) {
      const Entry e = first == 0 ? own : entry(c, first + thread);
      const int splits = lesser(greater((e.keys + split_keys / 2) / split_keys, 1), s.splits);
      const Sums pieces = scan(i64{e.tiles} * s.streams * splits);
      // Offsets that fall and rise again could ask for more than the bound.
      if (first + thread <= s.batch)
        c.shares[first + thread] = {static_cast<int>(lesser(before + pieces.before, s.count)), e.tiles, splits};
      before += pieces.total;
    }
  }

 private:
  struct Entry {
    int tiles;
    int keys;  ///< An estimate, from the last row.
  };

  static FUSIUM_DEVICE Entry entry(const SdpaCommon& c, int batch) {
    const SdpaSchedule& s = c.schedule;
    if (batch >= s.batch) return {};
    const Visibility visibility = c.sequences.at(batch);
    const Range written = c.sequences.queries.written(batch, s.batch);
    const int last = visibility.rows.end - 1;
    Range keys = visibility.of(last);
    if (c.summaries.data != nullptr && !keys.empty())
      keys = c.summaries.data[c.summaries.strides.at(batch, 0, last)].within(keys).range;
    const int rows = greater(written.end - written.begin, 0) << s.pack_log2;
    return {c.sequences.queries.packed ? ceil_div(rows, s.tile_rows) : s.tiles, greater(keys.end - keys.begin, 0)};
  }

  struct Sums {
    i64 before;  ///< Over the threads before this one.
    i64 total;
  };

  static FUSIUM_DEVICE Sums scan(i64 value) {
    i64 sum = value;
    for (int step = 1; step < 32; step *= 2) {
      const i64 lower = __shfl_up_sync(kWholeWarp, sum, step);
      if (lane_index() >= step) sum += lower;
    }
    i64* const warps = &shared_at<i64>(shared_base());
    if (lane_index() == 31) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    Sums sums{sum - value, 0};
    for (u32 warp = 0; warp < kMaxThreads / 32; ++warp) {
      sums.total += warps[warp];
      if (warp < threadIdx.x / 32) sums.before += warps[warp];
    }
    __syncthreads();
    return sums;
  }
};

}  // namespace fusium::cuda

// Finds the scales that all tokens share, in two passes.
#pragma once

#include "cuda/kernels/row_run.cuh"

namespace fusium::cuda {

/// A block for each piece of each head. A thread keeps to one run of columns, and the block joins its threads' extremes
/// in shared memory.
template <class T, bool kVectors>
struct CalibrateScan {
  using Params = CalibrateParams;
  static constexpr int kMaxThreads = kRowThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kRowsInFlight = 4;

  static FUSIUM_DEVICE void run(const Params& p) {
    const CacheWriter& w = p.writer;
    const int thread = static_cast<int>(threadIdx.x);
    const int head = static_cast<int>(blockIdx.x) / p.pieces;
    const int first = p.grid.site(0, thread).lane * kRowRun;
    const int count = w.cache.columns - first;
    Extremes* joined = &shared_at<Extremes>(shared_base());
    for (int group = thread; group < w.groups; group += kMaxThreads) joined[group] = Extremes{};
    __syncthreads();
    wait_for_previous_kernel();

    Extremes own[kRowRun];
    const int blocks = p.grid.blocks();
    for (int block = static_cast<int>(blockIdx.x) % p.pieces; block < blocks; block += kRowsInFlight * p.pieces) {
      float values[kRowsInFlight][kRowRun];
      FUSIUM_UNROLL
      for (int i = 0; i < kRowsInFlight; ++i) {
        const RowSite site = p.grid.site(block + i * p.pieces, thread);
        load_columns<kVectors>(static_cast<const T*>(w.source.data) + w.source.strides.at(site.batch, head, site.token),
                               w.source.strides.column, first, site.exists ? count : 0, values[i]);
      }
      FUSIUM_UNROLL
      for (int i = 0; i < kRowsInFlight * kRowRun; ++i) own[i % kRowRun].include(values[i / kRowRun][i % kRowRun]);
    }

    const auto join = [&](int group, Extremes extremes) {
      atomicMax(&joined[group].low, extremes.low);
      atomicMax(&joined[group].high, extremes.high);
    };
    Extremes all;
    FUSIUM_UNROLL
    for (int i = 0; i < kRowRun; ++i) {
      all.include(own[i]);
      if (w.groups > 1 && i < count) join(first + i, own[i]);
    }
    all = across_lanes<32>(all);
    if (w.groups == 1 && lane_index() == 0) join(0, all);
    __syncthreads();
    for (int group = thread; group < w.groups; group += kMaxThreads)
      p.found[i64{blockIdx.x} * w.groups + group] = joined[group];
  }
};

/// A warp for each pair of groups.
struct CalibrateFit {
  using Params = CalibrateParams;
  static constexpr int kMaxThreads = 32;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const int groups = p.writer.groups;
    const int head = static_cast<int>(blockIdx.x) / ceil_div(groups, 2);
    const int group = static_cast<int>(blockIdx.x) % ceil_div(groups, 2) * 2;
    wait_for_previous_kernel();

    Extremes even;
    Extremes odd;
    for (int piece = lane_index(); piece < p.sharing; piece += 32) {
      const Extremes* found = p.found + (i64{head} * p.sharing + piece) * groups + group;
      even.include(found[0]);
      if (group + 1 < groups) odd.include(found[1]);
    }
    even = across_lanes<32>(even);
    odd = across_lanes<32>(odd);
    if (lane_index() == 0) p.writer.fit_pair({{0, 0}, head}, group, even, odd);
  }
};

}  // namespace fusium::cuda

// Joins results of attention by their LSEs: a thread for each run of each row.
#pragma once

#include "core/portable/merge.hpp"
#include "cuda/kernels/row_run.cuh"

namespace fusium::cuda {

template <class T, class Out, bool kVectors>
struct Merge {
  using Params = MergeParams;
  static constexpr int kMaxThreads = kRowThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kPartsInFlight = 2;

  static FUSIUM_DEVICE void run(const Params& p) {
    const RowSite site = site_in(p.grid);
    const auto index_in = [&](const HeadStrides& strides) { return strides.at(site.batch, site.head, site.token); };
    const auto lse_of = [&](int part) {
      return part < p.count ? p.parts[part].lse[index_in(p.parts[part].lse_strides)] : -infinity();
    };
    const int first = site.lane * kRowRun;
    const int count = p.columns - first;
    wait_for_previous_kernel();
    if (!site.exists) return;

    MergedRow row;
    for (int part = 0; part < p.count; ++part) row.see(lse_of(part));
    float sums[kRowRun] = {};
    for (int next = 0; next < p.count; next += kPartsInFlight) {
      float lses[kPartsInFlight];
      float values[kPartsInFlight][kRowRun];
      FUSIUM_UNROLL
      for (int i = 0; i < kPartsInFlight; ++i) {
        const MergedPart& part = p.parts[lesser(next + i, p.count - 1)];
        lses[i] = lse_of(next + i);
        load_columns<kVectors>(static_cast<const T*>(part.o) + index_in(part.o_strides), part.o_strides.column, first,
                               next + i < p.count ? count : 0, values[i]);
      }
      FUSIUM_UNROLL
      for (int i = 0; i < kPartsInFlight; ++i) {
        if (!MergedRow::counts(lses[i])) continue;
        const float weight = row.weigh(lses[i]);
        FUSIUM_UNROLL
        for (int column = 0; column < kRowRun; ++column) sums[column] = fmaf(weight, values[i][column], sums[column]);
      }
    }

    const float factor = row.factor();
    FUSIUM_UNROLL
    for (float& sum : sums) sum *= factor;
    store_columns<kVectors>(static_cast<Out*>(p.result.o) + index_in(p.result.o_strides), p.result.o_strides.column,
                            first, count, sums);
    if (p.result.lse != nullptr && site.lane == 0) p.result.lse[index_in(p.result.lse_strides)] = row.lse();
  }
};

}  // namespace fusium::cuda

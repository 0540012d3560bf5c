// Writes tokens into a cache. A token that is skipped still has its threads, since they take part in shuffles.
#pragma once

#include "cuda/kernels/row_run.cuh"

namespace fusium::cuda {

/// A cache that is not quantized: a thread for each run.
template <class T, class Out, bool kVectors>
struct StorePlain {
  using Params = StoreParams;
  static constexpr int kMaxThreads = kRowThreads;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const CacheWriter& w = p.writer;
    const RowSite site = site_in(p.grid);
    const int first = site.lane * kRowRun;
    wait_for_previous_kernel();
    if (!site.exists) return;

    float values[kRowRun];
    load_columns<kVectors>(
        static_cast<const T*>(w.source.data) + w.source.strides.at(site.batch, site.head, site.token),
        w.source.strides.column, first, w.cache.columns - first, values);
    const CacheRow row = w.locate(site.batch, site.head, site.token);
    if (!row.exists()) return;
    store_columns<kVectors>(writable<Out>(w.cache.values) + row.index_in(w.cache.values), w.cache.values.strides.column,
                            first, w.cache.columns - first, values);
  }
};

/// A quantized cache whose rows, like the tokens', are contiguous, aligned and made of whole runs. kLanes threads share
/// a span of the row, which is a group if scales are fitted and otherwise all of it, and each holds kRuns of its runs.
/// If a row has several spans it has threads for an even number, so that pairs can join their zero points.
template <class T, Kind kData, ScaleSource kScales, int kLanes, int kRuns>
struct StoreQuantized {
  using Params = StoreParams;
  static constexpr int kMaxThreads = kRowThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr bool kFits = kScales == ScaleSource::fitted;
  static constexpr int kBits = bits_of(kData);
  static_assert(2 * kLanes <= 32);

  static FUSIUM_DEVICE void run(const Params& p) {
    const CacheWriter& w = p.writer;
    const RowSite site = site_in(p.grid);
    const int span = site.lane / kLanes;
    const int lane = site.lane % kLanes;
    const int width = kFits ? w.cache.group : w.cache.columns;
    const bool inside = site.exists && span * width < w.cache.columns;
    const auto offset_of = [&](int run) { return (run * kLanes + lane) * kRowRun; };
    const T* source = static_cast<const T*>(w.source.data) + w.source.strides.at(site.batch, site.head, site.token);
    wait_for_previous_kernel();

    float values[kRuns][kRowRun];
    FUSIUM_UNROLL
    for (int run = 0; run < kRuns; ++run)
      load_columns<true>(source, 1, span * width + offset_of(run), inside ? width - offset_of(run) : 0, values[run]);
    const CacheRow row = w.locate(site.batch, site.head, site.token);
    const bool live = inside && row.exists();

    Scaling fitted{};
    if constexpr (kFits) {
      Extremes extremes;
      FUSIUM_UNROLL
      for (int i = 0; i < kRuns * kRowRun; ++i) extremes.include(values[i / kRowRun][i % kRowRun]);
      extremes = across_lanes<kLanes>(extremes);
      if (live) fitted = w.fit(row, span, extremes, Levels::of(kData), lane == 0);
      const float next = __shfl_xor_sync(kWholeWarp, fitted.zero_point, kLanes);
      if (live && lane == 0 && span % 2 == 0) w.write_zero_points(row, span, fitted.zero_point, next);
    }
    if (!live) return;

    u8* target = writable<u8>(w.cache.values) + (row.index_in(w.cache.values) >> (kBits == 4 ? 1 : 0));
    FUSIUM_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if (offset_of(run) < width) write_run(p, row, span * width + offset_of(run), values[run], fitted, target);
    }
  }

  static FUSIUM_DEVICE void write_run(const Params& p, CacheRow row, int first, const float* values, Scaling scaling,
                                      u8* target) {
    u32 words[kRowRun * kBits / 32] = {};
    FUSIUM_UNROLL
    for (int i = 0; i < kRowRun; ++i) {
      if (kScales == ScaleSource::by_column || (kScales == ScaleSource::by_run && i == 0))
        scaling = p.writer.given(row, p.group.divide(first + i));
      const u32 level = quantize(values[i], scaling.inverse_scale, scaling.zero_point, Levels::of(kData));
      words[i * kBits / 32] |= (level & ((1U << kBits) - 1)) << i * kBits % 32;
    }
    store_global<sizeof(words)>(target + first * kBits / 8, words, true);
  }
};

/// A quantized cache in any strides and groups: a warp for each row, which goes through shared memory.
struct StoreAnyRows {
  using Params = StoreParams;
  static constexpr int kMaxThreads = kRowThreads;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const CacheWriter& w = p.writer;
    const RowSite site = site_in(p.grid);
    const int columns = w.cache.columns;
    const Levels levels = Levels::of(w.cache.values.kind);
    float* values = &shared_at<float>(shared_base() + threadIdx.x / 32 * columns * kStoreBytesPerColumn);
    auto* scalings = reinterpret_cast<Scaling*>(values + columns);
    wait_for_previous_kernel();
    const CacheRow row = w.locate(site.batch, site.head, site.token);
    if (!site.exists || !row.exists()) return;

    for (int i = site.lane; i < columns; i += 32) values[i] = w.source.at(site.batch, site.head, site.token, i);
    __syncwarp();
    for (int group = site.lane; group < w.groups; group += 32) {
      Extremes extremes;
      for (int i = 0; w.fits_scales && i < w.cache.group; ++i) extremes.include(values[group * w.cache.group + i]);
      scalings[group] = w.fits_scales ? w.fit(row, group, extremes, levels) : w.given(row, group);
    }
    __syncwarp();
    for (int group = 2 * site.lane; group < w.groups; group += 64)
      w.write_zero_points(row, group, scalings[group].zero_point, scalings[lesser(group + 1, w.groups - 1)].zero_point);
    const auto level = [&](int column) {
      const Scaling scaling = scalings[p.group.divide(column)];
      return quantize(values[column], scaling.inverse_scale, scaling.zero_point, levels);
    };
    for (int i = 2 * site.lane; i < columns; i += 64)
      write_pair(w.cache.values, row, i, columns, level(i), level(lesser(i + 1, columns - 1)));
  }
};

}  // namespace fusium::cuda

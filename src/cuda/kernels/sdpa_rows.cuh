// The first launch of attention's backward pass: a block fills in one TileRows.
#pragma once

#include "cuda/kernels/sdpa_backward_params.hpp"
#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

/// O is of type Out. With kVectors, its rows and dO's are contiguous, aligned, and whole vectors of T.
template <class T, class Out, bool kVectors>
class SdpaRows {
 public:
  using Params = SdpaRowsParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 6;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaBackwardCommon& c = p.common;
    const auto head = static_cast<int>(blockIdx.x % c.heads);
    const auto number = static_cast<int>(blockIdx.x / c.heads);
    wait_for_previous_kernel();
    if (blockIdx.x == 0) start_counting(c);
    const auto [batch, written] = c.numbers.at(number);
    if (written.empty()) return;
    const Visibility visibility = c.sequences.at(batch);
    TileRows& tile = c.tiles_of(head)[number];

    // Four threads to a row.
    const auto row = static_cast<int>(threadIdx.x / 4);
    const int position = written.begin + row;
    const bool live = position < written.end && visibility.rows.holds(position);
    RowKeys own{};
    float lse = infinity();
    float rest = 0;
    float delta = 0;
    if (live) {
      const Range band = visibility.of(position);
      lse = p.lse.at(batch, head, position);
      if (p.lse_rest.data != nullptr) rest = p.lse_rest.at(batch, head, position);
      const float product = dot(p, batch, head, position);
      rest *= kLog2E;
      own = p.summaries.data != nullptr ? p.summaries.data[p.summaries.strides.at(batch, head, position)].within(band)
                                        : RowKeys{band, ~u64{0}, c.rules.mask.data != nullptr ? ~u64{0} : 0};
      if (p.d_lse.data != nullptr && lse != -infinity() && threadIdx.x % 4 == 0)
        delta = -p.d_lse.at(batch, head, position);
      if (!own.range.empty()) delta += product;
    }
    delta += __shfl_xor_sync(kWholeWarp, delta, 1);
    delta += __shfl_xor_sync(kWholeWarp, delta, 2);
    const bool idle = own.range.empty() || lse == -infinity();
    if (threadIdx.x % 4 == 0) {
      tile.lse[row] = idle ? infinity() : lse;
      tile.rest[row] = rest;
      tile.quick[row] = {idle ? infinity() : fmaf(lse, kLog2E, rest), delta};
      tile.ranges[row] = idle ? Range{} : own.range;
      if (c.rules.dropout.threshold != 0) tile.dropout[row] = c.rules.dropout.row(batch, head, position);
    }

    TileKeys keys{{0, Sequences::kUnbounded}, kNoKeys, 0, 0};
    if (!own.range.empty())
      keys = {own.range, own.range, own.occupied & granules_of(own.range, c.granule_log2), own.uneven};
    // Outside its sequence a row's part of the mask may hold anything, so it has to be hidden key by key.
    if (!live && c.rules.mask.data != nullptr && position < c.sequences.queries.size) keys.all = {};
    TileKeys* const warps = &shared_at<TileKeys>(shared_base());
    keys = join_lanes(keys);
    if (lane_index() == 0) warps[threadIdx.x / 32] = keys;
    const int enormous = __syncthreads_or(!idle && !(fabsf(lse) < 512));
    keys = join_lanes(warps[lane_index() % (kMaxThreads / 32)]);
    if (threadIdx.x == 0) {
      tile.keys = {keys.all.within(keys.any), keys.any, keys.occupied, keys.uneven};
      tile.enormous = enormous;
      tile.summed = 0;
    }
    if (p.dq.data == nullptr || position >= written.end || keys.meets(visibility.keys, c.granule_log2)) return;
    auto* const dq = reinterpret_cast<uint4*>(static_cast<T*>(p.dq.data) + p.dq.strides.at(batch, head, position));
    for (u32 i = threadIdx.x % 4; i < p.dq.columns * sizeof(T) / 16; i += 4) dq[i] = {};
  }

 private:
  template <class Element, int kCount>
  union Elements {
    u32 words[ceil_div<int>(kCount * sizeof(Element), 4)];
    Element at[kCount];
  };

  /// Offsets that fall would leave tiles out, which other blocks wait for. Then no piece is handed out at all.
  static FUSIUM_DEVICE void start_counting(const SdpaBackwardCommon& c) {
    const auto falls = [](const Extents& extents, int entry) {
      return extents.packed && extents.at(entry).begin < extents.at(entry - 1).begin;
    };
    bool fallen = false;
    for (auto entry = static_cast<int>(1 + threadIdx.x); entry < c.numbers.batch; entry += kMaxThreads)
      fallen |= falls(c.sequences.queries, entry) || falls(c.sequences.keys, entry);
    fallen = __syncthreads_or(fallen) != 0;
    if (threadIdx.x < 2) c.drawn[threadIdx.x] = fallen ? 1 << 30 : 0;
  }

  static FUSIUM_DEVICE TileKeys join_lanes(const TileKeys& own) {
    return {{__reduce_max_sync(kWholeWarp, own.all.begin), __reduce_min_sync(kWholeWarp, own.all.end)},
            warp_hull(own.any),
            warp_or(own.occupied),
            warp_or(own.uneven)};
  }

  /// This thread's quarter of dO . O.
  static FUSIUM_DEVICE float dot(const Params& p, int batch, int head, int position) {
    constexpr int kAtOnce = kVectors ? 16 / sizeof(T) : 1;
    using Gradients = Elements<T, kAtOnce>;
    using Outputs = Elements<Out, kAtOnce>;
    const HeadInput& d_o = p.common.d_o;
    const T* const gradients = static_cast<const T*>(d_o.data) + d_o.strides.at(batch, head, position);
    const Out* const outputs = static_cast<const Out*>(p.o.data) + p.o.strides.at(batch, head, position);
    float sum = 0;
#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x % 4) * kAtOnce; first < d_o.columns; first += 8 * kAtOnce) {
      Gradients a[2] = {};
      Outputs b[2] = {};
      FUSIUM_UNROLL
      for (int j = 0; j < 2; ++j) {
        const int column = first + 4 * kAtOnce * j;
        const bool exists = column < d_o.columns;
        load_global<kAtOnce * sizeof(T)>(a[j].words, gradients + column * (kVectors ? 1 : d_o.strides.column), exists);
        load_global<kAtOnce * sizeof(Out)>(b[j].words, outputs + column * (kVectors ? 1 : p.o.strides.column), exists);
      }
      FUSIUM_UNROLL
      for (int i = 0; i < 2 * kAtOnce; ++i)
        sum = fmaf(widen(a[i / kAtOnce].at[i % kAtOnce]), widen(b[i / kAtOnce].at[i % kAtOnce]), sum);
    }
    return sum;
  }
};

/// The gradient of the sinks, from the TileRows: a warp for each head of each batch entry.
template <class Out>
struct SdpaSinks {
  using Params = SdpaSinksParams;
  static constexpr int kMaxThreads = 32;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaBackwardCommon& c = p.common;
    const auto head = static_cast<int>(blockIdx.x % c.heads);
    const auto batch = static_cast<int>(blockIdx.x / c.heads);
    wait_for_previous_kernel();
    const Range rows = c.sequences.queries.at(batch);
    const int first = c.sequences.queries.written(batch, c.numbers.batch).begin;
    const TileRows* const tiles = c.tiles_of(head) + c.numbers.first_of(batch);
    const float sink = c.rules.sinks.at(batch, head);
    float sum = 0;
    for (int position = rows.begin + lane_index(); position < rows.end && sink != -infinity(); position += 32) {
      const TileRows& tile = tiles[(position - first) / TileRows::kRows];
      const int row = (position - first) % TileRows::kRows;
      sum -= tile.quick[row].delta * exp2f((sink - p.lse.at(batch, head, position)) * kLog2E - tile.rest[row]);
    }
    for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
    if (lane_index() == 0) static_cast<Out*>(p.d_sinks.data)[p.d_sinks.strides.at(batch, head, 0)] = narrow<Out>(sum);
  }
};

}  // namespace fusium::cuda

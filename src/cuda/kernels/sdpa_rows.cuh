// The first launch of attention's backward pass: a block fills in one TileRows, a row to a thread.
#pragma once

#include "cuda/kernels/run.cuh"
#include "cuda/kernels/sdpa_backward_params.hpp"
#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

/// O is of type Out. With kVectors, its rows and dO's are contiguous, aligned, and whole vectors of T.
template <class T, class Out, bool kVectors>
class SdpaRows {
 public:
  using Params = SdpaRowsParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 8;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaBackwardCommon& c = p.common;
    // From the last tile to the first, which leaves in L2 what the next launch starts with.
    auto number = static_cast<int>(gridDim.x - 1 - blockIdx.x);
    const int head = c.heads.take(number);
    wait_for_previous_kernel();
    if (blockIdx.x == 0) start_counting(c);
    for (i64 i = i64{blockIdx.x} * kMaxThreads + threadIdx.x; i < p.zeroed_vectors; i += i64{gridDim.x} * kMaxThreads)
      reinterpret_cast<float4*>(p.zeroed)[i] = {};
    const auto [batch, written] = c.numbers.at(number);
    if (written.empty()) return;
    const Visibility visibility = c.sequences.at(batch);
    TileRows& tile = c.tiles_of(head)[number];

    const auto row = static_cast<int>(threadIdx.x);
    const int position = written.begin + row;
    const bool live = position < written.end && visibility.rows.holds(position);
    RowKeys own{};
    float lse = infinity();
    float rest = 0;
    float d_lse = 0;
    if (live) {
      const Range band = visibility.of(position);
      lse = p.lse.at(batch, head, position);
      if (p.lse_rest.data != nullptr) rest = p.lse_rest.at(batch, head, position);
      if (p.d_lse.data != nullptr) d_lse = p.d_lse.at(batch, head, position);
      own = p.summaries.data != nullptr ? p.summaries.data[p.summaries.strides.at(batch, head, position)].within(band)
                                        : RowKeys{band, ~u64{0}, c.rules.mask.data != nullptr ? ~u64{0} : 0};
    }
    const float product = dot(p, batch, head, position, written.within(visibility.rows));
    const bool idle = own.range.empty() || lse == -infinity();
    tile.lse[row] = idle ? infinity() : lse;
    tile.rest[row] = rest * kLog2E;
    tile.offsets[TileRows::place(row)] = idle ? infinity() : fmaf(lse, kLog2E, rest * kLog2E);
    tile.deltas[TileRows::place(row)] = (own.range.empty() ? 0 : product) - (lse == -infinity() ? 0 : d_lse);
    tile.ranges[row] = idle ? Range{} : own.range;
    if (c.rules.dropout.threshold != 0) tile.dropout[row] = c.rules.dropout.row(batch, head, position);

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
    for (u32 i = 0; i < p.dq.columns * sizeof(T) / 16; ++i) dq[i] = {};
  }

 private:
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

  /// dO . O, or 0 outside `live`. Eight lanes go along each of their eight rows together.
  static FUSIUM_DEVICE float dot(const Params& p, int batch, int head, int position, Range live) {
    constexpr int kAtOnce = kVectors ? 16 / sizeof(T) : 1;
    constexpr int kRowsAtOnce = sizeof(Out) > sizeof(T) ? 4 : 8;
    const HeadInput& d_o = p.common.d_o;
    const int lane = lane_index() % 8;
    const int first = position - lane;
    const T* const gradients = static_cast<const T*>(d_o.data) + d_o.strides.at(batch, head, first);
    const Out* const outputs = static_cast<const Out*>(p.o.data) + p.o.strides.at(batch, head, first);
    float sums[8] = {};
    FUSIUM_UNROLL
    for (int row = 0; row < 8; row += kRowsAtOnce) {
#pragma unroll 1
      for (int column = lane * kAtOnce; column < d_o.columns; column += 8 * kAtOnce) {
        const T* gradient = gradients + row * d_o.strides.row + column * (kVectors ? 1 : d_o.strides.column);
        const Out* output = outputs + row * p.o.strides.row + column * (kVectors ? 1 : p.o.strides.column);
        Packet<T, kAtOnce> a[kRowsAtOnce];
        Packet<Out, kAtOnce> b[kRowsAtOnce];
        FUSIUM_UNROLL
        for (int i = 0; i < kRowsAtOnce; ++i, gradient += d_o.strides.row, output += p.o.strides.row) {
          a[i] = Packet<T, kAtOnce>::load(gradient, live.holds(first + row + i));
          b[i] = Packet<Out, kAtOnce>::load(output, live.holds(first + row + i));
        }
        FUSIUM_UNROLL
        for (int i = 0; i < kRowsAtOnce * kAtOnce; ++i)
          sums[row + i / kAtOnce] += a[i / kAtOnce][i % kAtOnce] * b[i / kAtOnce][i % kAtOnce];
      }
    }
    // Each exchange halves the rows that a lane has, until only its own is left.
    FUSIUM_UNROLL
    for (int half = 4; half > 0; half /= 2) {
      const bool upper = (lane & half) != 0;
      FUSIUM_UNROLL
      for (int i = 0; i < half; ++i) {
        const float received = __shfl_xor_sync(kWholeWarp, upper ? sums[i] : sums[i + half], half);
        sums[i] = (upper ? sums[i + half] : sums[i]) + received;
      }
    }
    return sums[0];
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
    auto batch = static_cast<int>(blockIdx.x);
    const int head = c.heads.take(batch);
    wait_for_previous_kernel();
    const Range rows = c.sequences.queries.at(batch);
    const int first = c.sequences.queries.written(batch, c.numbers.batch).begin;
    const TileRows* const tiles = c.tiles_of(head) + c.numbers.first_of(batch);
    const float sink = c.rules.sinks.at(batch, head);
    float sum = 0;
    for (int position = rows.begin + lane_index(); position < rows.end && sink != -infinity(); position += 32) {
      const TileRows& tile = tiles[(position - first) / TileRows::kRows];
      const int row = (position - first) % TileRows::kRows;
      sum -=
          tile.deltas[TileRows::place(row)] * exp2f((sink - p.lse.at(batch, head, position)) * kLog2E - tile.rest[row]);
    }
    for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
    if (lane_index() == 0) static_cast<Out*>(p.d_sinks.data)[p.d_sinks.strides.at(batch, head, 0)] = narrow<Out>(sum);
  }
};

}  // namespace fusium::cuda

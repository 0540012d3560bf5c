// Writes K or V out plainly, in T, for a call with so many rows that it would convert each tile again and again. A
// block takes a tile of one head's keys, and leaves those past their sequence's length alone.
#pragma once

#include "cuda/kernels/sdpa_convert.cuh"
#include "cuda/kernels/tile_sm80.cuh"

namespace fusium::cuda {

/// kChunks says that the rows are as Converter needs them. The target's are padded to whole chunks.
template <class T, KvFormat kFormat, int kColumns, bool kPaged, bool kChunks>
struct SdpaUnpack {
  using Params = SdpaUnpackParams;
  static constexpr int kMaxThreads = Params::kThreads;
  static constexpr int kMinBlocks = 4;

  static FUSIUM_DEVICE void run(const Params& p) {
    constexpr SdpaFeatures F{.paged = kPaged};
    constexpr int kPitch = round_up(kColumns, 16 / sizeof(T));
    const SdpaCommon& c = p.common;
    SdpaWork work{.batch = static_cast<int>(blockIdx.x)};
    const int key = p.tiles.take(work.batch) * Params::kKeys;
    work.kv_head = p.heads.take(work.batch);
    const Extents& keys = c.sequences.keys;
    T* const target =
        static_cast<T*>(p.target) + ((i64{work.batch} * p.heads.value + work.kv_head) * keys.size + key) * kPitch;
    wait_for_previous_kernel();
    work.key_end = keys.at(work.batch).end;
    const int rows = lesser(work.key_end - key, Params::kKeys);
    if (rows <= 0) return;

    if constexpr (kChunks) {
      const Converter<T, F, kFormat, Params::kKeys, kColumns, kMaxThreads, 4> source(c, p.source, work, {0, kColumns});
      // 64 columns at a time, by way of shared memory, so that a warp writes whole lines.
      constexpr int kInRow = 64 * sizeof(T) / 16;
      constexpr int kBatches = decltype(source)::kBatches / ceil_div(kColumns, 64);
      const PaddedTile<T, Params::kKeys, 64, 16 * (kInRow + 1)> tile{shared_base()};
      FUSIUM_UNROLL
      for (int first = 0; first < kColumns; first += 64) {
        FUSIUM_UNROLL
        for (int i = first / 64 * kBatches; i < (first / 64 + 1) * kBatches; ++i) {
          source.convert(source.load(key, i), key, i, [&](TilePlace place, const u32* words) {
            shared_at<uint4>(tile.at(place.row(), place.column() - first)) = {words[0], words[1], words[2], words[3]};
          });
        }
        __syncthreads();
        const auto column = static_cast<int>(threadIdx.x % kInRow * 16 / sizeof(T));
        for (auto row = static_cast<int>(threadIdx.x / kInRow); row < rows && first + column < kColumns;
             row += kMaxThreads / kInRow)
          *reinterpret_cast<uint4*>(target + row * kPitch + first + column) = shared_at<uint4>(tile.at(row, column));
        __syncthreads();
      }
    } else {
      for (int i = static_cast<int>(threadIdx.x); i < rows * kColumns; i += kMaxThreads) {
        const TokenPlace place = Pieces<F>::locate(c, work.batch, key + i / kColumns);
        target[i / kColumns * kPitch + i % kColumns] = narrow<T>(p.source.element(place, work.kv_head, i % kColumns));
      }
    }
  }
};

}  // namespace fusium::cuda

// Brings a tile of K or V to shared memory by way of registers, for what a plain copy cannot do: quantized caches, f32
// that has to be split, and pages too small for TMA.
#pragma once

#include "cuda/kernels/dequantize.cuh"
#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

/// Rows are contiguous, aligned, and whole chunks of 16 bytes. Neighbouring threads take 64 columns of a row, which
/// uses whole sectors of global memory and, with the next rows, all banks of a swizzled or padded tile. A thread's
/// chunks come in batches of at most kMost from one column, so that one can be on its way while another is converted.
template <class T, SdpaFeatures F, KvFormat kFormat, int kRows, int kColumns, int kThreads, int kMost>
class Converter {
  static constexpr int kInChunk = 128 / kFormat.bits();
  static constexpr int kAcross = 64 / kInChunk;
  static constexpr int kDown = kThreads / kAcross;
  static constexpr int kSteps = ceil_div(kRows, kDown);
  static constexpr int kBatchesDown = ceil_div(kSteps, kMost);
  static constexpr int kInBatch = ceil_div(kSteps, kBatchesDown);
  static constexpr int kVector = 16 / sizeof(T);
  /// Whether a chunk has one scale, which then travels with it. Otherwise scales are read as they are needed.
  static constexpr bool kOneScale = kFormat.quantized() && kFormat.group % kInChunk == 0;

  using Dequantize = Dequantizer<T, kFormat>;
  using Factors = typename Dequantize::Factors;

 public:
  static constexpr int kBatches = ceil_div(kColumns, 64) * kBatchesDown;

  struct Batch {
    u32 words[kInBatch][4];
    typename Dequantize::Pending factors[kInBatch];
  };

  /// The tile holds `columns` of the tensor, and then zeros. So are keys from the work's end on.
  FUSIUM_DEVICE Converter(const SdpaCommon& c, const KvTensor& kv, const SdpaWork& work, Range columns)
      : c_(c),
        work_(work),
        columns_(columns),
        values_(kv.values, work.batch, work.kv_head, columns.begin + own_column(0)),
        factors_(kv, work.batch, work.kv_head, group_at(0)) {}

  FUSIUM_DEVICE Batch load(int key, int index) const {
    const int distance = index / kBatchesDown * 64;
    Batch batch{};
    for_each_row(key, index, [&](int i, int, TokenPlace place, bool exists) {
      load_global<16>(batch.words[i], reinterpret_cast<const uint4*>(values_.at(place)) + distance / kInChunk, exists);
      if constexpr (kOneScale) batch.factors[i] = factors_.load(place, groups_to(distance), exists);
    });
    return batch;
  }

  /// Calls put(row, column, four words of T) for all that the batch has of the tile.
  template <class Put>
  FUSIUM_DEVICE void convert(const Batch& batch, int key, int index, Put put) const {
    const auto put_inside = [&](int row, int distance, const u32* words) {
      const int column = own_column(distance);
      if ((kRows % kDown == 0 || row < kRows) && (kColumns % 64 == 0 || column < kColumns)) put(row, column, words);
    };
    const int first = index / kBatchesDown * 64;
    if constexpr (!kFormat.quantized()) {
      for_each_row(key, index, [&](int i, int row, TokenPlace, bool) { put_inside(row, first, batch.words[i]); });
    } else {
      constexpr int kInWord = kInChunk / 4;
      FUSIUM_UNROLL
      for (int eight = 0; eight < kInChunk; eight += 8) {
        Factors factors[8];
        if constexpr (!kOneScale && kFormat.by_column) load_factors(factors, {}, first + eight, has_column(first));
        for_each_row(key, index, [&](int i, int row, TokenPlace place, bool exists) {
          if constexpr (!kOneScale && !kFormat.by_column) load_factors(factors, place, first + eight, exists);
          u32 result[32 / kVector];
          FUSIUM_UNROLL
          for (int j = 0; j < 8; j += kInWord) {
            const auto factors_of = [&](int element) { return kOneScale ? batch.factors[i].ready() : factors[j + element]; };
            Dequantize::in_order(batch.words[i][(eight + j) / kInWord], factors_of, result + j * 4 / kVector);
          }
          FUSIUM_UNROLL
          for (int j = 0; j < 8; j += kVector) put_inside(row, first + eight + j, result + j);
        });
      }
    }
  }

 private:
  // A `distance` is from the thread's first column.
  static FUSIUM_DEVICE int own_column(int distance) { return static_cast<int>(threadIdx.x % kAcross) * kInChunk + distance; }
  FUSIUM_DEVICE bool has_column(int distance) const { return columns_.begin + own_column(distance) < columns_.end; }
  FUSIUM_DEVICE int group_at(int distance) const { return static_cast<u32>(columns_.begin + own_column(distance)) / kFormat.group; }
  FUSIUM_DEVICE int groups_to(int distance) const {
    return distance % kFormat.group == 0 ? distance / kFormat.group : group_at(distance) - group_at(0);
  }

  FUSIUM_DEVICE void load_factors(Factors (&factors)[8], TokenPlace place, int distance, bool exists) const {
    constexpr int kSpan = lesser(kFormat.group & -kFormat.group, 8);
    typename Dequantize::Pending pending[8];
    FUSIUM_UNROLL
    for (int i = 0; i < 8; i += kSpan) pending[i] = factors_.load(place, groups_to(distance + i), exists);
    FUSIUM_UNROLL
    for (int i = 0; i < 8; ++i) factors[i] = pending[i / kSpan * kSpan].ready();
  }

  template <class Body>
  FUSIUM_DEVICE void for_each_row(int key, int index, Body body) const {
    FUSIUM_UNROLL
    for (int i = 0; i < kInBatch; ++i) {
      const int step = index % kBatchesDown * kInBatch + i;
      if (kSteps % kInBatch != 0 && step >= kSteps) break;
      const int row = step * kDown + static_cast<int>(threadIdx.x % kThreads / kAcross);
      const bool has_row = key + row < work_.key_end;
      const TokenPlace place = F.paged && !has_row ? TokenPlace{} : Pieces<F>::locate(c_, work_.batch, key + row);
      body(i, row, place, has_row && has_column(index / kBatchesDown * 64));
    }
  }

  const SdpaCommon& c_;
  const SdpaWork& work_;
  Range columns_;
  HeadTokens<F.paged, kFormat.bits()> values_;
  typename Dequantize::template Source<F.paged> factors_;
};

}  // namespace fusium::cuda

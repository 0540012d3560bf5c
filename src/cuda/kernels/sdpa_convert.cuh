// Brings a tile of K or V to shared memory by way of registers, for what a plain copy cannot do: quantized caches, f32
// that has to be split, and pages too small for TMA.
#pragma once

#include "cuda/kernels/dequantize.cuh"
#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

/// Rows are contiguous, aligned, and whole chunks of 16 bytes. A warp takes four chunks of eight rows at a time, which
/// uses whole sectors of global memory and all banks of a swizzled or padded tile. A thread's chunks come in kBatches
/// batches, so that one can be on its way while another is converted.
template <class T, SdpaFeatures F, KvFormat kFormat, int kRows, int kColumns, int kThreads = 128>
class Converter {
  static constexpr int kInChunk = 128 / kFormat.bits();
  static constexpr int kAlong = ceil_div(kColumns, 4 * kInChunk);
  static constexpr int kChunks = kAlong * ceil_div(kRows, kThreads / 4);
  static constexpr int kInBatch = lesser(kChunks, kFormat.bits() == 4 ? 2 : kFormat.bits() == 32 ? 8 : 4);
  /// Whether a chunk has one scale, which then travels with it. Otherwise scales are read as they are needed.
  static constexpr bool kOneScale = kFormat.quantized() && kFormat.group % kInChunk == 0;

  using Dequantize = Dequantizer<T, kFormat>;

 public:
  static constexpr int kBatches = ceil_div(kChunks, kInBatch);

  struct Batch {
    u32 words[kInBatch][4];
    typename Dequantize::Pending factors[kInBatch];
  };

  /// The tile holds `columns` of the tensor, and then zeros. So are keys from the work's end on.
  FUSIUM_DEVICE Converter(const SdpaCommon& c, const KvTensor& kv, const SdpaWork& work, Range columns)
      : c_(c), kv_(kv), work_(work), columns_(columns) {}

  FUSIUM_DEVICE Batch load(int key, int index) const {
    Batch batch;
    for_each_chunk(key, index, [&](int i, int, int column, TokenPlace place, bool exists) {
      const i64 element = kv_.values.strides.at(place.outer, work_.kv_head, place.row);
      const u8* const row = static_cast<const u8*>(kv_.values.data) + (element * kFormat.bits() >> 3);
      FUSIUM_UNROLL
      for (u32& word : batch.words[i]) word = 0;
      load_global<16>(batch.words[i], row + (columns_.begin + column) / kInChunk * 16, exists);
      if constexpr (kOneScale) batch.factors[i].load(kv_, place, work_.kv_head, group_of(column), exists);
    });
    return batch;
  }

  /// Calls put(row, column, four words of T) for all that the batch has of the tile.
  template <class Put>
  FUSIUM_DEVICE void convert(const Batch& batch, int key, int index, Put put) const {
    for_each_chunk(key, index, [&](int i, int row, int column, TokenPlace place, bool exists) {
      constexpr int kVector = 16 / sizeof(T);
      u32 result[kInChunk / kVector * 4];
      FUSIUM_UNROLL
      for (int w = 0; w < 4; ++w) {
        if constexpr (kFormat.quantized()) {
          const auto factors_of = [&](int element) {
            if constexpr (kOneScale) return batch.factors[i].ready();
            typename Dequantize::Pending factors;
            constexpr int kSpan = lesser(kFormat.group & -kFormat.group, kInChunk);
            factors.load(kv_, place, work_.kv_head, group_of(column + (w * kInChunk / 4 + element) / kSpan * kSpan), exists);
            return factors.ready();
          };
          Dequantize::in_order(batch.words[i][w], factors_of, result + w * kInChunk / kVector);
        } else {
          result[w] = batch.words[i][w];
        }
      }
      FUSIUM_UNROLL
      for (int j = 0; j < kInChunk; j += kVector) {
        const bool in_rows = kRows % (kThreads / 4) == 0 || row < kRows;
        const bool in_columns = kColumns % (4 * kInChunk) == 0 || column + j < kColumns;
        if (in_rows && in_columns) put(row, column + j, result + j / kVector * 4);
      }
    });
  }

 private:
  FUSIUM_DEVICE int group_of(int column) const { return static_cast<u32>(columns_.begin + column) / kFormat.group; }

  template <class Body>
  FUSIUM_DEVICE void for_each_chunk(int key, int index, Body body) const {
    const int thread = static_cast<int>(threadIdx.x % kThreads);
    FUSIUM_UNROLL
    for (int i = 0; i < kInBatch; ++i) {
      const int chunk = index * kInBatch + i;
      if (chunk >= kChunks) break;
      const int row = chunk / kAlong * (kThreads / 4) + thread / 32 * 8 + thread % 8;
      const int column = (chunk % kAlong * 4 + thread / 8 % 4) * kInChunk;
      const bool has_row = key + row < work_.key_end;
      const TokenPlace place = F.paged && !has_row ? TokenPlace{} : Pieces<F>::locate(c_, work_.batch, key + row);
      body(i, row, column, place, has_row && columns_.begin + column < columns_.end);
    }
  }

  const SdpaCommon& c_;
  const KvTensor& kv_;
  const SdpaWork& work_;
  Range columns_;
};

}  // namespace fusium::cuda

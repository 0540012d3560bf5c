// One warp's stream of K or V in the decoding kernel: staged as it is stored, and converted on its way from shared
// memory to the tensor cores.
//
// ldmatrix moves 16-bit units, whatever they hold. With kInUnit elements to a unit, one loaded word makes kInUnit
// operand registers, the i-th from element i of both its units. That permutes the columns, which costs nothing: Q's are
// permuted to match K's, and the output's are put back at the end.
#pragma once

#include "cuda/kernels/dequantize.cuh"
#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/sdpa_decode_config.hpp"
#include "cuda/kernels/sdpa_pieces.cuh"
#include "cuda/kernels/tile_sm80.cuh"

namespace fusium::cuda {

template <class T, SdpaFeatures F, DecodeOperand kOperand, int kKeys>
class DecodeStream {
  static constexpr KvFormat kFormat = kOperand.format;
  static constexpr int kGroups = kOperand.by_key() ? kOperand.groups() : 1;

  using Dequantize = Dequantizer<T, kFormat>;
  using Factors = typename Dequantize::Factors;

 public:
  static constexpr int kInUnit = ceil_div(16, kFormat.bits());
  static constexpr int kUnits = kOperand.row_bytes() / 2;

  FUSIUM_DEVICE DecodeStream(const SdpaCommon& c, const KvTensor& kv, const SdpaWork& work, u32 table)
      : c_(c),
        work_(work),
        table_(table),
        values_(kv.values, work.batch, work.kv_head, 0),
        factors_(kv, work.batch, work.kv_head) {}

  /// Starts copying the tile at `key` to `stage`. Keys past the work's end become zeros. Lane i has key i's place.
  FUSIUM_DEVICE void fetch(u32 stage, int key, TokenPlace own) const {
    const auto place_of = [&](int row) {
      if constexpr (!F.paged) return TokenPlace{0, key + row};
      return TokenPlace{__shfl_sync(kWholeWarp, own.outer, row), (key + row) & ((1 << c_.pages.size_log2) - 1)};
    };
    PaddedTile<u16, kKeys, kUnits, kOperand.pitch()>{stage}.template copy<32, greater(kFormat.bits(), 16)>(
        reinterpret_cast<const u16*>(values_.at({})), kOperand.columns * kFormat.bits() / 16,
        [&](int row) { return key + row < work_.key_end; },
        [&](int row) { return reinterpret_cast<const u16*>(values_.at(place_of(row))); });
  }

  /// Brings the tile at `key` of a cache without pages into L2.
  FUSIUM_DEVICE void prefetch(int key) const {
    key += lane_index() % kKeys;
    if (key >= work_.key_end) return;
    const u8* const row = reinterpret_cast<const u8*>(values_.at({0, key}));
    FUSIUM_UNROLL
    for (int at = lane_index() / kKeys * 64; at < kOperand.columns * kFormat.bits() / 8; at += 32 / kKeys * 64)
      prefetch_to_l2(row + at);
  }

  /// Once, before the first tile.
  FUSIUM_DEVICE void table_columns() const {
    if constexpr (kFormat.quantized() && !kOperand.by_key()) {
      for (int column = lane_index(); column < kOperand.padded_columns(); column += 32) {
        entry(column) = factors_.load({}, column / kFormat.group, column < kOperand.columns).ready();
      }
    }
  }

  /// Starts loading the scales of the tile at `key`, a key to a lane. table_keys() puts them in place of the last's.
  FUSIUM_DEVICE void fetch_factors(int key, TokenPlace place) {
    if constexpr (kOperand.by_key()) {
      const bool exists = lane_index() < kKeys && key + lane_index() < work_.key_end;
      FUSIUM_UNROLL
      for (int group = 0; group < kGroups; ++group) pending_[group] = factors_.load(place, group, exists);
    }
  }

  FUSIUM_DEVICE void table_keys() const {
    if constexpr (kOperand.by_key()) {
      FUSIUM_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        if (kKeys == 32 || lane_index() < kKeys) entry(group * kKeys + lane_index()) = pending_[group].ready();
      }
    }
  }

  /// The column of K that lands in half `half` of a lane's `index`-th operand register.
  static FUSIUM_DEVICE int key_column(int index, int half) {
    return (index / kInUnit * 8 + lane_column() + half) * kInUnit + index % kInUnit;
  }

  /// The column of V that a lane's i-th output holds.
  static FUSIUM_DEVICE int value_column(int i) { return key_column(i / 4, i % 2); }

  /// As K: the operand registers of a word that ldmatrix took from `chunk` of the eight keys from `key` on.
  FUSIUM_DEVICE void as_keys(u32 word, int key, int chunk, u32* registers) const {
    const int column = (chunk * 8 + lane_column()) * kInUnit;
    convert(word, chunk, {key + lane_row(0), column}, {key + lane_row(0), column + kInUnit}, registers);
  }

  /// As V, where ldmatrix has transposed.
  FUSIUM_DEVICE void as_values(u32 word, int key, int chunk, u32* registers) const {
    const int column = (chunk * 8 + lane_row(0)) * kInUnit;
    convert(word, chunk, {key + lane_column(), column}, {key + lane_column() + 1, column}, registers);
  }

 private:
  struct Unit {
    int key;
    int column;
  };

  FUSIUM_DEVICE Factors& entry(int index) const {
    return static_cast<Factors*>(__builtin_assume_aligned(&shared_at<Factors>(table_), 16))[index];
  }

  FUSIUM_DEVICE void convert(u32 word, int chunk, Unit low, Unit high, u32* registers) const {
    if constexpr (kFormat.quantized()) {
      const int column = kFormat.group % (8 * kInUnit) == 0 ? chunk * 8 * kInUnit : low.column;
      const int group = lesser<int>(static_cast<u32>(column) / kFormat.group, kGroups - 1);
      const auto factors = [&](Unit unit, int i) {
        return entry(kOperand.by_key() ? group * kKeys + unit.key : unit.column + i);
      };
      FUSIUM_UNROLL
      for (int i = 0; i < kInUnit; ++i) registers[i] = Dequantize::pair(word, i, factors(low, i), factors(high, i));
    } else {
      registers[0] = word;
    }
  }

  const SdpaCommon& c_;
  const SdpaWork& work_;
  u32 table_;
  HeadTokens<F.paged, kFormat.bits()> values_;
  typename Dequantize::template Source<F.paged> factors_;
  typename Dequantize::Pending pending_[kGroups];
};

}  // namespace fusium::cuda

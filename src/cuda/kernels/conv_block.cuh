// Moves a block of a product, 16 rows by some columns in a warp's fragment layout, to or from a tensor shaped like y.
#pragma once

#include "cuda/kernels/conv_form.hpp"
#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/run.cuh"

namespace fusium::cuda {

/// A row of the product.
struct Row {
  Pixel pixel;
  bool exists;
};

/// Where a block lies in the output. It is the Site of a Chain.
template <EpilogueConfig C>
struct OutputBlock {
  static constexpr int kCount = C.block_columns / 2;
  static constexpr int kInner = C.inner_phases;

  Row rows[2];  ///< The lane's two, as real outputs; with inner phases, the first phase's.
  int channel;  ///< The first column's.
  int columns;  ///< How many exist from the first on; may be more than the block has, or negative.
  int width;

  /// Whether the element `column` of the block exists in a row.
  FUSIUM_DEVICE bool has(const Row& row, int column) const {
    return row.exists && column < columns &&
           (kInner == 1 || static_cast<u32>(row.pixel.at[3] + column % kInner) < static_cast<u32>(width));
  }

  template <class T>
  FUSIUM_DEVICE T* row_in(const TensorRef& tensor, const Row& row, i64 channel_stride) const {
    return static_cast<T*>(tensor.data) + tensor.offset_of(row.pixel) + channel * channel_stride;
  }

  template <class T, Access kAccess, class Value>
  FUSIUM_DEVICE void load(const TensorRef& tensor, Value (&values)[kCount]) const {
    if constexpr (kAccess == Access::channel) {
      const T* source = static_cast<const T*>(tensor.data) + (channel + lane_column() / kInner) * tensor.strides[4];
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto element = Packet<T, 1>::load(source + column_of(i) / kInner * tensor.strides[4],
                                                column_of(i) + lane_column() < columns);
        values[i] = half_of(i) != 0 ? values[i - 2] : kInner > 1 && i % 2 != 0 ? values[i - 1] : element[0];
      }
    } else if constexpr (kAccess == Access::channel_pairs) {
      const T* source = static_cast<const T*>(tensor.data) + channel + lane_column();
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; i += 4) {
        load_run<2, 2>(source + column_of(i), 1, C.whole_blocks ? 2 : columns - lane_column() - column_of(i),
                       values + i);
        values[i + 2] = values[i];
        values[i + 3] = values[i + 1];
      }
    } else if constexpr (kAccess == Access::vectors && sizeof(T) == 2) {
      for_each_vector<T>(tensor, [&](const T* source, int first, int valid) {
        Packet<T, 8> packet = Packet<T, 8>::load(source, valid > 0);
        quad_transpose(packet.words);
        FUSIUM_UNROLL
        for (int j = 0; j < lesser(8, kCount / 2); ++j) values[first + j / 2 * 4 + j % 2] = packet[j];
      });
    } else if constexpr (kAccess == Access::pixel_pairs) {
      for_each_pixel_pair<T>(tensor, [&](const T* source, int i, bool valid) {
        const Packet<T, 2> halves = exchange_pixels(Packet<T, 2>::load(source, valid));
        values[i] = halves[0];
        values[i + 2] = halves[1];
      });
    } else {
      for_each_packet<T, kAccess>(tensor, [&]<int kSize>(const T* source, int i, bool valid) {
        load_run<kSize, kSize>(source, 1, valid ? kSize : 0, values + i);
      });
    }
  }

  template <class T, class Value>
  FUSIUM_DEVICE void store(const TensorRef& tensor, const Value (&values)[kCount]) const {
    write<T, C.store>(tensor, values);
  }

  template <class T, Access kAccess, class Value>
  FUSIUM_DEVICE void write(const TensorRef& tensor, const Value (&values)[kCount]) const {
    if constexpr (kAccess == Access::vectors && sizeof(T) == 2) {
      for_each_vector<T>(
          tensor, [&](T* target, int first, int valid) { gather_vector<T>(values, first).store(target, valid > 0); });
    } else if constexpr (kAccess == Access::pixel_pairs) {
      for_each_pixel_pair<T>(tensor, [&](T* target, int i, bool valid) {
        const float halves[2] = {values[i], values[i + 2]};
        exchange_pixels(Packet<T, 2>::of(halves)).store(target, valid);
      });
    } else {
      for_each_packet<T, kAccess>(tensor, [&]<int kSize>(T* target, int i, bool valid) {
        store_run<kSize, kSize>(target, 1, valid ? kSize : 0, values + i);
      });
    }
  }

  /// Stores contiguous rows that start anywhere, in whole 32-byte sectors. A quad's 32 columns are moved back to the
  /// start of a sector, and so take their first elements from the `carry` of the 32 before.
  template <class T>
  FUSIUM_DEVICE void store_shifted(const TensorRef& tensor, const float (&values)[kCount], Packet<T, 8> (&carry)[2],
                                   bool first_block, bool last_block) const {
    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      T* const row = row_in<T>(tensor, rows[half], 1);
      const int skew = static_cast<int>(reinterpret_cast<u64>(row) / 2 % 16);
      const int end = rows[half].exists ? lesser(columns, C.block_columns) : -16;
      const auto write = [&](const Packet<T, 8>& own, int first_column) {
        u32 w[8];
        FUSIUM_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int back = skew / 8 + 1 - i / 4;  // In lanes.
          const u32 offered = lane_index() % 4 + back > 3 ? carry[half].words[i % 4] : own.words[i % 4];
          w[i] = __shfl_sync(kWholeWarp, offered, lane_index() - back, 4);
        }
        carry[half] = own;
        FUSIUM_UNROLL
        for (int i = 7; i >= 2; --i) w[i] = (skew & 4) != 0 ? w[i - 2] : w[i];
        FUSIUM_UNROLL
        for (int i = 7; i >= 3; --i) w[i] = (skew & 2) != 0 ? w[i - 1] : w[i];
        FUSIUM_UNROLL
        for (int i = 7; i >= 4; --i) w[i] = __funnelshift_l(w[i - 1], w[i], 16 * (skew & 1));

        const int start = first_column + 4 * lane_column() - skew;
        const int begin = first_block ? 0 : -16;
        const bool whole = start >= begin && start + 8 <= end;
        store_global<16>(row + start, w + 4, whole);
        if (!whole && start < end && start + 8 > begin) {
          FUSIUM_UNROLL
          for (int i = 0; i < 8; ++i) {
            const u32 element = w[4 + i / 2] >> (i % 2 * 16);
            store_global<2>(row + start + i, &element, start + i >= begin && start + i < end);
          }
        }
        __syncwarp();
      };
      FUSIUM_UNROLL
      for (int first = 0; first < kCount; first += 16)
        write(gather_vector<T>(values, first + 2 * half), column_of(first));
      if (last_block) write({}, C.block_columns);
    }
  }

 private:
  /// The eight neighbours of one row that are this lane's among the 32 columns from register `first`.
  template <class T>
  static FUSIUM_DEVICE Packet<T, 8> gather_vector(const float (&values)[kCount], int first) {
    Packet<T, 8> vector{};
    FUSIUM_UNROLL
    for (int j = 0; j < lesser(4, kCount / 4); ++j)
      vector.words[j] = pack<T>(values[first + 4 * j], values[first + 4 * j + 1]);
    quad_transpose(vector.words);
    return vector;
  }

  /// Calls body(address, first register, how many elements exist) for each of the lane's 16-byte vectors.
  template <class T, class Body>
  FUSIUM_DEVICE void for_each_vector(const TensorRef& tensor, Body body) const {
    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      T* const row = row_in<T>(tensor, rows[half], 1) + 4 * lane_column();
      const int valid = rows[half].exists ? lesser(columns, C.block_columns) - 4 * lane_column() : 0;
      FUSIUM_UNROLL
      for (int first = 0; first < kCount; first += 16)
        body(row + column_of(first), first + 2 * half, valid - column_of(first));
    }
  }

  /// Lanes of neighbouring rows trade, so that the even one has both of their first rows and the odd one both second
  /// rows. Trading again undoes it.
  template <class T>
  static FUSIUM_DEVICE Packet<T, 2> exchange_pixels(Packet<T, 2> pair) {
    const bool even = (lane_index() & 4) == 0;
    u32* const words = pair.words;
    if constexpr (sizeof(T) == 2) {
      words[0] = __byte_perm(words[0], __shfl_xor_sync(kWholeWarp, words[0], 4), even ? 0x5410 : 0x3276);
    } else {
      const u32 received = __shfl_xor_sync(kWholeWarp, even ? words[1] : words[0], 4);
      words[0] = even ? words[0] : received;
      words[1] = even ? received : words[1];
    }
    return pair;
  }

  /// Calls body(address, the register of the column's first row, whether it exists) for each of the lane's pairs of
  /// pixels.
  template <class T, class Body>
  FUSIUM_DEVICE void for_each_pixel_pair(const TensorRef& tensor, Body body) const {
    const int odd = lane_index() / 4 % 2;
    const Row row = odd != 0 ? rows[1] : rows[0];
    T* const start = row_in<T>(tensor, row, tensor.strides[4]) - odd + lane_column() * tensor.strides[4];
    const int valid = row.exists ? columns - lane_column() : 0;
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (half_of(i) == 0)
        body(stepped(start, column_of(i), static_cast<int>(tensor.strides[4] * sizeof(T))), i, column_of(i) < valid);
    }
  }

  /// Calls body<size>(address, first register, whether it exists) for each element, or each pair of neighbouring
  /// columns.
  template <class T, Access kAccess, class Body>
  FUSIUM_DEVICE void for_each_packet(const TensorRef& tensor, Body body) const {
    constexpr int kSize = kAccess == Access::elements ? 1 : 2;
    const i64 channel_stride = kAccess == Access::vectors ? 1 : tensor.strides[4];
    const i64 width_stride = kAccess == Access::phase_pairs ? 1 : tensor.strides[3];
    const auto offset_of = [&](int column) {
      return column / kInner * channel_stride + column % kInner * width_stride;
    };
    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      T* const row = row_in<T>(tensor, rows[half], channel_stride) + offset_of(lane_column());
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; i += kSize) {
        if (half_of(i) != half) continue;
        T* const address = kAccess == Access::phase_pairs
                               ? stepped(row, column_of(i) / kInner, static_cast<int>(channel_stride * sizeof(T))) +
                                     column_of(i) % kInner
                               : row + offset_of(column_of(i));
        body.template operator()<kSize>(address, i, has(rows[half], column_of(i) + lane_column()));
      }
    }
  }
};

}  // namespace fusium::cuda

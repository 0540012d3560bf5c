// Attention's forward pass on mma.sync, for any GPU from the A100 on, any strides, and f32.
//
// A block takes one piece of work, and with wide heads one slice of V's columns. V's tile loads while Q K^T is computed, and the next K's while the
// softmax and P V are; the other blocks on the multiprocessor hide what latency is left. For each of its strips a
// thread holds keys / 2 scores and v_dim / 2 outputs.
#pragma once

#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/sdpa_convert.cuh"
#include "cuda/kernels/sdpa_sm80_config.hpp"
#include "cuda/kernels/sdpa_strip.cuh"
#include "cuda/kernels/tile_sm80.cuh"

namespace fusium::cuda {

template <class T, class Out, SdpaSm80Config C>
class SdpaSm80 {
 public:
  using Params = SdpaSm80Params;
  static constexpr int kMaxThreads = 32 * C.warps;
  static constexpr int kMinBlocks = C.blocks;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaCommon& c = p.common;
    const u32 slices = C.sliced ? ceil_div(p.v.columns, C.v_dim) : 1;
    const auto index = static_cast<int>(blockIdx.x / slices);
    const auto first_column = static_cast<int>(blockIdx.x % slices) * C.v_dim;
    const Range k_columns{0, p.k.columns};
    const Range v_columns{first_column, C.sliced ? lesser(first_column + C.v_dim, p.v.columns) : p.v.columns};
    if constexpr (F.ranged) wait_for_previous_kernel();
    if (F.ranged && index >= Pieces<F>::count(c)) return;
    const Work work = Pieces<F>::find(c, index);
    if constexpr (!F.ranged) wait_for_previous_kernel();
    load_q(p, work);
    load_keys<C.k>(k_tile(), c, p.k, k_columns, work, work.key_begin);
    if constexpr (kEarlyValues) load_keys<C.v>(v_tile(), c, p.v, v_columns, work, work.key_begin);

    const int tile_row = warp_index() * 16 * kStrips;
    const u32 shared = shared_base() + kStripOffset + tile_row / 16 * F.strip_bytes(kKeys);
    Rows strips[2] = {Rows(c, shared), Rows(c, shared + F.strip_bytes(kKeys))};
    float o[kStrips][kOutputs] = {};
    Range seen = kNoKeys;
    FUSIUM_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      strips[i].begin(work, work.row + tile_row + 16 * i, work.key_begin);
      seen = hull(seen, strips[i].keys.any);
    }

    const typename Pieces<F>::Steps steps(c, work);
    for (int key = work.key_begin, next; key < work.key_end; key = next) {
      next = steps.next(key + kKeys);
      wait_for_tile();
      if (!kEarlyValues || key != work.key_begin) load_keys<C.v>(v_tile(), c, p.v, v_columns, work, key);
      float s[kStrips][kKeys / 2] = {};
      if (key < seen.end) multiply_scores(s, tile_row);

      wait_for_tile();
      if (next < work.key_end) load_keys<C.k>(k_tile(), c, p.k, k_columns, work, next);
      if (key >= seen.end) continue;
      typename Rows::Weights weights[kStrips];
      FUSIUM_UNROLL
      for (int i = 0; i < kStrips; ++i) strips[i].add_tile(s[i], weights[i], o[i], key, next, false);
      multiply_outputs(o, weights, v_columns.end - v_columns.begin);
    }

    FUSIUM_UNROLL
    for (int i = 0; i < kStrips; ++i)
      strips[i].template finish<Out, C.store>(o[i], work, work.row + tile_row + 16 * i, v_columns);
    commit_copies();
    wait_for_copies<0>();  // A piece without keys has not waited for its first.
  }

 private:
  static constexpr SdpaFeatures F = C.features;
  static constexpr int kKeys = C.keys;
  static constexpr int kStrips = C.strips;
  static constexpr int kOutputs = C.v_dim / 2;
  static constexpr int kKOffset = C.k_offset();
  static constexpr int kVOffset = C.v_offset();
  static constexpr int kStripOffset = C.strip_offset();
  static constexpr bool kEarlyValues = C.vector_loads && !C.v.quantized();  ///< A short piece then waits only once.
  static constexpr bool kSplit = kSame<T, f32>;
  static constexpr int kSplitColumns = C.head_dim % 32 == 0 ? 32 : 16;
  static_assert(!kSplit || kStrips == 1);

  using QTile = PaddedTile<T, C.rows(), C.head_dim, C.pitch(C.head_dim)>;
  using KTile = PaddedTile<T, kKeys, C.head_dim, C.pitch(C.head_dim)>;
  using VTile = PaddedTile<T, kKeys, C.v_dim, C.pitch(C.v_dim)>;
  using Work = typename Pieces<F>::Work;
  using Rows = Strip<T, F, kKeys>;

  static FUSIUM_DEVICE QTile q_tile() { return {shared_base()}; }
  static FUSIUM_DEVICE KTile k_tile() { return {shared_base() + kKOffset}; }
  static FUSIUM_DEVICE VTile v_tile() { return {shared_base() + kVOffset}; }

  /// After this the last tile asked for is there, and every warp has done with the one before it.
  static FUSIUM_DEVICE void wait_for_tile() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  static FUSIUM_DEVICE void load_q(const Params& p, const Work& work) {
    const T* const q = static_cast<const T*>(p.q.data);
    const auto exists = [&](int row) { return Pieces<F>::query(p.common, work, work.row + row).live; };
    const auto address_of = [&](int row) {
      const QueryRow query = Pieces<F>::query(p.common, work, work.row + row);
      return q + p.q.strides.at(work.batch, query.head, query.position);
    };
    if constexpr (C.vector_loads) {
      q_tile().template copy<kMaxThreads>(q, p.q.columns, exists, address_of);
    } else {
      q_tile().template fill<kMaxThreads>(p.q.strides.column <= 1, [&](int row, int column) {
        return column < p.q.columns && exists(row) ? address_of(row)[column * p.q.strides.column] : T{};
      });
    }
  }

  template <KvFormat kFormat, int kColumns, int kPitch>
  static FUSIUM_DEVICE void load_keys(PaddedTile<T, kKeys, kColumns, kPitch> tile, const SdpaCommon& c, const KvTensor& kv,
                                      Range columns, const SdpaWork& work, int key) {
    const HeadStrides& strides = kv.values.strides;
    const T* const origin = static_cast<const T*>(kv.values.data) + columns.begin * strides.column +
                            (F.paged ? strides.at(0, work.kv_head, 0) : strides.at(work.batch, work.kv_head, key));
    const auto exists = [&](int row) { return key + row < work.key_end; };
    const auto address_of = [&](int row) {
      if constexpr (!F.paged) return origin + row * strides.row;
      const TokenPlace place = exists(row) ? c.pages.locate(work.batch, key + row) : TokenPlace{};
      return origin + strides.at(place.outer, 0, place.row);
    };
    if constexpr (!C.vector_loads) {
      tile.template fill<kMaxThreads>(strides.column <= 1, [&](int row, int column) {
        if (columns.begin + column >= columns.end || !exists(row)) return T{};
        if constexpr (!kFormat.quantized()) return address_of(row)[column * strides.column];
        return narrow<T>(kv.element(Pieces<F>::locate(c, work.batch, key + row), work.kv_head, columns.begin + column));
      });
    } else if constexpr (kFormat.quantized()) {
      const Converter<T, F, kFormat, kKeys, kColumns, kMaxThreads, 2> source(c, kv, work, columns);
#pragma unroll 1
      for (int i = 0; i < source.kBatches; ++i) {
        source.convert(source.load(key, i), key, i, [&](int row, int column, const u32* words) {
          shared_at<uint4>(tile.at(row, column)) = {words[0], words[1], words[2], words[3]};
        });
      }
    } else {
      tile.template copy<kMaxThreads, C.sliced ? kColumns : 16>(origin, columns.end - columns.begin, exists, address_of);
    }
  }

  static FUSIUM_DEVICE void multiply_scores(float (&s)[kStrips][kKeys / 2], int tile_row) {
    if constexpr (kSplit) {
      // A few columns at a time on the tensor cores, and those sums in ordinary f32.
#pragma unroll 1
      for (int first = 0; first < C.head_dim; first += kSplitColumns) {
        float large[kKeys / 2] = {};
        float small[kKeys / 2] = {};
        FUSIUM_UNROLL
        for (int column = 0; column < kSplitColumns; column += 8) {
          u32 r[4];
          q_tile().load_a(r, tile_row, first + column);
          SplitTf32<4> a;
          FUSIUM_UNROLL
          for (int i = 0; i < 4; ++i) a.set(i, __uint_as_float(r[i]));
          FUSIUM_UNROLL
          for (int key = 0; key < kKeys; key += 8) {
            if (key % 16 == 0) k_tile().load_b(r, key, first + column);
            SplitTf32<2> b;
            b.set(0, __uint_as_float(r[key / 4 % 4]));
            b.set(1, __uint_as_float(r[key / 4 % 4 + 1]));
            mma_split(large + key / 2, small + key / 2, a, b);
          }
        }
        FUSIUM_UNROLL
        for (int i = 0; i < kKeys / 2; ++i) s[0][i] += large[i] + small[i];
      }
    } else {
      FUSIUM_UNROLL
      for (int column = 0; column < C.head_dim; column += 16) {
        u32 a[kStrips][4];
        FUSIUM_UNROLL
        for (int i = 0; i < kStrips; ++i) q_tile().load_a(a[i], tile_row + 16 * i, column);
        FUSIUM_UNROLL
        for (int key = 0; key < kKeys; key += 16) {
          u32 b[4];
          k_tile().load_b(b, key, column);
          FUSIUM_UNROLL
          for (int i = 0; i < kStrips; ++i) {
            mma<T>(s[i] + key / 2, a[i], b);
            mma<T>(s[i] + key / 2 + 4, a[i], b + 2);
          }
        }
      }
    }
  }

  static FUSIUM_DEVICE void multiply_outputs(float (&o)[kStrips][kOutputs],
                                             const typename Rows::Weights (&weights)[kStrips], int v_dim) {
    if constexpr (kSplit) {
      // A lane holds keys 2t and 2t + 1 where the instruction wants t and t + 4. The order of a sum is free, so V's
      // rows are read in the lane's order instead.
      SplitTf32<4> a[kKeys / 8];
      FUSIUM_UNROLL
      for (int i = 0; i < kKeys / 2; ++i) a[i / 4].set(i % 2 * 2 + half_of(i), __uint_as_float(weights[0][i]));
      FUSIUM_UNROLL
      for (int column = 0; column < C.v_dim; column += 8) {
        // The branch also keeps the compiler from holding all of V's operands at once.
        if (column % 64 == 0 && column >= v_dim) break;
        float large[4] = {};
        float small[4] = {};
        FUSIUM_UNROLL
        for (int key = 0; key < kKeys; key += 8) {
          SplitTf32<2> b;
          b.set(0, shared_at<float>(v_tile().at(key + lane_column(), column + lane_row(0))));
          b.set(1, shared_at<float>(v_tile().at(key + lane_column() + 1, column + lane_row(0))));
          mma_split(large, small, a[key / 8], b);
        }
        FUSIUM_UNROLL
        for (int i = 0; i < 4; ++i) o[0][column / 2 + i] += large[i] + small[i];
      }
    } else {
      FUSIUM_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        FUSIUM_UNROLL
        for (int column = 0; column < C.v_dim; column += 16) {
          u32 b[4];
          v_tile().load_b_transposed(b, key, column);
          FUSIUM_UNROLL
          for (int i = 0; i < kStrips; ++i) {
            mma<T>(o[i] + column / 2, weights[i] + key / 4, b);
            mma<T>(o[i] + column / 2 + 4, weights[i] + key / 4, b + 2);
          }
        }
      }
    }
  }
};

}  // namespace fusium::cuda

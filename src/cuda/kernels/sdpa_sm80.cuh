// Attention's forward pass on mma.sync, for any GPU from the A100 on, any strides, and f32.
//
// A block of four warps takes one piece of work. V's tile loads while Q K^T is computed, and the next K's while the
// softmax and P V are; the other blocks on the multiprocessor hide what latency is left. For each of its strips a
// thread holds keys / 2 scores and v_dim / 2 outputs.
#pragma once

#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/sdpa_epilogue.cuh"
#include "cuda/kernels/sdpa_sm80_config.hpp"
#include "cuda/kernels/sdpa_softmax.cuh"
#include "cuda/kernels/tile_sm80.cuh"

namespace fusium::cuda {

template <class T, class Out, SdpaSm80Config C>
class SdpaSm80 {
 public:
  using Params = SdpaSm80Params;
  static constexpr int kMaxThreads = 32 * SdpaSm80Config::kWarps;
  static constexpr int kMinBlocks = 2;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaSchedule& schedule = p.schedule;
    const SdpaWork work = schedule.at(static_cast<int>(blockIdx.x));
    const int tile_row = warp_index() * 16 * kStrips;
    const int first_row = work.row + tile_row;
    const int kv_len = schedule.visibility.keys.end;
    wait_for_previous_kernel();
    load_q(p, work);
    load_keys(k_tile(), p.k, work, work.key_begin, kv_len);

    Softmax softmax[kStrips];
    float o[kStrips][kOutputs] = {};
    int any_sees = 0;
    FUSIUM_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      softmax[i].reset();
      any_sees = greater(any_sees, StripMask(schedule, first_row + 16 * i).any_sees);
    }

    for (int key = work.key_begin; key < work.key_end; key += kKeys) {
      wait_for_tile();
      load_keys(v_tile(), p.v, work, key, kv_len);
      float s[kStrips][kKeys / 2] = {};
      if (key < any_sees) multiply_scores(s, tile_row);

      wait_for_tile();
      if (key + kKeys < work.key_end) load_keys(k_tile(), p.k, work, key + kKeys, kv_len);
      if (key >= any_sees) continue;
      typename Softmax::Weights weights[kStrips];
      FUSIUM_UNROLL
      for (int i = 0; i < kStrips; ++i) {
        softmax[i].add_tile(s[i], weights[i], o[i], key, false, StripMask(schedule, first_row + 16 * i), schedule,
                            p.scale);
      }
      multiply_outputs(o, weights, p.v.columns);
    }

    FUSIUM_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      softmax[i].normalize(o[i]);
      store_strip<Out, C.store>(o[i], softmax[i], p.output, schedule, work, first_row + 16 * i, p.scale);
    }
  }

 private:
  static constexpr int kKeys = C.keys;
  static constexpr int kStrips = C.strips;
  static constexpr int kOutputs = C.v_dim / 2;
  static constexpr int kKOffset = C.k_offset();
  static constexpr int kVOffset = C.v_offset();
  static constexpr bool kSplit = kSame<T, f32>;
  static constexpr int kSplitColumns = C.head_dim % 32 == 0 ? 32 : 16;
  static_assert(!kSplit || kStrips == 1);

  using QTile = PaddedTile<T, C.rows(), C.head_dim, C.pitch(C.head_dim)>;
  using KTile = PaddedTile<T, kKeys, C.head_dim, C.pitch(C.head_dim)>;
  using VTile = PaddedTile<T, kKeys, C.v_dim, C.pitch(C.v_dim)>;
  using Softmax = OnlineSoftmax<T, kKeys>;

  static FUSIUM_DEVICE QTile q_tile() { return {shared_base()}; }
  static FUSIUM_DEVICE KTile k_tile() { return {shared_base() + kKOffset}; }
  static FUSIUM_DEVICE VTile v_tile() { return {shared_base() + kVOffset}; }

  /// After this the last tile asked for is there, and every warp has done with the one before it.
  static FUSIUM_DEVICE void wait_for_tile() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  static FUSIUM_DEVICE void load_q(const Params& p, const SdpaWork& work) {
    const auto query = [&](int row) { return p.schedule.query(work, work.row + row); };
    q_tile().template load<kMaxThreads, C.vector_loads>(
        static_cast<const T*>(p.q.data), p.q.columns, p.q.strides.column, [&](int row) { return query(row).exists; },
        [&](int row) { return p.q.strides.at(work.batch, query(row).head, query(row).position); });
  }

  template <class Tile>
  static FUSIUM_DEVICE void load_keys(Tile tile, const HeadInput& source, const SdpaWork& work, int key, int kv_len) {
    tile.template load<kMaxThreads, C.vector_loads>(
        static_cast<const T*>(source.data) + source.strides.at(work.batch, work.kv_head, key), source.columns,
        source.strides.column, [&](int row) { return key + row < kv_len; },
        [&](int row) { return row * source.strides.row; });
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
                                             const typename Softmax::Weights (&weights)[kStrips], int v_dim) {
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

// Attention for at most 16 rows to a KV head, as in decoding, or for an f32 problem so small that tiles of 16 rows are
// needed to spread it. It is bound by memory or, with 4-bit caches, nearly by conversion.
//
// The warps of a block hold the same rows, and take the tiles of keys in turn. Each has a pipeline of its own, so
// no barrier stands between the first load and the end, where they join their results in shared memory.
#pragma once

#include "cuda/kernels/sdpa_decode_operand.cuh"
#include "cuda/kernels/sdpa_products.cuh"
#include "cuda/kernels/sdpa_strip.cuh"

namespace fusium::cuda {

template <class T, class Out, SdpaDecodeConfig C>
class SdpaDecode {
 public:
  using Params = SdpaDecodeParams;
  static constexpr int kMaxThreads = 32 * C.warps;
  static constexpr int kMinBlocks = C.blocks;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaCommon& c = p.common;
    const auto index = static_cast<int>(blockIdx.x);
    if constexpr (F.ranged) wait_for_previous_kernel();
    if (index >= Pieces<F>::count(c)) return;
    const Work work = Pieces<F>::find(c, index);

    const int warp = warp_index();
    const u32 shared = warp_memory(warp);
    const u32 tables = shared + C.stages * kStageBytes;
    K k(c, p.k, work, tables);
    V v(c, p.v, work, tables + C.k.table_bytes(kKeys));
    if constexpr (!F.ranged) {  // L2 stays coherent, whatever the previous kernel still writes.
      k.prefetch(work.key_begin + warp * kKeys);
      v.prefetch(work.key_begin + warp * kKeys);
      wait_for_previous_kernel();
    }
    const typename Pieces<F>::Steps steps(c, work);
    const auto after = [&](int key) { return steps.next(key + (kWarps - warp) * kKeys) + warp * kKeys; };
    int key = work.key_begin + warp * kKeys;
    int ahead = key;
    PageLookup lookup(c, work, ahead);
    TokenPlace fetched[kAhead] = {};  // The newest first. Scales are fetched one tile ahead, and so for the last.
    const auto fetch_factors = [&](int first) {
      const TokenPlace place = F.paged ? fetched[kAhead - 1] : TokenPlace{work.batch, first + lane_index() % kKeys};
      k.fetch_factors(first, place);
      v.fetch_factors(first, place);
    };
    const auto fetch = [&](int stage) {
      FUSIUM_UNROLL
      for (int i = kAhead - 1; i > 0; --i) fetched[i] = fetched[i - 1];
      fetched[0] = lookup.place(c, ahead);
      if (ahead < work.key_end) {
        k.fetch(shared + stage * kStageBytes, ahead, fetched[0]);
        if constexpr (!C.v_in_k) v.fetch(shared + stage * kStageBytes + kVOffset, ahead, fetched[0]);
        ahead = after(ahead);
      }
      commit_copies();
      lookup = PageLookup(c, work, ahead);
    };
#pragma unroll 1
    for (int stage = 0; stage < kAhead; ++stage) fetch(stage);
    fetch_factors(key);

    u32 q[kKeyRegisters][2];
    load_q(p, work);
    if constexpr (kHalf) take_q(q);
    k.table_columns();
    v.table_columns();
    Rows strip(c, shared + C.strip_offset());
    strip.begin(work, work.row, key);
    float o[kOutputs] = {};

    for (int stage = 0; key < work.key_end; stage = stage + 1 == C.stages ? 0 : stage + 1) {
      const int next = after(key);
      __syncwarp();
      if constexpr (C.stages > 1) fetch(stage == 0 ? C.stages - 1 : stage - 1);
      k.table_keys();
      v.table_keys();
      fetch_factors(next);
      wait_for_copies<C.stages - 1>();
      __syncwarp();

      float s[kKeys / 2] = {};
      typename Rows::Weights weights;
      const u32 tiles = shared + stage * kStageBytes;
      if constexpr (kHalf) {
        multiply_scores(s, q, k, tiles);
        strip.add_tile(s, weights, o, key, next, false);
        multiply_outputs(o, weights, v, tiles + kVOffset);
      } else {
        add_scores_f32(s, q_tile(), 0, PaddedTile<f32, kKeys, C.k.padded_columns(), C.k.pitch()>{tiles});
        strip.add_tile(s, weights, o, key, next, false);
        add_outputs_f32(o, weights, PaddedTile<f32, kKeys, 2 * kOutputs, kVPitch>{tiles + kVOffset}, p.v.columns);
      }
      if constexpr (C.stages == 1) {
        __syncwarp();
        fetch(0);
      }
      key = next;
    }

    leave_results(strip, o, shared);
    __syncthreads();
    join_warps(c, work, warp);
  }

 private:
  static constexpr SdpaFeatures F = C.features;
  static constexpr int kWarps = C.warps;
  static constexpr int kAhead = greater(C.stages - 1, 1);  ///< Tiles on their way when a step begins.
  static constexpr int kKeys = C.keys;
  static constexpr int kStageBytes = C.stage_bytes();
  static constexpr int kVOffset = C.v_in_k ? 0 : kKeys * C.k.pitch();
  static constexpr int kVPitch = (C.v_in_k ? C.k : C.v).pitch();
  static constexpr bool kHalf = sizeof(T) == 2;
  static constexpr int kKeyRegisters = C.k.padded_columns() / 8;
  static constexpr int kOutputs = C.v.padded_columns() / 2;
  static constexpr int kResultPitch = C.result_pitch();

  using Work = typename Pieces<F>::Work;
  using Rows = Strip<T, F, kKeys>;
  using K = DecodeStream<T, F, C.k, kKeys>;
  using V = DecodeStream<T, F, C.v, kKeys>;

  /// The page of this lane's key in a tile, on its way from the table. Nothing waits for it before place().
  class PageLookup {
   public:
    FUSIUM_DEVICE PageLookup(const SdpaCommon& c, const Work& work, int first) {
      if constexpr (F.paged) {
        const int key = first + lane_index() % kKeys;
        const IndexTensor& table = c.pages.pages;
        const auto* const entry = static_cast<const u32*>(table.address(work.batch, key >> c.pages.size_log2));
        load_global<4>(&low_, entry, key < work.key_end);
        load_global<4>(&high_, entry + 1, key < work.key_end && table.wide);
      }
    }

    FUSIUM_DEVICE TokenPlace place(const SdpaCommon& c, int first) const {
      const i64 page = c.pages.pages.wide ? static_cast<i64>(u64{high_} << 32 | low_) : static_cast<int>(low_);
      return c.pages.in_page(page, first + lane_index() % kKeys);
    }

   private:
    u32 low_ = 0;
    u32 high_ = 0;
  };

  static FUSIUM_DEVICE u32 warp_memory(int warp) { return shared_base() + 16 * C.q_pitch() + warp * C.warp_bytes(); }

  using Bits = Select<kHalf, u16, u32>;
  static FUSIUM_DEVICE PaddedTile<Bits, 16, C.k.padded_columns(), C.q_pitch()> q_tile() { return {shared_base()}; }

  /// Q may have any strides.
  static FUSIUM_DEVICE void load_q(const Params& p, const Work& work) {
    constexpr int kLanes = kMaxThreads / 16;  // For each row.
    constexpr int kEach = 8 * kKeyRegisters / kLanes;
    const int row = static_cast<int>(threadIdx.x / kLanes);
    const QueryRow query = Pieces<F>::query(p.common, work, work.row + row);
    const T* const source = static_cast<const T*>(p.q.data) + p.q.strides.at(work.batch, query.head, query.position);
    u32 elements[kEach] = {};
    const auto column = [](int i) { return kLanes * i + static_cast<int>(threadIdx.x % kLanes); };
    FUSIUM_UNROLL
    for (int i = 0; i < kEach; ++i)
      load_global<sizeof(T)>(elements + i, source + column(i) * p.q.strides.column,
                             query.live && column(i) < C.k.columns);
    FUSIUM_UNROLL
    for (int i = 0; i < kEach; ++i) shared_at<Bits>(q_tile().at(row, column(i))) = static_cast<Bits>(elements[i]);
    __syncthreads();
  }

  /// In K's order of columns.
  static FUSIUM_DEVICE void take_q(u32 (&q)[kKeyRegisters][2]) {
    FUSIUM_UNROLL
    for (int i = 0; i < 2 * kKeyRegisters; ++i) {
      const auto element = [&](int half) {
        return shared_at<u16>(q_tile().at(lane_row(i % 2), K::key_column(i / 2, half)));
      };
      q[i / 2][i % 2] = element(0) | u32{element(1)} << 16;
    }
  }

  static FUSIUM_DEVICE void multiply_scores(float (&s)[kKeys / 2], const u32 (&q)[kKeyRegisters][2], const K& k,
                                            u32 stage) {
    const PaddedTile<u16, kKeys, K::kUnits, C.k.pitch()> tile{stage};
    FUSIUM_UNROLL
    for (int chunk = 0; chunk < K::kUnits / 8; chunk += 2) {
      FUSIUM_UNROLL
      for (int key = 0; key < kKeys; key += 8) {
        u32 words[4];
        u32 b[2 * K::kInUnit];
        tile.load_b(words, key / 16 * 16, 8 * chunk);
        k.as_keys(words[key / 4 % 4], key, chunk, b);
        k.as_keys(words[key / 4 % 4 + 1], key, chunk + 1, b + K::kInUnit);
        FUSIUM_UNROLL
        for (int i = 0; i < 2 * K::kInUnit; i += 2) mma<T>(s + key / 2, q[chunk * K::kInUnit + i], b + i);
      }
    }
  }

  static FUSIUM_DEVICE void multiply_outputs(float (&o)[kOutputs], const typename Rows::Weights& weights, const V& v,
                                             u32 stage) {
    const PaddedTile<u16, kKeys, V::kUnits, kVPitch> tile{stage};
    FUSIUM_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      FUSIUM_UNROLL
      for (int first = 0; first < V::kUnits / 8; first += 2) {
        u32 words[4];
        tile.load_b_transposed(words, key, 8 * first);
        FUSIUM_UNROLL
        for (int chunk = first; chunk < first + 2; ++chunk) {
          u32 upper[V::kInUnit];
          u32 lower[V::kInUnit];
          v.as_values(words[chunk % 2 * 2], key, chunk, upper);
          v.as_values(words[chunk % 2 * 2 + 1], key + 8, chunk, lower);
          FUSIUM_UNROLL
          for (int i = 0; i < V::kInUnit; ++i) {
            const u32 b[2] = {upper[i], lower[i]};
            mma<T>(o + 4 * (chunk * V::kInUnit + i), weights + key / 4, b);
          }
        }
      }
    }
  }

  /// A warp's results: for each row its outputs, and then its maximum and its sum.
  static FUSIUM_DEVICE float& result(u32 shared, int row, int column) {
    return shared_at<float>(shared + row * kResultPitch + 4 * column);
  }

  static FUSIUM_DEVICE void leave_results(Rows& strip, float (&o)[kOutputs], u32 shared) {
    strip.softmax.finish(strip.keys);
    __syncwarp();
    FUSIUM_UNROLL
    for (int i = 0; i < kOutputs; ++i) result(shared, lane_row(half_of(i)), V::value_column(i)) = o[i];
    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      result(shared, lane_row(half), 2 * kOutputs) = strip.softmax.max[half];
      result(shared, lane_row(half), 2 * kOutputs + 1) = strip.softmax.sum[half];
    }
  }

  /// A warp for each row.
  static FUSIUM_DEVICE void join_warps(const SdpaCommon& c, const Work& work, int warp) {
#pragma unroll 1
    for (int row = warp; row < 16; row += kWarps) {
      const QueryRow query = Pieces<F>::query(c, work, work.row + row);
      if (!query.exists) continue;
      float max = -infinity();
      FUSIUM_UNROLL
      for (int w = 0; w < kWarps; ++w) max = fmaxf(max, result(warp_memory(w), row, 2 * kOutputs));
      float shrink[kWarps];
      float sum = 0;
      FUSIUM_UNROLL
      for (int w = 0; w < kWarps; ++w) {
        shrink[w] = shrink_to(result(warp_memory(w), row, 2 * kOutputs), max, c.log2_factor);
        sum = fmaf(shrink[w], result(warp_memory(w), row, 2 * kOutputs + 1), sum);
      }
      const float factor = finish_row(c, work, query, max, sum, lane_index() == 0) * fast_reciprocal(sum);

      const SdpaOutput& output = c.output;
      for (int column = lane_index(); column < C.v.columns; column += 32) {
        float total = 0;
        FUSIUM_UNROLL
        for (int w = 0; w < kWarps; ++w) total = fmaf(shrink[w], result(warp_memory(w), row, column), total);
        total = sum == 0 ? 0 : total * factor;
        if (output.parts != nullptr) {
          part_row(output, work, query)[column] = total;
        } else {
          output_row<Out>(output, work.batch, query.head, query.position)[column * output.o_strides.column] =
              narrow<Out>(total);
        }
      }
    }
  }
};

}  // namespace fusium::cuda

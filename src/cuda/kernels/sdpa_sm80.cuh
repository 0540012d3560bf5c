// Attention's forward pass on mma.sync, for any GPU from the A100 on, any strides, and f32.
//
// A block takes one piece of work, and with wide heads one slice of V's columns. V's tile loads while Q K^T is
// computed, and the next K's while the softmax and P V are; with two stages, both load a whole step ahead. The other
// blocks on the multiprocessor hide what latency is left. For each of its strips a thread holds keys / 2 scores and
// v_dim / 2 outputs.
#pragma once

#include "cuda/kernels/sdpa_convert.cuh"
#include "cuda/kernels/sdpa_products.cuh"
#include "cuda/kernels/sdpa_sm80_config.hpp"
#include "cuda/kernels/sdpa_strip.cuh"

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
    const T* const k_origin = origin_of(p.k, work, 0);
    const T* const v_origin = origin_of(p.v, work, first_column);
    const auto load_k = [&](int stage, int key) {
      load_keys<C.k>(k_tile(stage), c, p.k, k_origin, k_columns, work, key);
    };
    const auto load_v = [&](int stage, int key) {
      load_keys<C.v>(v_tile(stage), c, p.v, v_origin, v_columns, work, key);
    };
    load_k(0, work.key_begin);
    if constexpr (kEarlyValues) load_v(0, work.key_begin);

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

    HeldQ held;
    if constexpr (C.holds_q) {
      wait_for_tile();
      held.load(tile_row);
    }

    const typename Pieces<F>::Steps steps(c, work);
    for (int key = work.key_begin, stage = 0, next; key < work.key_end; key = next, stage ^= C.stages - 1) {
      next = steps.next(key + kKeys);
      wait_for_tile();
      if constexpr (C.stages == 1) {
        if (!kEarlyValues || key != work.key_begin) load_v(0, key);
      } else if (next < work.key_end) {
        load_k(stage ^ 1, next);
        load_v(stage ^ 1, next);
      }
      if (C.stages == 2 && key >= seen.end) continue;
      float s[kStrips][kKeys / 2] = {};
      if (key < seen.end) {
        if constexpr (C.holds_q) {
          add_scores(s, held, 0, k_tile(stage));
        } else {
          add_scores(s, q_tile(), tile_row, k_tile(stage));
        }
      }

      if constexpr (C.stages == 1) {
        wait_for_tile();
        if (next < work.key_end) load_k(0, next);
      }
      if (key >= seen.end) continue;
      typename Rows::Weights weights[kStrips];
      FUSIUM_UNROLL
      for (int i = 0; i < kStrips; ++i) strips[i].add_tile(s[i], weights[i], o[i], key, next, false);
      add_outputs(o, weights, v_tile(stage), v_columns.end - v_columns.begin);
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
  /// A short piece then waits only once.
  static constexpr bool kEarlyValues = C.stages == 2 || (C.vector_loads && !C.v.quantized());
  static constexpr int kStageBytes = C.stage_bytes();
  static_assert(sizeof(T) == 2 || kStrips == 1);

  using QTile = PaddedTile<T, C.rows(), C.head_dim, C.pitch(C.head_dim)>;
  using KTile = PaddedTile<T, kKeys, C.head_dim, C.pitch(C.head_dim)>;
  using VTile = PaddedTile<T, kKeys, C.v_dim, C.pitch(C.v_dim)>;
  using Work = typename Pieces<F>::Work;
  using Rows = Strip<T, F, kKeys>;

  static FUSIUM_DEVICE QTile q_tile() { return {shared_base()}; }
  static FUSIUM_DEVICE KTile k_tile(int stage) { return {shared_base() + kKOffset + stage * kStageBytes}; }
  static FUSIUM_DEVICE VTile v_tile(int stage) { return {shared_base() + kVOffset + stage * kStageBytes}; }

  /// A warp's rows of Q as operands, in the place of their tile.
  struct HeldQ {
    u32 words[kStrips][C.head_dim / 4];

    FUSIUM_DEVICE void load(int tile_row) {
      FUSIUM_UNROLL
      for (int i = 0; i < kStrips * C.head_dim; i += 16)
        q_tile().load_a(words[i / C.head_dim] + i % C.head_dim / 4, tile_row + i / C.head_dim * 16, i % C.head_dim);
    }
    FUSIUM_DEVICE void load_a(u32* a, int row, int column) const {
      FUSIUM_UNROLL
      for (int i = 0; i < 4; ++i) a[i] = words[row / 16][column / 4 + i];
    }
  };

  /// Of the head's first key, or in the first page.
  static FUSIUM_DEVICE const T* origin_of(const KvTensor& kv, const SdpaWork& work, int column) {
    const HeadStrides& strides = kv.values.strides;
    const T* origin = static_cast<const T*>(kv.values.data) + strides.at(F.paged ? 0 : work.batch, work.kv_head, 0) +
                      column * strides.column;
    asm("" : "+l"(origin));  // Or it would be computed again for every tile.
    return origin;
  }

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
  static FUSIUM_DEVICE void load_keys(PaddedTile<T, kKeys, kColumns, kPitch> tile, const SdpaCommon& c,
                                      const KvTensor& kv, const T* head, Range columns, const SdpaWork& work, int key) {
    constexpr int kPadding = C.sliced ? kColumns : 16;
    const HeadStrides& strides = kv.values.strides;
    const T* const origin = head + (F.paged ? 0 : static_cast<u32>(key) * strides.row);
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
        source.convert(source.load(key, i), key, i, [&](TilePlace place, const u32* words) {
          shared_at<uint4>(tile.at(place.row(), place.column())) = {words[0], words[1], words[2], words[3]};
        });
      }
    } else if constexpr (F.paged) {
      tile.template copy<kMaxThreads, kPadding>(origin, columns.end - columns.begin, exists, address_of);
    } else {
      copy_rows<kMaxThreads, kPadding, (kStrips * (kOutputs + kKeys / 2) >= 192)>(
          tile, origin, strides.row, columns.end - columns.begin, {0, work.key_end - key});
    }
  }
};

}  // namespace fusium::cuda

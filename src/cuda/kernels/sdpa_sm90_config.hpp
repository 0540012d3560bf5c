// What the host and the sm90 attention kernel agree on.
#pragma once

#include "cuda/kernels/sdpa_params.hpp"
#include "cuda/kernels/tensor_map.hpp"

namespace fusium::cuda {

struct SdpaSm90Config {
  /// The producer draws at most kv_stages + 2 pieces of work ahead of the one whose O is being stored.
  static constexpr int kWorkSlots = 8;
  static constexpr int kWorkBytes = 80;

  int head_dim;    ///< A block's, rounded up to 16.
  int v_dim;       ///< A block's, rounded up to 8.
  int keys;        ///< In a tile.
  int box_keys;    ///< What one copy takes of a tile: all, or what a page has.
  int warpgroups;  ///< The most consumers, of 64 rows each. A launch may have fewer.
  int q_stages;
  int kv_stages;  ///< A stage holds what one turn needs: a tile of V and the following tile of K or, in f32, either.
  int planes;     ///< 3 if f32 is held as that many bf16, and otherwise 1.
  int cluster;    ///< 2 if wide heads are shared between two blocks, and otherwise 1.
  bool converts;  ///< K and V come through the producer's registers, rather than by TMA.
  int batch;      ///< Then, the most chunks of 16 bytes that a thread loads at once.
  bool v_in_k;
  int producer_registers;
  SdpaStore store;
  SdpaFeatures features;
  KvFormat k;
  KvFormat v;

  /// What the producer leaves of the registers with which the block starts.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int consumer_registers() const {
    const int total = 512 / (1 + warpgroups) / 8 * 8 * (1 + warpgroups);
    return lesser((total - producer_registers) / warpgroups / 8 * 8, 240);
  }

  /// The bytes of a shared tile.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int tile_bytes(int rows, int columns) const {
    return planes * rows * round_up(2 * columns, kPanelBytes);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int v_in_stage() const { return planes > 1 || v_in_k ? 0 : tile_bytes(keys, head_dim); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int stage_bytes() const {
    return greater(tile_bytes(keys, head_dim), v_in_stage() + tile_bytes(keys, v_dim));
  }

  // Shared memory holds, in order: Q, the stages, the staged O, the other block's scores, the strips, a ring of pieces
  // of work, and the barriers.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int kv_offset() const {
    return warpgroups * q_stages * tile_bytes(64, head_dim);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int o_offset() const { return kv_offset() + kv_stages * stage_bytes(); }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int scores_offset() const {
    return o_offset() + (store == SdpaStore::staged ? warpgroups * tile_bytes(64, v_dim) : 0);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int strip_offset() const {
    return scores_offset() + (cluster > 1 ? warpgroups * 64 * keys * 4 : 0);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int work_offset() const {
    return strip_offset() + 4 * warpgroups * features.strip_bytes(keys);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int barrier_offset() const { return work_offset() + kWorkSlots * kWorkBytes; }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const {
    return barrier_offset() + 16 * (kv_stages + warpgroups * (q_stages + 4)) + 8 * (3 * kWorkSlots + 1);
  }
};

/// A tensor map, and a factor for each coordinate: 0 along an axis that is broadcast, and otherwise 1.
struct HeadMap {
  TensorMap map;
  int head;
  int batch;
};

/// One block's columns. Q and O are (column, member, position, KV head, batch), and K and V (column, key, KV head,
/// batch or page).
struct SdpaMaps {
  HeadMap q;
  HeadMap k;
  HeadMap v;
  HeadMap o;
  Range k_columns;
  Range v_columns;
};

template <int kCluster>
struct SdpaSm90Params {
  SdpaMaps maps[kCluster];
  SdpaCommon common;
  HeadInput q;  ///< These three are for what does not come by TMA.
  KvTensor k;
  KvTensor v;
  void* tickets;  ///< Null if pieces of work are dealt in rotation.
};

}  // namespace fusium::cuda

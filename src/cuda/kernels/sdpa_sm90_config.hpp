// What the host and the sm90 attention kernel agree on.
#pragma once

#include "cuda/kernels/sdpa_schedule.hpp"
#include "cuda/kernels/tensor_map.hpp"

namespace fusium::cuda {

struct SdpaSm90Config {
  /// The producer runs at most kv_stages pieces of work ahead of the one whose O is being stored.
  static constexpr int kWorkSlots = 16;

  int head_dim;    ///< Rounded up to 16.
  int v_dim;       ///< Rounded up to 8.
  int keys;        ///< In a tile.
  int warpgroups;  ///< The most consumers, of 64 rows each. A launch may have fewer.
  int q_stages;
  int kv_stages;  ///< A stage holds what one turn needs: a tile of V, and the following tile of K.
  SdpaStore store;

  /// The bytes of a shared tile of 16-bit elements.
  [[nodiscard]] static FUSIUM_PORTABLE constexpr int tile_bytes(int rows, int columns) {
    return rows * round_up(2 * columns, kPanelBytes);
  }

  // Shared memory holds, in order: Q, K, V, the staged O, a ring of SdpaWorks, and the barriers.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int k_offset() const {
    return warpgroups * q_stages * tile_bytes(64, head_dim);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int v_offset() const {
    return k_offset() + kv_stages * tile_bytes(keys, head_dim);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int o_offset() const {
    return v_offset() + kv_stages * tile_bytes(keys, v_dim);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int work_offset() const {
    return o_offset() + (store == SdpaStore::staged ? warpgroups * tile_bytes(64, v_dim) : 0);
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int barrier_offset() const {
    return work_offset() + kWorkSlots * static_cast<int>(sizeof(SdpaWork));
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const {
    return barrier_offset() + 16 * (warpgroups * q_stages + kv_stages) + 8 * kWorkSlots;
  }
};

/// A tensor map, and a factor for each coordinate: 0 along an axis that is broadcast, and otherwise 1.
struct HeadMap {
  TensorMap map;
  int head;
  int batch;
};

/// Q and O are (column, member, position, KV head, batch), and K and V (column, key, KV head, batch).
struct SdpaSm90Params {
  HeadMap q;
  HeadMap k;
  HeadMap v;
  HeadMap o;
  SdpaSchedule schedule;
  SdpaOutput output;
  ScoreScale scale;
  void* tickets;  ///< Null if pieces of work are dealt in rotation.
};

}  // namespace fusium::cuda

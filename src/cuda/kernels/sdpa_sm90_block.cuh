// The shared memory of attention's Hopper kernel, as its producer and its consumers both see it.
#pragma once

#include "cuda/kernels/pipeline_sm90.cuh"
#include "cuda/kernels/sdpa_sm90_config.hpp"
#include "cuda/kernels/sdpa_strip.cuh"
#include "cuda/kernels/tile_sm90.cuh"

namespace fusium::cuda {

template <class T, SdpaSm90Config C>
struct SdpaBlock {
  static constexpr SdpaFeatures F = C.features;
  static constexpr u32 kWorkSlots = SdpaSm90Config::kWorkSlots;

  using Params = SdpaSm90Params<C.cluster>;
  using Work = typename Pieces<F>::Work;
  using Rows = Strip<T, F, C.keys>;
  using Operand = Select<kSame<T, f32>, bf16, T>;
  using QTile = SwizzledTile<Operand, 64, C.head_dim>;
  using KTile = SwizzledTile<Operand, C.keys, C.head_dim>;
  using VTile = SwizzledTile<Operand, C.keys, C.v_dim>;
  using OTile = SwizzledTile<Operand, 16, C.v_dim>;
  using QRing = Ring<C.q_stages>;
  using KvRing = Ring<C.kv_stages>;
  static_assert(C.kv_stages + 3 <= kWorkSlots && sizeof(Work) <= SdpaSm90Config::kWorkBytes);

  /// Named barriers, after those of the turns.
  static constexpr int kProducerBarrier = 5;
  static constexpr int kConsumerBarriers = 6;

  static FUSIUM_DEVICE int consumers() { return static_cast<int>(blockDim.x / 128) - 1; }
  static FUSIUM_DEVICE int rank() { return static_cast<int>(blockIdx.x % C.cluster); }
  static FUSIUM_DEVICE const SdpaMaps& maps(const Params& p) { return p.maps[rank()]; }

  /// `index` is a stage, or in f32 a plane.
  static FUSIUM_DEVICE QTile q_tile(int consumer, int index) { return QTile(0, consumer * C.q_stages * C.planes + index); }
  static FUSIUM_DEVICE KTile k_tile(int stage, int plane = 0) {
    return KTile(kKvOffset + plane * KTile::kBytes, stage, kStageBytes);
  }
  static FUSIUM_DEVICE VTile v_tile(int stage, int plane = 0) {
    return VTile(kVOffset + plane * VTile::kBytes, stage, kStageBytes);
  }

  // A consumer warp's own.
  static FUSIUM_DEVICE OTile o_tile(int warp) { return OTile(kOOffset, warp); }
  static FUSIUM_DEVICE u32 scores(int warp) { return shared_base() + kScoresOffset + warp * 16 * C.keys * 4; }
  static FUSIUM_DEVICE u32 strip_memory(int warp) { return shared_base() + kStripOffset + warp * F.strip_bytes(C.keys); }

  static FUSIUM_DEVICE Work& work_slot(u32 round) {
    return shared_at<Work>(shared_base() + kWorkOffset + round % kWorkSlots * sizeof(Work));
  }

  static FUSIUM_DEVICE KvRing kv_ring() { return KvRing(barriers(0)); }
  static FUSIUM_DEVICE QRing q_ring(int consumer) { return QRing(barriers(C.kv_stages + consumer * C.q_stages)); }
  static FUSIUM_DEVICE Ring<1> scores_ring(int warp) {
    return Ring<1>(barriers(C.kv_stages + C.warpgroups * C.q_stages + warp));
  }
  /// For the producers. Consumers know that a slot is written when the stage with its first K is full.
  static FUSIUM_DEVICE Barrier work_ready(u32 round) { return {signals(round % kWorkSlots)}; }
  /// The producer of K and V is near the end of a piece.
  static FUSIUM_DEVICE Barrier work_wanted() { return {signals(3 * kWorkSlots)}; }
  /// Where a cluster's second block learns the first's ticket.
  static FUSIUM_DEVICE Barrier ticket_ready(u32 round) { return {signals(kWorkSlots + round % kWorkSlots)}; }
  static FUSIUM_DEVICE u32 ticket(u32 round) { return signals(2 * kWorkSlots + round % kWorkSlots); }

  /// By the whole block.
  static FUSIUM_DEVICE void set_up(const Params& p, int warp) {
    if (warp == 0 && elect_one()) {
      if constexpr (C.planes == 1) prefetch_map(maps(p).q.map);
      for (int consumer = 0; consumer < C.warpgroups; ++consumer) q_ring(consumer).init(4);
    } else if (warp == 1 && elect_one()) {
      if constexpr (!C.converts) prefetch_map(maps(p).k.map);
      if constexpr (!C.converts && !C.v_in_k) prefetch_map(maps(p).v.map);
      kv_ring().init(4 * consumers(), C.converts ? 4 : 1);
    } else if (warp == 2 && elect_one()) {
      for (u32 round = 0; round < kWorkSlots; ++round) {
        work_ready(round).init(1);
        if constexpr (C.cluster > 1) ticket_ready(round).init(1);
      }
      work_wanted().init(1);
      publish_barriers();
    } else if (C.cluster > 1 && warp >= 4 && elect_one()) {
      scores_ring(warp - 4).init(1);
    }
    __syncthreads();
    if constexpr (C.cluster > 1) synchronize_cluster<C.cluster>();
  }

 private:
  static constexpr int kKvOffset = C.kv_offset();
  static constexpr int kVOffset = C.kv_offset() + C.v_in_stage();
  static constexpr int kStageBytes = C.stage_bytes();
  static constexpr int kOOffset = C.o_offset();
  static constexpr int kScoresOffset = C.scores_offset();
  static constexpr int kStripOffset = C.strip_offset();
  static constexpr int kWorkOffset = C.work_offset();
  static constexpr int kBarrierOffset = C.barrier_offset();

  static FUSIUM_DEVICE u32 barriers(int stages_before) { return shared_base() + kBarrierOffset + 16 * stages_before; }
  static FUSIUM_DEVICE u32 signals(u32 index) { return barriers(C.kv_stages + C.warpgroups * (C.q_stages + 4)) + 8 * index; }
};

}  // namespace fusium::cuda

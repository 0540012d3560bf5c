// Attention's forward pass on Hopper, in 16-bit types.
//
// A persistent block has one producer warpgroup, in which one warp draws the work and loads K and V by TMA and another
// loads Q, and consumer warpgroups of 64 query rows each. A consumer alternates between a turn on the tensor cores, in
// which it adds the last tile's P V and computes the next tile's Q K^T, and that tile's softmax, which hides behind the
// others' turns. The next tile may belong to the next piece of work, so the tensor cores do not drain between pieces.
//
// A consumer thread holds keys / 2 scores, keys / 4 packed weights and v_dim / 2 outputs. It may have 232 registers if
// there are two consumers, 160 if three and 112 if four.
#pragma once

#include "cuda/kernels/pipeline_sm90.cuh"
#include "cuda/kernels/sdpa_epilogue.cuh"
#include "cuda/kernels/sdpa_sm90_config.hpp"
#include "cuda/kernels/sdpa_softmax.cuh"
#include "cuda/kernels/tickets.cuh"
#include "cuda/kernels/tile_sm90.cuh"

namespace fusium::cuda {

template <class T, class Out, SdpaSm90Config C>
class SdpaSm90 {
 public:
  using Params = SdpaSm90Params;
  static constexpr int kMaxThreads = 128 * (1 + C.warpgroups);
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    if (warp == 0 && elect_one()) {
      prefetch_map(p.q.map);
      for (int consumer = 0; consumer < C.warpgroups; ++consumer) q_ring(consumer).init(4);
    } else if (warp == 1 && elect_one()) {
      prefetch_map(p.k.map);
      prefetch_map(p.v.map);
      kv_ring().init(4 * consumers());
    } else if (warp == 2 && elect_one()) {
      for (u32 round = 0; round < kWorkSlots; ++round) work_ready(round).init(1);
    }
    __syncthreads();

    if (warp < 4) {
      release_registers<kProducerRegisters>();
      if (!elect_one()) return;
      if (warp == 0) produce_q(p);
      if (warp == 1) produce_kv(p);
    } else {
      claim_registers<kConsumerRegisters>();
      Consumer(p, warp - 4).run();
    }
  }

 private:
  static constexpr int kKeys = C.keys;
  static constexpr u32 kWorkSlots = SdpaSm90Config::kWorkSlots;
  static_assert(C.kv_stages + 2 <= kWorkSlots);
  static constexpr int kProducerRegisters = C.warpgroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = C.warpgroups == 2 ? 232 : C.warpgroups == 3 ? 160 : 112;

  using QTile = SwizzledTile<T, 64, C.head_dim>;
  using KTile = SwizzledTile<T, kKeys, C.head_dim>;
  using VTile = SwizzledTile<T, kKeys, C.v_dim>;
  using OTile = SwizzledTile<T, 16, C.v_dim>;
  using QRing = Ring<C.q_stages>;
  using KvRing = Ring<C.kv_stages>;
  using Softmax = OnlineSoftmax<T, kKeys>;

  static constexpr int kKOffset = C.k_offset();
  static constexpr int kVOffset = C.v_offset();
  static constexpr int kOOffset = C.o_offset();
  static constexpr int kWorkOffset = C.work_offset();
  static constexpr int kBarrierOffset = C.barrier_offset();

  static FUSIUM_DEVICE int consumers() { return static_cast<int>(blockDim.x / 128) - 1; }

  static FUSIUM_DEVICE QTile q_tile(int consumer, int stage) { return QTile(0, consumer * C.q_stages + stage); }
  static FUSIUM_DEVICE KTile k_tile(int stage) { return KTile(kKOffset, stage); }
  static FUSIUM_DEVICE VTile v_tile(int stage) { return VTile(kVOffset, stage); }
  static FUSIUM_DEVICE OTile o_tile(int warp) { return OTile(kOOffset, warp); }
  static FUSIUM_DEVICE SdpaWork& work_slot(u32 round) {
    return shared_at<SdpaWork>(shared_base() + kWorkOffset + round % kWorkSlots * sizeof(SdpaWork));
  }
  /// For the producer of Q. Consumers know that a slot is written when the stage with its first K is full.
  static FUSIUM_DEVICE Barrier work_ready(u32 round) {
    return {shared_base() + kBarrierOffset + KvRing::kBarrierBytes + C.warpgroups * QRing::kBarrierBytes +
            round % kWorkSlots * 8};
  }
  static FUSIUM_DEVICE KvRing kv_ring() { return KvRing(shared_base() + kBarrierOffset); }
  static FUSIUM_DEVICE QRing q_ring(int consumer) {
    return QRing(shared_base() + kBarrierOffset + KvRing::kBarrierBytes + consumer * QRing::kBarrierBytes);
  }

  static FUSIUM_DEVICE void produce_q(const Params& p) {
    QRing position(0);
    wait_for_previous_kernel();
    for (u32 round = 0;; ++round) {
      work_ready(round).wait(round / kWorkSlots % 2);
      const SdpaWork work = work_slot(round);
      if (work.exists == 0) return;
      const int head = work.kv_head * p.q.head;
      const int batch = work.batch * p.q.batch;
      const auto row_of = [&](int consumer) { return p.schedule.position_of(work.row + 64 * consumer); };
      if constexpr (C.q_stages == 1) {  // The buffer comes free only just before it is needed.
        for (int consumer = 0; consumer < consumers(); ++consumer) {
          for (int i = 0; i < QTile::kPanels; ++i)
            tma_prefetch(p.q.map, 64 * i, work.member, row_of(consumer), head, batch);
        }
      }
      for (int consumer = 0; consumer < consumers(); ++consumer) {
        const QRing ring = q_ring(consumer).at(position);
        ring.wait_until_empty();
        ring.full().arrive_expecting(QTile::kBytes);
        for (int i = 0; i < QTile::kPanels; ++i) {
          tma_load(q_tile(consumer, ring.stage()).panel(i), ring.full(), p.q.map, 64 * i, work.member, row_of(consumer),
                   head, batch);
        }
      }
      position.advance();
    }
  }

  template <class Tile>
  static FUSIUM_DEVICE void load_keys(Tile tile, Barrier done, const HeadMap& source, const SdpaWork& work, int key) {
    for (int i = 0; i < Tile::kPanels; ++i) {
      tma_load(tile.panel(i), done, source.map, 64 * i, key, work.kv_head * source.head, work.batch * source.batch);
    }
  }

  /// A tile's K completes one stage, and its V begins the next.
  static FUSIUM_DEVICE void produce_kv(const Params& p) {
    KvRing ring = kv_ring();
    Tickets tickets(p.tickets, p.schedule.count());
    SdpaWork work = p.schedule.at(static_cast<int>(blockIdx.x));
    wait_for_previous_kernel();  // Consumers touch global memory only after a load has arrived.
    for (u32 round = 0;; ++round) {
      work_slot(round) = work;
      work_ready(round).arrive();
      if (work.exists == 0) return ring.full().arrive();
      for (int key = work.key_begin; key < work.key_end; key += kKeys) {
        ring.full().arrive_expecting(KTile::kBytes);
        load_keys(k_tile(ring.stage()), ring.full(), p.k, work, key);
        ring.advance();
        ring.wait_until_empty();
        ring.full().expect(VTile::kBytes);
        load_keys(v_tile(ring.stage()), ring.full(), p.v, work, key);
      }
      const int index = tickets.next();
      work = index < p.schedule.count() ? p.schedule.at(index) : SdpaWork{};
    }
  }

  class Consumer {
   public:
    FUSIUM_DEVICE Consumer(const Params& p, int warp)
        : p_(p), warp_(warp), q_ring_(q_ring(warp / 4)), kv_ring_(kv_ring()), turns_(warp / 4, consumers()) {}

    FUSIUM_DEVICE void run() {
      q_ring_.wait_until_full();
      begin_turn();
      issue_scores();
      turns_.pass();
      end_turn();

      for (u32 round = 0;; ++round) {
        const SdpaWork& work = work_slot(round);
        const bool first = attend(work);
        begin_turn();
        if (uniform(work_slot(round + 1).exists) == 0) {
          issue_outputs(first);
          turns_.pass();
          wait_for_outputs<0>();
          store(work);
          break;
        }
        issue_outputs(first);
        q_ring_.wait_until_full();
        issue_scores();
        turns_.pass();
        wait_for_outputs<1>();
        store(work);
        end_turn();
      }
      if constexpr (C.store == SdpaStore::staged) wait_for_stores<0>();
    }

   private:
    /// From the first tile's scores to the last tile's weights. Returns whether those were the same tile.
    FUSIUM_DEVICE bool attend(const SdpaWork& work) {
      const StripMask mask(p_.schedule, uniform(work.row) + 16 * warp_);
      const int first_key = uniform(work.key_begin);
      const int last_key = uniform(work.key_end) - kKeys;
      softmax_.reset();
      if (first_key >= last_key) q_ring_.release();
      for (int key = first_key;;) {
        const bool first = key == first_key;
        softmax_.add_tile(s_, weights_, o_, key, first, mask, p_.schedule, p_.scale);
        if (key >= last_key) return first;

        begin_turn();
        issue_outputs(first);
        issue_scores();
        turns_.pass();
        end_turn();
        pin(o_);
        key += kKeys;
        if (key >= last_key) q_ring_.release();
      }
    }

    FUSIUM_DEVICE void begin_turn() {
      kv_ring_.wait_until_full();
      turns_.take();
    }

    FUSIUM_DEVICE void end_turn() {
      wait_for_products<0>();
      pin(s_);
      kv_ring_.release();
    }

    FUSIUM_DEVICE void issue_scores() {
      const QTile q = q_tile(warp_ / 4, q_ring_.stage());
      const KTile k = k_tile(kv_ring_.stage());
      begin_products();
      FUSIUM_UNROLL
      for (int step = 0; step < C.head_dim / 16; ++step) {
        Wgmma<T, kKeys>::template run<Major::k, Major::k>(s_, q.k_major(step), k.k_major(step), step > 0);
      }
      commit_products();
    }

    FUSIUM_DEVICE void issue_outputs(bool first) {
      const VTile v = v_tile(kv_ring_.stage());
      pin(weights_);
      pin(o_);
      begin_products();
      FUSIUM_UNROLL
      for (int step = 0; step < kKeys / 16; ++step) {
        Wgmma<T, C.v_dim>::template run<Major::mn>(o_, weights_ + 4 * step, v.mn_major(step), step > 0 || !first);
      }
      commit_products();
    }

    template <int kPending>
    FUSIUM_DEVICE void wait_for_outputs() {
      wait_for_products<kPending>();
      pin(o_);
    }

    FUSIUM_DEVICE void store(const SdpaWork& work) {
      const int first = uniform(work.row) + 16 * warp_;
      if (first < 0 || first >= p_.schedule.packed_rows()) return;
      softmax_.normalize(o_);
      if constexpr (C.store == SdpaStore::staged) store_staged(work, first);
      store_strip<Out, C.store>(o_, softmax_, p_.output, p_.schedule, work, first, p_.scale);
    }

    /// Each warp has a tile of its own, so no barrier is needed. Lane 0 owns the copies.
    FUSIUM_DEVICE void store_staged(const SdpaWork& work, int first) {
      const OTile tile = o_tile(warp_);
      wait_for_stores<0>();
      __syncwarp();
      FUSIUM_UNROLL
      for (int i = 0; i < C.v_dim / 2; i += 8) {
        u32 r[4] = {};
        FUSIUM_UNROLL
        for (int j = 0; j < 4; ++j) {
          if (i + 2 * j < C.v_dim / 2) r[j] = pack<Out>(o_[i + 2 * j], o_[i + 2 * j + 1]);
        }
        store_matrices(tile.chunk(lane_index() % 16, i / 4 + lane_index() / 16), r);
      }
      fence_async_proxy();
      __syncwarp();
      if (elect_one()) {
        for (int i = 0; i < OTile::kPanels; ++i) {
          tma_store(tile.panel(i), p_.o.map, 64 * i, work.member + p_.schedule.member_of(first),
                    p_.schedule.position_of(first), work.kv_head, work.batch);
        }
        commit_stores();
      }
    }

    const Params& p_;
    int warp_;  ///< Among the consumers' warps.
    QRing q_ring_;
    KvRing kv_ring_;
    Turns turns_;
    Softmax softmax_;
    float s_[kKeys / 2];
    typename Softmax::Weights weights_;
    float o_[C.v_dim / 2];
  };
};

}  // namespace fusium::cuda

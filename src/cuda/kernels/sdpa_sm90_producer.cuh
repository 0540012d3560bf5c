// The warpgroup that draws attention's work and fills the stages: by TMA, with a warp each for Q, for K and V and for
// the drawing, or else all together through its registers.
#pragma once

#include "cuda/kernels/planes.cuh"
#include "cuda/kernels/sdpa_convert.cuh"
#include "cuda/kernels/sdpa_sm90_block.cuh"
#include "cuda/kernels/tickets.cuh"

namespace fusium::cuda {

template <class T, SdpaSm90Config C>
class SdpaProducer {
  using Block = SdpaBlock<T, C>;
  using Work = typename Block::Work;
  static constexpr SdpaFeatures F = C.features;
  static constexpr int kKeys = C.keys;

 public:
  FUSIUM_DEVICE explicit SdpaProducer(const typename Block::Params& p)
      : p_(p), c_(p.common), ring_(Block::kv_ring()), q_position_(0), tickets_(p.tickets) {}

  FUSIUM_DEVICE void run(int warp) {
    if constexpr (C.converts) {
      convert_all(warp);
    } else if (warp == 0) {
      if (elect_one()) copy_all_q();
    } else if (warp == 1) {
      copy_all();
    } else if (warp == 2) {
      draw_all();
    }
  }

 private:
  /// The first block of a cluster draws for both.
  FUSIUM_DEVICE int next_ticket(u32 round, int count) {
    const Barrier ready = Block::ticket_ready(round - 1);
    if (Block::rank() == 0) {
      const int index = tickets_.next(static_cast<int>(round), count);
      if (C.cluster > 1 && elect_one())
        store_remote(in_block(Block::ticket(round - 1), 1), index, in_block(ready.address, 1));
      return uniform(index);
    }
    if (elect_one()) ready.arrive_expecting(sizeof(int));
    __syncwarp();
    ready.wait((round - 1) / Block::kWorkSlots % 2);
    return uniform(shared_at<int>(Block::ticket(round - 1)));
  }

  /// By one warp.
  FUSIUM_DEVICE void draw(u32 round) {
    if (F.ranged && round == 0) wait_for_previous_kernel();
    const int count = Pieces<F>::count(c_);
    const int index = round == 0 ? tickets_.first() : next_ticket(round, count);
    const Work work = index < count ? Pieces<F>::find(c_, index) : Work{};
    if (elect_one()) Block::work_slot(round) = work;
    __syncwarp();
  }

  FUSIUM_DEVICE void draw_all() {
    for (u32 round = 0;; ++round) {
      draw(round);
      arrive_by_warp(Block::work_ready(round));
      if (uniform(Block::work_slot(round).splits) == 0) return;
      Block::work_wanted().wait(round % 2);
    }
  }

  FUSIUM_DEVICE void next_stage() {
    ring_.advance();
    ring_.wait_until_empty();
  }

  /// By one thread.
  template <bool kOnlyToL2 = false>
  FUSIUM_DEVICE void copy_q(const SdpaWork& work) {
    const HeadMap& q = Block::maps(p_).q;
    const int member = work.member;
    const int head = work.kv_head * q.head;
    const int batch = work.batch * q.batch;
    const auto row_of = [&, row = work.row](int consumer) { return c_.schedule.position_of(row + 64 * consumer); };
    constexpr int kPanels = Block::QTile::kPanels;
    if constexpr (kOnlyToL2 || C.q_stages == 1) {  // One buffer comes free only just before it is needed.
#pragma unroll 1
      for (int consumer = 0; consumer < Block::consumers(); ++consumer) {
        for (int i = 0; i < kPanels; ++i) tma_prefetch(q.map, 64 * i, member, row_of(consumer), head, batch);
      }
    }
#pragma unroll 1
    for (int consumer = 0; !kOnlyToL2 && consumer < Block::consumers(); ++consumer) {
      const auto ring = Block::q_ring(consumer).at(q_position_);
      ring.wait_until_empty();
      ring.full().arrive_expecting(Block::QTile::kBytes);
      for (int i = 0; i < kPanels; ++i) {
        tma_load(Block::q_tile(consumer, ring.stage()).panel(i), ring.full(), q.map, 64 * i, member, row_of(consumer),
                 head, batch);
      }
    }
  }

  FUSIUM_DEVICE void copy_all_q() {
    if constexpr (!F.ranged) {
      Block::work_ready(0).wait(0);
      copy_q<true>(Block::work_slot(0));
    }
    wait_for_previous_kernel();
    for (u32 round = 0;; ++round, q_position_.advance()) {
      Block::work_ready(round).wait(round / Block::kWorkSlots % 2);
      const SdpaWork& work = Block::work_slot(round);
      if (work.splits == 0) return;
      copy_q(work);
    }
  }

  static constexpr int kBoxes = kKeys / C.box_keys;

  /// The place of a lane's box. One past the work's end lies outside the pool, and comes as zeros.
  FUSIUM_DEVICE TokenPlace own_box(int batch, int key, int end) const {
    if constexpr (!F.paged) return {batch, key};
    const int own = key + lane_index() % kBoxes * C.box_keys;
    return own < end ? c_.pages.locate(batch, own) : TokenPlace{0, 1 << c_.pages.size_log2};
  }

  /// Lane i has the place of the tile's i-th box.
  template <class Tile>
  FUSIUM_DEVICE void copy_tile(Tile tile, const HeadMap& source, int head, TokenPlace own) const {
    FUSIUM_UNROLL
    for (int box = 0; box < kBoxes; ++box) {
      const int outer = (F.paged ? __shfl_sync(kWholeWarp, own.outer, box) : own.outer) * source.batch;
      const int key = F.paged ? __shfl_sync(kWholeWarp, own.row, box) : own.row;
      if (elect_one()) {
        for (int i = 0; i < Tile::kPanels; ++i) {
          tma_load(tile.panel(i) + box * C.box_keys * kPanelBytes, ring_.full(), source.map, 64 * i, key,
                   head * source.head, outer);
        }
      }
      __syncwarp();
    }
  }

  /// Brings the first tiles into L2 while the previous kernel ends. L2 stays coherent, whatever that still writes.
  FUSIUM_DEVICE void prefetch_first() const {
    Block::work_ready(0).wait(0);
    const Work& work = Block::work_slot(0);
    const auto prefetch = [&](const HeadMap& source, int panels, int key) {
      for (int i = 0; i < panels; ++i)
        tma_prefetch(source.map, 64 * i, key, work.kv_head * source.head, work.batch * source.batch);
    };
    if (elect_one()) {
#pragma unroll 1
      for (int key = work.key_begin; key < lesser(work.key_end, work.key_begin + 2 * kKeys); key += kKeys) {
        prefetch(Block::maps(p_).k, Block::KTile::kPanels, key);
        if constexpr (!C.v_in_k) prefetch(Block::maps(p_).v, Block::VTile::kPanels, key);
      }
    }
    __syncwarp();
  }

  /// A tile's K completes one stage, and its V begins the next.
  FUSIUM_DEVICE void copy_all() {
    // Finding a ranged piece takes about as long as this many keys. Any earlier, the pieces would be dealt less evenly.
    constexpr int kNotice = F.ranged ? 384 : 64;
    if constexpr (!F.ranged) prefetch_first();
    wait_for_previous_kernel();  // Consumers touch global memory only after a load has arrived.
    for (u32 round = 0;; ++round) {
      Block::work_ready(round).wait(round / Block::kWorkSlots % 2);
      const Work& work = Block::work_slot(round);
      if (uniform(work.splits) == 0) return arrive_by_warp(ring_.full());
      const int batch = uniform(work.batch);
      const int head = uniform(work.kv_head);
      const int end = uniform(work.key_end);
      const typename Pieces<F>::Steps steps(c_, work);
      int key = uniform(work.key_begin);
      TokenPlace place = own_box(batch, key, end);
      bool asked = false;
      do {
        key = steps.next(key + kKeys);
        if (!asked && key >= end - kNotice) {
          arrive_by_warp(Block::work_wanted());
          asked = true;
        }
        if (elect_one()) ring_.full().arrive_expecting(Block::KTile::kBytes);
        copy_tile(Block::k_tile(ring_.stage()), Block::maps(p_).k, head, place);
        const TokenPlace next = own_box(batch, key, end);
        next_stage();
        if constexpr (!C.v_in_k) {
          if (elect_one()) ring_.full().expect(Block::VTile::kBytes);
          copy_tile(Block::v_tile(ring_.stage()), Block::maps(p_).v, head, place);
        }
        place = next;
      } while (key < end);
    }
  }

  /// Converts a tile, of which `batch` is the first. Calls after() to start the next tile's before its own last.
  template <class Source, class Tile, class After>
  static FUSIUM_DEVICE void convert_tile(const Source& source, typename Source::Batch batch, int key, Tile tile,
                                         After after) {
    FUSIUM_UNROLL
    for (int i = 0; i < Source::kBatches; ++i) {
      const typename Source::Batch current = batch;
      if (i + 1 < Source::kBatches) batch = source.load(key, i + 1);
      if (i + 1 == Source::kBatches) after();
      source.convert(current, key, i, [&](TilePlace place, const u32* words) {
        if constexpr (C.planes > 1) {
          store_planes<Tile::kBytes>(place.in(tile), words);
        } else {
          shared_at<uint4>(place.in(tile)) = {words[0], words[1], words[2], words[3]};
        }
      });
      __syncwarp();  // Keeps the assembler from starting more loads than there are registers for.
    }
  }

  FUSIUM_DEVICE void offer_stage() {
    fence_async_proxy();
    __syncwarp();
    arrive_by_warp(ring_.full());
  }

  /// Consumers split their own Q, and should find it in L2.
  FUSIUM_DEVICE void prefetch_q(const Work& work) const {
    const QueryRow row = Pieces<F>::query(c_, work, work.row + static_cast<int>(threadIdx.x));
    const T* const q = static_cast<const T*>(p_.q.data) + p_.q.strides.at(work.batch, row.head, row.position);
    FUSIUM_UNROLL
    for (int column = 0; column < C.head_dim; column += 16) {
      if (row.live && threadIdx.x < 64 * Block::consumers()) prefetch_to_l2(q + column);
    }
    __syncwarp();
  }

  FUSIUM_DEVICE void convert_all(int warp) {
    for (u32 round = 0;; ++round, q_position_.advance()) {
      if (warp == 0) draw(round);
      named_barrier_wait(Block::kProducerBarrier, 128);
      if (round == 0) wait_for_previous_kernel();
      const Work& slot = Block::work_slot(round);
      if (uniform(slot.splits) == 0) return offer_stage();
      const SdpaWork work{.batch = uniform(slot.batch),
                          .kv_head = uniform(slot.kv_head),
                          .key_begin = uniform(slot.key_begin),
                          .key_end = uniform(slot.key_end)};
      using K = Converter<T, F, C.k, kKeys, C.head_dim, 128, C.batch>;
      using V = Converter<T, F, C.v, kKeys, C.v_dim, 128, C.batch>;
      const K k(c_, p_.k, work, C.cluster > 1 ? Block::maps(p_).k_columns : Range{0, p_.k.columns});
      const V v(c_, p_.v, work, C.cluster > 1 ? Block::maps(p_).v_columns : Range{0, p_.v.columns});
      const typename Pieces<F>::Steps steps(c_, slot);
      int key = work.key_begin;
      typename K::Batch k_batch = k.load(key, 0);
      typename V::Batch v_batch;
      if constexpr (C.planes > 1) prefetch_q(slot);
      do {
        convert_tile(k, k_batch, key, Block::k_tile(ring_.stage()), [&] { v_batch = v.load(key, 0); });
        offer_stage();
        if (C.planes == 1 && key == work.key_begin && warp == 0 && elect_one()) copy_q(slot);
        __syncwarp();
        next_stage();
        const int next = steps.next(key + kKeys);
        convert_tile(v, v_batch, key, Block::v_tile(ring_.stage()), [&] { k_batch = k.load(next, 0); });
        if constexpr (C.planes > 1) {
          offer_stage();
          next_stage();
        }
        key = next;
      } while (key < work.key_end);
    }
  }

  const typename Block::Params& p_;
  const SdpaCommon& c_;
  typename Block::KvRing ring_;
  typename Block::QRing q_position_;
  Tickets<C.cluster> tickets_;
};

}  // namespace fusium::cuda

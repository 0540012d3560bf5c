// The warpgroup that draws attention's work and fills the stages: by TMA, or through its registers if it converts.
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
    }
  }

 private:
  /// By one warp. Consumers touch global memory only once a stage is full, so this waits for the previous kernel for them.
  FUSIUM_DEVICE void draw(u32 round) {
    if (F.ranged && round == 0) wait_for_previous_kernel();
    const int count = Pieces<F>::count(c_);
    const int index = round == 0 ? tickets_.first() : tickets_.next(count);
    const Work work = index < count ? Pieces<F>::find(c_, index) : Work{};
    if (!F.ranged && round == 0) wait_for_previous_kernel();
    if (elect_one()) Block::work_slot(round) = work;
    __syncwarp();
  }

  FUSIUM_DEVICE void next_stage() {
    ring_.advance();
    ring_.wait_until_empty();
  }

  /// By one thread.
  FUSIUM_DEVICE void copy_q(const SdpaWork& work) {
    const HeadMap& q = Block::maps(p_).q;
    const int member = work.member;
    const int head = work.kv_head * q.head;
    const int batch = work.batch * q.batch;
    const auto row_of = [&, row = work.row](int consumer) { return c_.schedule.position_of(row + 64 * consumer); };
    constexpr int kPanels = Block::QTile::kPanels;
    if constexpr (C.q_stages == 1) {  // The buffer comes free only just before it is needed.
#pragma unroll 1
      for (int consumer = 0; consumer < Block::consumers(); ++consumer) {
        for (int i = 0; i < kPanels; ++i) tma_prefetch(q.map, 64 * i, member, row_of(consumer), head, batch);
      }
    }
#pragma unroll 1
    for (int consumer = 0; consumer < Block::consumers(); ++consumer) {
      const auto ring = Block::q_ring(consumer).at(q_position_);
      ring.wait_until_empty();
      ring.full().arrive_expecting(Block::QTile::kBytes);
      for (int i = 0; i < kPanels; ++i) {
        tma_load(Block::q_tile(consumer, ring.stage()).panel(i), ring.full(), q.map, 64 * i, member, row_of(consumer), head, batch);
      }
    }
  }

  FUSIUM_DEVICE void copy_all_q() {
    wait_for_previous_kernel();
    for (u32 round = 0;; ++round, q_position_.advance()) {
      Block::work_ready(round).wait(round / Block::kWorkSlots % 2);
      const SdpaWork& work = Block::work_slot(round);
      if (work.splits == 0) return;
      copy_q(work);
    }
  }

  /// Lane i has the place of the tile's i-th box.
  template <class Tile>
  FUSIUM_DEVICE void copy_tile(Tile tile, const HeadMap& source, int head, TokenPlace own) const {
#pragma unroll 1
    for (int box = 0, row = 0; row < kKeys; ++box, row += F.paged ? p_.box_keys : kKeys) {
      const int outer = (F.paged ? __shfl_sync(kWholeWarp, own.outer, box) : own.outer) * source.batch;
      const int key = F.paged ? __shfl_sync(kWholeWarp, own.row, box) : own.row;
      if (elect_one()) {
        for (int i = 0; i < Tile::kPanels; ++i)
          tma_load(tile.panel(i) + row * kPanelBytes, ring_.full(), source.map, 64 * i, key, head * source.head, outer);
      }
      __syncwarp();
    }
  }

  /// A tile's K completes one stage, and its V begins the next.
  FUSIUM_DEVICE void copy_all() {
    for (u32 round = 0;; ++round) {
      draw(round);
      const Work& work = Block::work_slot(round);
      arrive_by_warp(Block::work_ready(round));
      if (uniform(work.splits) == 0) return arrive_by_warp(ring_.full());
      const int batch = uniform(work.batch);
      const int head = uniform(work.kv_head);
      const int end = uniform(work.key_end);
      const auto place_of = [&](int key) {
        if constexpr (!F.paged) return TokenPlace{batch, key};
        const int own = key + lane_index() * p_.box_keys;
        return own < lesser(end, key + kKeys) ? c_.pages.locate(batch, own) : TokenPlace{0, 1 << c_.pages.size_log2};
      };
      int key = uniform(work.key_begin);
      TokenPlace place = place_of(key);
      do {
        if (elect_one()) ring_.full().arrive_expecting(Block::KTile::kBytes);
        copy_tile(Block::k_tile(ring_.stage()), Block::maps(p_).k, head, place);
        key = Pieces<F>::next_key(c_, work, key + kKeys);
        const TokenPlace next = place_of(key);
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
  static FUSIUM_DEVICE void convert_tile(const Source& source, typename Source::Batch batch, int key, Tile tile, After after) {
    FUSIUM_UNROLL
    for (int i = 0; i < Source::kBatches; ++i) {
      const typename Source::Batch current = batch;
      if (i + 1 < Source::kBatches) batch = source.load(key, i + 1);
      if (i + 1 == Source::kBatches) after();
      source.convert(current, key, i, [&](int row, int column, const u32* words) {
        if constexpr (C.planes > 1) {
          store_planes(tile, row, column, words);
        } else {
          shared_at<uint4>(tile.chunk(row, column / 8)) = {words[0], words[1], words[2], words[3]};
        }
      });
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
    if (!row.live || threadIdx.x >= 64 * Block::consumers()) return;
    const T* const q = static_cast<const T*>(p_.q.data) + p_.q.strides.at(work.batch, row.head, row.position);
#pragma unroll 1
    for (int column = 0; column < p_.q.columns; column += 16) prefetch_to_l2(q + column);
  }

  FUSIUM_DEVICE void convert_all(int warp) {
    if (warp != 0) wait_for_previous_kernel();
    for (u32 round = 0;; ++round, q_position_.advance()) {
      if (warp == 0) draw(round);
      named_barrier_wait(Block::kProducerBarrier, 128);
      const Work& slot = Block::work_slot(round);
      if (uniform(slot.splits) == 0) return offer_stage();
      const SdpaWork work{.batch = uniform(slot.batch), .kv_head = uniform(slot.kv_head), .key_begin = uniform(slot.key_begin), .key_end = uniform(slot.key_end)};
      using K = Converter<T, F, C.k, kKeys, C.head_dim>;
      using V = Converter<T, F, C.v, kKeys, C.v_dim>;
      const K k(c_, p_.k, work, C.cluster > 1 ? Block::maps(p_).k_columns : Range{0, p_.k.columns});
      const V v(c_, p_.v, work, C.cluster > 1 ? Block::maps(p_).v_columns : Range{0, p_.v.columns});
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
        const int next = Pieces<F>::next_key(c_, slot, key + kKeys);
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

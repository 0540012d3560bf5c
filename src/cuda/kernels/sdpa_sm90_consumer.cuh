// A warpgroup that computes 64 rows of attention in a 16-bit type.
//
// It alternates between a turn on the tensor cores, in which it adds the last tile's P V and computes the next tile's
// Q K^T, and that tile's softmax, which hides behind the others' turns. The next tile may belong to the next piece of
// work, so the tensor cores do not drain between pieces. A thread holds keys / 2 scores, keys / 4 packed weights and
// v_dim / 2 outputs.
//
// Wide heads are halved between the two blocks of a cluster. Each sums the scores over its half of D; they swap those
// sums, both take the same softmax, and each keeps its half of the output. No product is done twice and no operand
// loaded twice.
#pragma once

#include "cuda/kernels/sdpa_sm90_block.cuh"

namespace fusium::cuda {

template <class T, class Out, SdpaSm90Config C>
class SdpaConsumer {
  using Block = SdpaBlock<T, C>;
  using Work = typename Block::Work;
  static constexpr SdpaFeatures F = C.features;
  static constexpr int kKeys = C.keys;
  static constexpr bool kShares = C.cluster > 1;

 public:
  FUSIUM_DEVICE SdpaConsumer(const typename Block::Params& p, int warp)
      : p_(p),
        c_(p.common),
        warp_(warp),
        q_ring_(Block::q_ring(warp / 4)),
        kv_ring_(Block::kv_ring()),
        last_stage_(kv_ring_),
        scores_ring_(Block::scores_ring(warp)),
        turns_(warp / 4, Block::consumers()),
        strip_(c_, Block::strip_memory(warp)) {}

  FUSIUM_DEVICE void run() {
    kv_ring_.wait_until_full();
    if (F.ranged && uniform(Block::work_slot(0).splits) == 0) return;
    q_ring_.wait_until_full();
    turns_.take();
    issue_scores();
    turns_.pass();
    wait_for_scores<0>();
    C.v_in_k ? kv_ring_.advance() : kv_ring_.release();

    for (u32 round = 0;; ++round) {
      const Work& work = Block::work_slot(round);
      const int last_key = attend(work);
      const bool first = last_key == uniform(work.key_begin);
      kv_ring_.wait_until_full();
      if constexpr (F.ranged && !C.converts) clear_values(uniform(work.visibility.keys.end) - last_key);
      turns_.take();
      if (uniform(Block::work_slot(round + 1).splits) == 0) {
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
      wait_for_scores<0>();
      release_stage();
    }
    if constexpr (C.store == SdpaStore::staged) wait_for_stores<0>();
    if constexpr (kShares) scores_ring_.wait_until_empty();  // Until then the other block may still signal to this one.
  }

 private:
  /// From the first tile's scores to the last tile's weights. Returns where that tile starts.
  FUSIUM_DEVICE int attend(const Work& work) {
    const int first_key = uniform(work.key_begin);
    const int end = uniform(work.key_end);
    strip_.begin(work, uniform(work.row) + 16 * warp_, first_key);
    const typename Pieces<F>::Steps steps(c_, work);
    for (int key = first_key;;) {
      const int next = steps.next(key + kKeys);
      if (next >= end) q_ring_.release();
      const bool first = key == first_key;
      if constexpr (kShares) receive_scores();
      strip_.add_tile(s_, weights_, o_, key, next, first);
      if (next >= end) return key;

      kv_ring_.wait_until_full();
      turns_.take();
      if constexpr (kShares) {  // The scores travel while the outputs are computed.
        issue_scores();
        issue_outputs(first);
        turns_.pass();
        wait_for_scores<1>();
        wait_for_outputs<0>();
      } else {
        issue_outputs(first);
        issue_scores();
        turns_.pass();
        wait_for_scores<0>();
        pin(o_);
      }
      release_stage();
      key = next;
    }
  }

  /// Where V is part of K, it is in the stage before.
  FUSIUM_DEVICE typename Block::VTile v_tile() const { return Block::v_tile((C.v_in_k ? last_stage_ : kv_ring_).stage()); }

  FUSIUM_DEVICE void release_stage() {
    if constexpr (C.v_in_k) {
      last_stage_.release();
      kv_ring_.advance();
    } else {
      kv_ring_.release();
    }
  }

  /// Past a sequence's end a tile may hold anything, and a weight of 0 would not hide a NaN. Every consumer clears it.
  FUSIUM_DEVICE void clear_values(int keys) const {
    if (keys >= kKeys || c_.sequences.keys.values.data == nullptr) return;
#pragma unroll 1
    for (int chunk = greater(keys, 0) * 8 + static_cast<int>(threadIdx.x % 128); chunk < kKeys * 8; chunk += 128) {
      FUSIUM_UNROLL
      for (int i = 0; i < Block::VTile::kPanels; ++i) shared_at<uint4>(v_tile().panel(i) + 16 * chunk) = {};
    }
    fence_async_proxy();
    named_barrier_wait(Block::kConsumerBarriers + warp_ / 4, 128);
  }

  FUSIUM_DEVICE void issue_scores() {
    const auto q = Block::q_tile(warp_ / 4, q_ring_.stage());
    const auto k = Block::k_tile(kv_ring_.stage());
    begin_products();
    FUSIUM_UNROLL
    for (int step = 0; step < C.head_dim / 16; ++step) {
      Wgmma<T, kKeys>::template run<Major::k, Major::k>(s_, q.k_major(step), k.k_major(step), step > 0);
    }
    commit_products();
  }

  FUSIUM_DEVICE void issue_outputs(bool first) {
    const auto v = v_tile();
    pin(weights_);
    pin(o_);
    begin_products();
    FUSIUM_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      const bool add = step > 0 || !first;
      Wgmma<T, lesser(C.v_dim, 256)>::template run<Major::mn>(o_, weights_ + 4 * step, v.mn_major(step), add);
      if constexpr (C.v_dim > 256)
        Wgmma<T, C.v_dim - 256>::template run<Major::mn>(o_ + 128, weights_ + 4 * step, v.mn_major(step, 4), add);
    }
    commit_products();
  }

  template <int kPending>
  FUSIUM_DEVICE void wait_for_scores() {
    wait_for_products<kPending>();
    pin(s_);
    if constexpr (kShares) send_scores();
  }

  template <int kPending>
  FUSIUM_DEVICE void wait_for_outputs() {
    wait_for_products<kPending>();
    pin(o_);
  }

  /// To the same warp of the other block. Here the ring is empty when that warp has read the last ones.
  FUSIUM_DEVICE void send_scores() const {
    const u32 target = in_block(Block::scores(warp_) + 16 * lane_index(), Block::rank() ^ 1);
    const u32 done = in_block(scores_ring_.full().address, Block::rank() ^ 1);
    scores_ring_.wait_until_empty();
    FUSIUM_UNROLL
    for (int i = 0; i < kKeys / 2; i += 4) store_remote(target + 128 * i, s_ + i, done);
  }

  FUSIUM_DEVICE void receive_scores() {
    if (elect_one()) scores_ring_.full().arrive_expecting(16 * kKeys * 4);
    __syncwarp();
    scores_ring_.wait_until_full();
    FUSIUM_UNROLL
    for (int i = 0; i < kKeys / 2; i += 4) {
      const float4 other = shared_at<float4>(Block::scores(warp_) + 16 * lane_index() + 128 * i);
      s_[i] += other.x;
      s_[i + 1] += other.y;
      s_[i + 2] += other.z;
      s_[i + 3] += other.w;
    }
    pin(s_);
    __syncwarp();
    if (elect_one()) scores_ring_.empty().arrive_in(Block::rank() ^ 1);
    __syncwarp();
    scores_ring_.advance();
  }

  FUSIUM_DEVICE void store(const Work& work) {
    const int first = uniform(work.row) + 16 * warp_;
    const Range columns = kShares ? Block::maps(p_).v_columns : Range{0, c_.output.v_dim};
    const bool stages = strip_.template finish<Out, C.store>(o_, work, first, columns);
    if constexpr (C.store == SdpaStore::staged) {
      if (stages) store_staged(work, first);
    }
  }

  /// Each warp has a tile of its own, so no barrier is needed. One lane owns the copies.
  FUSIUM_DEVICE void store_staged(const SdpaWork& work, int first) {
    const auto tile = Block::o_tile(warp_);
    const u32 lane = fresh_lane_index();
    wait_for_stores<0>();
    __syncwarp();
    FUSIUM_UNROLL
    for (int i = 0; i < C.v_dim / 2; i += 8) {
      u32 r[4] = {};
      FUSIUM_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (i + 2 * j < C.v_dim / 2) r[j] = pack<Out>(o_[i + 2 * j], o_[i + 2 * j + 1]);
      }
      store_matrices(tile.chunk(lane % 16, i / 4 + lane / 16), r);
    }
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
      const HeadMap& o = Block::maps(p_).o;
      for (int i = 0; i < Block::OTile::kPanels; ++i) {
        tma_store(tile.panel(i), o.map, 64 * i, work.member + c_.schedule.member_of(first),
                  c_.schedule.position_of(first), work.kv_head, work.batch * o.batch);
      }
      commit_stores();
    }
  }

  const typename Block::Params& p_;
  const SdpaCommon& c_;
  int warp_;  ///< Among the consumers' warps.
  typename Block::QRing q_ring_;
  typename Block::KvRing kv_ring_;
  typename Block::KvRing last_stage_;
  Ring<1> scores_ring_;
  Turns turns_;
  typename Block::Rows strip_;
  float s_[kKeys / 2];
  typename Block::Rows::Weights weights_;
  float o_[C.v_dim / 2];
};

}  // namespace fusium::cuda

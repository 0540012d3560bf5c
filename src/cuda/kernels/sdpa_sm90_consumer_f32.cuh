// A warpgroup that computes 64 rows of attention in f32, from three planes of bf16.
//
// Each product takes six times as long as in 16 bits, so Q K^T and P V have a turn each, and the other consumer's turn
// hides what lies between. Tensor cores truncate as they add, so every tile's P V starts from zero and joins the
// outputs in ordinary f32. A thread holds v_dim / 2 of each, and keys * 3 / 4 registers of weights.
#pragma once

#include "cuda/kernels/planes.cuh"
#include "cuda/kernels/sdpa_sm90_block.cuh"

namespace fusium::cuda {

template <class Out, SdpaSm90Config C>
class SdpaConsumerF32 {
  using Block = SdpaBlock<f32, C>;
  using Work = typename Block::Work;
  static constexpr SdpaFeatures F = C.features;
  static constexpr int kKeys = C.keys;
  static constexpr int kOutputs = C.v_dim / 2;

 public:
  FUSIUM_DEVICE SdpaConsumerF32(const typename Block::Params& p, int warp)
      : p_(p), c_(p.common), ring_(Block::kv_ring()), turns_(warp / 4, Block::consumers()) {}

  FUSIUM_DEVICE void run() {
    for (u32 round = 0;; ++round) {
      ring_.wait_until_full();
      const Work& work = Block::work_slot(round);
      if (uniform(work.splits) == 0) return;
      const int warp = own_warp();
      const int first = uniform(work.row) + 16 * warp;
      const int end = uniform(work.key_end);
      int key = uniform(work.key_begin);
      load_q(work, first, warp);
      typename Block::Rows strip(c_, Block::strip_memory(warp));
      strip.begin(work, first, key);

      const typename Pieces<F>::Steps steps(c_, work);
      float o[kOutputs] = {};
      do {
        const int next = steps.next(key + kKeys);
        float s[kKeys / 2];
        typename Block::Rows::Weights weights;
        multiply_scores(s);
        strip.add_tile(s, weights, o, key, next, false);
        multiply_outputs(o, weights);
        key = next;
      } while (key < end);
      strip.template finish<Out, C.store>(o, work, uniform(work.row) + 16 * own_warp(), {0, c_.output.v_dim});
    }
  }

 private:
  /// Among the consumers' warps. There is no register to keep it in.
  static FUSIUM_DEVICE int own_warp() { return warp_index() - 4; }

  /// The warpgroup's last Q K^T is done, since it has met in a turn after that.
  FUSIUM_DEVICE void load_q(const Work& work, int first, int warp) const {
    constexpr int kAlong = Block::QTile::kPanels;
    u32 words[8][kAlong][4] = {};
    const u32 lane = fresh_lane_index();
    const auto row = [&](int i) -> int { return 2 * i + lane / 16; };
    const auto column = [&](int j) -> int { return 64 * j + lane % 16 * 4; };
    const QueryRow own = Pieces<F>::query(c_, work, first + lane_index() % 16);
    const i64 own_offset = own.live ? p_.q.strides.at(work.batch, own.head, own.position) : -1;
    FUSIUM_UNROLL
    for (int i = 0; i < 8; ++i) {
      const i64 offset = __shfl_sync(kWholeWarp, own_offset, row(i));
      FUSIUM_UNROLL
      for (int j = 0; j < kAlong; ++j)
        load_global<16>(words[i][j], static_cast<const f32*>(p_.q.data) + offset + column(j),
                        offset >= 0 && column(j) < p_.q.columns);
    }
    if (Block::consumers() == 1) named_barrier_wait(Block::kConsumerBarriers, 128);  // It takes no turns.
    FUSIUM_UNROLL
    for (int i = 0; i < 8; ++i) {
      FUSIUM_UNROLL
      for (int j = 0; j < kAlong; ++j) {
        const u32 chunk = Block::q_tile(warp / 4, 0).chunk(warp % 4 * 16 + row(i), column(j) / 8);
        store_planes<Block::QTile::kBytes>(chunk + lane % 2 * 8, words[i][j]);
      }
    }
    fence_async_proxy();
    named_barrier_wait(Block::kConsumerBarriers + warp / 4, 128);
  }

  /// Calls issue(planes, step, whether to add) for all products of a sum of kSteps, in a turn, and waits for them.
  template <int kSteps, int kSums, class Issue>
  FUSIUM_DEVICE void multiply(float (&sums)[kSums], Issue issue) {
    ring_.wait_until_full();
    turns_.take();
    begin_products();
    FUSIUM_UNROLL
    for (int i = 0; i < kPlaneProducts * kSteps; ++i) issue(plane_product(i / kSteps), i % kSteps, i > 0);
    commit_products();
    turns_.pass();
    wait_for_products<0>();
    pin(sums);
    ring_.release();
  }

  FUSIUM_DEVICE void multiply_scores(float (&s)[kKeys / 2]) {
    multiply<C.head_dim / 16>(s, [&](PlanePair planes, int step, bool add) {
      Wgmma<bf16, kKeys>::template run<Major::k, Major::k>(s, Block::q_tile(turns_.warpgroup(), planes.a).k_major(step),
                                                           Block::k_tile(ring_.stage(), planes.b).k_major(step), add);
    });
  }

  FUSIUM_DEVICE void multiply_outputs(float (&o)[kOutputs], const typename Block::Rows::Weights& weights) {
    u32 p[3][kKeys / 4];
    split_strip<true>(weights, p);
    FUSIUM_UNROLL
    for (auto& plane : p) pin(plane);
    float sums[kOutputs];
    multiply<kKeys / 16>(sums, [&](PlanePair planes, int step, bool add) {
      Wgmma<bf16, C.v_dim>::template run<Major::mn>(sums, p[planes.a] + 4 * step,
                                                    Block::v_tile(ring_.stage(), planes.b).mn_major(step), add);
    });
    FUSIUM_UNROLL
    for (int i = 0; i < kOutputs; ++i) o[i] += sums[i];
  }

  const typename Block::Params& p_;
  const SdpaCommon& c_;
  typename Block::KvRing ring_;
  Turns turns_;
};

}  // namespace fusium::cuda

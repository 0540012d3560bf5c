// A warpgroup that keeps 64 queries and sums their dQ, or 64 keys and their dK and dV, in f32 from three planes of
// bf16.
//
// Each product takes six times as long as in 16 bits, so every sum has a turn of its own. Tensor cores truncate as they
// add, so it starts from zero and joins the gradient in ordinary f32.
#pragma once

#include "cuda/kernels/planes.cuh"
#include "cuda/kernels/sdpa_backward_sm90_block.cuh"

namespace fusium::cuda {

template <SdpaBackwardSm90Config C>
class BackwardConsumerF32 {
  using Block = BackwardBlock<bf16, C>;
  using State = typename Block::State;
  static constexpr int kRows = Block::kRows;
  static constexpr bool kKeys = Block::kKeys;

 public:
  FUSIUM_DEVICE BackwardConsumerF32(const SdpaGradientParams& p, int consumer, int warp)
      : p_(p),
        c_(p.common),
        consumer_(consumer),
        warp_(warp),
        kept_(Block::kept_ring()),
        streamed_(Block::streamed_ring()),
        turns_(consumer, C.consumers) {}

  FUSIUM_DEVICE void run() {
    for (u32 round = 0;; ++round) {
      const State state = Block::wait_for_piece(kept_, round);
      if (state == State::finished) return;
      const GradientPiece& piece = Block::piece_note(round).piece;
      float first[C.head_dim / 2] = {};
      float second[kKeys ? C.v_dim / 2 : 1] = {};
      if (state == State::more)
        Block::clear_kept(c_, Block::kept_slot(kept_.stage(), consumer_), piece, kRows * consumer_, consumer_);
      for (bool more = state == State::more; more;) more = take_step(piece, first, second);

      const GradientRows rows = piece;
      __syncwarp();
      kept_.release();
      store_part<true>(first, Block::scale(c_), kKeys ? p_.dk : p_.dq, rows, first_row(rows));
      if constexpr (kKeys)
        store_part<true>(second, C.features.dropout ? c_.rules.dropout.gain : 1, p_.dv, rows, first_row(rows));
    }
  }

 private:
  FUSIUM_DEVICE int first_row(const GradientRows& rows) const {
    return rows.written.begin + kRows * consumer_ + 16 * warp_;
  }

  /// The shuffle keeps the assembler from holding all of the kept tiles' descriptors in registers.
  FUSIUM_DEVICE typename Block::KeptSlot kept() const {
    return {uniform(Block::kept_slot(kept_.stage(), consumer_).index)};
  }

  /// Returns whether the piece has more.
  template <int kFirst, int kSecond>
  FUSIUM_DEVICE bool take_step(const GradientPiece& piece, float (&first)[kFirst], float (&second)[kSecond]) {
    Block::receive(c_, streamed_, piece, consumer_);
    const auto own = kept();
    const typename Block::StreamedSlot slot{streamed_.stage()};
    float s[kRows / 2];
    float dp[kRows / 2];
    in_turn([&] {
      multiply_planes<C.head_dim>(s, own.first(), slot.first());
      multiply_planes<C.v_dim>(dp, own.second(), slot.second());
    });
    pin(s);
    pin(dp);

    const typename Block::Note& note = slot.note();
    const StripSite site = kKeys ? StripSite{note.step.head, note.step.row, first_row(piece), 0}
                                 : StripSite{piece.head, first_row(piece), note.step.row, 16 * warp_};
    ScoreGradients<f32, C.features, C.kept, kRows>(c_, piece, kKeys ? note.rows : own.note().rows, site)
        .run(s, dp, Block::scale(c_));
    pin(dp);
    u32 words[3][kRows / 4];
    if constexpr (kKeys) {
      split_strip<true>(s, words);
      add_product(second, words, slot.second());
    }
    pin(dp);
    split_strip<false>(dp, words);
    if constexpr (C.adds_dq) add_dq(words, note.step);
    add_product(first, words, slot.first());
    const bool more = note.has_more();
    __syncwarp();
    streamed_.release();
    return more;
  }

  template <class Issue>
  FUSIUM_DEVICE void in_turn(Issue issue) const {
    turns_.take();
    begin_products();
    issue();
    commit_products();
    turns_.pass();
    wait_for_products<0>();
  }

  template <int kColumns, class Tile>
  static FUSIUM_DEVICE void multiply_planes(float (&s)[kRows / 2], Tile kept, Tile streamed) {
    constexpr int kSteps = kColumns / 16;
    FUSIUM_UNROLL
    for (int i = 0; i < kPlaneProducts * kSteps; ++i) {
      const PlanePair planes = plane_product(i / kSteps);
      Wgmma<bf16, kRows>::template run<Major::k, Major::k>(s, kept.k_major(4 * planes.a + i % kSteps),
                                                           streamed.k_major(4 * planes.b + i % kSteps), i > 0);
    }
  }

  template <int kSums, class Tile>
  FUSIUM_DEVICE void add_product(float (&sums)[kSums], u32 (&words)[3][kRows / 4], Tile streamed) const {
    constexpr int kSteps = kRows / 16;
    FUSIUM_UNROLL
    for (auto& plane : words) pin(plane);
    float part[kSums];
    in_turn([&] {
      FUSIUM_UNROLL
      for (int i = 0; i < kPlaneProducts * kSteps; ++i) {
        const PlanePair planes = plane_product(i / kSteps);
        Wgmma<bf16, 2 * kSums>::template run<Major::mn>(part, words[planes.a] + 4 * (i % kSteps),
                                                        streamed.mn_major(i % kSteps, planes.b), i > 0);
      }
    });
    pin(part);
    FUSIUM_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] += part[i];
    pin(sums);
  }

  /// The consumers use the one tile for dS in rotation.
  FUSIUM_DEVICE void add_dq(const u32 (&words)[3][kRows / 4], const GradientStep& step) {
    constexpr int kSteps = kRows / 16;
    const Ring<1> ring = Block::handover_ring().after(steps_++ * C.consumers + consumer_);
    const auto keys = kept().first();
    const auto ds = Block::ds_planes();
    const u32 lane = fresh_lane_index();
    ring.wait_until_empty();
    FUSIUM_UNROLL
    for (int i = 0; i < 3 * kSteps; ++i)
      store_matrices(ds.chunk(16 * warp_ + lane % 16, 2 * i + lane / 16), words[i / kSteps] + 4 * (i % kSteps));
    fence_async_proxy();
    named_barrier_wait(Block::kConsumerBarriers + consumer_, 128);
    float part[C.head_dim / 2];
    in_turn([&] {
      FUSIUM_UNROLL
      for (int i = 0; i < kPlaneProducts * kSteps; ++i) {
        const PlanePair planes = plane_product(i / kSteps);
        Wgmma<bf16, C.head_dim>::template run<Major::mn, Major::mn>(part, ds.mn_major(i % kSteps, planes.a),
                                                                    keys.mn_major(i % kSteps, planes.b), i > 0);
      }
    });
    pin(part);
    arrive_by_warp(ring.empty());
    float* const sums = Block::dq_sums(c_, step.tile, 0) + warp_ * (Block::strip_bytes(0) / 4);
    FUSIUM_UNROLL
    for (int i = 0; i < C.head_dim / 2; i += 4) add_to_global(reinterpret_cast<float4*>(sums) + 8 * i + lane, part + i);
  }

  const SdpaGradientParams& p_;
  const SdpaBackwardCommon& c_;
  int consumer_;
  int warp_;  ///< In the warpgroup.
  typename Block::KeptRing kept_;
  typename Block::StreamedRing streamed_;
  Turns turns_;
  u32 steps_ = 0;
};

}  // namespace fusium::cuda

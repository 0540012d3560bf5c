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
      kept_.wait_until_full();
      const typename Block::PieceNote& note = Block::piece_note(round);
      auto state = static_cast<State>(uniform(static_cast<int>(note.state)));
      if (state == State::finished) return;
      float first[C.head_dim / 2] = {};
      float second[kKeys ? C.v_dim / 2 : 1] = {};
      while (state == State::more) state = take_step(note.piece, first, second);

      const GradientRows rows = note.piece;
      __syncwarp();
      kept_.release();
      store_gradient<f32, true>(first, Block::scale(c_), kKeys ? p_.dk : p_.dq, rows, first_row(rows));
      if constexpr (kKeys)
        store_gradient<f32, true>(second, C.features.dropout ? c_.rules.dropout.gain : 1, p_.dv, rows, first_row(rows));
    }
  }

 private:
  FUSIUM_DEVICE int first_row(const GradientRows& rows) const {
    return rows.written.begin + kRows * consumer_ + 16 * warp_;
  }

  template <int kFirst, int kSecond>
  FUSIUM_DEVICE State take_step(const GradientPiece& piece, float (&first)[kFirst], float (&second)[kSecond]) {
    Block::receive(c_, streamed_, piece, consumer_);
    // The shuffle keeps the assembler from holding all of the kept tiles' descriptors in registers.
    const typename Block::KeptSlot own{uniform(Block::kept_slot(kept_.stage(), consumer_).index)};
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
    const auto state = static_cast<State>(uniform(static_cast<int>(note.state)));
    const StripSite site = kKeys ? StripSite{note.step.head, note.step.row, first_row(piece), 0}
                                 : StripSite{piece.head, first_row(piece), note.step.row, 16 * warp_};
    ScoreGradients<f32, C.features, C.kept, kRows>(c_, piece, kKeys ? note.rows : own.note().rows, site)
        .run(s, dp, Block::scale(c_));
    if constexpr (kKeys) add_product<true>(second, s, slot.second());
    add_product<false>(first, dp, slot.first());
    streamed_.release();
    return state;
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

  template <bool kFinite, int kSums, class Tile>
  FUSIUM_DEVICE void add_product(float (&sums)[kSums], const float (&strip)[kRows / 2], Tile streamed) const {
    constexpr int kSteps = kRows / 16;
    u32 words[3][kRows / 4];
    split_strip<kFinite>(strip, words);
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
  }

  const SdpaGradientParams& p_;
  const SdpaBackwardCommon& c_;
  int consumer_;
  int warp_;  ///< In the warpgroup.
  typename Block::KeptRing kept_;
  typename Block::StreamedRing streamed_;
  Turns turns_;
};

}  // namespace fusium::cuda

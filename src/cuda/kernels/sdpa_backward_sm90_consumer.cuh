// A warpgroup that keeps 64 keys and sums their dK and dV, in 16-bit types.
//
// A thread holds 32 scores, their 32 gradients, 32 registers of operands, and half a register for each column that it
// sums. With narrow heads all of those fit, and a step's sums run behind the work on the next step's scores. With wider
// ones the operands replace the scores, and the two consumers take turns on the tensor cores, twice in each step.
//
// It also leaves dS in shared memory, for dQ. Unless that has a warpgroup of its own, the consumer whose turn comes
// last computes its first panel, and the other one the second, a step later.
#pragma once

#include "cuda/kernels/sdpa_backward_sm90_dq.cuh"

namespace fusium::cuda {

/// kPanel is its panel of dQ, or negative.
template <class T, SdpaBackwardSm90Config C, int kPanel>
class BackwardConsumer {
  using Block = BackwardBlock<T, C>;
  using State = typename Block::State;
  using Slot = typename Block::StreamedSlot;
  static constexpr int kRows = Block::kRows;
  static constexpr bool kNarrow = C.narrow();
  /// These options need the operands' registers.
  static constexpr bool kOverlaps = kNarrow && !C.features.dropout && (C.mask_tiles || !C.features.masked());
  static constexpr bool kWithDq = kPanel >= 0;
  static_assert(!kNarrow || !kWithDq);
  using Panel = DqPanel<T, C, greater(kPanel, 0)>;

 public:
  FUSIUM_DEVICE BackwardConsumer(const SdpaGradientParams& p, int consumer, int warp)
      : p_(p),
        c_(p.common),
        consumer_(consumer),
        warp_(warp),
        kept_(Block::kept_ring()),
        streamed_(Block::streamed_ring()),
        turns_(kNarrow ? 0 : consumer, kNarrow ? 1 : C.consumers) {}

  FUSIUM_DEVICE void run() {
    for (u32 round = 0;; ++round) {
      const State state = Block::wait_for_piece(kept_, round);
      if (state == State::finished) return;
      const GradientPiece& piece = Block::piece_note(round).piece;
      FUSIUM_UNROLL
      for (float& sum : dk_) sum = 0;
      FUSIUM_UNROLL
      for (float& sum : dv_) sum = 0;
      if (state == State::more) take_steps(piece);

      const GradientRows keys = piece;
      __syncwarp();
      kept_.release();
      // This warp's rows of the next step's dS are free to serve as scratch.
      Block::wait_for_ds_tile(step_);
      const u32 scratch = Block::ds_tile(step_, consumer_).chunk(16 * warp_, 0);
      const int first = first_key(keys.written.begin);
      Block::store(dk_, Block::scale(c_), p_.dk, keys, first, scratch);
      Block::store(dv_, C.features.dropout ? c_.rules.dropout.gain : 1, p_.dv, keys, first, scratch);
    }
  }

 private:
  FUSIUM_DEVICE int first_key(int of_piece) const { return of_piece + kRows * consumer_ + 16 * warp_; }
  /// The shuffle keeps the assembler from holding all of the kept tiles' descriptors in registers.
  FUSIUM_DEVICE typename Block::KeptSlot kept(int consumer) const {
    const int index = Block::kept_slot(kept_.stage(), consumer).index;
    return {kNarrow ? index : uniform(index)};
  }

  FUSIUM_DEVICE void take_steps(const GradientPiece& piece) {
    Block::clear_kept(c_, Block::kept_slot(kept_.stage(), consumer_), piece, kRows * consumer_, consumer_);
    const u32 first_step = step_;
    if constexpr (kNarrow) {
      // The sums that go with the first step's scores are of nothing, and the next ones replace them.
      auto before = streamed_;
      for (;; ++step_) {
        Block::receive(c_, streamed_, piece, consumer_);
        issue_both(Slot{before.stage()}, step_ - first_step > 1);
        const bool last = find_gradients(piece);
        if constexpr (kOverlaps) wait_for_sums();
        if (step_ != first_step) before.release();
        make_operands();
        if (last) break;
        streamed_.advance();
      }
      take_turn_for_sums(first_step);
    } else {
      for (bool last = false; !last;) {
        Block::receive(c_, streamed_, piece, consumer_);
        take_turn_for_scores();
        last = find_gradients(piece);
        make_operands();
        take_turn_for_sums(first_step);
      }
      if constexpr (C.relays && !Block::kDqApart && C.head_dim > 64) take_last_turn();
    }
  }

  /// Returns whether this is the piece's last step.
  FUSIUM_DEVICE bool find_gradients(const GradientPiece& piece) {
    const Slot slot{streamed_.stage()};
    const typename Block::Note& note = slot.note();
    const u32 flags = note.step.flags;
    const StripSite site{note.step.head, note.step.row, first_key(piece.written.begin), 0};
    ScoreGradients<T, C.features, Kept::keys, kRows>(c_, piece, note.rows, site)
        .run(s_, dp_, Block::scale(c_), Block::mask_of(slot, consumer_, warp_), [&] {
          Block::wait_for_ds_tile(step_);
          wait_for_products<kNarrow ? 1 : 0>();
          if constexpr (kNarrow && !kOverlaps) wait_for_sums();
          pin(s_);
          pin(dp_);
        });
    if constexpr (C.adds_mask) Block::add_to_mask(c_, piece.batch, site, dp_);
    pin(s_);
    pin(dp_);
    return __any_sync(kWholeWarp, flags & GradientStep::kLast);
  }

  /// In the order that takes the fewest registers.
  FUSIUM_DEVICE void make_operands() {
    if constexpr (!kWithDq) {
      to_operand<T>(s_, weights_);
      pin(weights_);
      pin(dp_);
    }
    to_operand<T>(dp_, ds_);
    if constexpr (C.relays) Block::share_ds(ds_, step_, consumer_, warp_);
    if constexpr (kWithDq) to_operand<T>(s_, weights_);
  }

  FUSIUM_DEVICE void issue_scores(typename Block::KeptSlot own, Slot slot) {
    multiply_rows<T, C.head_dim>(s_, own.first(), slot.first());
    multiply_rows<T, C.v_dim>(dp_, own.second(), slot.second());
  }

  FUSIUM_DEVICE void take_turn_for_scores() {
    const auto own = kept(consumer_);
    turns_.take();
    begin_products();
    issue_scores(own, Slot{streamed_.stage()});
    commit_products();
    turns_.pass();
  }

  FUSIUM_DEVICE void pin_sums() {
    if constexpr (!kWithDq) pin(ds_);
    pin(weights_);
    pin(dk_);
    pin(dv_);
  }

  FUSIUM_DEVICE void wait_for_sums() {
    wait_for_products<0>();
    pin_sums();
  }

  /// The scores come first, so that the sums of the step `before` run while they are worked on.
  FUSIUM_DEVICE void issue_both(Slot before, bool add) {
    pin_sums();
    begin_products();
    issue_scores(kept(consumer_), Slot{streamed_.stage()});
    commit_products();
    Block::add_product(dk_, ds_, before.first(), add);
    Block::add_product(dv_, weights_, before.second(), add);
    commit_products();
  }

  /// Ends a step.
  FUSIUM_DEVICE void take_turn_for_sums(u32 first_step) {
    const Slot slot{streamed_.stage()};
    const auto all_keys = kept(0);
    const bool add = !kNarrow || step_ != first_step;
    Panel dq;
    pin_sums();
    turns_.take();
    begin_products();
    if constexpr (kWithDq) {
      // In a piece's first step the second panel is of nothing, and is dropped.
      dq.issue(step_ - kPanel, all_keys);
      // There are no registers left for dS.
      FUSIUM_UNROLL
      for (int i = 0; i < kRows / 16; ++i) {
        Wgmma<T, C.head_dim>::template run<Major::k, Major::mn>(dk_, Block::ds_tile(step_, consumer_).k_major(i),
                                                                slot.first().mn_major(i), true);
      }
    } else {
      Block::add_product(dk_, ds_, slot.first(), add);
    }
    Block::add_product(dv_, weights_, slot.second(), add);
    commit_products();
    turns_.pass();

    if constexpr (kWithDq) dq.template deliver<1>(step_ - kPanel, p_, warp_, kPanel == 0 || step_ != first_step, [] {});
    wait_for_sums();
    streamed_.release();
    ++step_;
  }

  /// For the second panel of a piece's last step. The turns tell the consumer that the other has finished with its dS.
  FUSIUM_DEVICE void take_last_turn() {
    const auto all_keys = kept(0);
    Panel dq;
    turns_.take();
    if constexpr (kPanel == 1) {
      begin_products();
      dq.issue(step_ - 1, all_keys);
    }
    turns_.pass();
    if constexpr (kPanel == 1) dq.template deliver<0>(step_ - 1, p_, warp_, true, [] {});
  }

  const SdpaGradientParams& p_;
  const SdpaBackwardCommon& c_;
  int consumer_;
  int warp_;  ///< In the warpgroup.
  typename Block::KeptRing kept_;
  typename Block::StreamedRing streamed_;
  Turns turns_;  ///< With narrow heads, each has all of them.
  u32 step_ = 0;
  float s_[kRows / 2];
  float dp_[kRows / 2];
  u32 weights_[kRows / 4];
  u32 ds_[kRows / 4];
  float dk_[C.head_dim / 2];
  float dv_[C.v_dim / 2];
};

}  // namespace fusium::cuda

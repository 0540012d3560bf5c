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
      kept_.wait_until_full();
      const typename Block::PieceNote& note = Block::piece_note(round);
      const auto state = static_cast<State>(uniform(static_cast<int>(note.state)));
      if (state == State::finished) return;
      FUSIUM_UNROLL
      for (float& sum : dk_) sum = 0;
      FUSIUM_UNROLL
      for (float& sum : dv_) sum = 0;
      if (state == State::more) take_steps(note.piece);

      const GradientRows keys = note.piece;
      __syncwarp();
      kept_.release();
      wait_for_ds_tile();
      store(dk_, Block::scale(c_), p_.dk, keys);
      store(dv_, C.features.dropout ? c_.rules.dropout.gain : 1, p_.dv, keys);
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
    if (C.relays && Block::ragged(c_)) {
      kept(consumer_).clear_outside(uniform(piece.written.begin) + kRows * consumer_,
                                    {uniform(piece.live.begin), uniform(piece.live.end)}, consumer_);
    }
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
    const State state = note.state;
    const StripSite site{note.step.head, note.step.row, first_key(piece.written.begin), 0};
    ScoreGradients<T, C.features, Kept::keys, kRows>(c_, piece, note.rows, site)
        .run(s_, dp_, Block::scale(c_), mask_of(slot), [&] {
          wait_for_ds_tile();
          wait_for_products<kNarrow ? 1 : 0>();
          if constexpr (kNarrow && !kOverlaps) wait_for_sums();
          pin(s_);
          pin(dp_);
        });
    pin(s_);
    pin(dp_);
    return __any_sync(kWholeWarp, state == State::last);
  }

  /// In the order that takes the fewest registers.
  FUSIUM_DEVICE void make_operands() {
    if constexpr (!kWithDq) {
      to_operand<T>(s_, weights_);
      pin(weights_);
      pin(dp_);
    }
    to_operand<T>(dp_, ds_);
    if constexpr (C.relays) share_ds();
    if constexpr (kWithDq) to_operand<T>(s_, weights_);
  }

  FUSIUM_DEVICE void wait_for_ds_tile() const {
    if constexpr (Block::kDqApart) Block::ds_ring().after(step_).wait_until_empty();
  }

  /// This warp's rows of the next step's dS are free to serve as scratch.
  template <int kFirst = 0, int kSums>
  FUSIUM_DEVICE void store(const float (&sums)[kSums], float factor, const GradientOutput& output,
                           const GradientRows& keys) const {
    if (output.data == nullptr) return;
    u32 words[lesser(kSums - kFirst, 32) / 2];
    FUSIUM_UNROLL
    for (int i = kFirst; i < lesser(kSums, kFirst + 32); i += 2)
      words[(i - kFirst) / 2] = pack<T>(sums[i] * factor, sums[i + 1] * factor);
    Block::store_panel(words, Block::ds_tile(step_, consumer_).chunk(16 * warp_, 0), output, keys,
                       first_key(keys.written.begin), kFirst / 32);
    if constexpr (kFirst + 32 < kSums) store<kFirst + 32>(sums, factor, output, keys);
  }

  FUSIUM_DEVICE auto mask_of(Slot slot) const {
    if constexpr (C.mask_tiles) {
      return [tile = slot.mask(consumer_), warp = warp_](auto use) {
        const u32 lane = lane_index();
        FUSIUM_UNROLL
        for (int first = 0; first < kRows / 2; first += 8) {
          u32 pairs[4];
          load_matrices<true>(pairs, tile.chunk(2 * first + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
          FUSIUM_UNROLL
          for (int i = 0; i < 8; ++i) use(first + i, unpack<T>(pairs[i / 2], i % 2));
        }
      };
    } else {
      return MaskInMemory{};
    }
  }

  FUSIUM_DEVICE void share_ds() const {
    const u32 lane = lane_index();
    FUSIUM_UNROLL
    for (int group = 0; group < kRows / 16; ++group)
      store_matrices(Block::ds_tile(step_, consumer_).chunk(16 * warp_ + lane % 16, 2 * group + lane / 16),
                     ds_ + 4 * group);
    if constexpr (Block::kDqApart) {
      __syncwarp();
      arrive_by_warp(Block::ds_ring().after(step_).full());
    } else {
      fence_async_proxy();
    }
  }

  template <int kSums, class Tile>
  static FUSIUM_DEVICE void add_product(float (&sums)[kSums], const u32 (&words)[kRows / 4], Tile streamed, bool add) {
    FUSIUM_UNROLL
    for (int step = 0; step < kRows / 16; ++step)
      Wgmma<T, 2 * kSums>::template run<Major::mn>(sums, words + 4 * step, streamed.mn_major(step), add || step > 0);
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
    add_product(dk_, ds_, before.first(), add);
    add_product(dv_, weights_, before.second(), add);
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
      add_product(dk_, ds_, slot.first(), add);
    }
    add_product(dv_, weights_, slot.second(), add);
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

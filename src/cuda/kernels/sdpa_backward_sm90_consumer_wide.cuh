// Two warpgroups that keep the same 64 keys, for heads so wide that dK and dV each fill a warpgroup's registers.
//
// The first computes the weights and sums dV. The second computes dO V^T, gets the weights through shared memory, and
// sums dK. With the warpgroup for dQ, three then feed the tensor cores, so none has to overlap its own work.
#pragma once

#include "cuda/kernels/sdpa_backward_sm90_block.cuh"

namespace fusium::cuda {

/// kFirst is whether it is the first.
template <class T, SdpaBackwardSm90Config C, bool kFirst>
class BackwardConsumerWide {
  using Block = BackwardBlock<T, C>;
  using State = typename Block::State;
  using Gradients = ScoreGradients<T, C.features, Kept::keys, Block::kRows>;
  static constexpr int kRows = Block::kRows;
  static constexpr int kWarpgroup = kFirst ? 0 : 1;

 public:
  FUSIUM_DEVICE BackwardConsumerWide(const SdpaGradientParams& p, int warp)
      : p_(p), c_(p.common), warp_(warp), kept_(Block::kept_ring()), streamed_(Block::streamed_ring()) {}

  FUSIUM_DEVICE void run() {
    for (u32 round = 0;; ++round) {
      const State state = Block::wait_for_piece(kept_, round);
      if (state == State::finished) return;
      const GradientPiece& piece = Block::piece_note(round).piece;
      FUSIUM_UNROLL
      for (float& sum : sums_) sum = 0;
      if (state == State::more) Block::clear_kept(c_, Block::kept_slot(kept_.stage(), 0), piece, 0, kWarpgroup);
      for (bool more = state == State::more; more; ++step_) more = take_step(piece);

      const GradientRows keys = piece;
      __syncwarp();
      kept_.release();
      const int first_key = keys.written.begin + 16 * warp_;
      // What the next step would fill is free to serve as scratch.
      if constexpr (kFirst) {
        weights_ring().wait_until_empty();
        Block::store(sums_, C.features.dropout ? c_.rules.dropout.gain : 1, p_.dv, keys, first_key,
                     Block::weights_address(warp_));
      } else {
        Block::wait_for_ds_tile(step_);
        Block::store(sums_, Block::scale(c_), p_.dk, keys, first_key, Block::ds_tile(step_, 0).chunk(16 * warp_, 0));
      }
    }
  }

 private:
  FUSIUM_DEVICE Ring<1> weights_ring() const { return Block::handover_ring().after(step_); }
  FUSIUM_DEVICE uint4& shared_weights(int word) const {
    return shared_at<uint4>(Block::weights_address(warp_) + 128 * word + 16 * lane_index());
  }

  /// Returns whether the piece has more.
  FUSIUM_DEVICE bool take_step(const GradientPiece& piece) {
    Block::receive(c_, streamed_, piece, kWarpgroup);
    // The shuffle keeps the assembler from holding all of the kept tiles' descriptors in registers.
    const typename Block::KeptSlot own{uniform(Block::kept_slot(kept_.stage(), 0).index)};
    const typename Block::StreamedSlot slot{streamed_.stage()};
    const typename Block::Note& note = slot.note();
    float strip[kRows / 2];
    begin_products();
    if constexpr (kFirst) {
      multiply_rows<T, C.head_dim>(strip, own.first(), slot.first());
    } else {
      multiply_rows<T, C.v_dim>(strip, own.second(), slot.second());
    }
    commit_products();

    const bool more = note.has_more();
    const Gradients gradients(c_, piece, note.rows,
                              {note.step.head, note.step.row, piece.written.begin + 16 * warp_, 0});
    u32 words[kRows / 4];
    if constexpr (kFirst) {
      find_weights(gradients, slot, strip, words);
    } else {
      find_gradients(gradients, strip, words);
    }

    pin(words);
    pin(sums_);
    begin_products();
    if constexpr (kFirst) {
      Block::add_product(sums_, words, slot.second(), true);
    } else {
      Block::add_product(sums_, words, slot.first(), true);
    }
    commit_products();
    wait_for_products<0>();
    pin(words);
    pin(sums_);
    streamed_.release();
    return more;
  }

  FUSIUM_DEVICE void find_weights(const Gradients& gradients, typename Block::StreamedSlot slot, float (&s)[kRows / 2],
                                  u32 (&words)[kRows / 4]) const {
    u32 slopes[kRows / 4];
    gradients.weigh(s, words, slopes, Block::scale(c_), Block::mask_of(slot, 0, warp_), [&] {
      weights_ring().wait_until_empty();
      wait_for_products<0>();
      pin(s);
    });
    FUSIUM_UNROLL
    for (int i = 0; i < kRows / 4; i += 4) shared_weights(i) = {slopes[i], slopes[i + 1], slopes[i + 2], slopes[i + 3]};
    __syncwarp();
    arrive_by_warp(weights_ring().full());
  }

  FUSIUM_DEVICE void find_gradients(const Gradients& gradients, float (&dp)[kRows / 2], u32 (&words)[kRows / 4]) const {
    Block::wait_for_ds_tile(step_);
    wait_for_products<0>();
    pin(dp);
    gradients.center(dp);
    pin(dp);
    weights_ring().wait_until_full();
    FUSIUM_UNROLL
    for (int i = 0; i < kRows / 4; i += 4) {
      const uint4 four = shared_weights(i);
      const u32 slopes[4] = {four.x, four.y, four.z, four.w};
      FUSIUM_UNROLL
      for (int j = 0; j < 4; ++j) words[i + j] = Gradients::finish(dp + 2 * (i + j), slopes[j]);
    }
    pin(words);
    __syncwarp();
    arrive_by_warp(weights_ring().empty());
    if constexpr (C.relays) Block::share_ds(words, step_, 0, warp_);
  }

  const SdpaGradientParams& p_;
  const SdpaBackwardCommon& c_;
  int warp_;  ///< In the warpgroup.
  typename Block::KeptRing kept_;
  typename Block::StreamedRing streamed_;
  u32 step_ = 0;
  float sums_[(kFirst ? C.v_dim : C.head_dim) / 2];
};

}  // namespace fusium::cuda

// dQ, or dK and dV, on Hopper, in 16-bit types.
//
// One warp of a persistent block draws the pieces, finds their steps and loads both sides by TMA. Each consumer
// warpgroup keeps 64 rows and has two turns on the tensor cores for a step: one for the scores and their gradient, one
// for the sums. The others' turns hide what lies between. A thread holds 32 of each of the first two, and half a
// register for each column that it sums.
#pragma once

#include "cuda/kernels/pipeline_sm90.cuh"
#include "cuda/kernels/sdpa_backward_sm90_config.hpp"
#include "cuda/kernels/sdpa_gradients.cuh"
#include "cuda/kernels/tickets.cuh"
#include "cuda/kernels/tile_sm90.cuh"

namespace fusium::cuda {

template <class T, Kept kKept, SdpaBackwardSm90Config C>
class SdpaBackwardSm90 {
 public:
  using Params = SdpaBackwardSm90Params;
  static constexpr int kMaxThreads = 128 * (1 + C.warpgroups);
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    if (warp == 0 && elect_one()) {
      kept_ring().init(4 * C.warpgroups);
      streamed_ring().init(4 * C.warpgroups);
    }
    __syncthreads();
    if (warp < 4) {
      release_registers<C.warpgroups == 2 ? 40 : 32>();
      if (warp == 0) produce(p);
    } else {
      claim_registers<C.warpgroups == 2 ? 232 : 160>();
      consume(p.gradients, warp - 4);
    }
  }

 private:
  static constexpr bool kKeys = kKept == Kept::keys;
  static constexpr int kRows = SdpaBackwardSm90Config::kRows;
  static constexpr int kSlotBytes = C.slot_bytes();
  static constexpr int kBarrierOffset = C.barrier_offset();

  using FirstTile = SwizzledTile<T, kRows, C.head_dim>;
  using SecondTile = SwizzledTile<T, kRows, C.v_dim>;

  enum class State : int { more, last, finished };

  /// A slot of queries has their TileRows. The first kept slot has the piece, with `last` if it has no steps, and a
  /// streamed slot its step.
  struct Note {
    TileRows rows;
    GradientPiece piece;
    GradientStep step;
    State state;
  };
  static_assert(sizeof(Note) <= SdpaBackwardSm90Config::kNoteBytes);

  struct Slot {
    int index;

    FUSIUM_DEVICE FirstTile first() const { return FirstTile(0, index, kSlotBytes); }
    FUSIUM_DEVICE SecondTile second() const { return SecondTile(FirstTile::kBytes, index, kSlotBytes); }
    FUSIUM_DEVICE u32 note_address() const {
      return shared_base() + index * kSlotBytes + FirstTile::kBytes + SecondTile::kBytes;
    }
    FUSIUM_DEVICE Note& note() const { return shared_at<Note>(note_address()); }

    /// By one thread.
    FUSIUM_DEVICE void load(Barrier done, const HeadMap (&maps)[2], int batch, int head, int row,
                            const TileRows* rows) const {
      done.expect(FirstTile::kBytes + SecondTile::kBytes + (rows != nullptr ? sizeof(TileRows) : 0));
      for (int i = 0; i < FirstTile::kPanels; ++i)
        tma_load(first().panel(i), done, maps[0].map, 64 * i, row, head * maps[0].head, batch * maps[0].batch);
      for (int i = 0; i < SecondTile::kPanels; ++i)
        tma_load(second().panel(i), done, maps[1].map, 64 * i, row, head * maps[1].head, batch * maps[1].batch);
      if (rows != nullptr) bulk_load(note_address(), done, rows, sizeof(TileRows));
    }
  };

  static FUSIUM_DEVICE Slot kept_slot(int stage, int consumer) { return {stage * C.warpgroups + consumer}; }
  static FUSIUM_DEVICE Slot streamed_slot(int stage) { return {C.kept_stages * C.warpgroups + stage}; }
  static FUSIUM_DEVICE Ring<C.kept_stages> kept_ring() { return Ring<C.kept_stages>(shared_base() + kBarrierOffset); }
  static FUSIUM_DEVICE Ring<C.stages> streamed_ring() {
    return Ring<C.stages>(shared_base() + kBarrierOffset + 16 * C.kept_stages);
  }

  static FUSIUM_DEVICE void produce(const Params& p) {
    const SdpaGradientParams& g = p.gradients;
    const SdpaBackwardCommon& c = g.common;
    auto kept = kept_ring();
    auto streamed = streamed_ring();
    Tickets<1> tickets(p.tickets);
    wait_for_previous_kernel();
    for (int round = 0;; ++round) {
      const int index = round == 0 ? tickets.first() : tickets.next(round, g.order.count);
      const bool finished = index >= g.order.count;
      const GradientPiece found = finished ? GradientPiece{} : GradientPiece::find<kKept>(g, index);
      if (!finished && found.written.empty()) continue;
      kept.wait_until_empty();
      Note& note = kept_slot(kept.stage(), 0).note();
      if (elect_one()) note.piece = found;
      __syncwarp();

      const GradientPiece& piece = note.piece;
      GradientSteps<kKept, kRows> steps(c, piece);
      GradientStep step;
      bool more = !finished && steps.next(step);
      if (elect_one()) {
        note.state = finished ? State::finished : more ? State::more : State::last;
#pragma unroll 1
        for (int consumer = 0; consumer < C.warpgroups && more; ++consumer) {
          const int row = piece.written.begin + kRows * consumer;
          if (row >= piece.written.end) break;
          kept_slot(kept.stage(), consumer)
              .load(kept.full(), p.kept, piece.batch, piece.head, row,
                    kKeys ? nullptr : &piece.rows_at(c, piece.head, row));
        }
        kept.full().arrive();
      }
      __syncwarp();
      if (finished) return;
      kept.advance();

      while (more) {
        const GradientStep current = step;
        more = steps.next(step);
        streamed.wait_until_empty();
        if (elect_one()) {
          const Slot slot = streamed_slot(streamed.stage());
          slot.load(streamed.full(), p.streamed, piece.batch, current.head, current.row,
                    kKeys ? &piece.rows_at(c, current.head, current.row) : nullptr);
          slot.note().step = current;
          slot.note().state = more ? State::more : State::last;
          streamed.full().arrive();
        }
        __syncwarp();
        streamed.advance();
      }
    }
  }

  /// Outside its sequence a streamed tile may hold anything, which a factor of 0 would not hide. Every consumer clears
  /// it.
  static FUSIUM_DEVICE void clear_outside(Slot slot, int first, Range live, int consumer) {
    if (first >= live.begin && first + kRows <= live.end) return;
#pragma unroll 1
    for (auto chunk = static_cast<int>(threadIdx.x % 128); chunk < kRows * 8; chunk += 128) {
      if (live.holds(first + chunk / 8)) continue;
      FUSIUM_UNROLL
      for (int i = 0; i < FirstTile::kPanels + SecondTile::kPanels; ++i)
        shared_at<uint4>(slot.first().panel(i) + 16 * chunk) = {};
    }
    __syncwarp();
    fence_async_proxy();
    named_barrier_wait(8 + consumer, 128);
  }

  template <int kColumns, class Tile>
  static FUSIUM_DEVICE void issue_scores(float (&s)[kRows / 2], Tile kept, Tile streamed) {
    FUSIUM_UNROLL
    for (int step = 0; step < kColumns / 16; ++step)
      Wgmma<T, kRows>::template run<Major::k, Major::k>(s, kept.k_major(step), streamed.k_major(step), step > 0);
  }

  template <int kSums, class Tile>
  static FUSIUM_DEVICE void issue_sums(float (&sums)[kSums], const u32 (&words)[kRows / 4], Tile streamed) {
    FUSIUM_UNROLL
    for (int step = 0; step < kRows / 16; ++step)
      Wgmma<T, 2 * kSums>::template run<Major::mn>(sums, words + 4 * step, streamed.mn_major(step), true);
  }

  static FUSIUM_DEVICE void consume(const SdpaGradientParams& p, int warp) {
    const SdpaBackwardCommon& c = p.common;
    const int consumer = warp / 4;
    auto kept = kept_ring();
    auto streamed = streamed_ring();
    const Turns turns(consumer, C.warpgroups);
    for (;;) {
      kept.wait_until_full();
      const Slot own = kept_slot(kept.stage(), consumer);
      const Note& about = kept_slot(kept.stage(), 0).note();
      auto state = static_cast<State>(uniform(static_cast<int>(about.state)));
      if (state == State::finished) return;
      const GradientPiece& piece = about.piece;
      const int first_row = uniform(piece.written.begin) + kRows * consumer;
      const int strip_row = first_row + warp % 4 * 16;
      const bool works = first_row < uniform(piece.written.end);
      const float scale = c.rules.factor();

      float first[C.head_dim / 2] = {};
      float second[kKeys ? C.v_dim / 2 : 1] = {};
      while (state == State::more) {
        streamed.wait_until_full();
        const Slot slot = streamed_slot(streamed.stage());
        const Note& note = slot.note();
        state = static_cast<State>(uniform(static_cast<int>(note.state)));
        const int row = uniform(note.step.row);
        if constexpr (C.features.ranged)
          clear_outside(slot, row, {uniform(piece.other.begin), uniform(piece.other.end)}, consumer);
        const TileRows& rows = (kKeys ? slot : own).note().rows;
        const int key = kKeys ? first_row : row;
        if (!__any_sync(kWholeWarp, works && !rows.keys.any.within({key, key + kRows}).empty())) {
          for (int turn = 0; turn < 2; ++turn) {
            turns.take();
            turns.pass();
          }
          streamed.release();
          continue;
        }

        float s[kRows / 2];
        float dp[kRows / 2];
        turns.take();
        begin_products();
        issue_scores<C.head_dim>(s, own.first(), slot.first());
        issue_scores<C.v_dim>(dp, own.second(), slot.second());
        commit_products();
        turns.pass();
        wait_for_products<0>();
        pin(s);
        pin(dp);

        const StripSite site =
            kKeys ? StripSite{note.step.head, row, strip_row, 0} : StripSite{piece.head, strip_row, row, warp % 4 * 16};
        ScoreGradients<T, C.features, kKept, kRows>(c, piece, rows, site).run(s, dp, scale);
        u32 weights[kRows / 4];
        u32 gradients[kRows / 4];
        to_operand<T>(dp, gradients);
        pin(gradients);
        pin(first);
        if constexpr (kKeys) {
          to_operand<T>(s, weights);
          pin(weights);
          pin(second);
        }
        turns.take();
        begin_products();
        issue_sums(first, gradients, slot.first());
        if constexpr (kKeys) issue_sums(second, weights, slot.second());
        commit_products();
        turns.pass();
        wait_for_products<0>();
        pin(first);
        if constexpr (kKeys) pin(second);
        streamed.release();
      }

      const GradientPiece done = piece;
      __syncwarp();
      kept.release();
      store_gradient<T, true>(first, scale, p.first, done, strip_row);
      if constexpr (kKeys)
        store_gradient<T, true>(second, C.features.dropout ? c.rules.dropout.gain : 1, p.second, done, strip_row);
    }
  }
};

}  // namespace fusium::cuda

// dQ, or dK and dV, on Hopper, in 16-bit types.
//
// One warp of a persistent block draws the pieces, finds their steps and loads both sides by TMA. Each consumer
// warpgroup keeps 64 rows. In a turn on the tensor cores it adds one step's sums and computes the next step's scores
// and their gradient, and the others' turns hide what lies between. A thread holds 32 of each of those, 16 or 32
// registers of operands, and half a register for each column that it sums; where that is too much, it takes two turns.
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
  static constexpr int kMaxThreads = 128 * (1 + C.kConsumers);
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    if (warp == 0 && elect_one()) {
      kept_ring().init(4 * consumers());
      streamed_ring().init(4 * consumers());
    }
    __syncthreads();
    if (warp < 4) {
      release_registers<40>();
      if (warp == 0) produce(p);
    } else {
      claim_registers<232>();
      Consumer(p.gradients, warp - 4).run();
    }
  }

 private:
  static constexpr bool kKeys = kKept == Kept::keys;
  static constexpr int kRows = SdpaBackwardSm90Config::kRows;
  static constexpr bool kOneTurn = !kKeys || C.head_dim + C.v_dim <= 192;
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

  static FUSIUM_DEVICE int consumers() { return static_cast<int>(blockDim.x / 128) - 1; }
  static FUSIUM_DEVICE Slot kept_slot(int stage, int consumer) { return {stage * C.kConsumers + consumer}; }
  static FUSIUM_DEVICE Slot streamed_slot(int stage) { return {C.kept_stages * C.kConsumers + stage}; }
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
        for (int consumer = 0; consumer < consumers() && more; ++consumer) {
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

  class Consumer {
   public:
    FUSIUM_DEVICE Consumer(const SdpaGradientParams& p, int warp)
        : p_(p),
          c_(p.common),
          warp_(warp),
          kept_(kept_ring()),
          streamed_(streamed_ring()),
          turns_(warp / 4, consumers()) {}

    FUSIUM_DEVICE void run() {
      for (;;) {
        kept_.wait_until_full();
        const Note& about = kept_slot(kept_.stage(), 0).note();
        const auto state = static_cast<State>(uniform(static_cast<int>(about.state)));
        if (state == State::finished) return;
        FUSIUM_UNROLL
        for (float& sum : first_) sum = 0;
        FUSIUM_UNROLL
        for (float& sum : second_) sum = 0;
        if (state == State::more) take_steps(about.piece);

        const GradientPiece piece = about.piece;
        __syncwarp();
        kept_.release();
        const int strip_row = uniform(piece.written.begin) + 16 * warp_;
        if (strip_row >= uniform(piece.written.end)) continue;
        store_gradient<T, true>(first_, scale(), p_.first, piece, strip_row);
        if constexpr (kKeys)
          store_gradient<T, true>(second_, C.features.dropout ? c_.rules.dropout.gain : 1, p_.second, piece, strip_row);
      }
    }

   private:
    FUSIUM_DEVICE void take_steps(const GradientPiece& piece) {
      receive(streamed_, piece);
      take_turn_for_scores();
      if constexpr (kOneTurn) wait_for_scores();
      for (;;) {
        const Note& note = streamed_slot(streamed_.stage()).note();
        const bool last = __any_sync(kWholeWarp, note.state == State::last);
        const int strip_row = piece.written.begin + 16 * warp_;
        const StripSite site = kKeys ? StripSite{note.step.head, note.step.row, strip_row, 0}
                                     : StripSite{piece.head, strip_row, note.step.row, warp_ % 4 * 16};
        ScoreGradients<T, C.features, kKept, kRows>(c_, piece, kKeys ? note.rows : own().note().rows, site)
            .run(s_, dp_, scale(), [&] {
              if constexpr (!kOneTurn) wait_for_scores();
            });
        to_operand<T>(dp_, gradients_);
        if constexpr (kKeys) to_operand<T>(s_, weights_);
        if (last) break;

        auto next = streamed_;
        next.advance();
        receive(next, piece);
        turns_.take();
        issue_sums();
        if constexpr (kOneTurn) issue_scores(own(), next.stage());
        turns_.pass();
        end_step<kOneTurn>();
        if constexpr (!kOneTurn) take_turn_for_scores();
      }
      turns_.take();
      issue_sums();
      turns_.pass();
      end_step<false>();
    }

    /// One that lives on the device always rescales or caps.
    FUSIUM_DEVICE float scale() const {
      return C.features.rescales || C.features.softcap ? c_.rules.factor() : c_.rules.scale;
    }
    FUSIUM_DEVICE Slot own() const { return kept_slot(kept_.stage(), warp_ / 4); }

    FUSIUM_DEVICE void receive(const Ring<C.stages>& ring, const GradientPiece& piece) const {
      ring.wait_until_full();
      if constexpr (C.features.ranged) {
        const Slot slot = streamed_slot(ring.stage());
        if (p_.common.sequences.queries.values.data != nullptr || p_.common.sequences.keys.values.data != nullptr)
          clear_outside(slot, uniform(slot.note().step.row), {uniform(piece.other.begin), uniform(piece.other.end)},
                        warp_ / 4);
      }
    }

    template <int kColumns, class Tile>
    static FUSIUM_DEVICE void multiply_rows(float (&s)[kRows / 2], Tile kept, Tile streamed) {
      FUSIUM_UNROLL
      for (int step = 0; step < kColumns / 16; ++step)
        Wgmma<T, kRows>::template run<Major::k, Major::k>(s, kept.k_major(step), streamed.k_major(step), step > 0);
    }

    template <int kSums, class Tile>
    static FUSIUM_DEVICE void add_product(float (&sums)[kSums], const u32 (&words)[kRows / 4], Tile streamed) {
      FUSIUM_UNROLL
      for (int step = 0; step < kRows / 16; ++step)
        Wgmma<T, 2 * kSums>::template run<Major::mn>(sums, words + 4 * step, streamed.mn_major(step), true);
    }

    FUSIUM_DEVICE void issue_scores(Slot kept, int stage) {
      begin_products();
      multiply_rows<C.head_dim>(s_, kept.first(), streamed_slot(stage).first());
      multiply_rows<C.v_dim>(dp_, kept.second(), streamed_slot(stage).second());
      commit_products();
    }

    FUSIUM_DEVICE void take_turn_for_scores() {
      // The shuffle keeps the assembler from holding all of the kept tiles' descriptors in registers.
      const Slot kept{uniform(own().index)};
      turns_.take();
      issue_scores(kept, streamed_.stage());
      turns_.pass();
    }

    FUSIUM_DEVICE void wait_for_scores() {
      wait_for_products<0>();
      pin(s_);
      pin(dp_);
    }

    FUSIUM_DEVICE void issue_sums() {
      const Slot slot = streamed_slot(streamed_.stage());
      pin(gradients_);
      pin(first_);
      if constexpr (kKeys) {
        pin(weights_);
        pin(second_);
      }
      begin_products();
      add_product(first_, gradients_, slot.first());
      if constexpr (kKeys) add_product(second_, weights_, slot.second());
      commit_products();
    }

    template <bool kWithScores>
    FUSIUM_DEVICE void end_step() {
      wait_for_products<0>();
      pin(first_);
      if constexpr (kKeys) pin(second_);
      if constexpr (kWithScores) {
        pin(s_);
        pin(dp_);
      }
      streamed_.release();
    }

    const SdpaGradientParams& p_;
    const SdpaBackwardCommon& c_;
    int warp_;  ///< Among the consumers' warps.
    Ring<C.kept_stages> kept_;
    Ring<C.stages> streamed_;
    Turns turns_;
    float s_[kRows / 2];
    float dp_[kRows / 2];
    u32 weights_[kRows / 4];
    u32 gradients_[kRows / 4];
    float first_[C.head_dim / 2];
    float second_[kKeys ? C.v_dim / 2 : 1];
  };
};

}  // namespace fusium::cuda

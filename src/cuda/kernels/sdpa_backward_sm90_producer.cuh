// The warp that draws a block's pieces of attention's backward pass, finds their steps and loads both sides.
//
// One warp runs a chain of instructions slowly, and short pieces leave it little time: it divides nothing, and does not
// wait for a ticket until it needs it.
#pragma once

#include "cuda/kernels/sdpa_backward_sm90_block.cuh"

namespace fusium::cuda {

template <class T, SdpaBackwardSm90Config C>
class BackwardProducer {
  using Block = BackwardBlock<T, C>;
  using Config = SdpaBackwardSm90Config;
  using State = typename Block::State;
  static constexpr int kRows = Block::kRows;

 public:
  FUSIUM_DEVICE explicit BackwardProducer(const typename Block::Params& p)
      : p_(p), c_(p.gradients.common), kept_(Block::kept_ring()), streamed_(Block::streamed_ring()) {}

  FUSIUM_DEVICE void run() {
    if (lane_index() < 2) {
      prefetch_map(p_.kept[lane_index()].map);
      prefetch_map(p_.streamed[lane_index()].map);
    }
    wait_for_previous_kernel();
    for (int ticket = draw(); uniform(ticket) < p_.gradients.order.count;) {
      const GradientPiece piece = GradientPiece::find<C.kept, C.features.ranged>(p_.gradients, uniform(ticket));
      GradientSteps<C.kept, kRows, C.features.scanned()> steps(c_, piece);
      GradientStep step;
      bool more = !piece.written.empty() && steps.next(step);
      if (!more) {
        ticket = draw();
        if (!piece.written.empty()) offer(piece, State::last);
      }
      for (bool first = true; more; first = false) {
        GradientStep current = step;
        more = steps.next(step);
        if (!more) {
          ticket = draw();
          current.flags |= GradientStep::kLast;
        }
        // With one stage for the kept tiles, the first step goes ahead while they wait for it.
        if (first) C.kept_stages > 1 ? offer(piece, State::more) : prefetch(piece);
        stream(piece, current);
        if (first && C.kept_stages == 1) offer(piece, State::more);
      }
    }
    offer({}, State::finished);
    if (C.relays && lane_index() < Config::kRelays) {
      Block::job(step_ + lane_index()).tile = -1;
      Block::posted(step_ + lane_index()).arrive();
    }
  }

 private:
  /// In the first lane. Even the first piece is drawn: a piece waits only for earlier ones, which are then in blocks
  /// that have started.
  FUSIUM_DEVICE int draw() const {
    int ticket = 0;
    // The assembler would gather a warp's additions to one address, and wait for the result to share it out.
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; @p atom.relaxed.gpu.global.add.s32 %0, [%1], 1; }"
                 : "+r"(ticket)
                 : "l"(c_.drawn + (Block::kKeys ? 0 : 1) + lane_index()), "r"(lane_index()));
    return ticket;
  }

  FUSIUM_DEVICE void prefetch(const GradientPiece& piece) const {
    if (elect_one()) {
#pragma unroll 1
      for (int row = piece.written.begin; row < piece.written.end; row += kRows) {
        for_each_panel<Block::FirstTile::kPanels, Block::SecondTile::kPanels>(
            p_.kept, piece.batch, piece.head,
            [&](int, const TensorMap& map, int x, int z, int w) { tma_prefetch(map, x, row, z, w); });
      }
    }
    __syncwarp();
  }

  /// By one thread. With kWithRows, it brings that `tile` of TileRows too.
  template <bool kWithRows, class Slot>
  FUSIUM_DEVICE void load(Slot slot, Barrier done, const HeadMap (&maps)[2], int batch, int head, int row,
                          u32 tile) const {
    for_each_panel<Block::FirstTile::kPanels, Block::SecondTile::kPanels>(
        maps, batch, head, [&](int panel, const TensorMap& map, int x, int z, int w) {
          tma_load(slot.first().panel(panel), done, map, x, row, z, w);
        });
    if constexpr (kWithRows) bulk_load(slot.note_address(), done, c_.tiles + tile, sizeof(TileRows));
  }

  static FUSIUM_DEVICE constexpr int bytes(bool with_rows) {
    return Block::FirstTile::kBytes + Block::SecondTile::kBytes + (with_rows ? sizeof(TileRows) : 0);
  }

  FUSIUM_DEVICE void offer(const GradientPiece& piece, State state) {
    kept_.wait_until_empty();
    if (elect_one()) {
      Block::piece_note(round_) = {piece, state};
      kept_.full().arrive_expecting(state == State::more ? C.consumers * bytes(!Block::kKeys) : 0);
      FUSIUM_UNROLL
      for (int consumer = 0; consumer < C.consumers && state == State::more; ++consumer) {
        const int row = piece.written.begin + kRows * consumer;
        load<!Block::kKeys>(Block::kept_slot(kept_.stage(), consumer), kept_.full(), p_.kept, piece.batch, piece.head,
                            row, piece.tile_at(c_, piece.head, lesser(row, piece.written.end - 1)));
      }
    }
    __syncwarp();
    kept_.advance();
    ++round_;
  }

  FUSIUM_DEVICE void stream(const GradientPiece& piece, GradientStep step) {
    streamed_.wait_until_empty();
    if (elect_one()) {
      const typename Block::StreamedSlot slot{streamed_.stage()};
      const bool masks = C.mask_tiles && (step.flags & GradientStep::kUneven) != 0;
      slot.note().step = step;
      if constexpr (C.relays) {
        const Range queries{step.row, lesser(step.row + kRows, piece.written_queries.end)};
        Block::job(step_) = {{piece.batch, step.head, queries, piece.other},
                             piece.written.within(piece.live),
                             step.tile,
                             c_.ordered ? step.flags : step.flags & GradientStep::kLast};
        Block::posted(step_).arrive();
      }
      streamed_.full().arrive_expecting(bytes(Block::kKeys) + (masks ? C.consumers * Block::SquareTile::kBytes : 0));
      load<Block::kKeys>(slot, streamed_.full(), p_.streamed, piece.batch, step.head, step.row, step.tile);
      FUSIUM_UNROLL
      for (int consumer = 0; consumer < C.consumers && masks; ++consumer) {
        tma_load(slot.mask(consumer).panel(0), streamed_.full(), p_.mask.map, piece.written.begin + kRows * consumer,
                 step.row, step.head * p_.mask.head, piece.batch * p_.mask.batch);
      }
    }
    __syncwarp();
    streamed_.advance();
    ++step_;
  }

  const typename Block::Params& p_;
  const SdpaBackwardCommon& c_;
  typename Block::KeptRing kept_;
  typename Block::StreamedRing streamed_;
  u32 round_ = 0;
  u32 step_ = 0;
};

}  // namespace fusium::cuda

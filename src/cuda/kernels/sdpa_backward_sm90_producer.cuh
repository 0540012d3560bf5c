// The warp that draws a block's pieces of attention's backward pass, finds their steps and loads both sides.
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
    wait_for_previous_kernel();
    for (int ticket = draw(); uniform(ticket) < p_.gradients.order.count;) {
      const GradientPiece piece = GradientPiece::find<C.kept>(p_.gradients, uniform(ticket));
      GradientSteps<C.kept, kRows, C.features.scanned()> steps(c_, piece);
      GradientStep step;
      bool more = !piece.written.empty() && steps.next(step);
      if (!more) ticket = draw();
      if (piece.written.empty()) continue;
      if (C.kept_stages > 1 || !more) offer(piece, more ? State::more : State::last);
      // With one stage for the kept tiles, the first step goes ahead while they wait for it.
      for (bool waiting = C.kept_stages == 1; more; waiting = false) {
        const GradientStep current = step;
        more = steps.next(step);
        if (!more) ticket = draw();
        if (waiting) prefetch(piece);
        stream(piece, current, more);
        if (waiting) offer(piece, State::more);
      }
    }
    offer({}, State::finished);
    if (C.relays && lane_index() < Config::kRelays) {
      Block::job(step_ + lane_index()).tile = nullptr;
      Block::posted(step_ + lane_index()).arrive();
    }
  }

 private:
  /// In the first lane. Even the first piece is drawn: a piece waits only for earlier ones, which are then in blocks
  /// that have started.
  FUSIUM_DEVICE int draw() const { return lane_index() == 0 ? atomicAdd(c_.drawn + (Block::kKeys ? 0 : 1), 1) : 0; }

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

  /// By one thread.
  template <class Slot>
  static FUSIUM_DEVICE void load(Slot slot, Barrier done, const HeadMap (&maps)[2], int batch, int head, int row,
                                 const TileRows* rows) {
    done.expect(Block::FirstTile::kBytes + Block::SecondTile::kBytes + (rows != nullptr ? sizeof(TileRows) : 0));
    for_each_panel<Block::FirstTile::kPanels, Block::SecondTile::kPanels>(
        maps, batch, head, [&](int panel, const TensorMap& map, int x, int z, int w) {
          tma_load(slot.first().panel(panel), done, map, x, row, z, w);
        });
    if (rows != nullptr) bulk_load(slot.note_address(), done, rows, sizeof(TileRows));
  }

  FUSIUM_DEVICE void offer(const GradientPiece& piece, State state) {
    kept_.wait_until_empty();
    if (elect_one()) {
      Block::piece_note(round_) = {piece, state};
#pragma unroll 1
      for (int consumer = 0; consumer < C.consumers && state == State::more; ++consumer) {
        const int row = piece.written.begin + kRows * consumer;
        load(Block::kept_slot(kept_.stage(), consumer), kept_.full(), p_.kept, piece.batch, piece.head, row,
             Block::kKeys ? nullptr : &piece.rows_at(c_, piece.head, lesser(row, piece.written.end - 1)));
      }
      kept_.full().arrive();
    }
    __syncwarp();
    kept_.advance();
    ++round_;
  }

  FUSIUM_DEVICE void stream(const GradientPiece& piece, GradientStep step, bool more) {
    streamed_.wait_until_empty();
    if (elect_one()) {
      const typename Block::StreamedSlot slot{streamed_.stage()};
      TileRows* const rows = Block::kKeys ? &piece.rows_at(c_, step.head, step.row) : nullptr;
      load(slot, streamed_.full(), p_.streamed, piece.batch, step.head, step.row, rows);
      if (C.mask_tiles && (step.flags & GradientStep::kUneven) != 0) {
        streamed_.full().expect(C.consumers * Block::SquareTile::kBytes);
        for (int consumer = 0; consumer < C.consumers; ++consumer) {
          tma_load(slot.mask(consumer).panel(0), streamed_.full(), p_.mask.map, piece.written.begin + kRows * consumer,
                   step.row, step.head * p_.mask.head, piece.batch * p_.mask.batch);
        }
      }
      slot.note().step = step;
      slot.note().state = more ? State::more : State::last;
      if constexpr (C.relays) {
        const Range queries{step.row, lesser(step.row + kRows, piece.written_queries.end)};
        Block::job(step_) = {{piece.batch, step.head, queries, piece.other},
                             piece.written.within(piece.live),
                             rows,
                             p_.sums + (rows - c_.tiles) * (Block::FirstTile::kPanels * Config::kSumBytes),
                             step.flags,
                             more ? State::more : State::last};
        Block::posted(step_).arrive();
      }
      streamed_.full().arrive();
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

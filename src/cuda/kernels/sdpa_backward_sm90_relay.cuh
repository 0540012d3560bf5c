// How the blocks that keep a tile of keys each sum dQ between them.
//
// A tile of queries passes through those blocks in the order of their keys. The first stores its part in f32, the next
// ones add theirs, and the last fetches the sum, adds its own and writes dQ. So nothing is zeroed or converted in a
// pass of its own, and the bits repeat. Three threads take the steps in rotation, and do all the waiting: for the block
// before, and for the memory. They also move the parts, by TMA, unless the heads are wide.
//
// Where the sums are not `ordered`, every block just adds.
#pragma once

#include "cuda/kernels/sdpa_backward_sm90_block.cuh"

namespace fusium::cuda {

/// One step's parts go through buffers in shared memory. wait() returns when the sum has all earlier keys.
template <class T, SdpaBackwardSm90Config C, class Wait>
FUSIUM_DEVICE void move_parts(const SdpaBackwardCommon& c, u32 step, int tile, bool opens, bool closes, Wait wait) {
  using Block = BackwardBlock<T, C>;
  using Buffer = typename Block::SumBuffer;
  constexpr int kPanels = Block::FirstTile::kPanels;

  if (closes) wait();
  FUSIUM_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    const Buffer buffer(step, panel);
    buffer.freed().wait(buffer.parity ^ 1);
    if (closes && !opens) {
      buffer.granted().arrive_expecting(4 * Block::strip_bytes(panel));
      bulk_load(buffer.address(), buffer.granted(), Block::dq_sums(c, tile, panel), 4 * Block::strip_bytes(panel));
    } else {
      buffer.granted().arrive();
    }
  }
  if (!closes) wait();

  FUSIUM_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    const Buffer buffer(step, panel);
    buffer.returned().wait(buffer.parity);
    fence_async_proxy();  // For the warps that have used the buffer.
    if (!closes) {
      bulk_store(Block::dq_sums(c, tile, panel), buffer.address(), 4 * Block::strip_bytes(panel), !opens);
      commit_stores();
      wait_for_stores<0>();
    }
    buffer.freed().arrive();
  }
  if (closes) return;
  finish_stores();
  fence_async_global();
}

/// By one thread.
template <class T, SdpaBackwardSm90Config C>
FUSIUM_DEVICE void relay_sums(const SdpaBackwardCommon& c, u32 relay) {
  using Block = BackwardBlock<T, C>;
  for (u32 step = relay;; step += SdpaBackwardSm90Config::kRelays) {
    Block::posted(step).wait(step / Block::kJobs % 2);
    const typename Block::Job& job = Block::job(step);
    const int number = job.tile;
    if (number < 0) return;
    TileRows& tile = c.tiles[number];
    const Range keys = job.keys;
    const bool opens = (job.flags & GradientStep::kOpens) != 0;
    const bool closes = (job.flags & GradientStep::kCloses) != 0;
    const auto wait_for_earlier_keys = [&] {
      if (opens || !c.ordered) return;
      const TileKeys seen = tile.keys;
      while (seen.meets({load_acquire(&tile.summed), keys.begin}, c.granule_log2)) {
      }
      if constexpr (!Block::kWide) fence_async_global();
    };

    if constexpr (Block::kWide) {
      const typename Block::SumBuffer buffer(step, 0);
      wait_for_earlier_keys();
      buffer.granted().arrive();
      buffer.returned().wait(buffer.parity);
    } else {
      move_parts<T, C>(c, step, number, opens, closes, wait_for_earlier_keys);
    }
    if (!closes && c.ordered) store_release(&tile.summed, keys.end);
  }
}

}  // namespace fusium::cuda

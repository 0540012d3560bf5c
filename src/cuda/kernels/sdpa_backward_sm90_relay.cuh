// How the blocks that keep a tile of keys each sum dQ between them.
//
// A tile of queries passes through those blocks in the order of their keys. The first stores its part in f32, the next
// ones add theirs by TMA, and the last fetches the sum, adds its own and writes dQ. So nothing is zeroed or converted
// in a pass of its own, and the bits repeat. Three threads take the steps in rotation, and do all the waiting: for the
// block before, and for the memory.
#pragma once

#include "cuda/kernels/sdpa_backward_sm90_block.cuh"

namespace fusium::cuda {

/// By one thread.
template <class T, SdpaBackwardSm90Config C>
FUSIUM_DEVICE void relay_sums(const SdpaBackwardCommon& c, u32 relay) {
  using Block = BackwardBlock<T, C>;
  using Config = SdpaBackwardSm90Config;
  using Buffer = typename Block::SumBuffer;
  constexpr int kPanels = Block::FirstTile::kPanels;

  for (u32 step = relay;; step += Config::kRelays) {
    Block::posted(step).wait(step / Block::kJobs % 2);
    const typename Block::Job& job = Block::job(step);
    if (job.tile == nullptr) return;
    const bool opens = (job.flags & GradientStep::kOpens) != 0;
    const bool closes = (job.flags & GradientStep::kCloses) != 0;
    const auto wait_for_earlier_keys = [&] {
      if (opens) return;
      const TileKeys seen = job.tile->keys;
      while (seen.meets({load_acquire(&job.tile->summed), job.keys.begin}, c.granule_log2)) {
      }
      fence_async_global();
    };

    if (closes) wait_for_earlier_keys();
    FUSIUM_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const Buffer buffer(step, panel);
      buffer.freed().wait(buffer.parity ^ 1);
      if (closes && !opens) {
        buffer.granted().arrive_expecting(4 * Block::strip_bytes(panel));
        bulk_load(buffer.address(), buffer.granted(), job.sums + panel * Config::kSumBytes,
                  4 * Block::strip_bytes(panel));
      } else {
        buffer.granted().arrive();
      }
    }
    if (!closes) wait_for_earlier_keys();

    FUSIUM_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const Buffer buffer(step, panel);
      buffer.returned().wait(buffer.parity);
      fence_async_proxy();  // For the warps that have used the buffer.
      if (!closes) {
        bulk_store(job.sums + panel * Config::kSumBytes, buffer.address(), 4 * Block::strip_bytes(panel), !opens);
        commit_stores();
        wait_for_stores<0>();
      }
      buffer.freed().arrive();
    }
    if (closes) continue;
    finish_stores();
    fence_async_global();
    store_release(&job.tile->summed, job.keys.end);
  }
}

}  // namespace fusium::cuda

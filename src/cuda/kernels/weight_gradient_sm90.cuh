// A weight's gradient on Hopper.
//
// One warp loads boxes of dy, and the patches of x that they read, as (pixel, channel); wgmma takes both as they lie.
// The swizzle depends only on the address, so an operand may start at any pixel of a patch: taps share one by starting
// at different ones, and nothing passes through registers.
//
// A consumer thread holds strips * columns / 2 sums, twice if they are flushed: at most 192 of its 232 registers.
#pragma once

#include "cuda/kernels/gradient_target.cuh"
#include "cuda/kernels/pipeline_sm90.cuh"
#include "cuda/kernels/planes.cuh"
#include "cuda/kernels/tile_sm90.cuh"

namespace fusium::cuda {

template <class T, class Out, GradientSm90Config C>
class WeightGradientSm90 {
 public:
  using Params = GradientSm90Params;
  static constexpr int kMaxThreads = 128 * (1 + C.kConsumers);
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    const Ring<> ring(shared_base() + p.stages * C.planes * p.plane_bytes, p.stages);
    if (warp == 0 && elect_one()) {
      prefetch_map(p.x);
      prefetch_map(p.dy);
      ring.init(4 * C.kConsumers);
    }
    synchronize_cluster<1>();
    wait_for_previous_kernel();
    if (warp < 4) {
      release_registers<40>();
      if (warp == 0 && elect_one()) produce(p, ring);
    } else {
      claim_registers<232>();
      consume(p, ring, warp - 4);
    }
  }

 private:
  static constexpr int kRowBytes = 2 * C.panel;
  static constexpr int kDyRowBytes = 2 * C.column_panel();
  static constexpr int kStripPanels = 64 / C.panel;
  static constexpr int kStripSums = C.columns / 2;

  /// A block's part of the gradient, and of the sum. Blocks that read the same pixels are neighbours.
  struct Work {
    FUSIUM_DEVICE explicit Work(const Params& p) : split(static_cast<int>(blockIdx.x)) {
      column = p.column_tiles.take(split) * C.columns;
      FUSIUM_UNROLL
      for (int axis = 2; axis >= 0; --axis) tap[axis] = p.tap_tiles[axis].take(split) * p.tile_taps[axis];
      channel = p.channel_tiles.take(split) * p.tile_channels;
      group = p.groups.take(split);
    }

    int split;  ///< It takes every splits-th box from this one, so that all blocks move through memory together.
    int column;
    int tap[3];
    int channel;
    int group;
  };

  static FUSIUM_DEVICE void produce(const Params& p, Ring<> ring) {
    const Work work(p);
    for (int box = work.split; box < p.box_count; box += p.splits, ring.advance()) {
      int image = box;
      int first[3];
      FUSIUM_UNROLL
      for (int axis = 2; axis >= 0; --axis) first[axis] = p.boxes[axis].take(image) * p.box[axis];
      ring.wait_until_empty();
      ring.full().arrive_expecting(p.arriving_bytes);
#pragma unroll 1
      for (int plane = 0; plane < C.planes; ++plane, image += p.batch) {
        const u32 start = shared_base() + (ring.stage() * C.planes + plane) * p.plane_bytes;
#pragma unroll 1
        for (int i = 0; i < p.patch_count; ++i) {
          const GradientPanel& patch = p.patches[i];
          const auto source = [&](int axis) {
            return p.axes[axis].source(first[axis], work.tap[axis] + patch.tap[axis]);
          };
          tma_load(start + patch.offset, ring.full(), p.x, work.group * p.x_pitch + work.channel + patch.channel,
                   source(2), source(1), source(0), image);
        }
        FUSIUM_UNROLL
        for (int column = 0; column < C.columns; column += C.column_panel()) {
          tma_load(start + p.dy_offset + column * p.steps * 32, ring.full(), p.dy,
                   work.group * p.dy_pitch + work.column + column, first[2], first[1], first[0], image);
        }
      }
    }
  }

  static FUSIUM_DEVICE void consume(const Params& p, Ring<> ring, int warp) {
    const Work work(p);
    const GradientPanel* const panels = p.panels + warp / 4 * C.strips * kStripPanels;
    float sums[C.strips * kStripSums] = {};
    [[maybe_unused]] float totals[C.strips * kStripSums] = {};
    Ring<> released = ring;
#pragma unroll 1
    for (int box = work.split; box < p.box_count; box += p.splits, ring.advance()) {
      ring.wait_until_full();
      pin(sums);
      FUSIUM_UNROLL
      for (int product = first_plane_product(C.planes); product < kPlaneProducts; ++product) {
#pragma unroll 1
        for (int step = 0; step < p.steps; step += 2) {
          multiply(p, panels, ring.stage(), plane_product(product), step, sums);
          if (C.flushes || product > first_plane_product(C.planes) || step > 0 || box == work.split) continue;
          wait_for_products<1>();  // Those of the stage before.
          released.release();
        }
      }
      if constexpr (C.flushes) {
        wait_for_products<0>();
        released.release();
        pin(sums);
        flush(sums, totals);
      }
    }
    wait_for_products<0>();
    pin(sums);

    FUSIUM_UNROLL
    for (int strip = 0; strip < C.strips; ++strip) {
      const int row = warp % 4 * 16;
      const GradientPanel& panel = panels[strip * kStripPanels + row / C.panel];
      bool exists = panel.channel >= 0;
      int tap[3];
      FUSIUM_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        tap[axis] = work.tap[axis] + panel.tap[axis];
        exists &= tap[axis] < p.axes[axis].taps;
      }
      if (!exists) continue;
      store_gradient<Out, C.columns>(p.target, work.split, work.group, tap, work.channel + panel.channel + row % C.panel,
                                     work.column, (C.flushes ? totals : sums) + strip * kStripSums);
    }
  }

  /// Starts the products of two steps, as one group. The descriptors' lower halves are as in SwizzledTile.
  static FUSIUM_DEVICE void multiply(const Params& p, const GradientPanel* panels, int stage, PlanePair pair, int step,
                                     float (&sums)[C.strips * kStripSums]) {
    const u32 start = shared_base() % 0x40000 + stage * C.planes * p.plane_bytes;
    const u32 dy_start = (start + pair.b * p.plane_bytes + p.dy_offset) / 16 + (p.steps * kDyRowBytes << 16);
    const u64 x_high = descriptor_high<kRowBytes>(p.half_step_bytes);
    begin_products();
    FUSIUM_UNROLL
    for (int i = 0; i < 2; ++i, ++step) {
      const u64 b = descriptor_high<kDyRowBytes>() | (dy_start + step * kDyRowBytes);
      const u32 x_start = (start + pair.a * p.plane_bytes + p.step_offsets[step]) / 16;
      FUSIUM_UNROLL
      for (int strip = 0; strip < C.strips; ++strip) {
        const u32 first = panels[strip * kStripPanels].offset;
        const u32 last = panels[(strip + 1) * kStripPanels - 1].offset;
        const u64 a = x_high | (x_start + (first / 16 + ((last - first) << 12)));
        Wgmma<T, C.columns>::template run<Major::mn, Major::mn>(sums + strip * kStripSums, a, b, true);
      }
    }
    commit_products();
  }
};

}  // namespace fusium::cuda

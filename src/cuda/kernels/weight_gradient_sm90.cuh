// A weight's gradient on Hopper.
//
// One warp loads boxes of dy, and the patches of x that they read, which taps share.
//  - With channels last, wgmma takes both as they lie. The swizzle depends only on the address, so an operand may start
//    at any pixel of a patch. That holds for dy too, whose shifted copies make a narrow product wide.
//  - With channels first, the sum runs along dy's rows, as TF32 needs. TMA cannot shift those of x by a pixel, so each
//    thread picks its elements out of the patch.
//
// A consumer thread holds strips * shifts * columns / 2 sums, twice if they are flushed: at most 192 of its 232
// registers.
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
  static constexpr int kStripSums = C.shifts * C.columns / 2;
  static constexpr int kAligned = 16 / sizeof(T);  ///< A channels-first load starts on a multiple of this many pixels.

  /// A block's part of the gradient, and of the sum. Blocks that read the same pixels are neighbours.
  struct Work {
    FUSIUM_DEVICE explicit Work(const Params& p) : split(static_cast<int>(blockIdx.x)) {
      column = p.column_tiles.take(split) * C.columns;
      FUSIUM_UNROLL
      for (int axis = 2; axis >= 0; --axis) tap[axis] = p.tap_tiles[axis].take(split) * p.tile_taps[axis];
      last_shift = C.shifts > 1 ? (p.shift_tiles.take(split) + 1) * C.shifts - 1 : 0;
      channel = p.channel_tiles.take(split) * p.tile_channels;
      group = p.groups.take(split);
    }

    int split;  ///< It takes every splits-th box from this one, so that all blocks move through memory together.
    int column;
    int tap[3];
    int last_shift;  ///< The tap that reads the first lines of dy.
    int channel;
    int group;
  };

  static FUSIUM_DEVICE void load(u32 target, Barrier done, const TensorMap& map, int channel, const int (&at)[3],
                                 int image) {
    const int width = C.channels_first() ? at[2] & -kAligned : at[2];
    tma_load(target, done, map, C.channels_first() ? width : channel, C.channels_first() ? channel : width, at[1],
             at[0], image);
  }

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
          load(start + patch.offset, ring.full(), p.x, work.group * p.x_pitch + work.channel + patch.channel,
               {source(0), source(1), source(2)}, image);
        }
        FUSIUM_UNROLL
        for (int column = 0; column < C.columns; column += C.column_panel()) {
          load(start + p.dy_offset + column * p.steps * 32, ring.full(), p.dy,
               work.group * p.dy_pitch + work.column + column,
               {first[0], C.shifts > 1 ? first[1] - p.shifted.source(0, work.last_shift) : first[1], first[2]}, image);
        }
      }
    }
  }

  // In both of these, multiply() starts the products of two steps. The descriptors' lower halves are as in
  // SwizzledTile.
  class ChannelsLast {
   public:
    FUSIUM_DEVICE ChannelsLast(const Params& p, const GradientPanel* panels, const Work&, int)
        : p_(p), panels_(panels) {}

    FUSIUM_DEVICE void multiply(u32 x, u32 dy, int step, float* sums) const {
      const u32 dy_start = dy % 0x40000 / 16 + (p_.dy_panel_bytes << 12);
      const u64 x_high = descriptor_high<kRowBytes>(p_.half_step_bytes);
      begin_products();
      FUSIUM_UNROLL
      for (int i = 0; i < 2; ++i, ++step) {
        const u64 b = descriptor_high<kDyRowBytes>() | (dy_start + step * kDyRowBytes);
        const u32 x_start = (x % 0x40000 + p_.step_offsets[step]) / 16;
        FUSIUM_UNROLL
        for (int strip = 0; strip < C.strips; ++strip) {
          const u32 first = panels_[strip * kStripPanels].offset;
          const u32 second = panels_[strip * kStripPanels + lesser(kStripPanels - 1, 1)].offset;
          const u64 a = x_high | (x_start + (first / 16 + ((second - first) << 12)));
          Wgmma<T, C.shifts * C.columns>::template run<Major::mn, Major::mn>(sums + strip * kStripSums, a, b, true);
        }
      }
      commit_products();
    }

   private:
    const Params& p_;
    const GradientPanel* panels_;
  };

  class ChannelsFirst {
   public:
    /// `row` is the warp's first in a strip.
    FUSIUM_DEVICE ChannelsFirst(const Params& p, const GradientPanel* panels, const Work& work, int row)
        : p_(p), panels_(panels + row / C.panel) {
      const int skew = p.axes[2].source(0, work.tap[2]) & (kAligned - 1);
      own_ = (row % C.panel + lane_index() / 4) * p.channel_bytes + skew * sizeof(T) +
             lane_index() % 4 * 4 * p.axes[2].stride;
    }

    /// Two fragments take turns: one is read while the other's product runs.
    FUSIUM_DEVICE void multiply(u32 x, u32 dy, int step, float* sums) {
      constexpr u32 kLineSteps = C.line_bytes / 32;
      FUSIUM_UNROLL
      for (int i = 0; i < 2 * C.strips; ++i) {
        const u32 at = step + i / C.strips;
        const int strip = i % C.strips;
        u32(&fragment)[4] = fragments_[i % 2];
        wait_for_products<1>();
        pin(fragment);
        const u32 start = x + p_.step_offsets[at] + panels_[strip * kStripPanels].offset;
        FUSIUM_UNROLL
        for (int j = 0; j < 4; ++j)
          fragment[j] = word_at(own_ + (start + j % 2 * 8 * p_.channel_bytes + j / 2 * p_.half_step_bytes));
        pin(fragment);
        const u32 line = dy % 0x40000 + at / kLineSteps * C.columns * C.line_bytes + at % kLineSteps * 32;
        begin_products();
        Wgmma<T, C.columns>::template run<Major::k>(sums + strip * kStripSums, fragment,
                                                    descriptor_high<C.line_bytes>() | line / 16, true);
        commit_products();
      }
    }

   private:
    FUSIUM_DEVICE u32 word_at(u32 address) const {
      if constexpr (sizeof(T) == 4) {
        return shared_at<u32>(address);
      } else {
        return __byte_perm(shared_at<u16>(address), shared_at<u16>(address + 2 * p_.axes[2].stride), 0x5410);
      }
    }

    const Params& p_;
    const GradientPanel* panels_;
    u32 own_;
    u32 fragments_[2][4] = {};
  };

  static FUSIUM_DEVICE void consume(const Params& p, Ring<> ring, int warp) {
    const Work work(p);
    const GradientPanel* const panels = p.panels + warp / 4 * C.strips * kStripPanels;
    float sums[C.strips * kStripSums] = {};
    [[maybe_unused]] float totals[C.strips * kStripSums] = {};
    Select<C.channels_first(), ChannelsFirst, ChannelsLast> operands(p, panels, work, warp % 4 * 16);
    Ring<> released = ring;
#pragma unroll 1
    for (int box = work.split; box < p.box_count; box += p.splits, ring.advance()) {
      ring.wait_until_full();
      pin(sums);
      FUSIUM_UNROLL
      for (int product = first_plane_product(C.planes); product < kPlaneProducts; ++product) {
#pragma unroll 1
        for (int step = 0; step < p.steps; step += 2) {
          const PlanePair pair = plane_product(product);
          const u32 stage = shared_base() + ring.stage() * C.planes * p.plane_bytes;
          operands.multiply(stage + pair.a * p.plane_bytes, stage + pair.b * p.plane_bytes + p.dy_offset, step, sums);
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
      FUSIUM_UNROLL
      for (int shift = 0; shift < C.shifts; ++shift) {
        if (C.shifts > 1) tap[1] = work.last_shift - shift;
        if (tap[1] >= p.shifted.taps) continue;
        store_gradient<Out, C.columns>(p.target, work.split, work.group, tap,
                                       work.channel + panel.channel + row % C.panel, work.column,
                                       (C.flushes ? totals : sums) + strip * kStripSums + shift * C.columns / 2);
      }
    }
  }
};

}  // namespace fusium::cuda

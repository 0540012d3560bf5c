// Outputs that TMA cannot describe, on their way through shared memory.
//
// L2 takes several times as long over part of a sector as over a whole one, and stores from the accumulators' layout
// leave few of them whole. So consumers write a tile into a mirror, in which every element has the alignment that it
// has in the output. Two spare warps, or the consumers, then copy each contiguous run: its whole sectors as vectors or
// in bulk, and its two ends by elements.
#pragma once

#include "cuda/kernels/conv_block.cuh"
#include "cuda/kernels/conv_sm90_config.hpp"
#include "cuda/kernels/pipeline_sm90.cuh"

namespace fusium::cuda {

template <class Out, EpilogueConfig E, class Block>
class Mirror {
 public:
  static constexpr int kMovers = 2;

  FUSIUM_DEVICE Mirror(const Block& block, const ConvTile& tile, int stage)
      : block_(block),
        layout_(block.p.mirror),
        tile_(tile),
        channel_(tile.group * block.p.output.form.group_out() + tile.column),
        corner_(static_cast<Out*>(y().data) + y().offset_of(tile.first) + channel_ * y().strides[4]),
        start_(block.slab_at(stage) + static_cast<u32>(reinterpret_cast<u64>(corner_)) % 16) {}

  FUSIUM_DEVICE void store(const OutputBlock<E>& site, const float (&values)[E.block_columns / 2]) const {
    const int pitch = E.store == Access::mirror_channels_last ? kSize : layout_.pitches[4];
    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      u32 row = start_ + (site.channel - channel_ + lane_column()) * pitch;
      FUSIUM_UNROLL
      for (int d = 0; d < 4; ++d) row += (site.rows[half].pixel.at[d] - tile_.first.at[d]) * layout_.pitches[d];
      const int columns = site.rows[half].exists ? site.columns - lane_column() : 0;
      FUSIUM_UNROLL
      for (int i = 0; i < E.block_columns / 2; ++i) {
        if (half_of(i) != half) continue;
        store_shared<kSize>(row + column_of(i) * pitch, Packet<Out, 1>::of(values + i).words[0],
                            (E.whole_blocks ? 0 : column_of(i)) < columns);
      }
    }
  }

  /// By each of `movers` warps. Afterwards its runs may be overwritten.
  FUSIUM_DEVICE void move_share(int mover, int movers) const {
#pragma unroll 1
    for (int first = mover; first < layout_.run_count; first += 32 * movers) move(first, movers);
    commit_stores();
    wait_for_stores<0>();
    __syncwarp();
  }

  /// By each of the spare warps. A stage is full when consumers may use it, and empty when they have written it.
  static FUSIUM_DEVICE void move_all(const Block& block, int mover) {
    Ring<> ring = block.slab_ring();
    for (int i = 0; i < block.p.slabs.count; ++i, ring.advance()) arrive_by_warp(ring.full());
    ring = block.slab_ring();
    block.for_each_tile([&](const ConvTile& tile) {
      const Mirror mirror(block, tile, ring.stage());
      ring.wait_until_drained();
      mirror.move_share(mover, kMovers);
      arrive_by_warp(ring.full());
      ring.advance();
    });
  }

 private:
  static constexpr int kSize = sizeof(Out);
  static constexpr int kWarpBytes = 32 * 16;  ///< A bulk copy takes longer to start than a warp does to move this.
  static constexpr int kAtOnce = 4;

  FUSIUM_DEVICE const TensorRef& y() const { return block_.p.output.y; }

  /// Each lane finds one of the mover's next 32 runs.
  FUSIUM_DEVICE void move(int first, int movers) const {
    const ConvForm& form = block_.p.output.form;
    const auto lane = static_cast<int>(fresh_lane_index());
    int rest = first + movers * lane;
    bool exists = rest < layout_.run_count;
    Out* target = corner_;
    u32 source = start_;
    int bytes = 0;
    FUSIUM_UNROLL
    for (int d = 4; d >= 0; --d) {
      const int left = d == 4   ? form.outputs_of(tile_.group) - tile_.column
                       : d == 0 ? form.batch - tile_.first.at[0]
                                : form.axes[greater(d - 1, 0) % 3].out - tile_.first.at[d % 4];
      const int at = layout_.runs[d].take(rest);
      exists &= at < left;
      target += at * y().strides[d];
      source += at * layout_.pitches[d];
      if (d == layout_.run_axis) bytes = lesser(left, layout_.run_size) * layout_.pitches[d];
    }
    bytes = exists ? bytes : 0;
    source = exists ? source : start_;
    const int head = lesser(-static_cast<int>(reinterpret_cast<u64>(target)) & 31, bytes);
    const int middle = (bytes - head) & ~31;
    if (middle > kWarpBytes) bulk_store(reinterpret_cast<u8*>(target) + head, source + head, middle, false);
    __syncwarp();

    const u32 parts = head | (bytes - head - middle) << 5 | middle << 10;
#pragma unroll 1
    for (int run = 0; run < 32 && first + movers * run < layout_.run_count; run += kAtOnce) {
      Share shares[kAtOnce];
      FUSIUM_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        shares[i].load(__shfl_sync(kWholeWarp, source, run + i), __shfl_sync(kWholeWarp, parts, run + i), lane);
      FUSIUM_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        shares[i].store(reinterpret_cast<u8*>(__shfl_sync(kWholeWarp, reinterpret_cast<u64>(target), run + i)));
    }
  }

  /// A lane's part of a run: a vector of the middle, and an element of the head or, for the upper lanes, the tail.
  struct Share {
    uint4 vector;
    u32 element;
    int vector_at;  ///< Negative if there is none.
    int element_at;

    FUSIUM_DEVICE void load(u32 source, u32 parts, int lane) {
      const auto head = static_cast<int>(parts % 32);
      const auto middle = static_cast<int>(parts >> 10);
      const int own = lane % 16 * kSize;
      vector_at = 16 * lane < middle && middle <= kWarpBytes ? head + 16 * lane : -1;
      element_at = own >= static_cast<int>((parts >> lane / 16 * 5) % 32) ? -1 : own + lane / 16 * (head + middle);
      vector = shared_at<uint4>((source + greater(vector_at, 0)) & ~15);
      element = shared_at<Select<kSize == 2, u16, u32>>(source + greater(element_at, 0));
    }

    FUSIUM_DEVICE void store(u8* target) const {
      store_global<16>(target + vector_at, &vector.x, vector_at >= 0);
      store_global<kSize>(target + element_at, &element, element_at >= 0);
    }
  };

  const Block& block_;
  const MirrorLayout& layout_;
  const ConvTile& tile_;
  int channel_;
  Out* corner_;
  u32 start_;
};

}  // namespace fusium::cuda

// The shared memory of the sm90 matrix kernel, and the warps that fill it.
#pragma once

#include "cuda/kernels/conv_block.cuh"
#include "cuda/kernels/conv_sm90_config.hpp"
#include "cuda/kernels/pipeline_sm90.cuh"
#include "cuda/kernels/tile_sm90.cuh"

namespace fusium::cuda {

/// What all of a block's warps know.
template <class T, ConvSm90Config C, class Params>
struct ConvBlock {
  static constexpr int kColumns = C.columns;
  static constexpr int kProducerWarps = C.producer_warps();
  static constexpr int kChunk = C.chunk_bytes / sizeof(T);
  static constexpr int kPlanes = C.planes();
  static constexpr bool kOneRing = C.one_ring();
  static constexpr int kStageBytes = C.stage_bytes();
  template <bool kAcross, int kRows>
  using Tile = Select<kAcross, SwizzledTile<T, kChunk, kRows>, SwizzledTile<T, kRows, kChunk, C.chunk_bytes>>;
  using WeightTile = Tile<C.weight_across, C.columns>;

  const Params& p;

  static FUSIUM_DEVICE int consumer_warps() { return static_cast<int>(blockDim.x / 32) - kProducerWarps; }
  static FUSIUM_DEVICE int rank() { return static_cast<int>(blockIdx.x % C.cluster); }

  FUSIUM_DEVICE Ring<> ring(int index, int stages) const {
    return Ring<>(shared_base() + p.barrier_offset + index * 16 * ConvSm90Config::kMaxStages, stages);
  }
  FUSIUM_DEVICE Ring<> patch_ring() const { return ring(0, p.patch_stages); }
  FUSIUM_DEVICE Ring<> raw_ring() const { return ring(1, p.raw_stages); }
  FUSIUM_DEVICE Ring<> weight_ring() const { return kOneRing ? patch_ring() : ring(2, p.weight_stages); }
  FUSIUM_DEVICE Ring<> slab_ring() const { return ring(3, p.slabs.count); }

  FUSIUM_DEVICE u32 slab_at(int stage) const { return shared_base() + p.slabs.offset + stage * p.slabs.stride; }
  FUSIUM_DEVICE u32 patch_at(int stage) const { return shared_base() + stage * p.patch.stride; }
  FUSIUM_DEVICE u32 raw_at(int stage) const { return patch_at(p.patch_stages + stage); }
  FUSIUM_DEVICE WeightTile weight_tile(int stage, int tap, int plane) const {
    return WeightTile(p.weight_offset, (stage * C.stage_taps + tap) * kPlanes + plane);
  }

  FUSIUM_DEVICE void init_patches() const {
    prefetch_map(p.x);
    if constexpr (!kOneRing) patch_ring().init(consumer_warps(), C.transposes ? 4 : 1);
    if constexpr (C.transposes) raw_ring().init(4);
  }

  FUSIUM_DEVICE void init_weights() const {
    prefetch_map(p.weight);
    weight_ring().init(consumer_warps() * C.cluster, kOneRing ? 2 : 1);
  }

  static FUSIUM_DEVICE u32 first_index() { return blockIdx.x / C.cluster; }
  static FUSIUM_DEVICE u32 index_step() { return gridDim.x / C.cluster; }
  FUSIUM_DEVICE ConvTile tile_at(u32 index) const {
    return p.schedule.at(static_cast<int>(index), C.cluster, rank(), C.columns);
  }

  template <class Body>
  FUSIUM_DEVICE void for_each_tile(Body body) const {
#pragma unroll 1
    for (u32 index = first_index(); index < static_cast<u32>(p.schedule.count); index += index_step())
      body(tile_at(index));
  }

  FUSIUM_DEVICE Row row_at(const ConvTile& tile, int index) const {
    Row row{.pixel = p.schedule.place_of(index), .exists = true};
    row.exists = row.pixel.at[0] < p.schedule.box[0].value;
    FUSIUM_UNROLL
    for (int d = 0; d < 4; ++d) {
      row.pixel.at[d] += tile.first.at[d];
      row.exists =
          row.exists && row.pixel.at[d] < (d == 0 ? p.output.form.batch : p.output.form.axes[greater(d - 1, 0)].out);
    }
    return row;
  }
};

/// Consumers touch global memory only after a load has arrived, so only these wait for the previous kernel.
template <class T, ConvSm90Config C, class Chain>
struct ConvProducers {
  using Block = ConvBlock<T, C, ConvSm90Params<typename Chain::Params>>;

  static constexpr bool kWidthFirst = C.transposes || C.x_across;

  const Block& block;

  FUSIUM_DEVICE void load_patches() const {
    const auto& p = block.p;
    const ConvAxis(&axes)[3] = p.output.form.axes;
    Ring<> ring = C.transposes ? block.raw_ring() : block.patch_ring();
    wait_for_previous_kernel();
    block.for_each_tile([&](const ConvTile& tile) {
      for_each_patch([&](int depth, int height, int width, int channel) {
        ring.wait_until_empty();
        if (elect_one()) {
          ring.full().arrive_expecting(p.patch.bytes);
          u32 target = C.transposes ? block.raw_at(ring.stage()) : block.patch_at(ring.stage());
          const int c = tile.group * p.group_pitch + channel;
          int w = axes[2].source(tile.first.at[3], width) - p.patch.skew;
#pragma unroll 1
          for (int piece = 0; piece < p.patch.pieces;
               ++piece, w += p.patch.piece_step, target += p.patch.width.value * C.chunk_bytes) {
            tma_load(target, ring.full(), p.x, kWidthFirst ? w : c, kWidthFirst ? c : w,
                     axes[1].source(tile.first.at[2], height), axes[0].source(tile.first.at[1], depth),
                     tile.first.at[0]);
          }
        }
        __syncwarp();
        ring.advance();
      });
      Chain::for_each_stream(
          p.chain, [&](const TensorRef& operand, int element_bytes) { prefetch(tile, operand, element_bytes); });
    });
  }

  /// Each block of a cluster loads its share of the columns into all of them.
  FUSIUM_DEVICE void load_weights() const {
    if (!elect_one()) return;
    const auto& p = block.p;
    const ConvAxis(&axes)[3] = p.output.form.axes;
    const int share = Block::rank() * (C.columns / C.cluster);
    Ring<> ring = block.weight_ring();
    wait_for_previous_kernel();
    block.for_each_tile([&](const ConvTile& tile) {
      for_each_patch([&](int depth, int height, int width, int channel) {
        const int first_tap = (depth * axes[1].taps + height) * axes[2].taps + width;
#pragma unroll 1
        for (int tap = first_tap; tap < first_tap + C.patch_taps; tap += C.stage_taps) {
          ring.wait_until_empty();
          ring.full().arrive_expecting(Block::kStageBytes);
#pragma unroll 1
          for (int i = 0; i < C.stage_taps * Block::kPlanes; ++i) {
            const u32 target = block.weight_tile(ring.stage(), 0, i).panel(0) + share * C.chunk_bytes;
            if constexpr (C.weight_across) {
              FUSIUM_UNROLL
              for (int column = 0; column < C.columns / C.cluster; column += 64) {
                tma_load<C.cluster>(target + column * C.chunk_bytes, ring.full(), p.weight,
                                    tile.column + share + column, channel, 0, tile.group, 0);
              }
            } else {
              tma_load<C.cluster>(target, ring.full(), p.weight, channel, tile.column + share, tap + i / Block::kPlanes,
                                  tile.group, i % Block::kPlanes);
            }
          }
          ring.advance();
        }
      });
    });
  }

  /// By four warps. A line arrives as (channel, width), and becomes swizzled rows of 64 bytes of channels.
  FUSIUM_DEVICE void transpose_patches(int warp) const {
    const PatchLayout& layout = block.p.patch;
    const int pixels = layout.lines * layout.width.value;
    const int channel_pitch = layout.width.value * sizeof(T);
    const auto source_of = [&](int pixel) {
      const int within = layout.width.take(pixel);
      return pixel * channel_pitch * Block::kChunk + within * static_cast<int>(sizeof(T));
    };
    Ring<> raw = block.raw_ring();
    Ring<> patches = block.patch_ring();
    block.for_each_tile([&](const ConvTile&) {
#pragma unroll 1
      for (int patch = 0; patch < layout.count; ++patch) {
        raw.wait_until_full();
        patches.wait_until_empty();
        const u32 source = block.raw_at(raw.stage());
        const u32 target = block.patch_at(patches.stage());
        if constexpr (sizeof(T) == 2) {
#pragma unroll 1
          for (int first = 16 * warp; first < pixels; first += 64) {
            u32 r[2][4];
            const auto pixel = [&](int i) { return lesser(first + 8 * i, pixels - 8); };
            FUSIUM_UNROLL
            for (int i = 0; i < 2; ++i)
              load_matrices<true>(r[i], source + source_of(pixel(i)) + lane_index() * channel_pitch);
            FUSIUM_UNROLL
            for (int i = 0; i < 2; ++i)
              store_matrices(swizzle<64>(target + (pixel(i) + lane_index() % 8) * 64 + lane_index() / 8 * 16), r[i]);
          }
        } else {
#pragma unroll 1
          for (int half = 32 * warp + lane_index(); half < 2 * round_up(pixels, 32); half += 128) {
            // Warps take 32 pixels by 8 channels.
            const int pixel = lesser(half / 64 * 32 + half % 32, pixels - 1);
            const int channel = half / 32 % 2 * 8;
            u32 r[8];
            FUSIUM_UNROLL
            for (int i = 0; i < 8; ++i)
              r[i] = shared_at<u32>(source + source_of(pixel) + (channel + i) * channel_pitch);
            FUSIUM_UNROLL
            for (int i = 0; i < 8; i += 4)
              shared_at<uint4>(swizzle<64>(target + pixel * 64 + 4 * (channel + i))) =
                  make_uint4(r[i], r[i + 1], r[i + 2], r[i + 3]);
          }
        }
        __syncwarp();
        arrive_by_warp(patches.full());
        patches.advance();
        raw.release();
      }
    });
  }

 private:
  /// Calls body(first tap along each axis, first channel).
  template <class Body>
  FUSIUM_DEVICE void for_each_patch(Body body) const {
    const PatchLayout& layout = block.p.patch;
#pragma unroll 1
    for (int patch = 0; patch < layout.count; ++patch) {
      int rest = patch;
      const int width = layout.outer_taps[2].take(rest);
      const int height = layout.outer_taps[1].take(rest);
      const int depth = layout.outer_taps[0].take(rest);
      body(depth, height, width, rest * Block::kChunk);
    }
  }

  /// Brings a tile of a post-op's operand into L2. The producer is just a few stages ahead of the epilogue by now.
  FUSIUM_DEVICE void prefetch(const ConvTile& tile, const TensorRef& operand, int element_bytes) const {
    const ConvForm& form = block.p.output.form;
    if (form.transposed) return;
    const int columns = lesser(form.outputs_of(tile.group) - tile.column, C.columns);
    const int rows = Block::consumer_warps() * 16 * C.strips;
    const int run = 64 / element_bytes;
    const bool along_channels = operand.strides[4] == 1;
    if (!along_channels && (operand.strides[3] != 1 || operand.strides[4] == 0)) return;
    // Neighbouring lanes take neighbouring runs.
    const int across = along_channels ? 8 : 4;
    const int inner = lane_index() % across * run;
    const int outer = lane_index() / across;
#pragma unroll 1
    for (int index = along_channels ? outer : inner; index < rows; index += along_channels ? 4 : 4 * run) {
      const Row row = block.row_at(tile, index);
      const u8* start = static_cast<const u8*>(operand.data) + operand.offset_of(row.pixel) * element_bytes;
#pragma unroll 1
      for (int column = along_channels ? inner : outer; row.exists && column < columns;
           column += along_channels ? 8 * run : 8) {
        prefetch_to_l2(start +
                       (tile.group * form.group_out() + tile.column + column) * operand.strides[4] * element_bytes);
      }
    }
    __syncwarp();
  }
};

}  // namespace fusium::cuda

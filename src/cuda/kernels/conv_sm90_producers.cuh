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
  int team = 0;

  /// Those that share a tile.
  FUSIUM_DEVICE int consumer_warps() const {
    return p.teams > 1 ? 4 : static_cast<int>(blockDim.x / 32) - kProducerWarps;
  }
  static FUSIUM_DEVICE int rank() { return static_cast<int>(blockIdx.x % C.cluster); }

  FUSIUM_DEVICE Ring<> ring(int index, int stages, int first = 0) const {
    return Ring<>(shared_base() + p.barrier_offset + 16 * (index * ConvSm90Config::kMaxStages + first), stages);
  }
  FUSIUM_DEVICE Ring<> patch_ring() const { return ring(0, p.patch_stages); }
  FUSIUM_DEVICE Ring<> raw_ring() const { return ring(1, p.raw_stages); }
  FUSIUM_DEVICE Ring<> weight_ring() const { return kOneRing ? patch_ring() : ring(2, p.weight_stages); }
  FUSIUM_DEVICE Ring<> slab_ring() const { return ring(3, p.slabs.count, team * p.slabs.count); }

  FUSIUM_DEVICE u32 spare_word() const { return shared_base() + p.barrier_offset + ConvSm90Config::kBarrierBytes - 4; }
  FUSIUM_DEVICE u32 slab_at(int stage) const {
    return shared_base() + p.slabs.offset + (team * p.slabs.count + stage) * p.slabs.stride;
  }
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

  /// Of a team's tiles.
  FUSIUM_DEVICE u32 first_index() const { return (blockIdx.x + team * gridDim.x) / C.cluster; }
  FUSIUM_DEVICE u32 index_step() const { return p.teams * gridDim.x / C.cluster; }
  FUSIUM_DEVICE ConvTile tile_at(u32 index) const {
    return p.schedule.at(static_cast<int>(index), C.cluster, rank(), C.columns);
  }

  /// The block's or, with kOwn, the team's.
  template <bool kOwn = false, class Body>
  FUSIUM_DEVICE void for_each_tile(Body body) const {
#pragma unroll 1
    for (u32 index = first_index(); index < static_cast<u32>(p.schedule.count);
         index += kOwn ? index_step() : gridDim.x / C.cluster)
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

/// Consumers touch global memory only after a load has arrived, so only these wait for the previous kernel. Before
/// that, the first row and column of tiles ask L2 for their first chunks: it stays coherent, whoever still writes them.
template <class T, ConvSm90Config C, class Chain>
struct ConvProducers {
  using Block = ConvBlock<T, C, ConvSm90Params<typename Chain::Params>>;

  static constexpr bool kWidthFirst = C.transposes || C.x_across;

  const Block& block;

  FUSIUM_DEVICE void load_patches() const {
    const auto& p = block.p;
    const ConvAxis(&axes)[3] = p.output.form.axes;
    Ring<> ring = C.transposes ? block.raw_ring() : block.patch_ring();
    if (const ConvTile first = block.tile_at(block.first_index()); first.column == 0 && elect_one()) {
      const int w = axes[2].source(first.first.at[3], 0) - p.patch.skew;
#pragma unroll 1
      for (int chunk = 0; chunk < p.early_patches; ++chunk) {
        const int c = first.group * p.group_pitch + chunk * Block::kChunk;
        tma_prefetch(p.x, kWidthFirst ? w : c, kWidthFirst ? c : w, axes[1].source(first.first.at[2], 0),
                     axes[0].source(first.first.at[1], 0), first.first.at[0]);
      }
    }
    __syncwarp();
    block.for_each_tile([&](const ConvTile& tile) {
      if (elect_one()) {
        for_each_patch([&](int depth, int height, int width, int channel) {
          ring.wait_until_empty();
          ring.full().arrive_expecting(p.patch.bytes);
          u32 target = C.transposes ? block.raw_at(ring.stage()) : block.patch_at(ring.stage());
          const int c = tile.group * p.group_pitch + channel;
          int w = axes[2].source(tile.first.at[3], width) - p.patch.skew;
          int pieces = p.patch.pieces;
#pragma unroll 1
          do {
            tma_load(target, ring.full(), p.x, kWidthFirst ? w : c, kWidthFirst ? c : w,
                     axes[1].source(tile.first.at[2], height), axes[0].source(tile.first.at[1], depth),
                     tile.first.at[0]);
            w += p.patch.piece_step;
            target += p.patch.width.value * C.chunk_bytes;
          } while (--pieces > 0);
          ring.advance();
        });
      }
      __syncwarp();
      Chain::template for_each_operand<false>(
          p.chain, [&](const TensorRef& operand, int element_bytes) { prefetch(tile, operand, element_bytes); });
      Chain::template for_each_operand<true>(p.chain, [&](const TensorRef& operand, int element_bytes) {
        prefetch_channels(tile, operand, element_bytes);
      });
      __syncwarp();
    });
    commit_copies();
    wait_for_copies<0>();
  }

  /// Each block of a cluster loads its share of the columns, or of the channels if those lie apart, into all of them.
  FUSIUM_DEVICE void load_weights() const {
    if (!elect_one()) return;
    const auto& p = block.p;
    const ConvAxis(&axes)[3] = p.output.form.axes;
    const int share = Block::rank() * ((C.weight_across ? Block::kChunk : C.columns) / C.cluster);
    Ring<> ring = block.weight_ring();
    const ConvTile first = block.tile_at(block.first_index());
    const Pixel& corner = first.first;
    if ((corner.at[0] | corner.at[1] | corner.at[2] | corner.at[3]) == 0) {
#pragma unroll 1
      for (int chunk = 0; chunk < p.early_weights; ++chunk) {
        for (int part = 0; part < C.columns; part += C.columns / C.cluster)
          tma_prefetch(p.weight, chunk * Block::kChunk, first.column + part, 0, first.group, 0);
      }
    }
    block.for_each_tile([&](const ConvTile& tile) {
      for_each_patch([&](int depth, int height, int width, int channel) {
        const int first_tap = (depth * axes[1].taps + height) * axes[2].taps + width;
#pragma unroll 1
        for (int tap = 0; tap < C.patch_taps; tap += C.stage_taps) {
          ring.wait_until_empty();
          ring.full().arrive_expecting(Block::kStageBytes);
#pragma unroll 1
          for (int i = 0; i < C.stage_taps * Block::kPlanes; ++i) {
            const u32 target = block.weight_tile(ring.stage(), 0, i).panel(0) +
                               share * (C.weight_across ? kPanelBytes : C.chunk_bytes);
            if constexpr (C.weight_across) {
              FUSIUM_UNROLL
              for (int column = 0; column < C.columns; column += 64) {
                tma_load<C.cluster>(target + column * C.chunk_bytes, ring.full(), p.weight, tile.column + column,
                                    channel + share, 0, tile.group, 0);
              }
            } else {
              tma_load<C.cluster>(target, ring.full(), p.weight, channel, tile.column + share,
                                  first_tap + tap + i / Block::kPlanes, tile.group, i % Block::kPlanes);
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
  /// Calls body(first tap along each axis, first channel). One thread issues an instruction only every few cycles, and
  /// a small tile's stage lasts about 200, so there is no division here, and one tap has a loop of its own.
  template <class Body>
  FUSIUM_DEVICE void for_each_patch(Body body) const {
    const PatchLayout& layout = block.p.patch;
    wait_for_previous_kernel();
    if (layout.count == layout.chunks) {
#pragma unroll 1
      for (int chunk = 0; chunk < layout.chunks; ++chunk) body(0, 0, 0, chunk * Block::kChunk);
      return;
    }
#pragma unroll 1
    for (int chunk = 0; chunk < layout.chunks; ++chunk) {
#pragma unroll 1
      for (int depth = 0; depth < layout.outer_taps[0]; ++depth) {
#pragma unroll 1
        for (int height = 0; height < layout.outer_taps[1]; ++height) {
#pragma unroll 1
          for (int width = 0; width < layout.outer_taps[2]; ++width) body(depth, height, width, chunk * Block::kChunk);
        }
      }
    }
  }

  /// Brings a tile's part of a bias into L1, or each block of the epilogue would wait for memory in turn. A copy that
  /// nobody reads does that without holding up this warp.
  FUSIUM_DEVICE void prefetch_channels(const ConvTile& tile, const TensorRef& operand, int element_bytes) const {
    const ConvForm& form = block.p.output.form;
    const int column = lane_index() * 8;
    if (form.transposed || column >= lesser(form.outputs_of(tile.group) - tile.column, C.columns)) return;
    const i64 offset = (tile.group * form.group_out() + tile.column + column) * operand.strides[4] * element_bytes;
    const u8* const element = static_cast<const u8*>(operand.data) + offset;
    copy_async_or_zeros<4>(block.spare_word(), element - reinterpret_cast<u64>(element) % 4, true);
  }

  /// Brings a tile of a post-op's operand into L2. The producer is just a few stages ahead of the epilogue by now.
  FUSIUM_DEVICE void prefetch(const ConvTile& tile, const TensorRef& operand, int element_bytes) const {
    const ConvForm& form = block.p.output.form;
    if (form.transposed) return;
    const int columns = lesser(form.outputs_of(tile.group) - tile.column, C.columns);
    const int rows = block.consumer_warps() * 16 * C.strips;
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

// Outputs on their way through shared memory, so that consumers never wait for global memory.
//
// A slab is all of a tile's rows by one block of columns. One thread keeps a ring of them turning: it stores each by
// TMA once the consumers have written it, and offers it again, loaded with the next part of a post-op's operand if one
// is staged.
#pragma once

#include "cuda/kernels/conv_block.cuh"
#include "cuda/kernels/conv_sm90_config.hpp"
#include "cuda/kernels/pipeline_sm90.cuh"
#include "cuda/kernels/tile_sm90.cuh"

namespace fusium::cuda {

/// One strip's block of a slab.
template <class Out, EpilogueConfig E>
class SlabBlock : public OutputBlock<E> {
  using Base = OutputBlock<E>;
  static constexpr int kCount = Base::kCount;
  static constexpr int kSize = sizeof(Out);
  static constexpr bool kFirst = E.store == Access::slab_channels_first;

 public:
  FUSIUM_DEVICE SlabBlock(const Base& block, const SlabLayout& layout, const Divisor& box_width, u32 slab,
                          int first_row)
      : Base(block), layout_(layout), box_width_(box_width), slab_(slab), first_row_(first_row) {}

  template <class T, Access kAccess>
  FUSIUM_DEVICE void load(const TensorRef& tensor, float (&values)[kCount]) const {
    if constexpr (kAccess != E.store) {
      Base::template load<T, kAccess>(tensor, values);
    } else if constexpr (kSize == 2) {
      for_each_address([&](u32 address, int first) {
        Packet<Out, 8> packet;
        load_matrices<kFirst>(packet.words, address);
        FUSIUM_UNROLL
        for (int i = 0; i < 8; ++i) values[first + i] = packet[i];
      });
    } else {
      for_each_address([&](u32 address, int i) {
        if constexpr (kFirst) {
          values[i] = shared_at<float>(address);
        } else {
          const float2 pair = shared_at<float2>(address);
          values[i] = pair.x;
          values[i + 1] = pair.y;
        }
      });
    }
  }

  FUSIUM_DEVICE void store(const float (&values)[kCount]) const {
    for_each_address([&](u32 address, int i) {
      if constexpr (kSize == 2) {
        store_matrices<kFirst>(address, Packet<Out, 8>::of(values + i).words);
      } else if constexpr (kFirst) {
        shared_at<float>(address) = values[i];
      } else {
        shared_at<float2>(address) = make_float2(values[i], values[i + 1]);
      }
    });
  }

 private:
  /// Calls body(address, first register): for four 8 x 8 matrices of a 16-bit type, and else for an element or a pair.
  template <class Body>
  FUSIUM_DEVICE void for_each_address(Body body) const {
    const int lane = lane_index();
    if constexpr (kSize == 2) {
      const u32 start = kFirst ? offset_of(lane & 8, lane % 8 + lane / 16 * 8) : offset_of(lane % 16, lane / 16 * 8);
      FUSIUM_UNROLL
      for (int first = 0; first < kCount; first += 8) body(address_of(start, column_of(first)), first);
    } else {
      const u32 starts[2] = {offset_of(lane_row(0), lane_column()), offset_of(lane_row(1), lane_column())};
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; i += kFirst ? 1 : 2) body(address_of(starts[half_of(i)], column_of(i)), i);
    }
  }

  FUSIUM_DEVICE int column_pitch() const { return kFirst ? layout_.piece_width.value * kSize : kSize; }

  FUSIUM_DEVICE u32 offset_of(int row, int column) const {
    row += first_row_;
    if constexpr (!kFirst) return slab_ + (row * E.block_columns + column) * kSize;
    int piece = box_width_.take(row);
    const int within = layout_.piece_width.take(piece);
    return slab_ + piece * layout_.piece_stride + (row * E.block_columns + column) * column_pitch() + within * kSize;
  }

  FUSIUM_DEVICE u32 address_of(u32 start, int column) const {
    if constexpr (!kFirst) return swizzle<E.block_columns * kSize>(start) ^ (column * kSize);
    // The swizzle repeats every eight columns.
    const u32 address = start + column % 8 * column_pitch();
    return (address ^ (address >> 3 & layout_.swizzle_mask)) + column / 8 * 8 * column_pitch();
  }

  const SlabLayout& layout_;
  const Divisor& box_width_;
  u32 slab_;
  int first_row_;
};

/// The thread that turns the ring. A stage is full when consumers may use it, and empty when they have written it.
template <class Out, EpilogueConfig E, class Block>
class SlabMover {
 public:
  FUSIUM_DEVICE explicit SlabMover(const Block& block) : block_(block), layout_(block.p.slabs) {}

  FUSIUM_DEVICE void run() const {
    Cursor offered = first();
    Cursor stored = offered;
    wait_for_previous_kernel();
    for (int i = 0; i < layout_.count; ++i) offer(offered);
    for (; exists(stored); advance(stored)) {
      stored.ring.wait_until_drained();
      for_each_piece(stored, stored.column,
                     [&](u32 at, int x, int y, int h, int d, int n) { tma_store(at, block_.p.y, x, y, h, d, n); });
      commit_stores();
      wait_for_stores<0>();
      offer(offered);
    }
  }

 private:
  struct Cursor {
    u32 index;
    ConvTile tile;
    int column;
    Ring<> ring;
  };

  FUSIUM_DEVICE Cursor first() const {
    const ConvTile tile = block_.tile_at(block_.first_index());
    return {block_.first_index(), tile, tile.column, block_.slab_ring()};
  }

  FUSIUM_DEVICE bool exists(const Cursor& c) const { return c.index < static_cast<u32>(block_.p.schedule.count); }
  FUSIUM_DEVICE int end_of(const ConvTile& tile) const {
    return lesser(tile.column + Block::kColumns, block_.p.output.form.columns);
  }

  FUSIUM_DEVICE void advance(Cursor& c) const {
    c.ring.advance();
    c.column += E.block_columns;
    if (c.column < end_of(c.tile)) return;
    c.index += block_.index_step();
    c.tile = block_.tile_at(c.index);
    c.column = c.tile.column;
  }

  FUSIUM_DEVICE void offer(Cursor& c) const {
    if (!exists(c)) return;
    if constexpr (E.stages_operand) {
      c.ring.full().arrive_expecting(layout_.bytes);
      for_each_piece(c, c.column, [&](u32 at, int x, int y, int h, int d, int n) {
        tma_load(at, c.ring.full(), block_.p.operand, x, y, h, d, n);
      });
      // What the ring has no room for yet is at least brought into L2.
      if (const int later = c.column + layout_.count * E.block_columns; later < end_of(c.tile)) {
        for_each_piece(c, later,
                       [&](u32, int x, int y, int h, int d, int n) { tma_prefetch(block_.p.operand, x, y, h, d, n); });
      }
    } else {
      c.ring.full().arrive();
    }
    advance(c);
  }

  /// Calls body(shared address, coordinates).
  template <class Body>
  FUSIUM_DEVICE void for_each_piece(const Cursor& c, int column, Body body) const {
    constexpr bool kFirst = E.store == Access::slab_channels_first;
    const int channel = c.tile.group * block_.p.output.form.group_out() + column;
    const auto& [n, d, h, first_w] = c.tile.first.at;
    u32 address = block_.slab_at(c.ring.stage());
#pragma unroll 1
    for (int w = first_w; w < first_w + block_.p.schedule.box[3].value;
         w += layout_.piece_width.value, address += layout_.piece_stride) {
      body(address, kFirst ? w : channel, kFirst ? channel : w, h, d, n);
    }
  }

  const Block& block_;
  const SlabLayout& layout_;
};

}  // namespace fusium::cuda

// Turns a warp's accumulators into outputs, for both GPU engines.
#pragma once

#include "cuda/kernels/chain.cuh"
#include "cuda/kernels/conv_block.cuh"
#include "cuda/kernels/conv_definition.cuh"

namespace fusium::cuda {

/// A warp's share of a finished tile: kStrips strips of kColumns, from column `first_column` of `group`.
template <class T, class Out, EpilogueConfig C, class Post, int kStrips, int kColumns, class RowOf>
struct FinishedTile {
  using Value = Accumulator<Out>;
  using Block = OutputBlock<C>;
  static constexpr int kCount = Block::kCount;
  static constexpr int kBlocks = kColumns / C.block_columns;
  static constexpr int kSums = kStrips * kColumns / 2;
  static_assert(kColumns % C.block_columns == 0);

  Value (&sums)[kSums];
  const ConvOutput& output;
  const typename Post::Params& chain;
  int group;
  int first_column;
  RowOf row_of;  ///< From a strip and a row in it to a Row.

  template <class Body>
  FUSIUM_DEVICE void for_each_strip(Body body) const {
#pragma unroll(C.unrolled ? kStrips : 1)
    for (int strip = 0; strip < kStrips; ++strip) body(strip);
  }

  /// Calls body(index) for each block of columns that is not wholly past the last.
  template <class Body>
  FUSIUM_DEVICE void for_each_block(Body body) const {
#pragma unroll(C.unrolled ? kBlocks : 1)
    for (int index = 0; index < kBlocks; ++index) {
      if (index > 0 && first_column + index * C.block_columns >= output.form.columns) break;
      body(index);
    }
  }

  FUSIUM_DEVICE Block locate(int strip, int index) const {
    const ConvForm& form = output.form;
    const int column = first_column + index * C.block_columns;
    Block block{.rows = {row_of(strip, lane_row(0)), row_of(strip, lane_row(1))},
                .channel = column,
                .columns = 0,
                .width = form.real[2].out};
    if constexpr (C.phased) {
      const ColumnTarget target = form.target_of(column, C.inner_phases);
      block.channel = target.channel;
      FUSIUM_UNROLL
      for (Row& row : block.rows) {
        FUSIUM_UNROLL
        for (int axis = 0; axis < 3; ++axis) {
          int& at = row.pixel.at[1 + axis];
          at = form.output_of(axis, at, target.phase[axis]);
          if (axis < 2 || C.inner_phases == 1)
            row.exists = row.exists && static_cast<u32>(at) < static_cast<u32>(form.real[axis].out);
        }
      }
    }
    block.columns = (form.outputs_of(group) - block.channel) * C.inner_phases;
    if constexpr (C.whole_blocks) block.columns = C.block_columns;
    block.channel += group * form.group_out();
    return block;
  }

  /// A block's results, ready to be rounded.
  template <class Site>
  FUSIUM_DEVICE void evaluate(int strip, int index, const Site& site, Value (&values)[kCount]) const {
    select<0, kStrips * kBlocks>(strip * kBlocks + index, values);
    Post::template apply<Out>(values, chain, site);
  }

  /// Straight from registers to global memory.
  FUSIUM_DEVICE void store() const {
    for_each_strip([&](int strip) {
      if (!__any_sync(kWholeWarp, row_of(strip, lane_row(0)).exists || row_of(strip, lane_row(1)).exists)) return;
      [[maybe_unused]] Packet<Out, 8> carry[2] = {};
      for_each_block([&](int index) {
        const Block block = locate(strip, index);
        Value values[kCount];
        evaluate(strip, index, block, values);
        if constexpr (C.store == Access::shifted) {
          const bool last = index == kBlocks - 1 || first_column + (index + 1) * C.block_columns >= output.form.columns;
          block.template store_shifted<Out>(output.y, values, carry, index == 0, last);
        } else {
          block.template store<Out>(output.y, values);
        }
      });
    });
  }

  /// Computes each NaN again, since it may come from a zero that the form has added.
  FUSIUM_DEVICE void repair() const {
    if constexpr (C.repair) {
      Value all[4] = {};
      FUSIUM_UNROLL
      for (int i = 0; i < kSums; ++i) all[i % 4] += sums[i];
      if (!__any_sync(kWholeWarp, isnan((all[0] + all[1]) + (all[2] + all[3])))) return;

      // Registers cannot be indexed, so the sums go round past the first place instead.
#pragma unroll 1
      for (int i = 0; i < kSums; ++i) {
        Value value = sums[0];
        const Block block = locate(i / kCount / kBlocks, i / kCount % kBlocks);
        const Row row = half_of(i) == 0 ? block.rows[0] : block.rows[1];
        const int column = column_of(i % kCount) + lane_column();
        if (isnan(value) && first_column + i / kCount % kBlocks * C.block_columns < output.form.columns &&
            block.has(row, column)) {
          Pixel pixel = row.pixel;
          pixel.at[3] += column % C.inner_phases;
          value = by_definition<T>(output, pixel, block.channel + column / C.inner_phases);
        }
        __syncwarp();
        FUSIUM_UNROLL
        for (int j = 1; j < kSums; ++j) sums[j - 1] = sums[j];
        sums[kSums - 1] = value;
      }
    }
  }

 private:
  /// Copies block `index` out of the registers, which cannot be indexed: a binary search ends in fixed moves.
  template <int kBegin, int kEnd>
  FUSIUM_DEVICE void select(int index, Value (&values)[kCount]) const {
    if constexpr (kEnd - kBegin == 1) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i)
        values[i] = C.unrolled ? sums[kBegin * kCount + i] : opaque(sums[kBegin * kCount + i]);
    } else if (index < (kBegin + kEnd) / 2) {
      select<kBegin, (kBegin + kEnd) / 2>(index, values);
    } else {
      select<(kBegin + kEnd) / 2, kEnd>(index, values);
    }
  }

  /// Keeps the compiler from turning the search into an indexed load from local memory.
  static FUSIUM_DEVICE Value opaque(Value value) {
    if constexpr (kSame<Value, float>) {
      asm volatile("" : "+f"(value));
    } else {
      asm volatile("" : "+d"(value));
    }
    return value;
  }
};

template <class T, class Out, EpilogueConfig C, class Post>
struct ConvEpilogue {
  using Output = Out;
  using Chain = Post;
  static constexpr EpilogueConfig kConfig = C;

  template <int kStrips, int kColumns, class RowOf>
  static FUSIUM_DEVICE auto tile(Accumulator<Out> (&sums)[kStrips * kColumns / 2], const ConvOutput& output,
                                 const typename Post::Params& chain, int group, int first_column, RowOf row_of) {
    return FinishedTile<T, Out, C, Post, kStrips, kColumns, RowOf>{sums, output, chain, group, first_column, row_of};
  }
};

}  // namespace fusium::cuda

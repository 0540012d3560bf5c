// Turns a warp's accumulators into outputs, for both GPU engines.
#pragma once

#include "cuda/kernels/chain.cuh"
#include "cuda/kernels/conv_block.cuh"

namespace fusium::cuda {

template <class T, class Out, EpilogueConfig C, class Post>
class ConvEpilogue {
  using Value = Accumulator<Out>;
  using Block = OutputBlock<C>;
  static constexpr int kCount = Block::kCount;

 public:
  using Chain = Post;

  /// `sums` holds kStrips strips of kColumns, from column `first_column` of `group`. row_of(strip, row in it) gives a Row.
  template <int kStrips, int kColumns, class RowOf>
  static FUSIUM_DEVICE void finish(const Value (&sums)[kStrips * kColumns / 2], const ConvOutput& output, const typename Post::Params& chain,
                                   int group, int first_column, RowOf row_of) {
    constexpr int kBlocksInStrip = kColumns / C.block_columns;
    static_assert(kColumns % C.block_columns == 0);
    [[maybe_unused]] uint4 carry[2] = {};
#pragma unroll(C.unrolled ? kStrips : 1)
    for (int strip = 0; strip < kStrips; ++strip) {
      const Row rows[2] = {row_of(strip, lane_row(0)), row_of(strip, lane_row(1))};
      if (!__any_sync(kWholeWarp, rows[0].exists || rows[1].exists)) continue;
#pragma unroll(C.unrolled ? kBlocksInStrip : 1)
      for (int index = 0; index < kBlocksInStrip; ++index) {
        const int column = first_column + index * C.block_columns;
        if (column >= output.form.columns) break;
        Value values[kCount];
        select<0, kStrips * kBlocksInStrip>(sums, strip * kBlocksInStrip + index, values);
        const Block block = locate(output.form, rows, group, column);
        if constexpr (C.repair) repair(output, block, values);
        Post::template apply<Out>(values, chain, block);
        if constexpr (C.store == Access::shifted) {
          const bool last = index == kBlocksInStrip - 1 || column + C.block_columns >= output.form.columns;
          block.template store_shifted<Out>(output.y, values, carry, index == 0, last);
        } else {
          block.template store<Out>(output.y, values);
        }
      }
    }
  }

 private:
  /// Copies block `index` out of the registers, which cannot be indexed: a binary search ends in fixed moves.
  template <int kBegin, int kEnd>
  static FUSIUM_DEVICE void select(const Value* sums, int index, Value (&values)[kCount]) {
    if constexpr (kEnd - kBegin == 1) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = C.unrolled ? sums[kBegin * kCount + i] : opaque(sums[kBegin * kCount + i]);
    } else if (index < (kBegin + kEnd) / 2) {
      select<kBegin, (kBegin + kEnd) / 2>(sums, index, values);
    } else {
      select<(kBegin + kEnd) / 2, kEnd>(sums, index, values);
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

  static FUSIUM_DEVICE Block locate(const ConvForm& form, const Row (&rows)[2], int group, int column) {
    Block block{.rows = {rows[0], rows[1]}, .channel = column, .columns = 0, .width = form.real[2].out};
    if constexpr (C.phased) {
      const ColumnTarget target = form.target_of(column, C.inner_phases);
      block.channel = target.channel;
      FUSIUM_UNROLL
      for (Row& row : block.rows) {
        FUSIUM_UNROLL
        for (int axis = 0; axis < 3; ++axis) {
          int& at = row.pixel.at[1 + axis];
          at = form.output_of(axis, at, target.phase[axis]);
          if (axis < 2 || C.inner_phases == 1) row.exists = row.exists && static_cast<u32>(at) < static_cast<u32>(form.real[axis].out);
        }
      }
    }
    block.columns = (form.outputs_of(group) - block.channel) * C.inner_phases;
    if constexpr (C.whole_blocks) block.columns = C.block_columns;
    block.channel += group * form.group_out();
    return block;
  }

  /// A zero weight that the form has added turns an infinite or NaN input into a NaN that does not belong there. So each
  /// NaN is computed again, from the definition.
  static FUSIUM_DEVICE void repair(const ConvOutput& output, const Block& block, Value (&values)[kCount]) {
    Value all = 0;
    FUSIUM_UNROLL
    for (const Value value : values) all += value;
    if (!__any_sync(kWholeWarp, all != all)) return;

    u32 spoiled = 0;
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) spoiled |= values[i] != values[i] && block.has(half_of(i), column_of(i) + lane_column()) ? 1U << i : 0;
    for (; spoiled != 0; spoiled &= spoiled - 1) {
      const int i = __ffs(static_cast<int>(spoiled)) - 1;
      const int column = column_of(i) + lane_column();
      Pixel pixel = half_of(i) == 0 ? block.rows[0].pixel : block.rows[1].pixel;
      pixel.at[3] += column % C.inner_phases;
      const Value value = by_definition(output, pixel, block.channel + column / C.inner_phases);
      FUSIUM_UNROLL
      for (int j = 0; j < kCount; ++j) values[j] = j == i ? value : values[j];
    }
    __syncwarp();
  }

  static FUSIUM_DEVICE Value by_definition(const ConvOutput& output, const Pixel& pixel, int group) {
    const ConvForm& form = output.form;
    const int channel = form.real_out.take(group);
    Value sum = 0;
#pragma unroll 1
    for (int tap = form.real[0].taps * form.real[1].taps * form.real[2].taps - 1; tap >= 0 && sum == sum; --tap) {
      const T* x = static_cast<const T*>(output.x.data) + pixel.at[0] * output.x.strides[0] + group * form.real_in.value * output.x.strides[4];
      const T* weight = static_cast<const T*>(output.weight.data) + group * output.weight.strides[0] + channel * output.weight.strides[1];
      bool inside = true;
      FUSIUM_UNROLL
      for (int axis = 2, rest = tap; axis >= 0; rest /= form.real[axis--].taps) {
        const ConvAxis& a = form.real[axis];
        const int input = form.transposed ? a.transposed_source(pixel.at[1 + axis], rest % a.taps) : a.source(pixel.at[1 + axis], rest % a.taps);
        inside = inside && a.has(input);
        x += input * output.x.strides[1 + axis];
        weight += rest % a.taps * output.weight.strides[2 + axis];
      }
#pragma unroll 1
      for (int c = 0; inside && c < form.real_in.value; ++c) sum += widen(x[c * output.x.strides[4]]) * widen(weight[c * output.weight.strides[5]]);
    }
    return sum;
  }
};

}  // namespace fusium::cuda

// Any convolution as the one kind that the matrix kernels compute: a forward one, whose product has a row for each
// pixel and a column for each output channel, over inputs whose channels are contiguous. The host fills it in and tests
// it.
#pragma once

#include "core/portable/conv_axis.hpp"
#include "cuda/kernels/chain_params.hpp"
#include "cuda/kernels/divisor.hpp"
#include "cuda/kernels/f32_math.hpp"

namespace fusium::cuda {

struct WeightRef {
  const void* data;
  i64 strides[6];
};

/// Not an offset, though those may be negative.
constexpr i64 kNoWeight = -(i64{1} << 59);

/// What a column of the product computes.
struct ColumnTarget {
  int phase[3];
  int channel;  ///< Within the form's group.
};

/// Three things make the form differ from the real convolution. Each may add zero weights.
///  - Small groups are merged, with block-diagonal weights.
///  - With few input channels, the phases of the stride are folded into the channels, which leaves stride 1 and fewer
///  taps.
///  - A transposed convolution's output phases become columns: row q of phase r is output q * stride + r - shift.
struct ConvForm {
  ConvAxis real[3];
  bool transposed;
  Divisor real_in;  ///< Channels in a real group.
  Divisor real_out;
  int real_groups;

  ConvAxis axes[3];
  int batch;
  int groups;
  int merged;  ///< Real groups in each of the form's.
  Divisor fold[3];
  Divisor phases[3];
  int shift[3];
  int lead[3];         ///< Zero taps before a transposed convolution's first.
  int channels;        ///< A group's: (folded phase, real group, input channel).
  bool phases_inside;  ///< Whether it is (input channel, folded phase) instead, which makes runs of a channels-first x.
  int columns;         ///< A group's: (outer phase, real group, output channel, inner phase).
  /// The width's phases are innermost where that makes neighbouring columns neighbours in memory. Otherwise this is 1.
  int inner_phases;
  Divisor phase_columns;  ///< The columns of one outer phase, padded so that no block of the epilogue spans two.

  [[nodiscard]] FUSIUM_PORTABLE int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  [[nodiscard]] FUSIUM_PORTABLE int group_out() const { return merged * real_out.value; }
  /// The last group may have fewer output channels than the others.
  [[nodiscard]] FUSIUM_PORTABLE int outputs_of(int group) const {
    return lesser(merged, real_groups - group * merged) * real_out.value;
  }

  [[nodiscard]] FUSIUM_PORTABLE ColumnTarget target_of(int column, int inner) const {
    const int within = phase_columns.take(column);
    ColumnTarget target{.phase = {}, .channel = within / inner};
    target.phase[2] = inner > 1 ? within % inner : phases[2].take(column);
    target.phase[1] = phases[1].take(column);
    target.phase[0] = column;
    return target;
  }

  /// The real output that a row is along one axis. It may lie outside the tensor.
  [[nodiscard]] FUSIUM_PORTABLE int output_of(int axis, int row, int phase) const {
    return row * phases[axis].value + phase - shift[axis];
  }

  /// Splits one of the form's channels into its folded phases, and returns the real channel within the form's group.
  FUSIUM_PORTABLE int unfold(int channel, int (&phase)[3]) const {
    if (phases_inside) {
      for (int axis = 2; axis >= 0; --axis) phase[axis] = fold[axis].take(channel);
      return channel;
    }
    int real_channel = channel;
    if (merged == 1) {
      real_channel = real_in.take(channel);
    } else {
      channel = 0;
    }
    for (int axis = 2; axis >= 0; --axis) phase[axis] = fold[axis].take(channel);
    return real_channel;
  }

  /// The real tap that a tap of the form is, for a folded and an output phase; negative if there is none.
  [[nodiscard]] FUSIUM_PORTABLE int tap_of(int axis, int tap, int folded, int phase) const {
    const ConvAxis& a = real[axis];
    if (transposed) {
      const int distance = (axes[axis].taps - 1 - tap) * axes[axis].dilation * a.stride + phase - lead[axis];
      tap = distance >= 0 && distance % a.dilation == 0 ? distance / a.dilation : -1;
    } else if (fold[axis].value > 1) {
      tap = tap * a.stride + folded;
    }
    return tap < a.taps ? tap : -1;
  }

  /// Where in the real weight an element of the form's is, or kNoWeight for a zero.
  [[nodiscard]] FUSIUM_PORTABLE i64 weight_offset(const i64 (&strides)[6], int group, const ColumnTarget& target,
                                                  const int (&tap)[3], int channel) const {
    int folded[3];
    int in_group = unfold(channel, folded);
    int out_group = target.channel;
    const int in = real_in.take(in_group);
    const int out = real_out.take(out_group);
    if (channel >= channels || target.channel >= outputs_of(group) || in_group != out_group) return kNoWeight;
    i64 offset = (group * merged + in_group) * strides[0] + out * strides[1] + in * strides[5];
    FUSIUM_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const int real_tap = tap_of(axis, tap[axis], folded[axis], target.phase[axis]);
      if (real_tap < 0) return kNoWeight;
      offset += real_tap * strides[2 + axis];
    }
    return offset;
  }
};

/// What the epilogue needs, beside the chain.
struct ConvOutput {
  ConvForm form;
  TensorRef y;
  TensorRef x;  ///< The real operands, to repair results that a zero weight has spoiled.
  WeightRef weight;
};

struct EpilogueConfig {
  int block_columns;  ///< 16, 32 or 64: how many are finished at a time.
  bool whole_blocks;  ///< Whether a block has either all of its columns or none.
  bool unrolled;
  Access store;
  bool stages_operand;  ///< Whether one operand arrives in the slabs that the output leaves by.
  bool phased;
  int inner_phases;
  bool repair;
};

/// A copy into rows of 16-byte chunks.
struct GatherGeometry {
  void* target;
  int rows;
  int chunks;      ///< In a row.
  int lanes_log2;  ///< A block takes 2^lanes_log2 chunks, from 2 to 8, from each of its rows.
  Divisor blocks_in_row;
  bool along_rows;   ///< Whether neighbouring threads read neighbouring rows, rather than chunks.
  Divisor sizes[4];  ///< What a row's index is made of, innermost last.
};

struct GatherParams {
  GatherGeometry geometry;
  ConvForm form;
  TensorRef x;
  WeightRef weight;
};

struct GatherPairParams {
  GatherParams parts[2];
  int first_blocks;
};

constexpr int kGatherThreads = 256;
constexpr int kGatherChunks = 2 * kGatherThreads;
constexpr int kGatherTableSize = 64;  ///< The most channels that a block takes from a row.
constexpr int kMaxFold = 256;

}  // namespace fusium::cuda

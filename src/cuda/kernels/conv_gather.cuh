// Copies an input or a weight into the form that the matrix kernels read.
#pragma once

#include "cuda/kernels/conv_form.hpp"
#include "cuda/kernels/mma.cuh"

namespace fusium::cuda {

/// Rows are (pixel, group), and hold the group's channels.
template <class T, bool kFolded>
struct InputSource {
  static constexpr int kPlanes = 1;

  FUSIUM_DEVICE InputSource(const GatherParams& p, int row) : p_(p) {
    group_ = p.geometry.sizes[3].take(row);
    for (int d = 3; d > 0; --d) pixel_.at[d] = p.geometry.sizes[d - 1].take(row);
    pixel_.at[0] = row;
  }

  FUSIUM_DEVICE T at(int channel) const {
    const ConvForm& form = p_.form;
    Pixel pixel = pixel_;
    bool valid = channel < form.channels;
    if constexpr (kFolded) {
      int phase[3];
      channel = form.unfold(channel, phase);
      for (int axis = 0; axis < 3; ++axis) {
        pixel.at[1 + axis] = form.input_of(axis, pixel.at[1 + axis], phase[axis]);
        valid = valid && form.real[axis].has(pixel.at[1 + axis]);
      }
    }
    channel += group_ * form.merged * form.real_in.value;
    valid = valid && channel < form.real_groups * form.real_in.value;
    return valid ? static_cast<const T*>(p_.x.data)[p_.x.offset_of(pixel) + channel * p_.x.strides[4]] : T{};
  }

 private:
  const GatherParams& p_;
  Pixel pixel_;
  int group_;
};

/// Rows are (group, column, tap), and hold the tap's channels. With kPlain the form is the real convolution.
template <class T, bool kSplit, bool kPlain>
struct WeightSource {
  static constexpr int kPlanes = kSplit ? 2 : 1;

  FUSIUM_DEVICE WeightSource(const GatherParams& p, int row) : p_(p) {
    for (int axis = 2; axis >= 0; --axis) tap_[axis] = p.geometry.sizes[1 + axis].take(row);
    target_ = p.form.target_of(p.geometry.sizes[0].take(row), kPlain ? 1 : p.form.inner_phases);
    group_ = row;
  }

  FUSIUM_DEVICE T at(int channel) const {
    const auto& strides = p_.weight.strides;
    i64 offset = group_ * strides[0] + target_.channel * strides[1] + tap_[0] * strides[2] + tap_[1] * strides[3] + tap_[2] * strides[4] + channel * strides[5];
    if constexpr (!kPlain) offset = p_.form.weight_offset(strides, group_, target_, tap_, channel);
    return offset >= 0 && channel < p_.form.channels ? static_cast<const T*>(p_.weight.data)[offset] : T{};
  }

 private:
  const GatherParams& p_;
  ColumnTarget target_;
  int tap_[3];
  int group_;
};

/// A block reads its chunks in the order that suits the source, and writes them, through shared memory, along the rows.
template <class T, class Source>
struct Gather {
  using Params = GatherParams;
  static constexpr int kMaxThreads = kGatherThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kElements = 16 / sizeof(T);

  struct alignas(16) Chunk {
    T elements[kElements];
  };

  static FUSIUM_DEVICE void run(const Params& p) {
    const GatherGeometry& g = p.geometry;
    const int lanes = 1 << g.lanes_log2;
    const int rows = kGatherChunks >> g.lanes_log2;
    int block = static_cast<int>(blockIdx.x);
    const int first_chunk = g.blocks_in_row.take(block) * lanes;
    const int first_row = block * rows;
    const auto slot = [&](int row, int chunk) -> Chunk& {
      const int index = row * lanes + chunk;
      return shared_at<Chunk>(shared_base() + 16 * (index ^ (index / 8 % 8)));
    };
    wait_for_previous_kernel();

    constexpr int kRounds = kGatherChunks / kMaxThreads;
    Chunk chunks[kRounds] = {};
    const auto row_of = [&](int i) { return g.along_rows ? i & (rows - 1) : i >> g.lanes_log2; };
    const auto chunk_of = [&](int i) { return g.along_rows ? (i << g.lanes_log2) / kGatherChunks : i & (lanes - 1); };
    FUSIUM_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int i = round * kMaxThreads + static_cast<int>(threadIdx.x);
      const Source source(p, lesser(first_row + row_of(i), g.rows - 1));
      FUSIUM_UNROLL
      for (int e = 0; e < kElements; ++e) chunks[round].elements[e] = source.at((first_chunk + chunk_of(i)) * kElements + e);
    }
    FUSIUM_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int i = round * kMaxThreads + static_cast<int>(threadIdx.x);
      slot(row_of(i), chunk_of(i)) = chunks[round];
    }
    __syncthreads();

    FUSIUM_UNROLL
    for (int i = static_cast<int>(threadIdx.x); i < kGatherChunks; i += kMaxThreads) {
      const int row = i >> g.lanes_log2;
      const int chunk = i & (lanes - 1);
      if (first_row + row >= g.rows || first_chunk + chunk >= g.chunks) continue;
      Chunk* target = static_cast<Chunk*>(g.target) + (first_row + row) * i64{g.chunks} + first_chunk + chunk;
      Chunk value = slot(row, chunk);
      if constexpr (Source::kPlanes == 2) {
        Chunk corrections;
        FUSIUM_UNROLL
        for (int e = 0; e < kElements; ++e) {
          const SplitF32 parts = split_weight(value.elements[e]);
          value.elements[e] = __uint_as_float(parts.high);
          corrections.elements[e] = __uint_as_float(parts.corrections);
        }
        target[g.rows * i64{g.chunks}] = corrections;
      }
      *target = value;
    }
  }
};

}  // namespace fusium::cuda

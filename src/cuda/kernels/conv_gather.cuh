// Copies an input or a weight into the form that the matrix kernels read.
//
// A source gives the elements of one row: read(first channel, elements). Its prepare() runs first, in the whole block.
#pragma once

#include "cuda/kernels/conv_form.hpp"
#include "cuda/kernels/planes.cuh"
#include "cuda/kernels/run.cuh"

namespace fusium::cuda {

template <class T>
using ChunkElements = Packet<T, 1>[16 / sizeof(T)];

template <class T>
FUSIUM_DEVICE void read_evenly(const T* first, i64 stride, int count, ChunkElements<T>& elements) {
  FUSIUM_UNROLL
  for (int e = 0; e < static_cast<int>(16 / sizeof(T)); ++e, first += stride)
    elements[e] = Packet<T, 1>::load(first, e < count);
}

/// Rows are (pixel, group), and hold the group's channels. With kRuns, each chunk is an aligned one of x.
template <class T, bool kFolded, bool kRuns>
class InputSource {
 public:
  static constexpr F32Math kMath = F32Math::native;

  /// Lists where each of the block's folded channels lies, from the input of phase 0.
  static FUSIUM_DEVICE void prepare(const GatherParams& p, int first_channel) {
    if (!kFolded) return;
    if (threadIdx.x < kGatherTableSize) {
      const int channel = first_channel + static_cast<int>(threadIdx.x);
      int phase[3];
      const int real_channel = p.form.unfold(channel, phase);
      entry_of(static_cast<int>(threadIdx.x)) = {
          p.x.offset_of({0, phase[0], phase[1], phase[2]}) + real_channel * p.x.strides[4],
          channel < p.form.channels ? fields(phase) : kLargestField};
    }
    __syncthreads();
  }

  FUSIUM_DEVICE InputSource(const GatherParams& p, int row, int first_channel) : p_(p), first_channel_(first_channel) {
    const ConvForm& form = p.form;
    const int skipped = p.geometry.sizes[3].take(row) * form.merged * form.real_in.value;
    channels_ = lesser(form.channels, form.real_groups * form.real_in.value - skipped);
    Pixel pixel;
    int lowest[3] = {};
    int ends[3] = {1, 1, 1};
    FUSIUM_UNROLL
    for (int axis = 2; axis >= 0; --axis) {
      int& at = pixel.at[1 + axis];
      at = p.geometry.sizes[axis].take(row);
      if (!kFolded || form.fold[axis].value == 1) continue;
      at = form.real[axis].source(at, 0);
      lowest[axis] = lesser(greater(-at, 0), kMaxFold);
      ends[axis] = lesser(greater(form.real[axis].in - at, 0), kMaxFold);
    }
    pixel.at[0] = row;
    start_ = static_cast<const T*>(p.x.data) + p.x.offset_of(pixel) + skipped * p.x.strides[4];
    above_ = kGuards - fields(lowest);
    below_ = kGuards + fields(ends) - fields({1, 1, 1});
  }

  FUSIUM_DEVICE void read(int channel, ChunkElements<T>& elements) const {
    if constexpr (kRuns) {
      const Entry entry = entry_of(channel - first_channel_);
      const auto run = Packet<T, 16 / sizeof(T)>::load(start_ + entry.offset, has(entry));
      FUSIUM_UNROLL
      for (int i = 0; i < static_cast<int>(16 / lesser(sizeof(T), 4)); ++i) {
        if constexpr (sizeof(T) == 2) {
          elements[i].words[0] = run.words[i / 2] >> i % 2 * 16;
        } else {
          elements[i * 4 / sizeof(T)].words[i % (sizeof(T) / 4)] = run.words[i];
        }
      }
    } else if constexpr (kFolded) {
      FUSIUM_UNROLL
      for (int e = 0; e < static_cast<int>(16 / sizeof(T)); ++e) {
        const Entry entry = entry_of(channel - first_channel_ + e);
        elements[e] = Packet<T, 1>::load(start_ + entry.offset, has(entry));
      }
    } else {
      read_evenly(start_ + channel * p_.x.strides[4], p_.x.strides[4], channels_ - channel, elements);
    }
  }

 private:
  // The three phases share a word, ten bits each, so that two additions check all of them against both ends of the
  // input: the top bit of a field stays set unless its difference is negative.
  static constexpr u32 kGuards = 0x20080200;
  static constexpr u32 kLargestField = 0x1ff;
  static_assert(kMaxFold < kLargestField);

  static FUSIUM_DEVICE u32 fields(const int (&values)[3]) { return values[0] << 20 | values[1] << 10 | values[2]; }

  struct alignas(16) Entry {
    i64 offset;
    u32 phases;
  };
  static FUSIUM_DEVICE Entry& entry_of(int index) {
    return shared_at<Entry>(shared_base() + 16 * (kGatherChunks + index));
  }

  FUSIUM_DEVICE bool has(const Entry& entry) const {
    return ((above_ + entry.phases) & (below_ - entry.phases) & kGuards) == kGuards;
  }

  const GatherParams& p_;
  const T* start_;
  int first_channel_;
  int channels_;
  u32 above_;
  u32 below_;
};

/// Rows are (group, column, tap), and hold the tap's channels. kEven says that no groups are merged and no phases
/// folded.
template <class T, F32Math kWeightMath, bool kEven>
class WeightSource {
 public:
  static constexpr F32Math kMath = kWeightMath;

  static FUSIUM_DEVICE void prepare(const GatherParams&, int) {}

  FUSIUM_DEVICE WeightSource(const GatherParams& p, int row, int) : p_(p) {
    FUSIUM_UNROLL
    for (int axis = 2; axis >= 0; --axis) tap_[axis] = p.geometry.sizes[1 + axis].take(row);
    target_ = p.form.target_of(p.geometry.sizes[0].take(row), p.form.inner_phases);
    group_ = row;
  }

  FUSIUM_DEVICE void read(int channel, ChunkElements<T>& elements) const {
    const T* const data = static_cast<const T*>(p_.weight.data);
    const auto& strides = p_.weight.strides;
    if constexpr (kEven) {
      const i64 offset = p_.form.weight_offset(strides, group_, target_, tap_, 0);
      read_evenly(data + offset + channel * strides[5], strides[5],
                  offset == kNoWeight ? 0 : p_.form.channels - channel, elements);
    } else {
      FUSIUM_UNROLL
      for (int e = 0; e < static_cast<int>(16 / sizeof(T)); ++e) {
        const i64 offset = p_.form.weight_offset(strides, group_, target_, tap_, channel + e);
        elements[e] = Packet<T, 1>::load(data + offset, offset != kNoWeight);
      }
    }
  }

 private:
  const GatherParams& p_;
  ColumnTarget target_;
  int tap_[3];
  int group_;
};

/// Each thread reads two chunks of one row, in the order that suits the source. They are written, through shared
/// memory, along the rows, and as kPlanes planes of bf16 unless that is 0.
template <class T, class Source, int kPlanes>
struct Gather {
  using Params = GatherParams;
  static constexpr int kMaxThreads = kGatherThreads;
  static constexpr int kMinBlocks = 4;
  static constexpr int kElements = 16 / sizeof(T);
  using Chunk = Packet<T, kElements>;

  static FUSIUM_DEVICE void run(const Params& p, int block = static_cast<int>(blockIdx.x)) {
    const GatherGeometry& g = p.geometry;
    const int thread = static_cast<int>(threadIdx.x);
    const int lanes = 1 << g.lanes_log2;
    const int rows = kGatherChunks >> g.lanes_log2;
    const int first_chunk = g.blocks_in_row.take(block) * lanes;
    const int first_row = block * rows;
    const auto slot = [&](int index) -> uint4& {
      return shared_at<uint4>(shared_base() + 16 * (index ^ (index / 8 % 8)));
    };

    Source::prepare(p, first_chunk * kElements);
    const int own_row = g.along_rows ? thread & (rows - 1) : 2 * thread >> g.lanes_log2;
    const int own_chunk = g.along_rows ? (thread << g.lanes_log2) / kGatherChunks * 2 : 2 * thread & (lanes - 1);
    const Source source(p, lesser(first_row + own_row, g.rows - 1), first_chunk * kElements);
    wait_for_previous_kernel();

    ChunkElements<T> elements[2];
    FUSIUM_UNROLL
    for (int i = 0; i < 2; ++i) source.read((first_chunk + own_chunk + i) * kElements, elements[i]);
    FUSIUM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto word = [&](int index) {
        const Packet<T, 1>* element = elements[i] + index * kElements / 4;
        return sizeof(T) == 2 ? __byte_perm(element[0].words[0], element[1].words[0], 0x5410)
                              : element->words[index % (sizeof(T) == 8 ? 2 : 1)];
      };
      slot(own_row * lanes + own_chunk + i) = make_uint4(word(0), word(1), word(2), word(3));
    }
    __syncthreads();

    FUSIUM_UNROLL
    for (int i = 0; i < kGatherChunks; i += kMaxThreads) {
      const int row = first_row + ((i + thread) >> g.lanes_log2);
      const int chunk = first_chunk + (thread & (lanes - 1));
      const uint4 words = slot(i + thread);
      write(g, {{words.x, words.y, words.z, words.w}}, row * i64{g.chunks} + chunk, row < g.rows && chunk < g.chunks);
    }
  }

 private:
  static FUSIUM_DEVICE void write(const GatherGeometry& g, Chunk value, i64 index, bool exists) {
    if constexpr (kPlanes > 0) {
      write_planes(g, value, index, exists);
    } else {
      write_whole(g, value, index, exists);
    }
  }

  /// Rounding leaves the second plane half as large as truncating does, and of either sign, so the product of two
  /// second planes, which is dropped, does not show even if the inputs are exact in TF32. An infinity ends up in the
  /// second.
  static FUSIUM_DEVICE void round_to_two_planes(float even, float odd, u32 (&planes)[2]) {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(planes[0]) : "f"(even), "f"(odd));
    planes[1] = pack<bf16>(even - unpack<bf16>(planes[0], 0), odd - unpack<bf16>(planes[0], 1));
  }

  static FUSIUM_DEVICE void write_planes(const GatherGeometry& g, Chunk value, i64 index, bool exists) {
    u32 planes[2][kPlanes];
    FUSIUM_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (kPlanes == 2) {
        round_to_two_planes(value[2 * i], value[2 * i + 1], planes[i]);
      } else {
        split_planes<false>(value[2 * i], value[2 * i + 1], planes[i]);
      }
    }
    FUSIUM_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane, index += g.rows * i64{g.chunks}) {
      const u32 words[] = {planes[0][plane], planes[1][plane]};
      store_global<8>(static_cast<u64*>(g.target) + index, words, exists);
    }
  }

  static FUSIUM_DEVICE void write_whole(const GatherGeometry& g, Chunk value, i64 index, bool exists) {
    T* const target = static_cast<T*>(g.target) + index * kElements;
    if constexpr (planes_of(Source::kMath) == 2) {
      Chunk corrections;
      FUSIUM_UNROLL
      for (int e = 0; e < kElements; ++e) {
        const SplitF32 parts = split_f32<Source::kMath, true>(value[e]);
        value.words[e] = parts.high;
        corrections.words[e] = parts.corrections;
      }
      corrections.store(target + g.rows * i64{g.chunks} * kElements, exists);
    }
    value.store(target, exists);
  }
};

/// Two copies in one launch.
template <class First, class Second>
struct GatherPair {
  using Params = GatherPairParams;
  static constexpr int kMaxThreads = First::kMaxThreads;
  static constexpr int kMinBlocks = First::kMinBlocks;

  static FUSIUM_DEVICE void run(const Params& p) {
    if (const auto block = static_cast<int>(blockIdx.x); block < p.first_blocks) {
      First::run(p.parts[0], block);
    } else {
      Second::run(p.parts[1], block - p.first_blocks);
    }
  }
};

}  // namespace fusium::cuda

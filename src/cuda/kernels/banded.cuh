// Depthwise convolution with many taps, on the tensor cores.
//
// A line of taps maps a chunk of inputs to a chunk of outputs by an 8 x 8 matrix: a piece of a band or, with channels
// last, a diagonal one. So a product has those matrices on its right, and on its left a chunk from each of 16 segments
// of the image. A block copies a patch to shared memory, multiplies, and finishes its results from shared memory, in
// the order that suits the output.
//
// A thread holds 4 * height * width sums, at most 64, and the matrices of `height` lines of taps.
#pragma once

#include "cuda/kernels/banded_config.hpp"
#include "cuda/kernels/chain.cuh"
#include "cuda/kernels/conv_definition.cuh"
#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/run.cuh"

namespace fusium::cuda {

template <class T, class Out, BandedConfig C, class Post>
class Banded {
 public:
  using Params = BandedParams<typename Post::Params>;
  static constexpr int kMaxThreads = 32 * BandedConfig::kMaxWarps;
  static constexpr int kMinBlocks = 2;

  static FUSIUM_DEVICE void run(const Params& p) {
    const Place corner = corner_of(p, blockIdx.x);
    wait_for_previous_kernel();
    load_patch(p, corner);
    load_table(p, corner.at[4]);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();

    Sums sums = {};
    multiply(p, sums);
    const bool spoiled = __syncthreads_or(isnan(total_of(sums))) != 0;
    write_results(p, sums);
    __syncthreads();
    const Place first =
        corner_of(p, uniform(blockIdx.x));  // The shuffle keeps it from being held through the products.
    if (spoiled) for_each_site(p, first, [&](const Site& site) { repair(p, site); });
    for_each_site(p, first, [&](const Site& site) { finish(p, site); });
  }

 private:
  static constexpr int kRun = C.channels_last ? 4 : 3;  ///< The dimension that a chunk runs along.
  static constexpr int kPlane = C.channels_last ? 8 : 1;
  static constexpr int kLineWords = C.line_words();
  static constexpr int kChunks = C.height * C.width;  ///< Of outputs, in a segment.
  using Sums = float[C.height][C.width][4];

  struct Place {
    int at[5];
  };

  /// Counts in the order of memory.
  static FUSIUM_DEVICE Place place_of(const Divisor (&sizes)[5], int index) {
    Place place;
    if (C.channels_last) place.at[4] = sizes[4].take(index);
    FUSIUM_UNROLL
    for (int d = 3; d > 0; --d) place.at[d] = sizes[d].take(index);
    if (!C.channels_last) place.at[4] = sizes[4].take(index);
    place.at[0] = index;
    return place;
  }

  /// A block's first output.
  static FUSIUM_DEVICE Place corner_of(const Params& p, int block) {
    Place corner = place_of(p.boxes, block);
    FUSIUM_UNROLL
    for (int d = 0; d < 5; ++d) corner.at[d] *= p.box[d];
    return corner;
  }

  static FUSIUM_DEVICE u32 line_offset(const ChunkBox& box, u32 line) {
    return line * box.pitches[2] + line / C.height * box.line_gap;
  }

  static FUSIUM_DEVICE u32 line_address(const ChunkBox& box, const Place& place) {
    return shared_base() + place.at[0] * box.pitches[0] + place.at[1] * box.pitches[1] + line_offset(box, place.at[2]) +
           place.at[4] * box.pitches[4];
  }

  /// The first chunk of one of the warp's segments. Past the box, its place along the batch is too large.
  static FUSIUM_DEVICE Place segment_at(const Params& p, int segment) {
    Place place;
    place.at[4] = warp_index();
    segment += 16 * p.plane_warps.take(place.at[4]);
    FUSIUM_UNROLL
    for (int d = 3; d > 0; --d) place.at[d] = p.segments[d].take(segment) * (d == 3 ? C.width : d == 2 ? C.height : 1);
    place.at[0] = segment;
    return place;
  }

  static FUSIUM_DEVICE int channels(const Params& p) {
    return p.output.form.real_groups * p.output.form.real_out.value;
  }

  /// Calls body(place, the address of its line) for each of this thread's parts of a line. A part is every
  /// box.sizes[3]-th item from place.at[3] on.
  template <class Body>
  static FUSIUM_DEVICE void for_each_part(const ChunkBox& box, Body body) {
#pragma unroll 1
    for (int part = static_cast<int>(threadIdx.x); part < box.parts; part += static_cast<int>(blockDim.x)) {
      const Place place = place_of(box.sizes, part);
      body(place, line_address(box, place));
    }
  }

  static FUSIUM_DEVICE void load_patch(const Params& p, const Place& corner) {
    constexpr int kInChunk = 8 / C.load_vector;
    constexpr int kItemPixels = C.channels_last ? 1 : C.load_vector;
    const ConvForm& form = p.output.form;
    const int left = corner.at[3] - form.real[2].before - p.skew + C.skipped * 8 / kPlane;
    for_each_part(p.patch, [&](const Place& place, u32 line) {
      const int batch = corner.at[0] + place.at[0];
      const int depth = corner.at[1] + place.at[1] - form.real[0].before;
      const int height = corner.at[2] + place.at[2] - form.real[1].before;
      const int channel = corner.at[4] + place.at[4] * kPlane;
      const bool inside =
          (batch < form.batch) & form.real[0].has(depth) & form.real[1].has(height) & (channel < channels(p));
      const u32 width = inside ? form.real[2].in : 0;
      const int start = batch * p.x_strides[0] + depth * p.x_strides[1] + height * p.x_strides[2] +
                        (C.channels_last ? channel : form.real_out.divide(channel) * p.x_strides[4]);
#pragma unroll 4
      for (int item = place.at[3]; item < p.patch.line_items; item += p.patch.sizes[3].value) {
        const int column = left + item * kItemPixels;
        const bool wanted = static_cast<u32>(column) < width;
        const int offset = wanted ? start + (C.channels_last ? column * p.x_strides[3] : column) : 0;
        const u32 gaps = C.gaps_before(static_cast<u32>(item) / kInChunk);
        copy_async_or_zeros<2 * C.load_vector>(line + item * 2 * C.load_vector + 16 * gaps,
                                               static_cast<const T*>(p.output.x.data) + offset, wanted);
      }
    });
  }

  static FUSIUM_DEVICE void load_table(const Params& p, int first_channel) {
    const u8* const source = p.table + i64{first_channel / kPlane} * p.table_bytes;
    const int bytes = lesser(p.box[4], channels(p) - first_channel) / kPlane * p.table_bytes;
#pragma unroll 1
    for (int at = static_cast<int>(16 * threadIdx.x); at < bytes; at += static_cast<int>(16 * blockDim.x))
      copy_async(shared_base() + p.table_offset + at, source + at, 16);
  }

  static FUSIUM_DEVICE void multiply(const Params& p, Sums& sums) {
    const int lane = lane_index();
    Place place = segment_at(p, lane % 16);
    if (place.at[0] >= p.segments[0].value) place.at[0] = 0;
    u32 input = line_address(p.patch, place) + 16 * (C.spaced(place.at[3]) + lane / 16);
    const int word = !C.channels_last ? 2 * (lane % 4) - lane / 4 + 7 : lane / 8 == lane % 4 ? lane / 4 : 8;
    u32 table = shared_base() + p.table_offset + place.at[4] * p.table_bytes + 4 * word;
#pragma unroll 1
    for (int depth = 0; depth < p.output.form.real[0].taps; ++depth, input += p.patch.pitches[1]) {
#pragma unroll 1
      for (int line = 0; line < p.table_lines; line += C.taps_h, table += 4 * C.taps_h * kLineWords)
        accumulate(p, sums, input + line_offset(p.patch, line), table);
    }
  }

  /// Adds the unrolled lines of taps. Each line of inputs is loaded once, for all the outputs that read it.
  static FUSIUM_DEVICE void accumulate(const Params& p, Sums& sums, u32 input, u32 table) {
    u32 matrices[C.taps_h][C.diagonals];
    FUSIUM_UNROLL
    for (int line = 0; line < C.height + C.taps_h - 1; ++line) {
      __syncwarp();  // Keeps the assembler from starting more loads than there are registers for.
      FUSIUM_UNROLL
      for (int i = 0; i < C.diagonals; ++i) {
        if (line < C.taps_h)
          matrices[line][i] = shared_at<u32>(table + 4 * (line * kLineWords + i * C.diagonal_words()));
      }
      FUSIUM_UNROLL
      for (int chunk = 0; chunk < C.chunks; chunk += 2) {
        u32 pair[4];
        load_matrices(pair, input + line_offset(p.patch, line) + 16 * C.spaced(chunk));
        FUSIUM_UNROLL
        for (int i = 0; i < 2 * kChunks; ++i) {
          const int half = i / kChunks;
          const int tap = line - i % kChunks / C.width;
          const int diagonal = C.skipped + chunk + half - i % C.width;
          if (tap < 0 || tap >= C.taps_h || diagonal < 0 || diagonal >= C.diagonals || chunk + half == C.chunks)
            continue;
          float* const sum = sums[i % kChunks / C.width][i % C.width];
          if (half == 0 ? diagonal == C.diagonals - 1 || chunk == C.chunks - 1 : diagonal == 0) {
            mma_half<T>(sum, pair + 2 * half, matrices[tap][diagonal]);
          } else if (half == 0) {
            mma<T>(sum, pair, matrices[tap] + diagonal);
          }
        }
      }
    }
  }

  static FUSIUM_DEVICE void write_results(const Params& p, const Sums& sums) {
    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Place place = segment_at(p, static_cast<int>(fresh_lane_index() / 4) + 8 * half);
      if (place.at[0] >= p.segments[0].value) continue;
      const u32 address = line_address(p.results, place) + 32 * C.spaced(place.at[3]) + lane_index() % 4 * 8;
      FUSIUM_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        const float* const sum = sums[i / C.width][i % C.width] + 2 * half;
        shared_at<float2>(address + i / C.width * p.results.pitches[2] + i % C.width * 32) =
            make_float2(sum[0], sum[1]);
      }
    }
  }

  /// Two chunks of outputs in one line, of which the second may not exist.
  struct Site {
    Pixel line;
    int channel;
    int columns[2];
    int counts[2];
    u32 addresses[2];

    template <class Element>
    FUSIUM_DEVICE Element* start_in(const TensorRef& tensor, int i) const {
      return static_cast<Element*>(tensor.data) + (channel * tensor.strides[4] + tensor.offset_of(line)) +
             columns[i] * tensor.strides[3];
    }

    /// Access::vectors means here that the operand allows the output's vectors, as does Access::channel_pairs.
    template <class Element, Access kAccess>
    FUSIUM_DEVICE void load(const TensorRef& tensor, float (&values)[16]) const {
      constexpr int kVector = kAccess == Access::vectors || kAccess == Access::channel_pairs ? C.store_vector : 1;
      if constexpr (kAccess == Access::channel || kAccess == Access::channel_pairs) {
        load_run<kPlane, kVector>(static_cast<const Element*>(tensor.data) + channel * tensor.strides[4],
                                  tensor.strides[4], kPlane, values);
        FUSIUM_UNROLL
        for (int i = kPlane; i < 16; ++i) values[i] = values[i % kPlane];
      } else {
        FUSIUM_UNROLL
        for (int i = 0; i < 2; ++i)
          load_run<8, kVector>(start_in<const Element>(tensor, i), tensor.strides[kRun], counts[i], values + 8 * i);
      }
    }

    template <class Element, Access kAccess>
    FUSIUM_DEVICE void write(const TensorRef& tensor, const float (&values)[16]) const {
      FUSIUM_UNROLL
      for (int i = 0; i < 2; ++i) {
        store_run<8, kAccess == Access::vectors ? C.store_vector : 1>(start_in<Element>(tensor, i),
                                                                      tensor.strides[kRun], counts[i], values + 8 * i);
      }
    }
  };

  static FUSIUM_DEVICE float total_of(const Sums& sums) {
    float totals[4] = {};
    FUSIUM_UNROLL
    for (int i = 0; i < 4 * kChunks; ++i) totals[i % 4] += sums[i / 4 / C.width][i / 4 % C.width][i % 4];
    return (totals[0] + totals[1]) + (totals[2] + totals[3]);
  }

  template <class Body>
  static FUSIUM_DEVICE void for_each_site(const Params& p, const Place& corner, Body body) {
    const ConvForm& form = p.output.form;
    const int chunks = lesser(p.results.line_items, ceil_div(form.real[2].out - corner.at[3], 8 / kPlane));
    const int step = p.results.sizes[3].value;
    for_each_part(p.results, [&](const Place& place, u32 line) {
      Site site{};
      site.channel = corner.at[4] + place.at[4] * kPlane;
      bool inside = site.channel < channels(p);
      FUSIUM_UNROLL
      for (int d = 0; d < 3; ++d) {
        site.line.at[d] = corner.at[d] + place.at[d];
        inside &= site.line.at[d] < (d == 0 ? form.batch : form.real[greater(d - 1, 0)].out);
      }
#pragma unroll 1
      for (int first = place.at[3]; inside && first < chunks; first += 2 * step) {
        FUSIUM_UNROLL
        for (int i = 0; i < 2; ++i) {
          const bool exists = i == 0 || first + step < chunks;
          const int chunk = exists ? first + i * step : first;
          site.columns[i] = corner.at[3] + chunk * (8 / kPlane);
          site.counts[i] = !exists                                  ? 0
                           : C.channels_last || C.store_vector == 8 ? 8
                                                                    : form.real[2].out - site.columns[i];
          site.addresses[i] = line + 32 * C.spaced(chunk);
        }
        body(site);
      }
    });
  }

  static FUSIUM_DEVICE void finish(const Params& p, const Site& site) {
    float values[16];
    FUSIUM_UNROLL
    for (int i = 0; i < 16; i += 4) {
      const float4 four = shared_at<float4>(site.addresses[i / 8] + i % 8 * 4);
      values[i] = four.x;
      values[i + 1] = four.y;
      values[i + 2] = four.z;
      values[i + 3] = four.w;
    }
    Post::template apply<Out>(values, p.chain, site);
    site.template write<Out, Access::vectors>(p.output.y, values);
  }

  static FUSIUM_DEVICE void repair(const Params& p, const Site& site) {
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      const auto own = [&](const auto& pair) { return i < 8 ? pair[0] : pair[1]; };
      float& value = shared_at<float>(own(site.addresses) + i % 8 * 4);
      Pixel pixel = site.line;
      pixel.at[3] = own(site.columns) + i % 8 / kPlane;
      if (i % 8 < own(site.counts) && isnan(value))
        value = by_definition<T>(p.output, pixel, site.channel + i % kPlane);
    }
  }
};

}  // namespace fusium::cuda

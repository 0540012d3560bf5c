// A weight's gradient on mma.sync. Both operands lie in shared memory as (pixel, channel), and ldmatrix turns them.
//
// The eight warps are four along the rows by two along the columns.
#pragma once

#include "cuda/kernels/gradient_target.cuh"
#include "cuda/kernels/planes.cuh"
#include "cuda/kernels/tile_sm80.cuh"

namespace fusium::cuda {

template <class T, class Out, GradientSm80Config C>
class WeightGradientSm80 {
 public:
  using Params = GradientSm80Params;
  static constexpr int kMaxThreads = C.kThreads;
  static constexpr int kMinBlocks = 2;

  static FUSIUM_DEVICE void run(const Params& p) {
    int split = static_cast<int>(blockIdx.x);
    const int first_column = p.column_tiles.take(split) * C.columns;
    const int first_row = p.row_tiles.take(split) * C.rows;
    const int group = p.groups.take(split);
    const int begin = split * p.split_pixels;
    const int stages = ceil_div(lesser(p.split_pixels, p.pixels - begin), C.pixels());
    const Row loaded(p, first_row + static_cast<int>(threadIdx.x) % (C.rows / kVector) * kVector);
    const auto load = [&](int stage) {
      if (stage < stages) load_stage(p, stage % C.kStages, begin + stage * C.pixels(), group, loaded, first_column);
      commit_copies();
    };
    wait_for_previous_kernel();
    for (int stage = 0; stage < C.kStages - 1; ++stage) load(stage);

    const int row = warp_index() % 4 * kStrips * 16;
    const int column = warp_index() / 4 * kWidth;
    Accumulator<T> sums[kSums] = {};
    [[maybe_unused]] Accumulator<T> totals[kSums] = {};
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      wait_for_copies<C.kStages - 2>();
      __syncthreads();
      load(stage + C.kStages - 1);
      multiply(stage % C.kStages, row, column, sums);
      if constexpr (C.flushes) {
        if (stage % 2 == 1 || stage == stages - 1) flush(sums, totals);
      }
    }

    FUSIUM_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const Row stored(p, first_row + row + 16 * strip);
      if (!stored.exists) break;
      store_gradient<Out, kWidth>(p.target, split, group, stored.tap, stored.channel, first_column + column,
                                  (C.flushes ? totals : sums) + strip * kWidth / 2);
    }
  }

 private:
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kStrips = C.rows / 64;
  static constexpr int kWidth = C.columns / 2;
  static constexpr int kSums = kStrips * kWidth / 2;
  using XTile = PaddedTile<T, C.pixels(), C.rows, C.pitch(C.rows)>;
  using DyTile = PaddedTile<T, C.pixels(), C.columns, C.pitch(C.columns)>;

  static FUSIUM_DEVICE XTile x_tile(int slot, int plane) {
    return {shared_base() + (slot * C.planes + plane) * C.plane_bytes()};
  }
  static FUSIUM_DEVICE DyTile dy_tile(int slot, int plane) { return {x_tile(slot, plane).at(C.pixels(), 0)}; }

  /// What a row of the product stands for.
  struct Row {
    FUSIUM_DEVICE Row(const Params& p, int row) {
      int rest = row / C.panel;
      channel = p.tap_panels.take(rest) * C.panel + row % C.panel;
      FUSIUM_UNROLL
      for (int axis = 2; axis >= 0; --axis) tap[axis] = p.taps[axis].take(rest);
      exists = rest == 0;
    }

    int channel;
    int tap[3];
    bool exists;
  };

  /// Fills a tile of kChannels with each thread's own vector of channels. move(pixel) takes a pixel of dy to the
  /// operand's, and says whether that exists.
  template <int kChannels, class Tile, class Move>
  static FUSIUM_DEVICE void load_tile(const Params& p, const GradientOperand& from, Tile tile, int first_pixel,
                                      int channel, Move move) {
    constexpr int kAcross = kChannels / kVector;
    const int thread = static_cast<int>(threadIdx.x);
    const int bytes = lesser(greater(from.channels - channel, 0), kVector) * static_cast<int>(sizeof(T));
    const T* const data = static_cast<const T*>(from.tensor.data);
    FUSIUM_UNROLL
    for (int first = 0; first < C.pixels(); first += kMaxThreads / kAcross) {
      const int row = first + thread / kAcross;
      if (kMaxThreads / kAcross > C.pixels() && row >= C.pixels()) break;
      Pixel pixel{{first_pixel + row}};
      FUSIUM_UNROLL
      for (int axis = 2; axis >= 0; --axis) pixel.at[1 + axis] = p.outs[axis].take(pixel.at[0]);
      const bool exists = move(pixel) && pixel.at[0] < p.batch && bytes > 0;
      const T* const source = exists ? data + from.tensor.offset_of(pixel) + channel : data;
      FUSIUM_UNROLL
      for (int plane = 0; plane < C.planes; ++plane) {
        copy_async(tile.at(row, thread % kAcross * kVector) + plane * C.plane_bytes(),
                   source + plane * p.batch * from.tensor.strides[0], exists ? bytes : 0);
      }
    }
  }

  static FUSIUM_DEVICE void load_stage(const Params& p, int slot, int first_pixel, int group, const Row& row,
                                       int first_column) {
    load_tile<C.rows>(p, p.x, x_tile(slot, 0), first_pixel, group * p.x.group_pitch + row.channel, [&](Pixel& pixel) {
      bool inside = row.exists;
      FUSIUM_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        pixel.at[1 + axis] = p.axes[axis].source(pixel.at[1 + axis], row.tap[axis]);
        inside &= p.axes[axis].has(pixel.at[1 + axis]);
      }
      return inside;
    });
    const int column = first_column + static_cast<int>(threadIdx.x) % (C.columns / kVector) * kVector;
    load_tile<C.columns>(p, p.dy, dy_tile(slot, 0), first_pixel, group * p.dy.group_pitch + column,
                         [](Pixel&) { return true; });
  }

  static FUSIUM_DEVICE void multiply(int slot, int row, int column, double (&sums)[kSums]) {
    FUSIUM_UNROLL
    for (int first = 0; first < C.pixels(); first += 4) {
      const int pixel = first + lane_index() % 4;
      FUSIUM_UNROLL
      for (int i = 0; i < kSums; i += 2) {
        const int own_row = row + i / (kWidth / 2) * 16 + i % 4 * 4 + lane_index() / 4;
        const int own_column = column + i % (kWidth / 2) / 4 * 8 + lane_index() / 4;
        mma_f64(sums + i, shared_at<double>(x_tile(slot, 0).at(pixel, own_row)),
                shared_at<double>(dy_tile(slot, 0).at(pixel, own_column)));
      }
    }
  }

  static FUSIUM_DEVICE void multiply(int slot, int row, int column, float (&sums)[kSums]) {
    FUSIUM_UNROLL
    for (int pixel = 0; pixel < C.pixels(); pixel += 16) {
      u32 a[C.planes][kStrips][4];
      FUSIUM_UNROLL
      for (int i = 0; i < C.planes * kStrips; ++i)
        x_tile(slot, i / kStrips).load_a_transposed(a[i / kStrips][i % kStrips], pixel, row + i % kStrips * 16);
      FUSIUM_UNROLL
      for (int first = 0; first < kWidth; first += 16) {
        u32 b[C.planes][4];
        FUSIUM_UNROLL
        for (int plane = 0; plane < C.planes; ++plane)
          dy_tile(slot, plane).load_b_transposed(b[plane], pixel, column + first);
        FUSIUM_UNROLL
        for (int product = first_plane_product(C.planes); product < kPlaneProducts; ++product) {
          const PlanePair pair = plane_product(product);
          FUSIUM_UNROLL
          for (int i = 0; i < 2 * kStrips; ++i)
            mma<T>(sums + (i / 2 * kWidth + first) / 2 + i % 2 * 4, a[pair.a][i / 2], b[pair.b] + i % 2 * 2);
        }
      }
    }
  }
};

}  // namespace fusium::cuda

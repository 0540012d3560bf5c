// Linear layers and convolution on mma.sync, for any GPU from the A100 on and every type.
//
// A block of four warps takes 128 pixels by up to 128 columns, each warp two strips of them. For each tap and each 64
// bytes of channels, every row of the input tile is copied from where that tap finds it.
#pragma once

#include "cuda/kernels/conv_epilogue.cuh"
#include "cuda/kernels/conv_sm80_config.hpp"
#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/tile_sm80.cuh"

namespace fusium::cuda {

template <class T, ConvSm80Config C, class Epilogue>
class ConvSm80 {
  using Config = ConvSm80Config;

 public:
  using Params = ConvSm80Params<typename Epilogue::Chain::Params>;
  static constexpr int kMaxThreads = Config::kThreads;
  static constexpr int kMinBlocks = 2;

  static FUSIUM_DEVICE void run(const Params& p) {
    int block = static_cast<int>(blockIdx.x);
    const int first_column = p.column_tiles.take(block) * C.columns;
    const int group = p.groups.take(block);
    const int first_row = block * Config::kRows;
    const int stages = p.output.form.taps() * ceil_div(p.output.form.channels, kChunk);
    Loader loader(p, first_row, group, first_column);
    wait_for_previous_kernel();
    for (int stage = 0; stage < Config::kStages - 1; ++stage) loader.load(stage, stage < stages);

    Sums sums = {};
    [[maybe_unused]] Sums totals = {};
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      wait_for_copies<Config::kStages - 2>();
      __syncthreads();
      loader.load((stage + Config::kStages - 1) % Config::kStages, stage + Config::kStages - 1 < stages);
      multiply(sums, stage % Config::kStages);
      if constexpr (C.flush_stages > 0) {
        if (stage % C.flush_stages == C.flush_stages - 1 || stage == stages - 1) flush(sums, totals);
      }
    }
    const auto finished = Epilogue::template tile<2, C.columns>(
        C.flush_stages > 0 ? totals : sums, p.output, p.chain, group, first_column, [&](int strip, int row) {
          return row_at(p, first_row + static_cast<int>(threadIdx.x / 32) * 32 + 16 * strip + row);
        });
    finished.repair();
    finished.store();
  }

 private:
  static constexpr int kChunk = Config::kChunkBytes / sizeof(T);
  static constexpr int kStep = 32 / sizeof(T);
  static constexpr int kStageBytes = C.stage_bytes();
  static constexpr int kPlanes = C.planes();

  using Sums = Accumulator<T>[C.columns];
  using InputTile = PaddedTile<T, Config::kRows, kChunk, Config::kPitch>;
  using WeightTile = PaddedTile<T, C.columns, kChunk, Config::kPitch>;

  static FUSIUM_DEVICE InputTile input_tile(int stage) { return {shared_base() + stage * kStageBytes}; }
  static FUSIUM_DEVICE WeightTile weight_tile(int stage, int plane) {
    return {input_tile(stage).base + (Config::kRows + plane * C.columns) * Config::kPitch};
  }

  static FUSIUM_DEVICE Row row_at(const Params& p, int index) {
    Row row{.pixel = {}, .exists = index < p.rows};
    for (int d = 3; d > 0; --d) row.pixel.at[d] = p.sizes[d - 1].take(index);
    row.pixel.at[0] = index;
    return row;
  }

  /// Four threads go along a row, and each copies from every 32nd row.
  class Loader {
   public:
    FUSIUM_DEVICE Loader(const Params& p, int first_row, int group, int first_column)
        : p_(p), first_channel_(group * p.group_pitch), columns_(p.output.form.columns - first_column - own_row()) {
      weight_ =
          static_cast<const T*>(p.weight.data) + group * p.weight.group + (first_column + own_row()) * p.weight.column;
      FUSIUM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Row row = row_at(p, first_row + own_row() + 32 * i);
        pixels_[i] = row.pixel;
        if (!row.exists) pixels_[i].at[0] = -1;
      }
    }

    /// Starts the copies for the next tap and chunk, if it is `wanted`, as one group.
    FUSIUM_DEVICE void load(int stage, bool wanted) {
      if (wanted) {
        const ConvForm& form = p_.output.form;
        const int within = static_cast<int>(threadIdx.x % 4) * InputTile::kVector;
        const int channel = channel_ + within;
        const auto bytes_before = [&](int end) {
          return lesser(greater(end - channel, 0), InputTile::kVector) * static_cast<int>(sizeof(T));
        };

        const int input_bytes = bytes_before(lesser(form.channels, p_.x_channels - first_channel_));
        FUSIUM_UNROLL
        for (int i = 0; i < 4; ++i) {
          Pixel pixel = pixels_[i];
          bool inside = pixel.at[0] >= 0;
          FUSIUM_UNROLL
          for (int axis = 0; axis < 3; ++axis) {
            pixel.at[1 + axis] = form.axes[axis].source(pixel.at[1 + axis], tap_[axis]);
            inside = inside && form.axes[axis].has(pixel.at[1 + axis]);
          }
          const T* source = static_cast<const T*>(p_.x.data) + p_.x.offset_of(pixel) + first_channel_ + channel;
          copy_async(input_tile(stage).at(own_row() + 32 * i, within), source, inside ? input_bytes : 0);
        }
        FUSIUM_UNROLL
        for (int i = 0; i < kPlanes * C.columns; i += 32) {
          const int plane = i / C.columns;
          const int column = i % C.columns;
          copy_async(weight_tile(stage, plane).at(own_row() + column, within),
                     weight_ + plane * p_.weight.plane + column * p_.weight.column + channel,
                     column < columns_ ? bytes_before(form.channels) : 0);
        }
        advance();
      }
      commit_copies();
    }

   private:
    static FUSIUM_DEVICE int own_row() { return static_cast<int>(threadIdx.x / 4); }

    FUSIUM_DEVICE void advance() {
      const ConvForm& form = p_.output.form;
      channel_ += kChunk;
      if (channel_ < form.channels) return;
      channel_ = 0;
      weight_ += p_.weight.tap;
      FUSIUM_UNROLL
      for (int axis = 2; axis >= 0; --axis) {
        if (++tap_[axis] < form.axes[axis].taps) return;
        tap_[axis] = 0;
      }
    }

    const Params& p_;
    int first_channel_;
    int columns_;
    const T* weight_;
    Pixel pixels_[4];  ///< A negative batch index marks a row that does not exist.
    int channel_ = 0;
    int tap_[3] = {};
  };

  static FUSIUM_DEVICE void multiply(Sums& sums, int stage) {
    const int first_row = static_cast<int>(threadIdx.x / 32) * 32;
    FUSIUM_UNROLL
    for (int k = 0; k < kChunk; k += kStep) {
      if constexpr (kSame<T, f64>) {
        const auto element = [&](auto tile, int row) {
          return shared_at<f64>(tile.at(row + lane_index() / 4, k + lane_index() % 4));
        };
        FUSIUM_UNROLL
        for (int i = 0; i < C.columns; i += 2) {
          const int within = i % (C.columns / 2);
          const int row = first_row + i / (C.columns / 2) * 16 + 8 * half_of(within);
          mma_f64(sums + i, element(input_tile(stage), row), element(weight_tile(stage, 0), column_of(within)));
        }
      } else {
        InputFragment<C.math> a[2];
        FUSIUM_UNROLL
        for (int strip = 0; strip < 2; ++strip) {
          input_tile(stage).load_a(a[strip].words, first_row + 16 * strip, k);
          a[strip].prepare();
        }
        FUSIUM_UNROLL
        for (int column = 0; column < C.columns; column += 16) {
          FUSIUM_UNROLL
          for (int plane = 0; plane < kPlanes; ++plane) {
            u32 b[4];
            weight_tile(stage, plane).load_b(b, column, k);
            if constexpr (C.math == F32Math::tf32) round_to_tf32(b);
            FUSIUM_UNROLL
            for (int i = 0; i < 4; ++i) {
              float* const d = sums + i / 2 * (C.columns / 2) + column / 2 + i % 2 * 4;
              if (plane == 0 && C.math == F32Math::triple) mma<T>(d, a[i / 2].corrections, b + i % 2 * 2);
              if (plane == 0 || C.math == F32Math::triple) mma<T>(d, a[i / 2].words, b + i % 2 * 2);
              if (plane == 1 && C.math == F32Math::split) mma<bf16>(d, a[i / 2].corrections, b + i % 2 * 2);
            }
          }
        }
      }
    }
  }
};

}  // namespace fusium::cuda

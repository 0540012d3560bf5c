// The shared memory of the backward kernels on mma.sync: a tile of Q or K and one of dO or V, for each side.
#pragma once

#include "cuda/kernels/sdpa_backward_sm80_config.hpp"
#include "cuda/kernels/sdpa_gradients.cuh"
#include "cuda/kernels/sdpa_products.cuh"

namespace fusium::cuda {

template <class T, SdpaBackwardSm80Config C>
struct BackwardTiles {
  static constexpr int kThreads = 32 * C.warps;

  template <int kRows>
  struct Side {
    u32 base;

    /// kSome rows from `row` on.
    template <int kSome = kRows>
    FUSIUM_DEVICE PaddedTile<T, kSome, C.head_dim, C.pitch(C.head_dim)> first(int row = 0) const {
      return {base + row * C.pitch(C.head_dim)};
    }
    template <int kSome = kRows>
    FUSIUM_DEVICE PaddedTile<T, kSome, C.v_dim, C.pitch(C.v_dim)> second(int row = 0) const {
      return {base + kRows * C.pitch(C.head_dim) + row * C.pitch(C.v_dim)};
    }

    /// The rows from `row` on. Those outside `live` become zeros.
    FUSIUM_DEVICE void load(const SdpaBackwardCommon& c, bool queries, int batch, int head, int row, Range live) const {
      load_tile(first(), queries ? c.q : c.k, batch, head, row, live);
      load_tile(second(), queries ? c.d_o : c.v, batch, head, row, live);
    }
  };

  static FUSIUM_DEVICE Side<C.kept()> kept() { return {shared_base()}; }
  static FUSIUM_DEVICE Side<C.streamed> streamed(int stage = 0) {
    return {shared_base() + kStreamedOffset + stage * kStageBytes};
  }
  static FUSIUM_DEVICE const TileRows& rows(int stage = 0) { return shared_at<TileRows>(rows_address(stage)); }

  static FUSIUM_DEVICE void load_rows(const TileRows& source, int stage = 0) {
    FUSIUM_UNROLL
    for (u32 first = 0; first < sizeof(TileRows) / 16; first += kThreads) {
      if (const u32 i = first + threadIdx.x; i < sizeof(TileRows) / 16)
        copy_async(rows_address(stage) + 16 * i, reinterpret_cast<const uint4*>(&source) + i, 16);
    }
  }

  static FUSIUM_DEVICE void wait() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  /// For this warp's kept rows, and the chunk of streamed ones from `row` on.
  static FUSIUM_DEVICE void multiply(float (&s)[C.strips][C.chunk / 2], float (&dp)[C.strips][C.chunk / 2], int warp,
                                     int stage = 0, int row = 0) {
    add_scores(s, kept().first(), 16 * C.strips * warp, streamed(stage).template first<C.chunk>(row));
    add_scores(dp, kept().second(), 16 * C.strips * warp, streamed(stage).template second<C.chunk>(row));
  }

 private:
  static constexpr int kStreamedOffset = C.kept() * C.row_bytes();
  static constexpr int kStageBytes = C.stage_bytes();

  static FUSIUM_DEVICE u32 rows_address(int stage) { return streamed(stage + 1).base - sizeof(TileRows); }

  template <int kRows, int kColumns, int kPitch>
  static FUSIUM_DEVICE void load_tile(PaddedTile<T, kRows, kColumns, kPitch> tile, const HeadInput& input, int batch,
                                      int head, int first, Range live) {
    const T* const data = static_cast<const T*>(input.data);
    const T* const origin = data + input.strides.at(batch, head, first);
    if constexpr (C.vectors) {
      copy_rows<kThreads, 16 * C.slices>(tile, origin, input.strides.row, input.columns,
                                         {live.begin - first, live.end - first});
    } else {
      tile.template fill<kThreads>(input.strides.column <= 1, [&](int row, int column) {
        const bool exists = column < input.columns && live.holds(first + row);
        return exists ? origin[row * input.strides.row + column * input.strides.column] : T{};
      });
    }
  }
};

}  // namespace fusium::cuda

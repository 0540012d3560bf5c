// The shared memory of the backward kernels on mma.sync: a tile of Q or K and one of dO or V, for each side.
#pragma once

#include "cuda/kernels/sdpa_gradients.cuh"
#include "cuda/kernels/sdpa_products.cuh"

namespace fusium::cuda {

template <class T, SdpaBackwardSm80Config C>
struct BackwardTiles {
  static constexpr int kThreads = 32 * C.warps;
  static constexpr int kKeptRows = 16 * C.warps;

  template <int kRows, int kOffset>
  struct Side {
    static FUSIUM_DEVICE PaddedTile<T, kRows, C.head_dim, C.pitch(C.head_dim)> first() {
      return {shared_base() + kOffset};
    }
    static FUSIUM_DEVICE PaddedTile<T, kRows, C.v_dim, C.pitch(C.v_dim)> second() {
      return {first().base + kRows * C.pitch(C.head_dim)};
    }

    /// The rows from `row` on. Those outside `live` become zeros.
    static FUSIUM_DEVICE void load(const SdpaBackwardCommon& c, bool queries, int batch, int head, int row,
                                   Range live) {
      load_tile(first(), queries ? c.q : c.k, batch, head, row, live);
      load_tile(second(), queries ? c.d_o : c.v, batch, head, row, live);
    }
  };
  using KeptSide = Side<kKeptRows, 0>;
  using Streamed = Side<C.streamed, kKeptRows * C.row_bytes()>;

  static FUSIUM_DEVICE const TileRows& rows() { return shared_at<TileRows>(rows_address()); }

  static FUSIUM_DEVICE void load_rows(const TileRows& source) {
    for (u32 i = threadIdx.x; i < sizeof(TileRows) / 16; i += kThreads)
      copy_async(rows_address() + 16 * i, reinterpret_cast<const uint4*>(&source) + i, 16);
  }

  static FUSIUM_DEVICE void wait() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

  /// For this warp's kept rows.
  static FUSIUM_DEVICE void multiply(float (&s)[1][C.streamed / 2], float (&dp)[1][C.streamed / 2], int warp) {
    add_scores(s, KeptSide::first(), 16 * warp, Streamed::first());
    add_scores(dp, KeptSide::second(), 16 * warp, Streamed::second());
  }

 private:
  static FUSIUM_DEVICE u32 rows_address() { return shared_base() + (kKeptRows + C.streamed) * C.row_bytes(); }

  template <int kRows, int kColumns, int kPitch>
  static FUSIUM_DEVICE void load_tile(PaddedTile<T, kRows, kColumns, kPitch> tile, const HeadInput& input, int batch,
                                      int head, int first, Range live) {
    const T* const data = static_cast<const T*>(input.data);
    const T* const origin = data + input.strides.at(batch, head, first);
    const auto exists = [&](int row) { return live.holds(first + row); };
    const auto address_of = [&](int row) { return origin + row * input.strides.row; };
    if constexpr (C.vectors) {
      tile.template copy<kThreads, (kColumns > C.slice ? kColumns : 16)>(data, input.columns, exists, address_of);
    } else {
      tile.template fill<kThreads>(input.strides.column <= 1, [&](int row, int column) {
        return column < input.columns && exists(row) ? address_of(row)[column * input.strides.column] : T{};
      });
    }
  }
};

}  // namespace fusium::cuda

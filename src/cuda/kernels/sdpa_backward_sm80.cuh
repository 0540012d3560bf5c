// dQ, or dK and dV, or all three, on mma.sync: for any GPU from the A100 on, any strides, and f32. A block takes one
// piece and, with wide heads, one slice of the gradients' columns.
//
// For all three it keeps keys, and its warps leave each step's dS in shared memory. They then share out its product
// with K, and add that to dQ's sums in whatever order the blocks arrive. With one stage, that work hides the next load.
#pragma once

#include "cuda/kernels/sdpa_backward_tiles.cuh"

namespace fusium::cuda {

template <class T, Kept kKept, SdpaBackwardSm80Config C>
class SdpaBackwardSm80 {
 public:
  using Params = SdpaGradientParams;
  static constexpr int kMaxThreads = 32 * C.warps;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const SdpaBackwardCommon& c = p.common;
    const int warp = warp_index();
    wait_for_previous_kernel();
    // There are no registers to spare for the piece.
    auto& piece = shared_at<GradientPiece>(shared_base() + kPieceOffset);
    if (threadIdx.x == 0)
      piece = GradientPiece::find<kKept, C.features.ranged>(p, static_cast<int>(blockIdx.x / C.slices));
    __syncthreads();
    if (piece.written.empty()) return;
    const float scale = c.rules.factor();
    Tiles::kept().load(c, !kKeys, piece.batch, piece.head, piece.written.begin, piece.live);
    if constexpr (!kKeys) Tiles::load_rows(piece.rows_at(c, piece.head, piece.written.begin));

    Sums sums{};
    GradientSteps<kKept, C.streamed, C.features.scanned()> steps(c, piece);
    GradientStep next;
    bool more = steps.next(next);
    if (more) load(c, piece, next, 0);
    for (int stage = 0; more; stage ^= C.stages - 1) {
      const GradientStep step = next;
      more = steps.next(next);
      Tiles::wait();
      if (C.stages == 2 && more) load(c, piece, next, stage ^ 1);
#pragma unroll 1
      for (int row = 0; row < C.streamed; row += C.chunk) {
        if (row > 0 && __any_sync(kWholeWarp, step.row + row >= piece.other.end)) break;
        add_chunk(p, piece, sums, step, stage, row, warp, scale);
      }
      if (C.stages == 1 || C.adds_dq) __syncthreads();
      if (C.stages == 1 && more) load(c, piece, next, 0);
      if constexpr (C.adds_dq) add_dq(p, piece, step, warp);
    }
    commit_copies();
    wait_for_copies<0>();  // A piece without steps has not waited for its own tiles.

    FUSIUM_UNROLL
    for (int i = 0; i < C.strips; ++i) {
      const int own = piece.written.begin + 16 * (C.strips * warp + i);
      store_sums<T, C.vectors>(sums.first[i], scale, kKeys ? p.dk : p.dq, piece, own, slice() * kFirst);
      if constexpr (kKeys) {
        store_sums<T, C.vectors>(sums.second[i], C.features.dropout ? c.rules.dropout.gain : 1, p.dv, piece, own,
                                 slice() * kSecond);
      }
    }
  }

 private:
  using Tiles = BackwardTiles<T, C>;
  using Strips = float[C.strips][C.chunk / 2];
  static constexpr bool kKeys = kKept == Kept::keys;
  static constexpr int kFirst = C.head_dim / C.slices;
  static constexpr int kSecond = C.v_dim / C.slices;
  static constexpr int kKeptRows = C.kept();
  static constexpr int kDsOffset = C.ds_offset();
  static constexpr int kPieceOffset = C.list_offset();
  static_assert(sizeof(T) == 2 || C.strips == 1);

  struct Sums {
    float first[C.strips][kFirst / 2];
    float second[C.strips][kSecond / 2];
  };

  static FUSIUM_DEVICE int slice() { return static_cast<int>(blockIdx.x % C.slices); }
  /// Its rows are keys.
  static FUSIUM_DEVICE PaddedTile<T, kKeptRows, C.streamed, C.pitch(C.streamed)> ds_tile() {
    return {shared_base() + kDsOffset};
  }

  static FUSIUM_DEVICE void load(const SdpaBackwardCommon& c, const GradientPiece& piece, GradientStep step,
                                 int stage) {
    Tiles::streamed(stage).load(c, kKeys, piece.batch, step.head, step.row, piece.other);
    if constexpr (kKeys) Tiles::load_rows(c.tiles[step.tile], stage);
  }

  /// For a step's rows from `row` on.
  static FUSIUM_DEVICE void add_chunk(const Params& p, const GradientPiece& piece, Sums& sums, GradientStep step,
                                      int stage, int row, int warp, float scale) {
    const TileRows& rows = Tiles::rows(kKeys ? stage : 0);
    const int own = piece.written.begin + 16 * C.strips * warp;
    Strips s = {};
    Strips dp = {};
    if (kKeys && __any_sync(kWholeWarp, rows.keys.any.within({own, own + 16 * C.strips}).empty())) {
      if constexpr (C.adds_dq) share_ds(dp, warp, row);
      return;
    }
    Tiles::multiply(s, dp, warp, stage, row);
    FUSIUM_UNROLL
    for (int i = 0; i < C.strips; ++i) {
      const int query = kKeys ? step.row + row : own + 16 * i;
      const StripSite site{kKeys ? step.head : piece.head, query, kKeys ? own + 16 * i : step.row + row,
                           (query - piece.written_queries.begin) & (TileRows::kRows - 1)};
      ScoreGradients<T, C.features, kKept, C.chunk>(p.common, piece, rows, site).run(s[i], dp[i], scale);
    }
    if constexpr (C.adds_dq) share_ds(dp, warp, row);
    const auto streamed = Tiles::streamed(stage);
    if constexpr (kKeys) add_slice(sums.second, s, streamed.template second<C.chunk>(row), p.common.v.columns);
    add_slice(sums.first, dp, streamed.template first<C.chunk>(row), p.common.k.columns);
  }

  template <int kSums, int kColumns, int kPitch>
  static FUSIUM_DEVICE void add_slice(float (&sums)[C.strips][kSums], const Strips& strips,
                                      PaddedTile<T, C.chunk, kColumns, kPitch> tile, int columns) {
    u32 words[C.strips][C.chunk * sizeof(T) / 8];
    FUSIUM_UNROLL
    for (int i = 0; i < C.strips; ++i) to_operand<T>(strips[i], words[i]);
    const int first = slice() * 2 * kSums;
    add_outputs(sums, words, PaddedTile<T, C.chunk, 2 * kSums, kPitch>{tile.at(0, first)}, columns - first);
  }

  static FUSIUM_DEVICE void share_ds(const Strips& ds, int warp, int row) {
    FUSIUM_UNROLL
    for (int strip = 0; strip < C.strips; ++strip) {
      FUSIUM_UNROLL
      for (int i = 0; i < C.chunk / 2; i += 2) {
        const u32 place =
            ds_tile().at(16 * (C.strips * warp + strip) + lane_row(half_of(i)), row + lane_column() + column_of(i));
        if constexpr (sizeof(T) == 2) {
          shared_at<u32>(place) = pack<T>(ds[strip][i], ds[strip][i + 1]);
        } else {
          shared_at<float2>(place) = {ds[strip][i], ds[strip][i + 1]};
        }
      }
    }
  }

  /// A warp has one or two strips of queries, and some of the slice's columns. If those do not divide evenly, the last
  /// warps' overlap their neighbours'.
  static FUSIUM_DEVICE void add_dq(const Params& p, const GradientPiece& piece, GradientStep step, int warp) {
    constexpr bool kPairs = sizeof(T) == 2 && C.streamed >= 32 && kFirst % (32 * 32 * C.warps / C.streamed) == 0;
    constexpr int kStrips = kPairs ? 2 : 1;
    constexpr int kDown = C.streamed / (16 * kStrips);
    constexpr int kColumns = round_up(ceil_div(kFirst, C.warps / kDown), 16);
    constexpr int kKeysAtOnce = lesser(kKeptRows, 32);
    const int row = warp % kDown * 16 * kStrips;
    const int own = warp / kDown * kColumns;
    const int column = lesser(own, kFirst - kColumns);
    if (own >= kFirst || __any_sync(kWholeWarp, step.row + row >= piece.other.end)) return;

    float part[kStrips][kColumns / 2] = {};
#pragma unroll(sizeof(T) == 2 ? 4 : 1)
    for (int key = 0; key < kKeptRows; key += kKeysAtOnce) {
      u32 words[kStrips][kKeysAtOnce * sizeof(T) / 8];
      FUSIUM_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        FUSIUM_UNROLL
        for (int i = 0; i < kKeysAtOnce / 2; ++i) {
          if constexpr (sizeof(T) == 4) {
            words[0][i] = shared_at<u32>(ds_tile().at(key + lane_column() + column_of(i), row + lane_row(half_of(i))));
          } else if (i % 8 == 0) {
            ds_tile().load_a_transposed(words[strip] + i / 2, key + 2 * i, row + 16 * strip);
          }
        }
      }
      const u32 keys = Tiles::kept().first().at(key, slice() * kFirst + column);
      add_outputs(part, words, PaddedTile<T, kKeysAtOnce, kColumns, C.pitch(C.head_dim)>{keys}, kColumns);
    }

    const SdpaBackwardCommon& c = p.common;
    const int first_row = ((step.row - piece.written_queries.begin) & (TileRows::kRows - 1)) + row;
    float* const sums =
        c.dq_sums_of(step.tile) + first_row * C.head_dim + 16 * (slice() * kFirst + column) + lane_index();
    FUSIUM_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      FUSIUM_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) {
        if (kFirst % kColumns == 0 || column + column_of(i) >= own)
          add_to_global(sums + 16 * strip * C.head_dim + 32 * i, part[strip][i]);
      }
    }
  }
};

}  // namespace fusium::cuda

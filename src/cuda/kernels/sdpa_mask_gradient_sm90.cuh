// A mask's gradient on Hopper, in 16-bit types and without lengths. Loading both sides for every repeat sets the pace.
//
// Two warpgroups hold 64 rows each, and one warp of a third loads. A thread has its part of the sums and of the mask,
// and the scores and their gradients for 64 keys at a time.
#pragma once

#include "cuda/kernels/pipeline_sm90.cuh"
#include "cuda/kernels/sdpa_backward_sm90_config.hpp"
#include "cuda/kernels/sdpa_mask_gradient.cuh"
#include "cuda/kernels/tile_sm90.cuh"

namespace fusium::cuda {

template <class T, class Out, MaskGradientSm90Config C>
class SdpaMaskGradientSm90 {
 public:
  using Params = MaskGradientSm90Params;
  static constexpr int kMaxThreads = C.kThreads;
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    const Ring<C.stages> ring(shared_base() + C.stages * kStageBytes);
    if (warp == 0 && elect_one()) ring.init(8);
    __syncthreads();
    wait_for_previous_kernel();
    if (warp >= 8) {
      release_registers<40>();
      if (warp == 8) produce(p, ring);
    } else {
      claim_registers<232>();
      consume(p.gradient, ring, warp);
    }
  }

 private:
  using Tile = MaskGradientTile<Out, 8, 64 * C.parts>;
  using FirstTile = SwizzledTile<T, 64, C.head_dim>;
  using SecondTile = SwizzledTile<T, 64, C.v_dim>;
  static constexpr int kStageBytes = C.stage_bytes();
  static constexpr int kSlotBytes = FirstTile::kBytes + SecondTile::kBytes;

  /// A stage has a slot for each 64 queries, one for each 64 keys, and this.
  struct Note {
    TileRows rows[2];
    MaskRepeat repeat;  ///< One that is not needed marks the end.
  };
  static_assert(sizeof(Note) <= C.kNoteBytes);

  static FUSIUM_DEVICE FirstTile first(int stage, int slot) { return FirstTile(slot * kSlotBytes, stage, kStageBytes); }
  static FUSIUM_DEVICE SecondTile second(int stage, int slot) {
    return SecondTile(slot * kSlotBytes + FirstTile::kBytes, stage, kStageBytes);
  }
  static FUSIUM_DEVICE u32 note_address(int stage) { return first(stage, 2 + C.parts).panel(0); }

  /// The lanes find 32 repeats at once, and then each loads its own.
  static FUSIUM_DEVICE void produce(const Params& p, Ring<C.stages> ring) {
    for (Range left = Tile::repeats(p.gradient); !left.empty(); left.begin += 32) {
      const MaskRepeat own = Tile::repeat(p.gradient, lesser(left.begin + lane_index(), left.end - 1));
      u32 found = __ballot_sync(kWholeWarp, own.needed && left.begin + lane_index() < left.end);
      for (; found != 0; found &= found - 1, ring.advance()) {
        ring.wait_until_empty();
        if (lane_index() == lowest_bit(found)) load(p, ring, own);
        __syncwarp();
      }
    }
    ring.wait_until_empty();
    if (elect_one()) {
      shared_at<Note>(note_address(ring.stage())).repeat.needed = false;
      ring.full().arrive();
    }
  }

  static FUSIUM_DEVICE void load(const Params& p, const Ring<C.stages>& ring, const MaskRepeat& repeat) {
    const SdpaBackwardCommon& c = p.gradient.common;
    const GradientPiece& q = repeat.queries;
    const int stage = ring.stage();
    shared_at<Note>(note_address(stage)).repeat = repeat;
    ring.full().arrive_expecting((2 + C.parts) * kSlotBytes + 2 * sizeof(TileRows));
    FUSIUM_UNROLL
    for (int slot = 0; slot < 2 + C.parts; ++slot) {
      const int row = slot < 2 ? q.written.begin + 64 * slot : repeat.key + 64 * (slot - 2);
      const int head = slot < 2 ? q.head : c.group.divide(q.head);
      for_each_panel<FirstTile::kPanels, SecondTile::kPanels>(
          slot < 2 ? p.queries : p.keys, q.batch, head, [&](int panel, const TensorMap& map, int x, int z, int w) {
            tma_load(first(stage, slot).panel(panel), ring.full(), map, x, row, z, w);
          });
      if (slot < 2) {
        bulk_load(note_address(stage) + slot * sizeof(TileRows), ring.full(),
                  &q.rows_at(c, q.head, lesser(row, q.written.end - 1)), sizeof(TileRows));
      }
    }
  }

  static FUSIUM_DEVICE void consume(const SdpaMaskGradientParams& p, Ring<C.stages> ring, int warp) {
    float sums[Tile::kCount] = {};
    float mask[C.parts][32];
    for (bool has_mask = false;; ring.release()) {
      ring.wait_until_full();
      const int stage = ring.stage();
      const Note& note = shared_at<Note>(note_address(stage));
      if (!__any_sync(kWholeWarp, note.repeat.needed)) break;
      const GradientPiece& q = note.repeat.queries;
      if (__any_sync(kWholeWarp, q.written.begin + warp / 4 * 64 >= q.written.end)) continue;
      FUSIUM_UNROLL
      for (int part = 0; part < C.parts; ++part) {
        const ScoreGradients<T, C.features, Kept::queries, 64, true> gradients(
            p.common, q, note.rows[warp / 4],
            {q.head, q.written.begin + 16 * warp, note.repeat.key + 64 * part, warp % 4 * 16});
        if (!has_mask) gradients.read_mask([&](int i, float value) { mask[part][i] = value; });
        float s[32];
        float dp[32];
        begin_products();
        multiply_rows<T, C.head_dim>(s, first(stage, warp / 4), first(stage, 2 + part));
        multiply_rows<T, C.v_dim>(dp, second(stage, warp / 4), second(stage, 2 + part));
        commit_products();
        gradients.add_to(sums + 32 * part, s, dp, mask[part], [&] {
          wait_for_products<0>();
          pin(s);
          pin(dp);
        });
      }
      has_mask = true;
      __syncwarp();
    }
    Tile::store(p, sums);
  }
};

}  // namespace fusium::cuda

// Linear layers and convolution on Hopper.
//
// A persistent block has one or two consumer warpgroups and a producer warpgroup. One producer warp loads patches of
// the input by TMA, which fills the padding with zeros, and another loads weights. Where a patch has a halo it is
// loaded once for all its taps, and consumers pick each tap's rows out of it with ldmatrix. Channels-first patches are
// transposed in shared memory by a second producer warpgroup. The other two warps move outputs.
//
// Two consumers either share each tile, or take tiles in turn as two teams: then one finishes its outputs while the
// other multiplies, but neither gains from the other's loads.
//
// A consumer thread holds strips * columns / 2 sums, twice if they are flushed: at most 128 of its 184 to 232
// registers.
#pragma once

#include "cuda/kernels/conv_epilogue.cuh"
#include "cuda/kernels/conv_sm90_config.hpp"
#include "cuda/kernels/conv_sm90_mirror.cuh"
#include "cuda/kernels/conv_sm90_producers.cuh"
#include "cuda/kernels/conv_sm90_slabs.cuh"
#include "cuda/kernels/mma.cuh"

namespace fusium::cuda {

template <class T, ConvSm90Config C, class Epilogue>
class ConvSm90 {
 public:
  using Params = ConvSm90Params<typename Epilogue::Chain::Params>;
  static constexpr int kMaxThreads = 256 + 32 * C.producer_warps();
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    const Block block{p};
    if (warp == 0 && elect_one()) block.init_patches();
    if (warp == 1 && elect_one()) block.init_weights();
    const bool moves = kStaged && warp >= 2 && warp < 2 + p.teams;
    if (moves && elect_one()) Block{p, warp - 2}.slab_ring().init(block.consumer_warps());
    if (kMirrored && warp == 2 && elect_one()) block.slab_ring().init(block.consumer_warps(), Mirrored::kMovers);
    synchronize_cluster<C.cluster>();

    if (warp < Block::kProducerWarps) {
      release_registers<kProducerRegisters>();
      const ConvProducers<T, C, typename Epilogue::Chain> producers{block};
      if (warp == 0) producers.load_patches();
      if (warp == 1) producers.load_weights();
      if constexpr (kStaged) {
        if (moves && elect_one()) SlabMover<Out, kEpilogue, Block>(Block{p, warp - 2}).run();
      }
      if constexpr (kMirrored) {
        if (warp / 2 == 1 && !p.mirror.by_consumers) Mirrored::move_all(block, warp - 2);
      }
      if (warp >= 4 && C.transposes) producers.transpose_patches(warp - 4);
    } else {
      claim_registers<C.transposes ? 256 - kProducerRegisters : 252 - kProducerRegisters / 2>();
      const int own = warp - Block::kProducerWarps;
      const int team = own / 4 & (p.teams - 1);
      Consumer(Block{p, team}, own - 4 * team).run();
    }
    if constexpr (C.cluster > 1)
      synchronize_cluster<C.cluster>();  // Its partner may still signal this block's barriers.
  }

 private:
  using Block = ConvBlock<T, C, Params>;
  using Out = typename Epilogue::Output;
  static constexpr EpilogueConfig kEpilogue = Epilogue::kConfig;
  static constexpr bool kStaged = is_slab(kEpilogue.store);
  static constexpr bool kMirrored = is_mirror(kEpilogue.store);
  static constexpr int kMirrorBarrier = 3;  ///< After those of the turns.
  using Mirrored = Mirror<Out, kEpilogue, Block>;
  static constexpr int kWidth = C.product_columns();
  static constexpr int kSums = C.strips * C.columns / 2;
  static constexpr int kProducerRegisters = !kMirrored ? 40 : C.transposes && kSums > 32 ? 56 : 72;
  static constexpr int kOwnRows = C.x_across ? 2 : 1;
  static constexpr int kStepsInTap = C.chunk_bytes / 32;
  static constexpr int kStepsInStage = C.stage_taps * kStepsInTap;
  /// Whether a stage's last products still run while the next stage begins. Two sets of fragments take turns, and the
  /// same one must come first in every stage.
  static constexpr bool kOverlaps = !C.gathers || kStepsInStage % 2 == 0;

  class Consumer {
   public:
    FUSIUM_DEVICE Consumer(const Block& block, int warp)
        : block_(block),
          p_(block.p),
          warp_(warp),
          patches_(block.patch_ring()),
          weights_(block.weight_ring()),
          slabs_(block.slab_ring()),
          turns_(block.team, block.p.teams) {}

    FUSIUM_DEVICE void run() {
      if (block_.team > 0) skip_tile();
      block_.template for_each_tile<true>([&](const ConvTile& tile) {
        multiply();
        const auto finished = Epilogue::template tile<C.strips, C.columns>(
            C.flush_stages > 0 ? totals_ : sums_, p_.output, p_.chain, tile.group, tile.column,
            [&](int strip, int row) { return block_.row_at(tile, tile_row(strip, row)); });
        finished.repair();
        if constexpr (kStaged) {
          store_staged(finished);
        } else if constexpr (kMirrored) {
          store_mirrored(finished, tile);
        } else {
          finished.store();
        }
        if (p_.teams > 1) skip_tile();
      });
    }

   private:
    /// Passes over the stages of one of the other team's.
    FUSIUM_DEVICE void skip_tile() {
      if constexpr (!Block::kOneRing) patches_.skip(p_.patch.count);
      weights_.skip(p_.patch.count * (C.patch_taps / C.stage_taps));
    }

    /// A warp's strips are neighbours where it may pick its rows, so that it writes longer runs of pixels.
    FUSIUM_DEVICE int tile_row(int strip, int row) const {
      return C.gathers ? (warp_ * C.strips + strip) * 16 + row
                       : (warp_ / 4 * C.strips + strip) * 64 + warp_ % 4 * 16 + row;
    }

    template <class Tile>
    FUSIUM_DEVICE void store_staged(const Tile& tile) {
      tile.for_each_block([&](int index) {
        slabs_.wait_until_full();
        tile.for_each_strip([&](int strip) {
          const SlabBlock<Out, kEpilogue> site(tile.locate(strip, index), p_.slabs, p_.schedule.box[3],
                                               block_.slab_at(slabs_.stage()), tile_row(strip, 0));
          float values[kEpilogue.block_columns / 2];
          tile.evaluate(strip, index, site, values);
          site.store(values);
        });
        fence_async_proxy();
        __syncwarp();
        slabs_.release();
      });
    }

    template <class Tile>
    FUSIUM_DEVICE void store_mirrored(const Tile& tile, const ConvTile& place) {
      const Mirrored mirror(block_, place, slabs_.stage());
      const auto join = [&] { named_barrier_wait(kMirrorBarrier, 32 * block_.consumer_warps()); };
      p_.mirror.by_consumers ? join() : slabs_.wait_until_full();
      tile.for_each_strip([&](int strip) {
        tile.for_each_block([&](int index) {
          const OutputBlock<kEpilogue> site = tile.locate(strip, index);
          float values[kEpilogue.block_columns / 2];
          tile.evaluate(strip, index, site, values);
          mirror.store(site, values);
        });
      });
      fence_async_proxy();
      __syncwarp();
      if (!p_.mirror.by_consumers) return slabs_.release();
      join();
      mirror.move_share(warp_, block_.consumer_warps());
    }

    FUSIUM_DEVICE void multiply() {
      FUSIUM_UNROLL
      for (int i = 0; i < kSums; ++i) sums_[i] = totals_[i] = 0;
      if constexpr (C.gathers) locate_rows();
      turns_.take();
      int stage = 0;
#pragma unroll 1
      for (int patch = 0; patch < p_.patch.count; ++patch) {
        if constexpr (!Block::kOneRing) patches_.wait_until_full();
#pragma unroll 1
        for (int tap = 0; tap < C.patch_taps; tap += C.stage_taps, ++stage) {
          weights_.wait_until_full();
          if constexpr (C.gathers) {
            multiply_gathered(tap, stage > 0);
          } else {
            multiply_in_place(stage > 0);
          }
          held_ = weights_.empty();
          weights_.advance();
          if constexpr (!kOverlaps) finish_products();
          if constexpr (C.flush_stages > 0) {
            if (stage % C.flush_stages == C.flush_stages - 1) {
              wait_for_products<0>();
              pin(sums_);
              flush(sums_, totals_);
            }
          }
        }
        if constexpr (!Block::kOneRing) patches_.release();
      }
      turns_.pass();
      if constexpr (kOverlaps) finish_products();
      pin(sums_);
      if constexpr (C.flush_stages > 0) flush(sums_, totals_);
    }

    FUSIUM_DEVICE void finish_products() {
      wait_for_products<0>();
      arrive_by_warp<C.cluster>(held_);
    }

    FUSIUM_DEVICE int patch_offset() const { return (Block::kOneRing ? weights_ : patches_).stage() * p_.patch.stride; }

    FUSIUM_DEVICE void multiply_in_place(bool follows) {
      pin(sums_);
      begin_products();
      FUSIUM_UNROLL
      for (int step = 0; step < kStepsInTap; ++step) {
        FUSIUM_UNROLL
        for (int strip = 0; strip < C.strips; ++strip) {
          const typename Block::template Tile<C.x_across, 64> rows(patch_offset(), warp_ / 4 * C.strips + strip);
          const auto weights = block_.weight_tile(weights_.stage(), 0, 0);
          Wgmma<T, C.columns>::template run<C.x_across ? Major::mn : Major::k, C.weight_across ? Major::mn : Major::k>(
              sums_ + strip * C.columns / 2, C.x_across ? rows.mn_major(step) : rows.k_major(step),
              C.weight_across ? weights.mn_major(step) : weights.k_major(step), true);
        }
      }
      commit_products();
      wait_for_products<1>();
      if (follows) arrive_by_warp<C.cluster>(held_);
    }

    /// Finds, for the first tap, the patch's row that this lane hands to ldmatrix, or its own first two elements.
    FUSIUM_DEVICE void locate_rows() {
      FUSIUM_UNROLL
      for (int i = 0; i < C.strips * kOwnRows; ++i) {
        const int own = C.x_across ? lane_row(i % 2) : lane_index() % 16;
        const Pixel place = p_.schedule.place_of(tile_row(i / kOwnRows, own));
        int row = p_.patch.skew;
        FUSIUM_UNROLL
        for (int d = 0; d < 4; ++d) row += place.at[d] * p_.patch.pitch[d];
        if (place.at[0] >= p_.schedule.box[0].value) row = 0;
        rows_[i] = shared_base() + (C.x_across ? 4 * p_.patch.element_at(row, lane_index() % 4, Block::kChunk)
                                               : row * C.chunk_bytes + lane_index() / 16 * 16);
      }
    }

    FUSIUM_DEVICE void load_fragment(u32 (&words)[4], int strip, int tap, int step) const {
      const u32 shift = C.patch_taps > 1 ? p_.patch.tap_rows[tap] : 0;
      if constexpr (C.x_across) {
        FUSIUM_UNROLL
        for (int i = 0; i < 4; ++i) {
          const u32 offset = patch_offset() + 4 * (shift + (8 * step + i / 2 * 4) * p_.patch.width.value);
          words[i] = shared_at<u32>(rows_[2 * strip + i % 2] + offset);
        }
      } else {
        load_matrices(words,
                      swizzle<C.chunk_bytes>(rows_[strip] + patch_offset() + shift * C.chunk_bytes) ^ (step * 32));
      }
    }

    FUSIUM_DEVICE void multiply_gathered(int first_tap, bool follows) {
      FUSIUM_UNROLL
      for (int step = 0; step < kStepsInStage; ++step) {
        const int tap = step / kStepsInTap;
        wait_for_products<1>();
        auto& a = fragments_[step % 2];
        FUSIUM_UNROLL
        for (int strip = 0; strip < C.strips; ++strip)
          load_fragment(a[strip].words, strip, first_tap + tap, step % kStepsInTap);
        FUSIUM_UNROLL
        for (int strip = 0; strip < C.strips; ++strip) {
          a[strip].prepare();
          pin(a[strip].words);
          if constexpr (C.planes() > 1) pin(a[strip].corrections);
        }
        if (step == 0) pin(sums_);
        begin_products();
        FUSIUM_UNROLL
        for (int first = 0; first < kSums; first += kWidth / 2) {
          const auto& fragment = a[2 * first / C.columns];
          const auto weights = [&](int plane) {
            return block_.weight_tile(weights_.stage(), tap, plane).k_major(step % kStepsInTap, 2 * first % C.columns);
          };
          if constexpr (C.math == F32Math::triple) {
            Wgmma<T, kWidth>::template run<Major::k>(sums_ + first, fragment.corrections, weights(0), true);
            Wgmma<T, kWidth>::template run<Major::k>(sums_ + first, fragment.words, weights(1), true);
          }
          Wgmma<T, kWidth>::template run<Major::k>(sums_ + first, fragment.words, weights(0), true);
          if constexpr (C.math == F32Math::split)
            Wgmma<bf16, kWidth>::template run<Major::k>(sums_ + first, fragment.corrections, weights(1), true);
        }
        commit_products();
        // A branch between the wait and the loads would make the assembler serialize the products.
        if (kOverlaps && step == 1 && follows) arrive_by_warp<C.cluster>(held_);
      }
    }

    const Block& block_;
    const Params& p_;
    int warp_;  ///< In its team.
    Ring<> patches_;
    Ring<> weights_;
    Ring<> slabs_;
    Turns turns_;
    Barrier held_{};  ///< Frees the last stage of weights, which products may still be reading.
    u32 rows_[C.strips * kOwnRows];
    InputFragment<C.planes() == 2 ? C.math : F32Math::native> fragments_[2][C.strips];  ///< TMA has rounded TF32.
    float sums_[kSums];
    float totals_[kSums];
  };
};

}  // namespace fusium::cuda

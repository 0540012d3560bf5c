// The shared memory of attention's backward kernel on Hopper, and what its warps say to each other through it.
#pragma once

#include "cuda/kernels/pipeline_sm90.cuh"
#include "cuda/kernels/sdpa_backward_sm90_config.hpp"
#include "cuda/kernels/sdpa_gradients.cuh"
#include "cuda/kernels/tile_sm90.cuh"

namespace fusium::cuda {

/// T is the type of the products' operands.
template <class T, SdpaBackwardSm90Config C>
struct BackwardBlock {
  using Params = SdpaBackwardSm90Params;
  using Config = SdpaBackwardSm90Config;
  static constexpr bool kKeys = C.kept == Kept::keys;
  static constexpr bool kDqApart = C.dq_apart();
  static constexpr bool kWide = C.wide();
  static constexpr int kWarpgroups = C.warpgroups();
  static constexpr int kRows = Config::kRows;
  static constexpr int kConsumerBarriers = 8;  ///< The first of the named barriers that a warpgroup has to itself.

  using FirstTile = SwizzledTile<T, kRows, 64 * C.panels(C.head_dim)>;
  using SecondTile = SwizzledTile<T, kRows, 64 * C.panels(C.v_dim)>;
  using SquareTile = SwizzledTile<T, kRows, kRows>;

  enum class State : int { more, last, finished };

  /// A slot of queries has their TileRows, and a streamed slot its step.
  struct Note {
    TileRows rows;
    GradientStep step;

    FUSIUM_DEVICE bool has_more() const { return __any_sync(kWholeWarp, (step.flags & GradientStep::kLast) == 0); }
  };

  /// The state is `last` if it has no steps.
  struct PieceNote {
    GradientPiece piece;
    State state;
  };

  /// One step's part of dQ.
  struct alignas(16) Job {
    GradientRows queries;
    Range keys;
    int tile;   ///< The step's. Negative when there are no more.
    u32 flags;  ///< Likewise.
  };

  // Nobody reports having read these two rings. They are longer than the producer can get ahead.
  static constexpr int kPieceNotes = 4;
  static constexpr int kJobs = 16;
  static_assert(C.kept_stages + 2 <= kPieceNotes && C.stages + 4 + 2 * Config::kRelays <= kJobs);

  struct Control {
    PieceNote pieces[kPieceNotes];
    Job jobs[kJobs];
    u64 posted[kJobs];
    u64 buffers[Config::kSumBuffers][3];
    u64 ds[4];
    u64 handover[2];
    u64 kept[2 * C.kept_stages];
    u64 streamed[2 * C.stages];
  };
  static_assert(sizeof(Note) <= Config::kNoteBytes && sizeof(Control) <= Config::kControlBytes);

  template <int kOffset, int kBytes>
  struct Slot {
    int index;

    FUSIUM_DEVICE FirstTile first() const { return FirstTile(kOffset, index, kBytes); }
    FUSIUM_DEVICE SecondTile second() const { return SecondTile(kOffset + FirstTile::kBytes, index, kBytes); }
    FUSIUM_DEVICE u32 note_address() const { return shared_base() + index * kBytes + kNoteOffset; }
    FUSIUM_DEVICE Note& note() const { return shared_at<Note>(note_address()); }
    /// Its rows are queries.
    FUSIUM_DEVICE SquareTile mask(int consumer) const {
      return SquareTile(kNoteOffset + Config::kNoteBytes + consumer * SquareTile::kBytes, index, kBytes);
    }

    /// Outside its sequence a tile may hold anything, which a factor of 0 would not hide. By a consumer.
    FUSIUM_DEVICE void clear_outside(int first_row, Range live, int consumer) const {
      if (first_row >= live.begin && first_row + kRows <= live.end) return;
#pragma unroll 1
      for (auto chunk = static_cast<int>(threadIdx.x % 128); chunk < kRows * 8; chunk += 128) {
        if (live.holds(first_row + chunk / 8)) continue;
        FUSIUM_UNROLL
        for (int i = 0; i < FirstTile::kPanels + SecondTile::kPanels; ++i)
          shared_at<uint4>(first().panel(i) + 16 * chunk) = {};
      }
      __syncwarp();
      fence_async_proxy();
      named_barrier_wait(kConsumerBarriers + consumer, 128);
    }

   private:
    static constexpr int kNoteOffset = kOffset + FirstTile::kBytes + SecondTile::kBytes;
  };
  using KeptSlot = Slot<0, C.kept_bytes()>;
  using StreamedSlot = Slot<C.streamed_offset(), C.streamed_bytes()>;
  using KeptRing = Ring<C.kept_stages>;
  using StreamedRing = Ring<C.stages>;

  static FUSIUM_DEVICE KeptSlot kept_slot(int stage, int consumer) { return {stage * C.consumers + consumer}; }
  static FUSIUM_DEVICE KeptRing kept_ring() { return KeptRing(address_of(control().kept)); }
  static FUSIUM_DEVICE StreamedRing streamed_ring() { return StreamedRing(address_of(control().streamed)); }
  static FUSIUM_DEVICE PieceNote& piece_note(u32 round) { return control().pieces[round % kPieceNotes]; }

  // `step` counts all of the block's steps.
  static FUSIUM_DEVICE Job& job(u32 step) { return control().jobs[step % kJobs]; }
  static FUSIUM_DEVICE Barrier posted(u32 step) { return {address_of(control().posted) + 8 * (step % kJobs)}; }
  /// Its rows are keys.
  static FUSIUM_DEVICE SquareTile ds_tile(u32 step, int consumer) {
    return SquareTile(kDsOffset + consumer * SquareTile::kBytes, step % 2, C.consumers * SquareTile::kBytes);
  }

  /// Says when both tiles are full, if dQ is apart.
  static FUSIUM_DEVICE Ring<2> ds_ring() { return Ring<2>(address_of(control().ds)); }

  static FUSIUM_DEVICE void wait_for_ds_tile(u32 step) {
    if constexpr (kDqApart) ds_ring().after(step).wait_until_empty();
  }

  static FUSIUM_DEVICE void share_ds(const u32 (&ds)[kRows / 4], u32 step, int consumer, int warp) {
    const u32 lane = lane_index();
    FUSIUM_UNROLL
    for (int group = 0; group < kRows / 16; ++group)
      store_matrices(ds_tile(step, consumer).chunk(16 * warp + lane % 16, 2 * group + lane / 16), ds + 4 * group);
    if constexpr (kDqApart) {
      __syncwarp();
      arrive_by_warp(ds_ring().after(step).full());
    } else {
      fence_async_proxy();
    }
  }

  /// In f32. The shuffle gives a 0, which keeps the assembler from holding the descriptors in registers.
  static FUSIUM_DEVICE FirstTile ds_planes() { return FirstTile(kDsOffset, uniform(lane_index())); }

  /// Guards those planes, or the weights that the first half of a wide consumer hands to the second.
  static FUSIUM_DEVICE Ring<1> handover_ring() { return Ring<1>(address_of(control().handover)); }
  /// 2 KB for each warp.
  static FUSIUM_DEVICE u32 weights_address(int warp) {
    return shared_base() + kDsOffset + 2 * SquareTile::kBytes + warp * (SquareTile::kBytes / 4);
  }

  /// Holds a panel of dQ. A relay grants it to the warps that have computed that, and frees it after they return it.
  /// With wide heads it is only the permission to add a step's panels.
  struct SumBuffer {
    u32 index;
    u32 parity;

    FUSIUM_DEVICE SumBuffer(u32 step, int panel) {
      const u32 use = kWide ? step : step * FirstTile::kPanels + panel;
      index = use % Config::kSumBuffers;
      parity = use / Config::kSumBuffers % 2;
    }
    FUSIUM_DEVICE u32 address() const { return shared_base() + kSumsOffset + index * Config::kSumBytes; }
    FUSIUM_DEVICE Barrier granted() const { return {address_of(control().buffers[0]) + 24 * index}; }
    FUSIUM_DEVICE Barrier returned() const { return {granted().address + 8}; }
    FUSIUM_DEVICE Barrier freed() const { return {granted().address + 16}; }
  };

  /// A warp's part of such a buffer, which is also large enough for store_panel().
  static FUSIUM_DEVICE constexpr int strip_bytes(int panel) { return 16 * 4 * dq_panel_columns(C.head_dim, panel); }

  static FUSIUM_DEVICE float* dq_sums(const SdpaBackwardCommon& c, u32 tile, int panel) {
    return c.dq_sums + u64{tile} * (kRows * round_up(C.head_dim, 64)) + panel * kRows * 64;
  }

  /// By one thread, before the block synchronizes.
  static FUSIUM_DEVICE void init() {
    if constexpr (C.relays) {
      for (int step = 0; step < kJobs; ++step) posted(step).init(1);
      for (int i = 0; i < Config::kSumBuffers; ++i) {
        const SumBuffer buffer(kWide ? i : 0, i);
        buffer.granted().init(1);
        buffer.returned().init(4);
        buffer.freed().init(1);
      }
      ds_ring().init(4, 4 * C.consumers);
    }
    if constexpr (kWide || C.adds_dq) handover_ring().init(4, 4);
    kept_ring().init(4 * kWarpgroups + (kDqApart ? 4 : 0));
    streamed_ring().init(4 * kWarpgroups);
  }

  /// Whether a tile can reach past its sequence into memory that exists.
  static FUSIUM_DEVICE bool ragged(const SdpaBackwardCommon& c) {
    return C.features.ranged && (c.sequences.queries.values.data != nullptr || c.sequences.keys.values.data != nullptr);
  }

  static FUSIUM_DEVICE State wait_for_piece(const KeptRing& ring, u32 round) {
    ring.wait_until_full();
    return static_cast<State>(uniform(static_cast<int>(piece_note(round).state)));
  }

  /// For the sake of dQ and the mask's gradient, in a slot of keys that begins `offset` rows into its piece.
  static FUSIUM_DEVICE void clear_kept(const SdpaBackwardCommon& c, KeptSlot slot, const GradientPiece& piece,
                                       int offset, int warpgroup) {
    if ((C.relays || C.adds_dq || C.adds_mask) && ragged(c)) {
      slot.clear_outside(uniform(piece.written.begin) + offset, {uniform(piece.live.begin), uniform(piece.live.end)},
                         warpgroup);
    }
  }

  /// A consumer waits for a step.
  static FUSIUM_DEVICE void receive(const SdpaBackwardCommon& c, const StreamedRing& ring, const GradientPiece& piece,
                                    int consumer) {
    ring.wait_until_full();
    const StreamedSlot slot{ring.stage()};
    if (ragged(c))
      slot.clear_outside(uniform(slot.note().step.row), {uniform(piece.other.begin), uniform(piece.other.end)},
                         consumer);
  }

  /// For ScoreGradients.
  static FUSIUM_DEVICE auto mask_of(StreamedSlot slot, int consumer, int warp) {
    if constexpr (C.mask_tiles) {
      return [tile = slot.mask(consumer), warp](auto use) {
        const u32 lane = lane_index();
        FUSIUM_UNROLL
        for (int first = 0; first < kRows / 2; first += 8) {
          u32 pairs[4];
          load_matrices<true>(pairs, tile.chunk(2 * first + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
          FUSIUM_UNROLL
          for (int i = 0; i < 8; ++i) use(first + i, unpack<T>(pairs[i / 2], i % 2));
        }
      };
    } else {
      return MaskInMemory{};
    }
  }

  /// Without a cap, dS is also the mask's gradient.
  static FUSIUM_DEVICE void add_to_mask(const SdpaBackwardCommon& c, int batch, StripSite site,
                                        const float (&ds)[kRows / 2]) {
    if (!C.adds_mask || site.key >= c.sequences.keys.size) return;
    auto* const sums = reinterpret_cast<float4*>(c.mask_sums.at(batch, site.head, site.query, site.key)) + lane_index();
    FUSIUM_UNROLL
    for (int i = 0; i < kRows / 2; i += 4) add_to_global(sums + 8 * i, ds + i);
  }

  /// Issues the product of a strip and a streamed tile.
  template <int kSums, class Tile>
  static FUSIUM_DEVICE void add_product(float (&sums)[kSums], const u32 (&words)[kRows / 4], Tile streamed, bool add) {
    FUSIUM_UNROLL
    for (int step = 0; step < kRows / 16; ++step) {
      const u32* const a = words + 4 * step;
      // One instruction cannot have more registers than a block of 512 threads starts with.
      Wgmma<T, lesser(2 * kSums, 128)>::template run<Major::mn>(sums, a, streamed.mn_major(step), add || step > 0);
      if constexpr (kSums > 64)
        Wgmma<T, 2 * kSums - 128>::template run<Major::mn>(sums + 64, a, streamed.mn_major(step, 2), add || step > 0);
    }
  }

  /// Stores a warp's strip of dK or dV. `scratch` is for store_panel().
  template <int kFirst = 0, int kSums>
  static FUSIUM_DEVICE void store(float (&sums)[kSums], float factor, const GradientOutput& output,
                                  const GradientRows& keys, int first_key, u32 scratch) {
    if (output.data == nullptr) return;
    if (kFirst == 0 && output.part_stride != 0) return store_part<true>(sums, factor, output, keys, first_key);
    u32 words[lesser(kSums - kFirst, 32) / 2];
    FUSIUM_UNROLL
    for (int i = kFirst; i < lesser(kSums, kFirst + 32); i += 2)
      words[(i - kFirst) / 2] = pack<T>(sums[i] * factor, sums[i + 1] * factor);
    store_panel(words, scratch, output, keys, first_key, kFirst / 32);
    if constexpr (kFirst + 32 < kSums) store<kFirst + 32>(sums, factor, output, keys, first_key, scratch);
  }

  /// Stores a warp's strip of one panel of a gradient, a whole row at a time, by way of 2 KB of its own at `scratch`.
  template <int kWords>
  static FUSIUM_DEVICE void store_panel(const u32 (&words)[kWords], u32 scratch, const GradientOutput& output,
                                        const GradientRows& rows, int first_row, int panel) {
    const u32 lane = fresh_lane_index();
    FUSIUM_UNROLL
    for (int i = 0; i < kWords; i += 4)
      store_matrices(scratch + swizzle<128>(lane % 16 * 128 + lane / 16 * 16 + 8 * i), words + i);
    __syncwarp();
    const auto column = static_cast<int>(64 * panel + lane % 8 * 8);
    const int own = first_row + static_cast<int>(lane / 8);
    T* const target = static_cast<T*>(output.data) + output.strides.at(rows.batch, rows.head, own) + column;
    const int end = column < output.columns ? rows.written.end : 0;
    FUSIUM_UNROLL
    for (int i = 0; i < 16; i += 4) {
      uint4 chunk{};
      if (!C.features.ranged || rows.live.holds(own + i))
        chunk = shared_at<uint4>(scratch + swizzle<128>(128 * i + 16 * lane));
      store_global<16>(target + i * output.strides.row, &chunk.x, own + i < end);
    }
    __syncwarp();
  }

  /// One that lives on the device always rescales or caps.
  static FUSIUM_DEVICE float scale(const SdpaBackwardCommon& c) {
    return C.features.rescales || C.features.softcap ? c.rules.factor() : c.rules.scale;
  }

 private:
  static constexpr int kDsOffset = C.ds_offset();
  static constexpr int kSumsOffset = C.sums_offset();
  static constexpr int kControlOffset = C.control_offset();

  static FUSIUM_DEVICE Control& control() { return shared_at<Control>(shared_base() + kControlOffset); }
  static FUSIUM_DEVICE u32 address_of(const u64* barriers) {
    return static_cast<u32>(__cvta_generic_to_shared(barriers));
  }
};

}  // namespace fusium::cuda

// Summarizes each row of a mask: a warp to a row or, if rows are few and long, a block.
#pragma once

#include "cuda/kernels/sdpa_pieces.cuh"

namespace fusium::cuda {

/// With kVectors, rows are contiguous and aligned to 16 bytes.
template <Kind kKind, bool kVectors>
class SdpaScan {
 public:
  using Params = SdpaScanParams;
  static constexpr int kMaxThreads = 32 * Params::kWarps;
  static constexpr int kMinBlocks = 3;

  static FUSIUM_DEVICE void run(const Params& p) {
    const bool whole_block = p.row_warps > 1;
    const i64 index = whole_block ? blockIdx.x : i64{blockIdx.x} * Params::kWarps + warp_index();
    const int thread = whole_block ? static_cast<int>(threadIdx.x) : lane_index();
    const int threads = 32 * p.row_warps;
    const int log2 = p.summaries.granule_log2;
    wait_for_previous_kernel();
    if (index >= p.count) return;
    const u8* const row =
        static_cast<const u8*>(p.mask.data) +
        p.mask.strides.at(index / p.rows / p.heads, index / p.rows % p.heads, index % p.rows) * kBytes;

    MaskSummary summary = MaskSummary::none();
    const int vector_end = kVectors ? p.keys / kVector * kVector : 0;
    for (int first = thread * kVector; first < vector_end; first += kInFlight * threads * kVector) {
      u32 words[kInFlight][4] = {};
      FUSIUM_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int key = first + i * threads * kVector;
        load_global<16>(words[i], row + i64{key} * kBytes, key < vector_end);
      }
      FUSIUM_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (const int key = first + i * threads * kVector; key < vector_end) add_vector(summary, key, words[i], log2);
      }
    }
#pragma unroll 8
    for (int key = vector_end + thread; key < p.keys; key += threads) {
      const float value = read_element(row, kKind, key * p.mask.strides.column);
      summary.flags |= MaskSummary::flags_of(value, kKind);
      summary.add(key, 1, MaskSummary::is_live(value, kKind), MaskSummary::is_plain(value, kKind), log2);
    }

    summary = join_lanes(summary);
    if (whole_block) {
      MaskSummary* const warps = &shared_at<MaskSummary>(shared_base());
      if (lane_index() == 0) warps[thread / 32] = summary;
      __syncthreads();
      summary = join_lanes(lane_index() < Params::kWarps ? warps[lane_index()] : MaskSummary::none());
    }
    if (thread == 0) p.summaries.data[index] = summary;
  }

 private:
  static constexpr int kBytes = bits_of(kKind) / 8;
  static constexpr int kVector = 16 / kBytes;
  static constexpr int kInFlight = 4;

  /// Whether a summary would make the same of all the elements, as of nearly all vectors: they are equal, or none is
  /// zero or anywhere near the lowest number.
  static FUSIUM_DEVICE bool are_alike(const u32 (&words)[4]) {
    constexpr u32 kOnes = kBytes == 2 ? 0x10001 : 1;
    constexpr u32 kSigns = kOnes << (8 * kBytes - 1);
    constexpr u32 kLarge = kKind == Kind::f16 ? 0x70007000 : kBytes == 2 ? 0x7e007e00 : 0x7e000000;
    const u32 first = kBytes == 2 ? __byte_perm(words[0], 0, 0x1010) : words[0];
    u32 differences = 0;
    u32 moderate = kSigns;
    FUSIUM_UNROLL
    for (const u32 word : words) {
      differences |= word ^ first;
      const u32 sizes = word & ~kSigns;
      moderate &= (sizes + kSigns - kOnes) & ~(sizes + kSigns - kLarge);  // A sum carries into the sign's place.
    }
    return differences == 0 || moderate == kSigns;
  }

  static FUSIUM_DEVICE void add_vector(MaskSummary& summary, int key, const u32 (&words)[4], int log2) {
    u32 live = 0;
    u32 plain = 0;
    if constexpr (kKind == Kind::boolean) {
      FUSIUM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const u32 top_bits = (((words[i] & 0x7f7f7f7f) + 0x7f7f7f7f) | words[i]) & 0x80808080;  // Of nonzero bytes.
        live |= top_bits * 0x00204081 >> 28 << 4 * i;
      }
      plain = live;
    } else if (are_alike(words)) {
      const float value = element_of<kKind>(words[0], 0);
      summary.flags |= MaskSummary::flags_of(value, kKind);
      live = MaskSummary::is_live(value, kKind) ? (1 << kVector) - 1 : 0;
      plain = MaskSummary::is_plain(value, kKind) ? (1 << kVector) - 1 : 0;
    } else {
      FUSIUM_UNROLL
      for (int i = 0; i < kVector; ++i) {
        const float value = element_of<kKind>(words[i * kBytes / 4], i % (4 / kBytes));
        summary.flags |= MaskSummary::flags_of(value, kKind);
        live |= u32{MaskSummary::is_live(value, kKind)} << i;
        plain |= u32{MaskSummary::is_plain(value, kKind)} << i;
      }
    }
    summary.add(key, kVector, live, plain, log2);
  }

  static FUSIUM_DEVICE MaskSummary join_lanes(const MaskSummary& own) {
    return {warp_hull(own.live), __reduce_add_sync(kWholeWarp, own.plain), __reduce_or_sync(kWholeWarp, own.flags),
            warp_or(own.occupied), warp_or(own.impure)};
  }
};

}  // namespace fusium::cuda

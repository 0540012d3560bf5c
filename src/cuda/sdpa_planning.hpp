// The planning that all of attention's GPU kernels share: what to compile for, and how to cut the work.
#pragma once

#include "cuda/kernels/sdpa_params.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda {

/// The limits of both engines.
Refusal check_common(const SdpaProblem& problem);

/// Unless `stages_mask`, the kernel reads a mask where it lies.
SdpaFeatures features_of(const SdpaProblem& problem, bool stages_mask = true);
KvFormat format_of(const KvLayout& layout, bool paged);
/// Whether K or V can be converted 16 bytes at a time: its rows are contiguous, aligned and whole chunks of that size, and
/// HeadTokens can find them.
bool has_whole_chunks(const KvLayout& layout, int columns, bool paged);

/// The fastest way to store O that needs no shared memory.
SdpaStore store_of(const SdpaProblem& problem);

// As initializers in a kernel's source.
std::string source_of(const SdpaFeatures& features);
std::string source_of(const KvFormat& format);

/// The rows that share a KV head, in a sequence of average length.
i64 rows_per_kv_head(const SdpaProblem& problem);

struct SdpaTiling {
  int rows;      ///< In a tile of work.
  int row_unit;  ///< The first row of every tile is a multiple of this, and no more heads than this are packed.
  int keys;      ///< In a tile of keys.
  int blocks;    ///< How many the GPU runs at once.
  int overhead;  ///< What starting and finishing a piece of work costs, in keys.
};

struct SdpaCut {
  SdpaSchedule schedule;
  double length;      ///< How long the busiest block takes, in keys, if sequences are alike and masks hide nothing.
  int shared_pieces;  ///< Unless 0, the device shares the pieces out among batch entries, and aims for this many.
};

SdpaCut cut_work(const SdpaProblem& problem, const SdpaTiling& tiling);

}  // namespace fusium::cuda

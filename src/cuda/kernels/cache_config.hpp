// The parameters of the kernels that write caches and merge results.
#pragma once

#include "core/portable/cache_writer.hpp"
#include "cuda/kernels/divisor.hpp"

namespace fusium::cuda {

constexpr int kRowThreads = 256;
/// The neighbouring columns that a thread moves at once.
constexpr int kRowRun = 8;

/// A thread's row of a (batch, head, token, column) tensor, and its place among that row's threads.
struct RowSite {
  int batch;
  int head;
  int token;
  int lane;
  bool exists;
};

/// A block takes as many whole rows as it has threads for.
struct RowGrid {
  Divisor lanes;
  Divisor tokens;
  Divisor heads;
  int rows;
  int rows_in_block;

  [[nodiscard]] FUSIUM_PORTABLE int blocks() const { return ceil_div(rows, rows_in_block); }

  /// A site that does not exist has the coordinates of one that does.
  [[nodiscard]] FUSIUM_PORTABLE RowSite site(int block, int thread) const {
    const int lane = lanes.take(thread);
    const bool exists = thread < rows_in_block && block * rows_in_block + thread < rows;
    int row = exists ? block * rows_in_block + thread : 0;
    const int token = tokens.take(row);
    const int head = heads.take(row);
    return {row, head, token, lane, exists};
  }
};

/// Where a store's scales come from.
enum class ScaleSource : u8 {
  none,
  fitted,
  by_run,     ///< They are given, and a run's columns share them.
  by_column,  ///< They are given.
};

struct StoreParams {
  CacheWriter writer;
  RowGrid grid;
  Divisor group;
};

/// What StoreAnyRows keeps in shared memory for each column: its value and, as there may be as many groups, a scaling.
constexpr int kStoreBytesPerColumn = sizeof(float) + sizeof(Scaling);

struct CalibrateParams {
  CacheWriter writer;
  Extremes* found;  ///< By head, piece and group.
  RowGrid grid;     ///< Of one head's rows. A piece is every `pieces`-th block of it.
  int pieces;
  int sharing;  ///< The pieces that a scale is for: a head's, or all.
};

constexpr int kMaxMergedParts = 16;

struct MergedPart {
  void* o;
  float* lse;
  HeadStrides o_strides;
  HeadStrides lse_strides;
};

struct MergeParams {
  RowGrid grid;
  int columns;
  int count;
  MergedPart result;  ///< Its LSE may be null.
  MergedPart parts[kMaxMergedParts];
};

}  // namespace fusium::cuda

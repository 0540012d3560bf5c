// Plans store, quantize and merge.
#include <fmt/format.h>

#include <bit>

#include "core/cache_binding.hpp"
#include "cuda/kernels/cache_config.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {
namespace {

static_assert(kMaxMergedParts == MergeProblem::kMaxParts);

Refusal check_rows(i64 rows, DType first, DType second) {
  if (first == DType::f64 || second == DType::f64) return "it has no f64 attention, and so no f64 caches or parts";
  if (rows > SdpaProblem::kMaxSize) return "it takes at most 2^29 rows";
  return std::nullopt;
}

RowGrid row_grid(i64 batch, i64 heads, i64 tokens, int lanes, int threads = kRowThreads) {
  return {.lanes = lanes,
          .tokens = static_cast<int>(greater(tokens, 1)),
          .heads = static_cast<int>(heads),
          .rows = static_cast<int>(batch * heads * tokens),
          .rows_in_block = threads / lanes};
}

int runs_in(i64 columns) { return static_cast<int>(ceil_div(greater(columns, 1), kRowRun)); }

/// Whether a thread can move each of its runs in aligned pieces of up to 16 bytes.
bool takes_vectors(const HeadLayout& layout, DType dtype, i64 columns) {
  return columns % kRowRun == 0 && layout.rows_aligned(lesser(kRowRun * bits_of(dtype) / 8, 16), dtype);
}

struct StoreKernel {
  std::string type;
  int lanes;  ///< For each row.
  int threads = kRowThreads;
  int shared_bytes = 0;
};

StoreKernel choose_kernel(const StoreProblem& p) {
  const NewTokens& x = p.source;
  const bool vectors = takes_vectors(x, x.dtype, x.columns) && takes_vectors(p.cache, p.cache.dtype, x.columns);
  if (!p.cache.scales) {
    return {.type = fmt::format("StorePlain<{}, {}, {}>", to_string(x.dtype), to_string(p.cache.dtype), vectors),
            .lanes = runs_in(x.columns)};
  }
  const bool whole_runs = p.cache.group % kRowRun == 0;
  if (!vectors || (p.fits_scales && !whole_runs)) {
    constexpr int kWarps = 4;
    return {.type = "StoreAnyRows",
            .lanes = 32,
            .threads = 32 * kWarps,
            .shared_bytes = kWarps * x.columns * kStoreBytesPerColumn};
  }

  // Every thread of a group fits its scale, so each takes two runs to halve the cost of that.
  const int runs = runs_in(p.fits_scales ? p.cache.group : x.columns);
  const int lanes = lesser(static_cast<int>(std::bit_ceil(static_cast<u32>(ceil_div(runs, 2)))), 16);
  const int spans = p.fits_scales ? x.columns / p.cache.group : 1;
  const char* scales = p.fits_scales ? "fitted" : whole_runs ? "by_run" : "by_column";
  return {.type = fmt::format("StoreQuantized<{}, Kind::{}, ScaleSource::{}, {}, {}>", to_string(x.dtype),
                              to_string(p.cache.dtype), scales, lanes, ceil_div(runs, lanes)),
          .lanes = lanes * (spans > 1 ? round_up(spans, 2) : 1)};
}

}  // namespace

Refusal check(const StoreProblem& p) { return check_rows(p.source.rows(), p.source.dtype, p.cache.dtype); }
Refusal check(const CalibrateProblem& p) { return check_rows(p.source.rows(), p.source.dtype, p.cache.dtype); }
Refusal check(const MergeProblem& p) { return check_rows(p.batch * p.heads * p.rows, p.dtype, p.out_dtype); }

Program plan(const StoreProblem& p, const GpuInfo&) {
  const StoreKernel kernel = choose_kernel(p);
  const RowGrid grid = row_grid(p.source.batch, p.source.heads, p.source.tokens, kernel.lanes, kernel.threads);
  Program program;
  program.add({.name = "store", .type = kernel.type},
              {.blocks = grid.blocks(), .threads = kernel.threads, .shared_bytes = kernel.shared_bytes},
              [p, grid, group = Divisor(p.cache.group)](const Arguments& arguments) {
                return StoreParams{.writer = bind_to(p, arguments.operands), .grid = grid, .group = group};
              });
  return program;
}

Program plan(const CalibrateProblem& p, const GpuInfo& gpu) {
  const NewTokens& x = p.source;
  const int groups = x.columns / p.cache.group;
  const RowGrid grid = row_grid(x.batch, 1, x.tokens, runs_in(x.columns));
  const int pieces = greater(lesser(4 * gpu.multiprocessors / x.heads, grid.blocks()), 1);
  const int blocks = x.heads * pieces;
  Program program;
  program.reserve(i64{blocks} * groups * sizeof(Extremes));
  const auto params = [=](const Arguments& arguments) {
    return CalibrateParams{.writer = bind_to(p, arguments.operands),
                           .found = reinterpret_cast<Extremes*>(arguments.workspace),
                           .grid = grid,
                           .pieces = pieces,
                           .sharing = p.by_head ? pieces : blocks};
  };
  program.add({.name = "calibrate",
               .type = fmt::format("CalibrateScan<{}, {}>", to_string(x.dtype), takes_vectors(x, x.dtype, x.columns))},
              {.blocks = blocks, .threads = kRowThreads, .shared_bytes = groups * static_cast<int>(sizeof(Extremes))},
              params);
  program.add({.name = "calibrate", .type = "CalibrateFit"},
              {.blocks = (p.by_head ? x.heads : 1) * ceil_div(groups, 2), .threads = 32}, params);
  return program;
}

Program plan(const MergeProblem& p, const GpuInfo&) {
  const auto unbound = [](const MergeProblem::Part& part) {
    return MergedPart{.o = nullptr, .lse = nullptr, .o_strides = part.o.strides, .lse_strides = part.lse.strides};
  };
  MergeParams common{.grid = row_grid(p.batch, p.heads, p.rows, runs_in(p.columns)),
                     .columns = static_cast<int>(p.columns),
                     .count = static_cast<int>(p.parts.size()),
                     .result = unbound(p.result),
                     .parts = {}};
  std::ranges::transform(p.parts, common.parts, unbound);
  const bool vectors =
      takes_vectors(p.result.o, p.out_dtype, p.columns) &&
      std::ranges::all_of(p.parts, [&](const auto& part) { return takes_vectors(part.o, p.dtype, p.columns); });

  Program program;
  program.add(
      {.name = "merge", .type = fmt::format("Merge<{}, {}, {}>", to_string(p.dtype), to_string(p.out_dtype), vectors)},
      {.blocks = common.grid.blocks(), .threads = kRowThreads}, [common](const Arguments& arguments) {
        MergeParams params = common;
        const auto bind = [&](MergedPart& part, int operand) {
          part.o = arguments.operands[operand];
          part.lse = reinterpret_cast<float*>(arguments.operands[operand + 1]);
        };
        bind(params.result, MergeProblem::kO);
        for (int i = 0; i < params.count; ++i) bind(params.parts[i], MergeProblem::kFirstPart + 2 * i);
        return params;
      });
  return program;
}

}  // namespace fusium::cuda::sm80

#include "cuda/sdpa_frame.hpp"

#include <fmt/format.h>

namespace fusium::cuda {
namespace {

template <class T>
T* in_workspace(const Arguments& arguments, std::size_t offset, bool exists) {
  return exists ? reinterpret_cast<T*>(arguments.workspace + offset) : nullptr;
}

/// The strides of a dense (batch, heads, rows) array, in which a dimension of size 1 is broadcast.
HeadStrides dense_strides(i64 batch, i64 heads, i64 rows, i64 pitch) {
  return {.batch = batch > 1 ? heads * rows * pitch : 0,
          .head = heads > 1 ? rows * pitch : 0,
          .row = rows > 1 ? pitch : 0,
          .column = 1};
}

}  // namespace

SdpaFrame::SdpaFrame(const SdpaProblem& p, const SdpaCut& cut, const GpuInfo& gpu, Program& program)
    : problem_(p), shared_(cut.shared_pieces > 0) {
  const SdpaFeatures features = features_of(p);
  unbound_.schedule = cut.schedule;
  unbound_.log2_factor = features.rescales  ? kLog2E
                         : features.softcap ? static_cast<float>(p.softcap) * kLog2E
                                            : p.score_scale().log2_factor;
  SdpaOutput& output = unbound_.output;
  output.o_strides = p.o.strides;
  output.lse_strides = p.lse.strides;
  if (p.lse_rest) output.rest_strides = p.lse_rest->strides;
  output.unit = features.rescales ? 1 : static_cast<float>(features.softcap ? p.softcap : p.scale);
  output.gain = features.dropout ? p.dropout.gain : 1;
  output.v_dim = p.v_dim;
  if (const int splits = cut.schedule.splits; splits > 1) {
    output.part_strides = dense_strides(p.q_packed ? 1 : p.batch, p.heads, p.q_len, splits);
    part_rows_offset_ = program.reserve(result_rows() * splits * output.part_columns() * sizeof(float));
    parts_offset_ = program.reserve(result_rows() * splits * sizeof(SoftmaxPart));
  }
  if (shared_) shares_offset_ = program.reserve((p.batch + 1) * sizeof(BatchShare));

  if (p.mask && features.scanned()) add_scan(*p.mask, gpu, program);
  if (shared_) {
    program.add({.name = "sdpa_share", .type = "SdpaShare"},
                {.threads = SdpaShareParams::kThreads, .shared_bytes = SdpaShareParams::kThreads / 32 * sizeof(i64)},
                [*this, pieces = cut.shared_pieces](const Arguments& arguments) {
                  return SdpaShareParams{.common = common(arguments), .pieces = pieces};
                });
  }
}

void SdpaFrame::add_scan(const SideLayout& mask, const GpuInfo& gpu, Program& program) {
  constexpr int kWarps = SdpaScanParams::kWarps;
  const SdpaProblem& p = problem_;
  const int batch = mask.strides.batch != 0 ? p.batch : 1;
  SdpaScanParams params{};
  params.heads = mask.strides.head != 0 ? p.heads : 1;
  params.rows = mask.strides.row != 0 ? p.q_len : 1;
  params.keys = p.kv_len;
  params.count = i64{batch} * params.heads * params.rows;
  params.row_warps = params.count < i64{4} * gpu.multiprocessors && p.kv_len * size_of(mask.dtype) > 2048 ? kWarps : 1;
  unbound_.summaries.strides = dense_strides(batch, params.heads, params.rows, 1);
  unbound_.summaries.granule_log2 = granule_log2(p.kv_len);
  summaries_offset_ = program.reserve(params.count * sizeof(MaskSummary));
  program.add({.name = "sdpa_scan",
               .type = fmt::format("SdpaScan<Kind::{}, {}>", to_string(mask.dtype), mask.rows_aligned(16, mask.dtype))},
              {.blocks = static_cast<int>(ceil_div(params.count * params.row_warps, kWarps)),
               .threads = 32 * kWarps,
               .shared_bytes = kWarps * sizeof(MaskSummary)},
              [*this, params](const Arguments& arguments) {
                const SdpaCommon all = common(arguments);
                SdpaScanParams bound = params;
                bound.mask = all.rules.mask;
                bound.summaries = all.summaries;
                return bound;
              });
}

i64 SdpaFrame::result_rows() const {
  return i64{problem_.q_packed ? 1 : problem_.batch} * problem_.heads * problem_.q_len;
}

SdpaCommon SdpaFrame::common(const Arguments& arguments) const {
  const bool split = unbound_.schedule.splits > 1;
  SdpaCommon c = unbound_;
  c.output.o = arguments.operands[SdpaProblem::kO];
  c.output.lse = reinterpret_cast<float*>(arguments.operands[SdpaProblem::kLse]);
  c.output.lse_rest = reinterpret_cast<float*>(arguments.operands[SdpaProblem::kLseRest]);
  c.output.part_rows = in_workspace<float>(arguments, part_rows_offset_, split);
  c.output.parts = in_workspace<SoftmaxPart>(arguments, parts_offset_, split);
  c.sequences = problem_.sequences(arguments.operands);
  c.rules = problem_.score_rules(arguments.operands);
  c.pages = problem_.page_table(arguments.operands);
  c.summaries.data = in_workspace<MaskSummary>(arguments, summaries_offset_, unbound_.summaries.granule_log2 > 0);
  c.shares = in_workspace<BatchShare>(arguments, shares_offset_, shared_);
  return c;
}

HeadInput SdpaFrame::q(const Arguments& arguments) const {
  return {.data = arguments.operands[SdpaProblem::kQ], .strides = problem_.q.strides, .columns = problem_.head_dim};
}

void SdpaFrame::finish(Program& program) const {
  if (unbound_.schedule.splits == 1) return;
  constexpr int kWarps = SdpaMergeParams::kWarps;
  constexpr int kThreads = 32 * kWarps;
  const int row_warps = unbound_.schedule.splits > 8 && result_rows() < 1024 ? kWarps : 1;
  program.add(
      {.name = "sdpa_merge", .type = fmt::format("SdpaMerge<{}>", to_string(problem_.out_dtype))},
      {.blocks = static_cast<int>(ceil_div(result_rows() * row_warps, kWarps)),
       .threads = kThreads,
       .shared_bytes = 16 * kThreads},
      [*this, row_warps, heads = Divisor(problem_.heads), q_len = Divisor(problem_.q_len)](const Arguments& arguments) {
        const SdpaCommon c = common(arguments);
        return SdpaMergeParams{.output = c.output,
                               .sinks = c.rules.sinks,
                               .queries = c.sequences.queries,
                               .log2_factor = c.log2_factor,
                               .batch = problem_.batch,
                               .heads = heads,
                               .q_len = q_len,
                               .rows = static_cast<int>(result_rows()),
                               .row_warps = row_warps,
                               .splits = shared_ || problem_.q_extents ? 0 : c.schedule.splits};
      });
}

}  // namespace fusium::cuda

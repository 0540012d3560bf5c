#include "cuda/sdpa_decoding.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/kernels/sdpa_decode_config.hpp"
#include "cuda/sdpa_frame.hpp"

namespace fusium::cuda {
namespace {

bool can_stream(const KvLayout& layout, int columns, bool paged) {
  if (columns == 0 || columns > 256 || !has_whole_chunks(layout, columns, paged)) return false;
  const DecodeOperand operand{.format = format_of(layout, paged), .columns = columns};
  return !operand.format.quantized() || operand.by_key() || operand.format.by_column;
}

bool is_small(const SdpaProblem& p, const GpuInfo& gpu) {
  return ceil_div(rows_per_kv_head(p), SdpaDecodeConfig::kRows) * p.batch * p.kv_heads <= gpu.multiprocessors &&
         p.kv_len <= 256;
}

SdpaDecodeConfig choose_config(const SdpaProblem& p, const GpuInfo& gpu) {
  constexpr int kReserved = 1024;  // Of shared memory, by the driver for each block.
  SdpaDecodeConfig c{.k = {.format = format_of(p.k, p.pages.has_value()), .columns = p.head_dim},
                     .v = {.format = format_of(p.v, p.pages.has_value()), .columns = p.v_dim},
                     .warps = 4,
                     .keys = 32,
                     .stages = 3,
                     .blocks = 1,
                     .v_in_k = p.v_in_k,
                     .features = features_of(p, false)};
  if (c.k.row_bytes() + c.v.row_bytes() > 256) c.keys = 16;
  const auto room = [&] { return (gpu.shared_bytes + kReserved) / (c.shared_bytes() + kReserved); };
  if (room() < 2) c.stages = 2;
  // A small f32 problem is bound by the latency of its arithmetic, so more warps take a tile each.
  if (p.dtype == DType::f32 && is_small(p, gpu) && greater(p.head_dim, p.v_dim) <= 128) {
    SdpaDecodeConfig wide = c;
    wide.warps = 8;
    wide.keys = 16;
    wide.stages = 1;
    if (wide.shared_bytes() <= gpu.shared_bytes) return wide;
  }
  // Q and O take a quarter and a half of a register for each column, and three blocks have 168 each.
  c.blocks = lesser(room(), c.k.padded_columns() / 4 + c.v.padded_columns() / 2 <= 48 && p.dtype != DType::f32 ? 3 : 2);
  return c;
}

}  // namespace

bool suits_decoding(const SdpaProblem& p, const GpuInfo& gpu) {
  const i64 tiles = ceil_div(rows_per_kv_head(p), SdpaDecodeConfig::kRows);
  return (p.dtype == DType::f32 ? (tiles == 1 || is_small(p, gpu)) && !p.k.scales && !p.v.scales : tiles == 1) &&
         can_stream(p.k, p.head_dim, p.pages.has_value()) && can_stream(p.v, p.v_dim, p.pages.has_value()) &&
         choose_config(p, gpu).blocks > 0;
}

Program plan_decoding(const SdpaProblem& p, const GpuInfo& gpu) {
  const SdpaDecodeConfig c = choose_config(p, gpu);
  const SdpaCut cut = cut_work(p, {.rows = SdpaDecodeConfig::kRows,
                                   .row_unit = SdpaDecodeConfig::kRows,
                                   .keys = c.warps * c.keys,
                                   .blocks = c.blocks * gpu.multiprocessors,
                                   .overhead = p.dtype == DType::f32 ? 64 : 128});
  Program program;
  const SdpaFrame frame(p, cut, gpu, program);
  const auto operand = [](const DecodeOperand& o) { return fmt::format("{{{}, {}}}", source_of(o.format), o.columns); };
  program.add(
      {.name = "sdpa_decode",
       .type =
           fmt::format("SdpaDecode<{}, {}, SdpaDecodeConfig{{.k = {}, .v = {}, .warps = {}, .keys = {}, .stages = {}, "
                       ".blocks = {}, .v_in_k = {}, .features = {}}}>",
                       to_string(p.dtype), to_string(p.out_dtype), operand(c.k), operand(c.v), c.warps, c.keys,
                       c.stages, c.blocks, c.v_in_k, source_of(c.features))},
      {.blocks = cut.schedule.count, .threads = 32 * c.warps, .shared_bytes = c.shared_bytes()},
      [frame](const Arguments& arguments) {
        return SdpaDecodeParams{frame.common(arguments), frame.q(arguments), frame.k(arguments), frame.v(arguments)};
      });
  frame.finish(program);
  return program;
}

}  // namespace fusium::cuda

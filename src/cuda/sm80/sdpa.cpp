#include <fmt/format.h>

#include <algorithm>

#include "cuda/kernels/sdpa_sm80_config.hpp"
#include "cuda/sdpa_decoding.hpp"
#include "cuda/sdpa_frame.hpp"
#include "cuda/sdpa_unpacking.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {
namespace {

constexpr int kWidestSlice = 256;

/// Without options there are registers to spare: for a third block with narrow heads, and otherwise for more keys.
SdpaSm80Config for_bare_scores(const SdpaSm80Config& usual, const GpuInfo& gpu) {
  SdpaSm80Config c = usual;
  const int widest = std::max(c.v_dim, c.head_dim);
  c.keys = widest <= 64 ? 32 : 64;
  c.stages = 2;
  if (widest <= 64) {
    c.holds_q = true;
    c.blocks = 3;
  } else if (c.head_dim + c.v_dim > 384) {
    c.warps = 8;
    c.blocks = 1;
  }
  const auto fits = [&] { return c.blocks * c.shared_bytes() <= gpu.shared_bytes; };
  if (!fits()) c.stages = 1;
  return fits() ? c : usual;
}

SdpaSm80Config choose_config(const SdpaProblem& p, const GpuInfo& gpu) {
  const auto by_vectors = [&](const KvLayout& layout, int columns) {
    return layout.scales ? has_whole_chunks(layout, columns, p.pages.has_value())
                         : layout.rows_aligned(16, layout.dtype);
  };
  SdpaSm80Config c{
      .element_bytes = static_cast<int>(size_of(p.dtype)),
      .head_dim = round_up(greater(p.head_dim, 1), 16),
      .v_dim = round_up(greater(p.v_dim, 1), 16),
      .sliced = p.v_dim > kWidestSlice,
      .keys = 64,
      .stages = 1,
      .holds_q = false,
      .warps = 4,
      .blocks = 2,
      .strips = 1,
      .vector_loads = p.q.rows_aligned(16, p.dtype) && by_vectors(p.k, p.head_dim) && by_vectors(p.v, p.v_dim),
      .store = store_of(p),
      .features = features_of(p),
      .k = format_of(p.k, p.pages.has_value()),
      .v = format_of(p.v, p.pages.has_value())};
  const bool plain = !c.features.ranged && !c.k.quantized() && !c.v.quantized();
  if (c.v_dim > 192 && !(plain && c.head_dim <= 256)) c.sliced = true;  // Options need registers too.
  if (c.sliced) c.v_dim = round_up(ceil_div(p.v_dim, ceil_div(p.v_dim, 192)), 32);

  if (p.dtype == DType::f32) {
    // Split operands and two more sets of accumulators fill the registers sooner.
    c.keys = c.v_dim <= 128 ? 32 : 16;
  } else {
    // A second strip halves the reads of shared memory, if its outputs fit and there are rows enough to fill the GPU.
    const i64 rows = rows_per_kv_head(p);
    const bool plenty = rows > 64 && i64{p.batch} * p.kv_heads * ceil_div(rows, 128) >= 2 * i64{gpu.multiprocessors};
    const int widest = std::max(c.v_dim, c.head_dim);
    if (plenty && widest <= (plain ? 128 : 64) && c.vector_loads) c.strips = 2;
    if (c.v_dim * c.strips > (plain ? 192 : 128) || c.head_dim + c.v_dim > 384) c.keys = 32;
    if (plenty && plain && c.vector_loads && widest <= kWidestSlice && c.features.bare() && !c.features.paged)
      c = for_bare_scores(c, gpu);
  }
  if (p.dtype != DType::f32 && c.strips == 1 && c.vector_loads && std::max(c.v_dim, c.head_dim) <= 32 && plain)
    c.blocks = 5;
  while (c.shared_bytes() > gpu.shared_bytes && c.keys > 16) c.keys /= 2;
  while (c.shared_bytes() > gpu.shared_bytes && c.warps > 1) c.warps /= 2;
  return c;
}

}  // namespace

Refusal check(const SdpaProblem& problem) { return check_common(problem); }

Program plan(const SdpaProblem& p, const GpuInfo& gpu) {
  if (should_unpack(p)) return plan_unpacked(p, [&](const SdpaProblem& rest) { return plan(rest, gpu); });
  // Of a decoding block's warps, too few would have any of so few keys.
  const bool brief = p.kv_len <= 64 && p.dtype != DType::f32 && !p.k.scales && !p.v.scales;
  if (!brief && suits_decoding(p, gpu)) return plan_decoding(p, gpu);
  const SdpaSm80Config c = choose_config(p, gpu);
  const int slices = c.sliced ? ceil_div(p.v_dim, c.v_dim) : 1;
  const int resident = std::clamp(gpu.shared_bytes / c.shared_bytes(), 1, c.blocks);
  const SdpaCut cut = cut_work(p, {.rows = c.rows(),
                                   .row_unit = lesser(c.rows(), 64),
                                   .keys = c.keys,
                                   .blocks = ceil_div(resident * gpu.multiprocessors, slices),
                                   .overhead = p.dtype == DType::f32 ? 16 : 128});
  Program program;
  const SdpaFrame frame(p, cut, gpu, program);
  program.add({.name = "sdpa_sm80",
               .type = fmt::format("SdpaSm80<{}, {}, SdpaSm80Config{{.element_bytes = {}, .head_dim = {}, .v_dim = {}, "
                                   ".sliced = {}, .keys = {}, .stages = {}, .holds_q = {}, .warps = {}, .blocks = {}, "
                                   ".strips = {}, .vector_loads = {}, "
                                   ".store = SdpaStore({}), .features = {}, .k = {}, .v = {}}}>",
                                   to_string(p.dtype), to_string(p.out_dtype), c.element_bytes, c.head_dim, c.v_dim,
                                   c.sliced, c.keys, c.stages, c.holds_q, c.warps, c.blocks, c.strips, c.vector_loads,
                                   fmt::underlying(c.store), source_of(c.features), source_of(c.k), source_of(c.v))},
              {.blocks = cut.schedule.count * slices, .threads = 32 * c.warps, .shared_bytes = c.shared_bytes()},
              [frame](const Arguments& arguments) {
                return SdpaSm80Params{frame.common(arguments), frame.q(arguments), frame.k(arguments),
                                      frame.v(arguments)};
              });
  frame.finish(program);
  return program;
}

}  // namespace fusium::cuda::sm80

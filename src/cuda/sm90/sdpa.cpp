#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "cuda/kernels/sdpa_sm90_config.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sdpa_planning.hpp"
#include "cuda/sm90/planners.hpp"

namespace fusium::cuda::sm90 {
namespace {

Refusal check_layout(std::string_view name, const HeadLayout& layout, int rows, i64 heads_per_step, DType dtype) {
  const HeadStrides& s = layout.strides;
  if (!layout.rows_aligned(TensorMapShape::kAlignment, dtype)) {
    return fmt::format("the rows of {} are not contiguous and aligned to 16 bytes, as TMA needs", name);
  }
  if (s.row == 0 && rows > 1) return fmt::format("{} repeats one row, which TMA cannot", name);
  if (std::max({s.batch, s.head * heads_per_step, s.row}) * 2 >= TensorMapShape::kMaxStrideBytes) {
    return fmt::format("{} has a stride of 2^40 bytes or more, which is past TMA's limit", name);
  }
  return std::nullopt;
}

constexpr int kShortTile = 64;

bool fits(const SdpaSm90Config& c, const GpuInfo& gpu) {
  // What is left for scores, weights and outputs, beside the registers that addresses and the softmax need.
  const int registers = c.warpgroups == 4 ? 84 : c.warpgroups == 3 ? 120 : 184;
  return c.keys * 3 / 4 + c.v_dim / 2 <= registers && c.shared_bytes() <= gpu.shared_bytes;
}

/// As many consumers as there is room for, since they share each load and hide each other's softmax.
SdpaSm90Config base_config(const SdpaProblem& p, const GpuInfo& gpu) {
  SdpaSm90Config c{.head_dim = round_up(p.head_dim, 16),
                   .v_dim = round_up(p.v_dim, 8),
                   .keys = kShortTile,
                   .warpgroups = 4,
                   .q_stages = 1,
                   .kv_stages = 2,
                   .store = SdpaStore::vectors};
  while (c.warpgroups > 2 && !fits(c, gpu)) --c.warpgroups;
  return c;
}

int longest_tile(SdpaSm90Config c, const GpuInfo& gpu) {
  c.keys = 128;
  while (c.keys > kShortTile && !fits(c, gpu)) c.keys -= 16;
  return c.keys;
}

/// Spends what shared memory is left on buffers, the most useful first.
void choose_buffers(SdpaSm90Config& c, bool may_stage, const GpuInfo& gpu) {
  const auto try_setting = [&](auto& field, auto value) {
    const auto before = std::exchange(field, value);
    if (c.shared_bytes() > gpu.shared_bytes) field = before;
  };
  if (may_stage) try_setting(c.store, SdpaStore::staged);
  if (c.store != SdpaStore::parts) try_setting(c.q_stages, 2);
  for (const int stages : {3, 4}) try_setting(c.kv_stages, stages);
}

struct Shape {
  int keys;
  int consumers;
  SdpaSchedule schedule;
};

/// Fewer consumers make more tiles for a GPU that has too few, and a shorter tile may waste less on the last keys. Keys
/// are split only in short tiles, so that one head size never needs more than four kernels.
Shape choose_shape(const SdpaProblem& p, const SdpaSm90Config& c, const GpuInfo& gpu) {
  Shape best{};
  double shortest = 0;
  for (const int keys : {longest_tile(c, gpu), kShortTile}) {
    for (int consumers = c.warpgroups; consumers >= 1; --consumers) {
      const SdpaTiling tiling{.rows = 64 * consumers,
                              .row_unit = 64,
                              .keys = keys,
                              .blocks = gpu.multiprocessors,
                              .overhead = 96,
                              .may_split = keys == kShortTile};
      const SdpaSchedule schedule = make_schedule(p, tiling);
      // As measured: a round of turns takes as long as 1.8 consumers more than it has, and as 12 keys more.
      const double length = schedule_length(schedule, tiling) * (consumers + 1.8) * (1 + 12.0 / keys);
      if (best.consumers == 0 || length < shortest) {
        best = {.keys = keys, .consumers = consumers, .schedule = schedule};
        shortest = length;
      }
    }
  }
  return best;
}

/// A tensor map without its address.
struct HeadMapShape {
  TensorMapShape shape;
  int head = 0;
  int batch = 0;

  [[nodiscard]] HeadMap at(const void* address) const {
    return {.map = shape.at(address), .head = head, .batch = batch};
  }
};

HeadMapShape query_map(const SdpaProblem& p, const HeadStrides& s, int columns, int rows, int pack_log2) {
  const int members = lesser(1 << pack_log2, rows);
  return {.shape = {p.dtype,
                    {{columns, 1, 64},
                     {p.group(), s.head, members},
                     {p.q_len, s.row, rows / members},
                     {p.kv_heads, p.kv_heads > 1 ? s.head * p.group() : 0, 1},
                     {p.batch, s.batch, 1}}},
          .head = s.head != 0,
          .batch = s.batch != 0};
}

HeadMapShape key_map(const SdpaProblem& p, const HeadStrides& s, int columns, int keys) {
  return {
      .shape = {p.dtype, {{columns, 1, 64}, {p.kv_len, s.row, keys}, {p.kv_heads, s.head, 1}, {p.batch, s.batch, 1}}},
      .head = s.head != 0,
      .batch = s.batch != 0};
}

}  // namespace

Refusal check(const SdpaProblem& p) {
  if (Refusal refusal = check_common(p)) return refusal;
  if (p.dtype == DType::f32) return "its attention takes only f16 and bf16";
  if (p.kv_len == 0 || p.head_dim == 0 || p.v_dim == 0) return "TMA cannot describe an empty tensor";
  if (p.q.strides.head == 0 && p.group() > 1) return "Q repeats one head within a group, which TMA cannot";
  if (Refusal refusal = check_layout("Q", p.q, p.q_len, p.kv_heads > 1 ? p.group() : 1, p.dtype)) return refusal;
  if (Refusal refusal = check_layout("K", p.k, p.kv_len, 1, p.dtype)) return refusal;
  return check_layout("V", p.v, p.kv_len, 1, p.dtype);
}

Program plan(const SdpaProblem& p, const GpuInfo& gpu) {
  SdpaSm90Config c = base_config(p, gpu);
  const Shape shape = choose_shape(p, c, gpu);
  const SdpaSchedule schedule = shape.schedule;

  Program program;
  const SdpaDestination destination(p, schedule.splits, program);
  const bool may_stage = destination.store() == SdpaStore::vectors && p.out_dtype == p.dtype &&
                         !check_layout("O", p.o, p.q_len, p.group(), p.dtype);
  c.keys = shape.keys;
  c.store = destination.store();
  choose_buffers(c, may_stage, gpu);

  const bool uneven = p.banded() && schedule.tiles > 1 && schedule.count() > gpu.multiprocessors;
  const std::size_t tickets = uneven ? program.reserve(sizeof(u64)) : 0;

  const HeadMapShape q = query_map(p, p.q.strides, p.head_dim, 64, schedule.pack_log2);
  const HeadMapShape k = key_map(p, p.k.strides, p.head_dim, c.keys);
  const HeadMapShape v = key_map(p, p.v.strides, p.v_dim, c.keys);
  const HeadMapShape o = query_map(p, p.o.strides, p.v_dim, 16, schedule.pack_log2);
  program.add({.name = "sdpa_sm90",
               .type = fmt::format(
                   "SdpaSm90<{}, {}, SdpaSm90Config{{.head_dim = {}, .v_dim = {}, .keys = {}, .warpgroups = {}, "
                   ".q_stages = {}, .kv_stages = {}, .store = SdpaStore({})}}>",
                   to_string(p.dtype), to_string(destination.dtype()), c.head_dim, c.v_dim, c.keys, c.warpgroups,
                   c.q_stages, c.kv_stages, fmt::underlying(c.store)),
               .wgmma = {{p.dtype, c.keys}, {p.dtype, c.v_dim}}},
              {.blocks = lesser(schedule.count(), gpu.multiprocessors),
               .threads = 128 * (1 + shape.consumers),
               .shared_bytes = c.shared_bytes()},
              [=, staged = c.store == SdpaStore::staged, scale = p.score_scale()](const Arguments& arguments) {
                return SdpaSm90Params{.q = q.at(arguments.operands[SdpaProblem::kQ]),
                                      .k = k.at(arguments.operands[SdpaProblem::kK]),
                                      .v = v.at(arguments.operands[SdpaProblem::kV]),
                                      .o = staged ? o.at(arguments.operands[SdpaProblem::kO]) : HeadMap{},
                                      .schedule = schedule,
                                      .output = destination.bind(arguments),
                                      .scale = scale,
                                      .tickets = uneven ? arguments.workspace + tickets : nullptr};
              });
  destination.finish(p, program);
  return program;
}

}  // namespace fusium::cuda::sm90

#include <fmt/format.h>

#include <algorithm>

#include "cuda/sdpa_aligning.hpp"
#include "cuda/sdpa_decoding.hpp"
#include "cuda/sdpa_frame.hpp"
#include "cuda/sdpa_unpacking.hpp"
#include "cuda/sm90/head_maps.hpp"
#include "cuda/sm90/planners.hpp"
#include "cuda/sm90/sdpa_tiling.hpp"

namespace fusium::cuda::sm90 {
namespace {

Refusal check_operands(const SdpaProblem& p) {
  if (p.dtype == DType::f32) {
    if (!p.q.rows_aligned(16, p.dtype) || p.head_dim % 4 != 0) return "the rows of Q are not whole, aligned 16 bytes";
  } else {
    if (p.q.strides.head == 0 && p.group() > 1) return "Q repeats one head within a group, which TMA cannot";
    if (Refusal refusal = check_layout("Q", p.q, p.q_len, p.kv_heads > 1 ? p.group() : 1, p.dtype)) return refusal;
  }
  if (needs_converting(p)) {
    const bool paged = p.pages.has_value();
    if (has_whole_chunks(p.k, p.head_dim, paged) && has_whole_chunks(p.v, p.v_dim, paged)) return std::nullopt;
    return "the rows of K and V, which it has to convert, are not whole, aligned 16 bytes";
  }
  if (Refusal refusal = check_layout("K", p.k, p.kv_len, 1, p.dtype)) return refusal;
  return check_layout("V", p.v, p.kv_len, 1, p.dtype);
}

HeadMapShape query_map(const SdpaProblem& p, const HeadStrides& s, Range columns, int rows, int pack_log2) {
  const int members = lesser(1 << pack_log2, rows);
  return {.shape = {p.dtype,
                    {{columns.end - columns.begin, 1, 64},
                     {p.group(), s.head, members},
                     {p.q_len, s.row, rows / members},
                     {p.kv_heads, p.kv_heads > 1 ? s.head * p.group() : 0, 1},
                     {p.batch, s.batch, 1}}},
          .head = s.head != 0,
          .batch = s.batch != 0,
          .offset = i64{2} * columns.begin};
}

HeadMapShape key_map(const SdpaProblem& p, const HeadStrides& s, Range columns, int keys) {
  const HeadCounts counts = p.pages ? HeadCounts{p.pages->pool, p.kv_heads, 1 << p.pages->size_log2}
                                    : HeadCounts{p.batch, p.kv_heads, p.kv_len};
  return rows_map(p.dtype, s, columns, counts, keys);
}

/// One block's SdpaMaps, without their addresses.
class MapShapes {
 public:
  MapShapes(const SdpaProblem& p, const SdpaTiles& t, int rank)
      : config_(t.config),
        k_columns_(rank == 0 ? Range{0, t.k_split} : Range{t.k_split, p.head_dim}),
        v_columns_(rank == 0 ? Range{0, t.v_split} : Range{t.v_split, p.v_dim}),
        q_(query_map(p, p.q.strides, k_columns_, 64, t.cut.schedule.pack_log2)),
        k_(key_map(p, p.k.strides, k_columns_, t.config.box_keys)),
        v_(key_map(p, p.v.strides, v_columns_, t.config.box_keys)),
        o_(query_map(p, p.o.strides, v_columns_, 16, t.cut.schedule.pack_log2)) {}

  void bind(const Arguments& arguments, SdpaMaps& maps) const {
    if (config_.planes == 1) maps.q = q_.at(arguments.operands[SdpaProblem::kQ]);
    if (!config_.converts) maps.k = k_.at(arguments.operands[SdpaProblem::kK]);
    if (!config_.converts && !config_.v_in_k) maps.v = v_.at(arguments.operands[SdpaProblem::kV]);
    if (config_.store == SdpaStore::staged) maps.o = o_.at(arguments.operands[SdpaProblem::kO]);
    maps.k_columns = k_columns_;
    maps.v_columns = v_columns_;
  }

 private:
  SdpaSm90Config config_;
  Range k_columns_, v_columns_;
  HeadMapShape q_, k_, v_, o_;
};

KernelSource kernel_of(const SdpaProblem& p, const SdpaSm90Config& c) {
  const DType operand = c.planes > 1 ? DType::bf16 : p.dtype;
  KernelSource kernel{
      .name = "sdpa_sm90",
      .type = fmt::format(
          "SdpaSm90<{}, {}, SdpaSm90Config{{.head_dim = {}, .v_dim = {}, .keys = {}, .box_keys = {}, .warpgroups = {}, "
          ".q_stages = {}, .kv_stages = {}, .planes = {}, .cluster = {}, .converts = {}, .batch = {}, .v_in_k = {}, "
          ".producer_registers = {}, .store = SdpaStore({}), .features = {}, .k = {}, .v = {}}}>",
          to_string(p.dtype), to_string(p.out_dtype), c.head_dim, c.v_dim, c.keys, c.box_keys, c.warpgroups, c.q_stages,
          c.kv_stages, c.planes, c.cluster, c.converts, c.batch, c.v_in_k, c.producer_registers,
          fmt::underlying(c.store), source_of(c.features), source_of(c.k), source_of(c.v)),
      .wgmma = {{operand, c.keys}, {operand, lesser(c.v_dim, 256)}}};
  if (c.v_dim > 256) kernel.wgmma.push_back({operand, c.v_dim - 256});
  return kernel;
}

template <int kCluster>
void add_main(const SdpaProblem& p, const SdpaTiles& t, const SdpaFrame& frame, const GpuInfo& gpu, Program& program) {
  const SdpaSchedule& schedule = t.cut.schedule;
  const int takers = lesser(schedule.count, gpu.multiprocessors / kCluster);
  const bool alike = !t.config.features.ranged && (!p.banded() || schedule.tiles == 1);
  const bool draws = !alike && schedule.count > takers;
  const std::size_t tickets = draws ? program.reserve(sizeof(u64)) : 0;
  std::vector<MapShapes> maps;
  maps.reserve(kCluster);
  for (int rank = 0; rank < kCluster; ++rank) maps.emplace_back(p, t, rank);
  program.add(kernel_of(p, t.config),
              {.blocks = takers * kCluster,
               .threads = 128 * (1 + t.consumers),
               .shared_bytes = t.config.shared_bytes(),
               .cluster = kCluster},
              [=](const Arguments& arguments) {
                SdpaSm90Params<kCluster> params{.maps = {},
                                                .common = frame.common(arguments),
                                                .q = frame.q(arguments),
                                                .k = frame.k(arguments),
                                                .v = frame.v(arguments),
                                                .tickets = draws ? arguments.workspace + tickets : nullptr};
                for (int rank = 0; rank < kCluster; ++rank) maps[rank].bind(arguments, params.maps[rank]);
                return params;
              });
}

}  // namespace

Refusal check(const SdpaProblem& p) {
  if (Refusal refusal = check_common(p)) return refusal;
  if (should_unpack(p)) return check(unpacked(p));
  if (should_align(p)) return check(aligned(p));
  const auto [narrower, wider] = std::minmax(p.head_dim, p.v_dim);
  if (p.kv_len == 0 || narrower == 0) return "TMA cannot describe an empty tensor";
  if (p.dtype == DType::f32 && wider > 128)
    return fmt::format("the head size is {}, and its limit in f32 is 128", wider);
  if (wider > kWidestHead && narrower <= 32)
    return "it halves wide heads, and one of the two sizes is too small for that";
  if (Refusal refusal = check_operands(p)) return refusal;
  const bool tiny = wider <= 64 && p.dtype != DType::f32 && rows_per_kv_head(p) <= 64 && p.kv_len <= 128 &&
                    i64{p.batch} * p.kv_heads > 4 * kH100.multiprocessors;
  if (tiny) return "sm80 is faster for so many tiny heads";
  if (needs_converting(p) && suits_decoding(p, kH100)) return "sm80 converts K and V faster for so few rows";
  return std::nullopt;
}

Program plan(const SdpaProblem& p, const GpuInfo& gpu) {
  if (should_unpack(p)) return plan_unpacked(p, [&](const SdpaProblem& rest) { return plan(rest, gpu); });
  if (should_align(p)) return plan_aligned(p, [&](const SdpaProblem& rest) { return plan(rest, gpu); });
  const bool may_stage = store_of(p) == SdpaStore::vectors && p.out_dtype == p.dtype &&
                         !check_layout("O", p.o, p.q_len, p.group(), p.dtype);
  const SdpaTiles tiles = choose_tiles(p, may_stage ? SdpaStore::staged : store_of(p), gpu);
  Program program;
  const SdpaFrame frame(p, tiles.cut, gpu, program);
  (tiles.config.cluster > 1 ? add_main<2> : add_main<1>)(p, tiles, frame, gpu, program);
  frame.finish(program);
  return program;
}

}  // namespace fusium::cuda::sm90

#include "cuda/sm90/sdpa_tiling.hpp"

#include <algorithm>
#include <utility>

namespace fusium::cuda::sm90 {
namespace {

constexpr int kShortTile = 64;

bool fits(const SdpaSm90Config& c, const GpuInfo& gpu) {
  // Beside scores, weights and outputs, a consumer needs registers for addresses and the softmax.
  const int tiles = c.keys * 3 / 4 + (c.planes > 1 ? c.v_dim : c.v_dim / 2);
  const int others = c.warpgroups == 4 || c.planes > 1 ? 28 : c.warpgroups == 3 ? 40 : 48;
  return tiles + others <= c.consumer_registers() && c.shared_bytes() <= gpu.shared_bytes;
}

void set_warpgroups(SdpaSm90Config& c, int count) {
  c.warpgroups = count;
  const int converting = c.k.by_column || c.v.by_column ? 104 : 88;  // Scales by channel are held across keys.
  c.producer_registers = c.converts ? converting : count == 2 ? 40 : 32;
}

/// Halves wide heads. Where V is part of K, both are cut at the same column.
void split_columns(const SdpaProblem& p, SdpaTiles& t) {
  SdpaSm90Config& c = t.config;
  const auto first_part = [&](int columns) { return c.cluster > 1 ? round_up(ceil_div(columns, 2), 32) : columns; };
  t.v_split = first_part(p.v_dim);
  c.v_in_k = p.v_in_k && !c.converts && (c.cluster == 1 || p.head_dim - t.v_split <= t.v_split + 64);
  t.k_split = c.v_in_k && c.cluster > 1 ? t.v_split : first_part(p.head_dim);
  c.head_dim = round_up(greater(t.k_split, p.head_dim - t.k_split), 16);
  c.v_dim = round_up(t.v_split, 8);
}

/// As many consumers as there is room for, since they share each load and hide each other's softmax.
void choose_warpgroups(const SdpaProblem& p, SdpaSm90Config& c, const GpuInfo& gpu) {
  set_warpgroups(c, c.converts ? 2 : c.head_dim > 128 ? 3 : 4);
  while (c.warpgroups > 2 && !fits(c, gpu)) set_warpgroups(c, c.warpgroups - 1);
  SdpaSm90Config smallest = c;
  smallest.keys = 32;
  if (!fits(smallest, gpu) || (c.cluster > 1 && rows_per_kv_head(p) <= 64)) set_warpgroups(c, 1);
}

int longest_tile(SdpaSm90Config c, const GpuInfo& gpu) {
  c.keys = 128;
  while (c.keys > 16 && !fits(c, gpu)) c.keys -= c.converts && c.keys > kShortTile ? 32 : 16;
  return c.keys;
}

/// Fewer consumers make more tiles for a GPU that has too few, and a shorter tile may waste less on the last keys.
void choose_shape(const SdpaProblem& p, SdpaTiles& t, const GpuInfo& gpu) {
  SdpaSm90Config& c = t.config;
  const int longest = longest_tile(c, gpu);
  double shortest = 0;
  for (const int keys : {longest, lesser(longest, kShortTile)}) {
    for (int consumers = c.warpgroups; consumers >= 1; --consumers) {
      const SdpaCut cut = cut_work(p, {.rows = 64 * consumers,
                                       .row_unit = 64,
                                       .keys = keys,
                                       .blocks = gpu.multiprocessors / c.cluster,
                                       .overhead = c.planes > 1 ? 48 : 96});
      // As measured: a round of turns takes as long as 1.8 consumers more than it has, and as 12 keys more.
      const double length = cut.length * (consumers + 1.8) * (1 + 12.0 / keys);
      if (t.consumers > 0 && length >= shortest) continue;
      c.keys = keys;
      t.consumers = consumers;
      t.cut = cut;
      shortest = length;
    }
  }
}

/// Spends what shared memory is left on buffers, the most useful first.
void choose_buffers(SdpaSm90Config& c, SdpaStore store, const GpuInfo& gpu) {
  const auto try_setting = [&](auto& field, auto value) {
    const auto before = std::exchange(field, value);
    if (c.shared_bytes() > gpu.shared_bytes) field = before;
  };
  c.store = std::min(store, SdpaStore::vectors);
  if (c.cluster == 1 && c.planes == 1) {
    try_setting(c.store, store);
    try_setting(c.q_stages, 2);
  }
  for (const int stages : {3, 4}) try_setting(c.kv_stages, stages);
}

}  // namespace

bool needs_converting(const SdpaProblem& p) {
  return p.dtype == DType::f32 || p.k.scales || p.v.scales || (p.pages && p.pages->size_log2 < kSmallestBoxLog2);
}

SdpaTiles choose_tiles(const SdpaProblem& p, SdpaStore store, const GpuInfo& gpu) {
  SdpaTiles t{};
  SdpaSm90Config& c = t.config;
  c.keys = kShortTile;
  c.q_stages = 1;
  c.planes = p.dtype == DType::f32 ? 3 : 1;
  c.converts = needs_converting(p);
  c.batch = !c.converts ? 0 : p.k.scales || p.v.scales ? 2 : 4;
  c.features = features_of(p);
  // Swapping scores is slow beside the products of a narrow half, so a block without options stretches a little
  // further.
  const bool plain = !c.converts && !c.features.ranged && !c.features.masked() && !c.features.rescales &&
                     !c.features.softcap && !c.features.dropout;
  c.cluster = std::max(p.head_dim, p.v_dim) > kWidestHead + (plain ? 64 : 0) ? 2 : 1;
  c.k = format_of(p.k, p.pages.has_value());
  c.v = format_of(p.v, p.pages.has_value());
  split_columns(p, t);
  c.kv_stages = c.v_in_k ? 3 : 2;
  choose_warpgroups(p, c, gpu);
  choose_shape(p, t, gpu);
  choose_buffers(c, store, gpu);

  c.box_keys = c.keys;
  if (p.pages && !c.converts) {
    c.box_keys = std::min({1 << p.pages->size_log2, c.keys & -c.keys, 64});
    t.cut.schedule.key_unit = greater(t.cut.schedule.key_unit, c.box_keys);
  }
  return t;
}

}  // namespace fusium::cuda::sm90

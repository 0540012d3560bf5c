// Decodes a changing batch of sequences over a growing, paged, 4-bit cache. One plan serves every step, since what
// changes is data: the positions, the lengths and the page table. The layout is that of a page.
//
//   decode [--dtype f32|f16|bf16] [--layout bhsd|bshd] [--device cpu|cuda|cuda:N] [--engine NAME] [--verify-cpu]
#include <array>
#include <fusium/fusium.hpp>
#include <numeric>

#include "common.hpp"

namespace {

using fusium::Buffer;
using fusium::DType;
using fusium::Tensor;

constexpr int kSlots = 3;
constexpr int kHeads = 8;
constexpr int kKvHeads = 2;
constexpr int kHeadSize = 64;
constexpr int kGroups = kHeadSize / 32;
constexpr int kPageSize = 16;
constexpr int kPagesPerSlot = 5;
constexpr int kPool = kSlots * kPagesPerSlot;

/// Gives waiting sequences the slots and pages of finished ones.
class Scheduler {
 public:
  std::array<int, kSlots> positions{};  ///< Where each slot's new token goes; -1, which is skipped, for an idle slot.
  std::array<int, kSlots> lengths{};    ///< With that token.
  std::array<std::array<int, kPagesPerSlot>, kSlots> table{};

  explicit Scheduler(std::vector<int> final_lengths) : waiting_(std::move(final_lengths)), free_pages_(kPool) {
    std::iota(free_pages_.begin(), free_pages_.end(), 0);
  }

  /// Makes room for one more token of each sequence. Returns false once all have ended.
  bool advance() {
    for (int slot = 0; slot < kSlots; ++slot) {
      if (lengths[slot] == goals_[slot]) replace(slot);
      positions[slot] = goals_[slot] > 0 ? lengths[slot]++ : -1;
      if (positions[slot] % kPageSize == 0) {
        table[slot][positions[slot] / kPageSize] = free_pages_.back();
        free_pages_.pop_back();
      }
    }
    return std::ranges::max(lengths) > 0;
  }

 private:
  void replace(int slot) {
    for (int page = 0; page * kPageSize < lengths[slot]; ++page) free_pages_.push_back(table[slot][page]);
    lengths[slot] = 0;
    goals_[slot] = waiting_.empty() ? 0 : waiting_.back();
    if (!waiting_.empty()) waiting_.pop_back();
  }

  std::vector<int> waiting_;
  std::vector<int> free_pages_;
  std::array<int, kSlots> goals_{};
};

example::Result decode(DType dtype, fusium::Layout layout, const fusium::Device& device, const std::string& engine) {
  // Every input gets memory of its own. The pools are never cleared: what lies past a length is not used.
  fusium::Graph graph;
  std::vector<std::pair<Tensor, Buffer>> memory;
  const auto allocate = [&](const Tensor& tensor) {
    return memory.emplace_back(tensor, Buffer(device, tensor.desc().bytes())).first;
  };
  const auto input = [&](const std::string& name, const fusium::TensorDesc& desc) {
    return allocate(graph.input(name, desc));
  };
  const auto buffer_of = [&](const Tensor& tensor) -> Buffer& {
    return std::ranges::find(memory, tensor.name(), [](const auto& entry) { return entry.first.name(); })->second;
  };
  const auto pool = [&](const std::string& name) {
    const fusium::Dims groups{kPool, kKvHeads, kPageSize, kGroups};
    return fusium::Quantized{
        .data = input(name, {DType::u4, {kPool, kKvHeads, kPageSize, kHeadSize}, layout}),
        .quantization = {.scales = input(name + " scales", {DType::f16, groups, layout}),
                         .zero_points = input(name + " zero points", {DType::u4, groups, layout})}};
  };

  const Tensor q = input("q", {dtype, {kSlots, kHeads, 1, kHeadSize}});
  const Tensor k = input("k", {dtype, {kSlots, kKvHeads, 1, kHeadSize}});
  const Tensor v = input("v", k.desc());
  const Tensor positions = input("positions", {DType::s32, {kSlots}});
  const Tensor lengths = input("lengths", {DType::s32, {kSlots}});
  const Tensor table = input("table", {DType::s32, {kSlots, kPagesPerSlot}});
  const fusium::Quantized keys = pool("keys");
  const fusium::Quantized values = pool("values");

  graph.store(keys.data, k, positions, {.page_table = table, .quantization = keys.quantization});
  graph.store(values.data, v, positions, {.page_table = table, .quantization = values.quantization});
  const fusium::SdpaOptions options{.kv_lengths = lengths,
                                    .page_table = table,
                                    .k_quantization = keys.quantization,
                                    .v_quantization = values.quantization};
  const Tensor o = allocate(graph.sdpa(q, keys.data, values.data, options).o);
  graph.output(o);
  const fusium::Plan plan = graph.build(device, {.engine = engine});
  const Buffer workspace(device, plan.workspace_size());
  std::vector<fusium::Binding> bindings;
  bindings.reserve(memory.size());
  for (const auto& [tensor, buffer] : memory) bindings.push_back({tensor, buffer});

  example::Result result{.engine = example::engines_of(plan), .values = {}};
  Scheduler scheduler({9, 33, 20, 48, 5, 70});
  unsigned steps = 0;
  for (; scheduler.advance(); ++steps) {
    example::fill_random(buffer_of(q), q.desc(), 3 * steps, -6, 6);
    example::fill_random(buffer_of(k), k.desc(), 3 * steps + 1, -1, 1);
    example::fill_random(buffer_of(v), v.desc(), 3 * steps + 2, -1, 1);
    buffer_of(positions).copy_from_host(scheduler.positions.data(), sizeof(scheduler.positions));
    buffer_of(lengths).copy_from_host(scheduler.lengths.data(), sizeof(scheduler.lengths));
    buffer_of(table).copy_from_host(scheduler.table.data(), sizeof(scheduler.table));
    // Running a step again stores the same tokens in the same places.
    result.microseconds += example::time_calls(plan, [&] { plan.execute(bindings, workspace); });
    std::ranges::copy(example::read(buffer_of(o), o.desc()), std::back_inserter(result.values));
  }
  result.microseconds /= steps;
  return result;
}

}  // namespace

int main(int argc, char** argv) {
  return example::run_all({{"Decoding", decode, {{"bhsd", fusium::Layout::bhsd}, {"bshd", fusium::Layout::bshd}}}},
                          argc, argv);
}

#include "cuda/sdpa_unpacking.hpp"

#include <fmt/format.h>

#include "cuda/sdpa_planning.hpp"

namespace fusium::cuda {
namespace {

/// The batch entries that have keys of their own.
int entries(const SdpaProblem& p) { return p.kv_packed ? 1 : p.batch; }

i64 pitch_of(const SdpaProblem& p, int columns) {
  return round_up<i64>(columns, 16 / static_cast<i64>(size_of(p.dtype)));
}

double unpacked_bytes(const SdpaProblem& p, int columns) {
  return static_cast<double>(entries(p)) * p.kv_heads * p.kv_len *
         static_cast<double>(pitch_of(p, columns) * size_of(p.dtype));
}

/// Pages are shared by K and V, so with them both are unpacked.
bool unpacks(const SdpaProblem& p, const KvLayout& layout) { return layout.scales || p.pages; }

void add_unpack(const SdpaProblem& p, SdpaProblem::Operand operand, std::size_t offset, Program& program) {
  const bool is_k = operand == SdpaProblem::kK;
  const KvLayout& layout = is_k ? p.k : p.v;
  const int columns = is_k ? p.head_dim : p.v_dim;
  const bool paged = p.pages.has_value();
  const int tiles = ceil_div(p.kv_len, SdpaUnpackParams::kKeys);
  program.add({.name = "sdpa_unpack",
               .type = fmt::format("SdpaUnpack<{}, KvFormat{}, {}, {}, {}>", to_string(p.dtype),
                                   source_of(format_of(layout, paged)), columns, paged,
                                   has_whole_chunks(layout, columns, paged))},
              {.blocks = entries(p) * p.kv_heads * tiles,
               .threads = SdpaUnpackParams::kThreads,
               .shared_bytes = SdpaUnpackParams::kKeys * (64 * static_cast<int>(size_of(p.dtype)) + 16)},
              [=](const Arguments& arguments) {
                SdpaUnpackParams params{.common = {},
                                        .source = is_k ? p.keys(arguments.operands) : p.values(arguments.operands),
                                        .target = arguments.workspace + offset,
                                        .tiles = tiles,
                                        .heads = p.kv_heads};
                params.common.pages = p.page_table(arguments.operands);
                params.common.sequences.keys = p.sequences(arguments.operands).keys;
                if (p.kv_packed) params.common.sequences.keys = {.values = {}, .size = p.kv_len, .packed = false};
                return params;
              });
}

}  // namespace

bool should_unpack(const SdpaProblem& p) {
  constexpr double kFewestReaders = 1024;  // Rows for each key.
  constexpr double kSmallBytes = 256 << 20;
  const bool converts = p.k.scales || p.v.scales || (p.pages && p.pages->size_log2 < kSmallestBoxLog2);
  if (!converts || p.kv_len == 0 || p.head_dim == 0 || p.v_dim == 0) return false;
  const double window = static_cast<double>(p.window_left) + p.window_right + 1;
  const double keys = p.kv_packed ? ceil_div(p.kv_len, p.batch) : p.kv_len;
  const double readers = static_cast<double>(rows_per_kv_head(p)) * lesser(window / keys, 1);
  const double query_bytes = static_cast<double>(p.q_packed ? 1 : p.batch) * p.heads * p.q_len *
                             static_cast<double>((p.head_dim + p.v_dim) * size_of(p.dtype));
  return readers >= kFewestReaders &&
         unpacked_bytes(p, p.head_dim) + unpacked_bytes(p, p.v_dim) <= greater(query_bytes, kSmallBytes);
}

SdpaProblem unpacked(const SdpaProblem& p) {
  const auto plain = [&](int columns) {
    const i64 row = pitch_of(p, columns);
    const HeadStrides strides{.batch = entries(p) > 1 ? row * p.kv_len * p.kv_heads : 0,
                              .head = p.kv_heads > 1 ? row * p.kv_len : 0,
                              .row = row,
                              .column = 1};
    return KvLayout{{.strides = strides}, p.dtype};
  };
  SdpaProblem rest = p;
  if (unpacks(p, p.k)) rest.k = plain(p.head_dim);
  if (unpacks(p, p.v)) rest.v = plain(p.v_dim);
  rest.pages.reset();
  rest.v_in_k = false;
  return rest;
}

Program plan_unpacked(const SdpaProblem& p, const std::function<Program(const SdpaProblem&)>& plan) {
  Program rest = plan(unpacked(p));
  Program program;
  program.workspace_size = rest.workspace_size;
  for (const auto operand : {SdpaProblem::kK, SdpaProblem::kV}) {
    const bool is_k = operand == SdpaProblem::kK;
    if (!unpacks(p, is_k ? p.k : p.v)) continue;
    const std::size_t offset =
        program.reserve(static_cast<std::size_t>(unpacked_bytes(p, is_k ? p.head_dim : p.v_dim)));
    add_unpack(p, operand, offset, program);
    rest.rebind(
        [=](const Arguments& arguments, Operands& operands) { operands[operand] = arguments.workspace + offset; });
  }
  std::ranges::move(rest.launches, std::back_inserter(program.launches));
  return program;
}

}  // namespace fusium::cuda

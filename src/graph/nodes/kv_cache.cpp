#include "graph/nodes/kv_cache.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium::detail {
namespace {

i64 columns_of(const Value* value) { return value == nullptr || value->desc.rank() == 0 ? 1 : value->desc.shape[-1]; }

void check_nibbles(std::string_view node, const Value& data) {
  const TensorDesc& desc = data.desc;
  if ((desc.shape[-1] % 2 != 0 || !rows_start_on_bytes(desc)) && desc.elements() > 0) {
    invalid(
        "{}: {} is {} with strides {}; expected rows of whole bytes: an even last size, a last stride of 1, and "
        "even other strides",
        node, data.described(), to_string(desc.dtype), to_string(desc.strides));
  }
}

}  // namespace

void check_type(std::string_view node, std::string_view role, const Value& value,
                std::initializer_list<DType> allowed) {
  if (std::ranges::count(allowed, value.desc.dtype) > 0) return;
  std::vector<std::string_view> names;
  for (const DType dtype : allowed) {
    if (std::ranges::count(names, to_string(dtype)) == 0) names.push_back(to_string(dtype));
  }
  invalid("{}: '{}', {}, is {}; expected one of {}", node, value.name, role, to_string(value.desc.dtype),
          fmt::join(names, ", "));
}

void check_broadcasts(std::string_view node, std::string_view role, const Value& value, const Dims& shape,
                      std::string_view meaning) {
  if (broadcast_shapes(value.desc.shape, shape) == shape) return;
  invalid("{}: {}, {}, does not broadcast to {}, which is {}", node, value.described(), role, to_string(shape),
          meaning);
}

bool rows_start_on_bytes(const TensorDesc& desc) {
  for (int d = 0; d < desc.rank(); ++d) {
    if (desc.shape[d] > 1 && (d + 1 < desc.rank() ? desc.strides[d] % 2 != 0 : desc.strides[d] != 1)) return false;
  }
  return true;
}

i64 groups_of(const KvValues& kv) { return columns_of(columns_of(kv.scales) == 1 ? kv.zero_points : kv.scales); }

i64 check_kv(std::string_view node, const KvValues& kv, DType plain) {
  using enum DType;
  const Value& data = *kv.data;
  if (kv.scales == nullptr) {
    if (data.desc.dtype == plain) return 1;
    invalid("{}: '{}' is {}; expected {}, or s8, u8, s4 or u4 with scales", node, data.name, to_string(data.desc.dtype),
            to_string(plain));
  }
  check_type(node, "which has scales", data, {s8, u8, s4, u4});
  if (bits_of(data.desc.dtype) == 4) check_nibbles(node, data);
  check_type(node, "the scales", *kv.scales, {f16, bf16, f32});
  if (kv.zero_points != nullptr) check_type(node, "the zero points", *kv.zero_points, {s4, u4, s8, u8, s32});

  Dims shape = data.desc.shape;
  shape[-1] = groups_of(kv);
  if (shape[-1] == 0 ? data.desc.shape[-1] != 0 : data.desc.shape[-1] % shape[-1] != 0) {
    invalid("{}: the scales or zero points of '{}' have {} groups; expected a divisor of {}, its head size", node,
            data.name, shape[-1], data.desc.shape[-1]);
  }
  const std::string meaning = fmt::format("the shape of '{}' with its groups last", data.name);
  check_broadcasts(node, "the scales", *kv.scales, shape, meaning);
  if (kv.zero_points != nullptr) check_broadcasts(node, "the zero points", *kv.zero_points, shape, meaning);
  return shape[-1];
}

i64 check_pages(std::string_view node, const Value& table, const Value& pool) {
  check_type(node, "the page table", table, {DType::s32, DType::s64});
  if (table.desc.rank() == 0) invalid("{}: {} is the page table; expected (batch, pages)", node, table.described());
  const Dims& shape = pool.desc.shape;
  if (shape.size() != 4 || shape[0] < 1 || !std::has_single_bit(static_cast<u64>(shape[2]))) {
    invalid(
        "{}: {} is a pool of pages; expected (pool, heads, page size, head size), with at least one page, whose "
        "size is a power of two",
        node, pool.described());
  }
  constexpr i64 kMost = SdpaProblem::kMaxSize;
  if (shape[0] > kMost || shape[2] > kMost || table.desc.shape[-1] > kMost / shape[2]) {
    fail(ErrorCode::unsupported, "{}: {} indexes {}; the limit is {} pages in a pool, and as many tokens in a sequence",
         node, table.described(), pool.described(), kMost);
  }
  return table.desc.shape[-1] * shape[2];
}

SideLayout side_layout(const TensorDesc& desc) {
  const Dims& s = desc.strides;
  return {{.strides = {.batch = s[0], .head = s[1], .row = s[2], .column = s[3]}, .alignment = desc.alignment},
          desc.dtype};
}

HeadLayout head_layout(const TensorDesc& desc) {
  SideLayout layout = side_layout(desc);
  if (desc.shape[3] <= 1) layout.strides.column = 1;
  return {.strides = layout.strides, .alignment = layout.alignment};
}

KvLayout kv_layout(const KvValues& kv, std::span<const TensorDesc> descs) {
  KvLayout layout{head_layout(descs[0]), descs[0].dtype};
  if (kv.scales == nullptr) return layout;
  layout.scales = side_layout(descs[1]);
  if (kv.zero_points != nullptr) layout.zero_points = side_layout(descs[2]);
  layout.group = static_cast<int>(greater(descs[0].shape[3] / greater(descs[1].shape[3], 1), 1));
  return layout;
}

}  // namespace fusium::detail

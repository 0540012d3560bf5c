// The checks that attention and the nodes that write its caches share.
#pragma once

#include <string_view>

#include "graph/state.hpp"

namespace fusium::detail {

/// K or V, and what it is quantized with.
struct KvValues {
  const Value* data = nullptr;
  const Value* scales = nullptr;
  const Value* zero_points = nullptr;
};

/// Throws unless `value` has one of these types. `role` is what the node uses it as.
void check_type(std::string_view node, std::string_view role, const Value& value, std::initializer_list<DType> allowed);

/// Throws unless `value` broadcasts to `shape`, whose dimensions `meaning` names.
void check_broadcasts(std::string_view node, std::string_view role, const Value& value, const Dims& shape,
                      std::string_view meaning);

/// Whether each row of a 4-bit tensor is contiguous and starts on a byte.
bool rows_start_on_bytes(const TensorDesc& desc);

/// The groups along the last dimension; 1 unless it is quantized.
i64 groups_of(const KvValues& kv);

/// Checks that `kv` is either of type `plain` or quantized. Returns its groups along the last dimension.
i64 check_kv(std::string_view node, const KvValues& kv, DType plain);

/// Checks a page table, and a pool that it indexes. Returns the tokens that a sequence has room for.
i64 check_pages(std::string_view node, const Value& table, const Value& pool);

// Each of these takes four-dimensional descriptions, as broadcast_to leaves them.
HeadLayout head_layout(const TensorDesc& desc);
SideLayout side_layout(const TensorDesc& desc);
/// `descs` begins with those of the data, the scales and the zero points, of which `kv` says which exist.
KvLayout kv_layout(const KvValues& kv, std::span<const TensorDesc> descs);

}  // namespace fusium::detail

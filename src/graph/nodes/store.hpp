#pragma once

#include <array>
#include <fusium/options.hpp>

#include "graph/nodes/kv_cache.hpp"

namespace fusium::detail {

struct StoreValues {
  const Value* tokens = nullptr;
  const Value* positions = nullptr;  ///< Without them, the tokens fill the cache.
  const Value* page_table = nullptr;
  KvValues cache{};
};

/// Throws unless `tokens` is floating, (..., length, head size), and within attention's limits.
void check_new_tokens(std::string_view node, const Value& tokens);

/// `desc` is four-dimensional, as broadcast_to leaves it.
NewTokens new_tokens(const TensorDesc& desc);

/// Throws unless a tensor can be written row by row: no two share an element or, at 4 bits, a byte.
void check_writable(std::string_view node, const Value& value);

/// Appends the calls that write checked values. `fitted` says whether the scales and the zero points are written too.
void lower_store(const std::string& node, const StoreValues& values, std::array<bool, 2> fitted,
                 std::vector<Call>& calls);

void add_store(GraphState& graph, const std::string& name, const StoreValues& values);

}  // namespace fusium::detail

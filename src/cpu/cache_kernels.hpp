// The loops of store, quantize and merge. Each takes rows [begin, end), counted through batch, head and token.
#pragma once

#include "core/cache_problems.hpp"
#include "core/portable/cache_writer.hpp"

namespace fusium::cpu {

void store_rows(const NewTokens& source, const CacheWriter& writer, i64 begin, i64 end);

/// Widens each column's extremes. Here the rows are those of one head.
void scan_rows(const NewTokens& source, const void* data, int head, i64 begin, i64 end, Extremes* columns);

void merge_rows(const MergeProblem& problem, std::span<std::byte* const> operands, i64 begin, i64 end);

}  // namespace fusium::cpu

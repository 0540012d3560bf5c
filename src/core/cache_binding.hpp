// The problems that write caches, with one run's addresses.
#pragma once

#include "core/cache_problems.hpp"
#include "core/portable/cache_writer.hpp"

namespace fusium {

inline SideTensor bind_to(const NewTokens& source, const void* data) {
  return {.data = data, .strides = source.strides, .kind = kind_of(source.dtype)};
}

inline CacheWriter bind_to(const StoreProblem& p, std::span<std::byte* const> operands) {
  using enum StoreProblem::Operand;
  return {.source = bind_to(p.source, operands[kNew]),
          .cache = bind_to(p.cache, p.source.columns, operands.subspan(kCache)),
          .positions = bind_indices(p.positions, operands[kPositions]),
          .pages = bind_to(p.pages, operands[kPageTable]),
          .capacity = p.capacity,
          .groups = p.source.columns / p.cache.group,
          .consecutive = p.consecutive,
          .fits_scales = p.fits_scales,
          .fits_zero_points = p.fits_zero_points};
}

/// The cache's values have a type, and are not to be touched.
inline CacheWriter bind_to(const CalibrateProblem& p, std::span<std::byte* const> operands) {
  CacheWriter writer{};
  writer.source = bind_to(p.source, operands[CalibrateProblem::kSource]);
  writer.cache = bind_to(p.cache, p.source.columns, operands);
  writer.groups = p.source.columns / p.cache.group;
  writer.fits_scales = true;
  writer.fits_zero_points = p.cache.zero_points.has_value();
  return writer;
}

}  // namespace fusium

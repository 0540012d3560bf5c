#pragma once

#include <cstddef>
#include <span>

namespace fusium::detail {

/// Memory that is in use from step `first` to step `last`, both included.
struct Lifetime {
  std::size_t bytes = 0;
  int first = 0;
  int last = 0;
  std::size_t offset = 0;  ///< Set by place_in_workspace.
};

/// Gives each an aligned offset, such that those in use together do not overlap. Returns the bytes needed in all.
std::size_t place_in_workspace(std::span<Lifetime> lifetimes);

}  // namespace fusium::detail

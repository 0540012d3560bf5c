#include "graph/workspace.hpp"

#include <algorithm>
#include <vector>

#include "core/engine.hpp"
#include "core/fail.hpp"

namespace fusium::detail {

// Largest first, each into the lowest gap that is free for its whole life.
std::size_t place_in_workspace(std::span<Lifetime> lifetimes) {
  std::vector<Lifetime*> pending;
  for (Lifetime& lifetime : lifetimes) {
    if (lifetime.bytes > 0) pending.push_back(&lifetime);
  }
  std::ranges::sort(pending, std::greater<>(), &Lifetime::bytes);

  std::size_t total = 0;
  std::vector<const Lifetime*> placed;  // By offset.
  for (Lifetime* next : pending) {
    next->offset = 0;
    for (const Lifetime* other : placed) {
      if (other->last < next->first || next->last < other->first) continue;
      if (next->offset + next->bytes <= other->offset) break;
      next->offset = std::max(next->offset, round_up(other->offset + other->bytes, kWorkspaceAlignment));
    }
    placed.insert(std::ranges::upper_bound(placed, next->offset, {}, &Lifetime::offset), next);
    total = std::max(total, next->offset + next->bytes);
    if (total >= std::size_t{1} << 62) fail(ErrorCode::unsupported, "the workspace is too large: 2^62 bytes or more");
  }
  return total;
}

}  // namespace fusium::detail

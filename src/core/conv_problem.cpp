#include "core/conv_problem.hpp"

#include <fmt/format.h>

namespace fusium {

std::byte* ConvProblem::packed_constant(std::string_view format, std::size_t bytes,
                                        const std::function<void(const std::byte*, std::byte*)>& pack) const {
  const std::string key =
      fmt::format("{} of {} {} at {}", format, to_string(weight.shape), to_string(weight.strides), constant_offset);
  return constant->packed(key, bytes, [&](std::byte* target) { pack(constant->data() + constant_offset, target); });
}

}  // namespace fusium

#pragma once

#include <span>

namespace fusium::cuda {

struct Header {
  const char* name;  ///< As it is included.
  const char* text;
};

/// The kernels' headers, which the build copies into the library.
std::span<const Header> embedded_headers();

}  // namespace fusium::cuda

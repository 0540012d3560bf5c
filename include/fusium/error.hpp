#pragma once

#include <cstdint>
#include <fusium/export.hpp>
#include <stdexcept>
#include <string>

namespace fusium {

enum class ErrorCode : std::uint8_t {
  invalid_argument,  ///< The call is wrong.
  unsupported,       ///< The call is valid, but past a limit, or no engine accepts it.
  device,            ///< The driver, the compiler or the GPU failed or is missing.
  out_of_memory,
};

/// Every failure is thrown as an Error. A refused call has written no output.
class FUSIUM_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace fusium

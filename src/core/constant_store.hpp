#pragma once

#include <functional>
#include <fusium/device.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "core/portable/prelude.hpp"

namespace fusium {

/// What the copies of a Constant share.
class ConstantStore {
 public:
  ConstantStore(const Device& device, const void* data, std::optional<Buffer> owned = std::nullopt)
      : device_(device), data_(static_cast<const std::byte*>(data)), owned_(std::move(owned)) {}

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t packed_bytes();

  /// The form called `key`. The first to ask allocates it and calls pack(target), which is complete on return.
  [[nodiscard]] std::byte* packed(const std::string& key, std::size_t bytes,
                                  const std::function<void(std::byte*)>& pack);

 private:
  Device device_;
  const std::byte* data_;
  std::optional<Buffer> owned_;
  std::mutex mutex_;
  std::map<std::string, Buffer> forms_;
};

}  // namespace fusium

#pragma once

#include <cstddef>
#include <cstdint>
#include <fusium/export.hpp>
#include <memory>
#include <string>
#include <vector>

namespace fusium {

/// A cudaStream_t or CUstream; null is the default stream. The CPU has no streams and ignores it.
using Stream = void*;

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct CpuOptions {
  int threads = 0;  ///< The most threads that one call uses, up to 1024. Zero takes OpenMP's limit.
};

class FUSIUM_API Device {
 public:
  static Device cpu(CpuOptions options = {});
  /// Throws if there is no such GPU.
  static Device cuda(int index = 0);

  [[nodiscard]] DeviceKind kind() const { return kind_; }
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int threads() const { return threads_; }
  /// "cpu" or "cuda:0".
  [[nodiscard]] std::string name() const;
  /// The hardware, in words.
  [[nodiscard]] std::string description() const;

  /// Waits for all work on `stream`.
  void synchronize(Stream stream = nullptr) const;

  /// Whether both use the same memory; thread limits may differ.
  friend bool operator==(const Device& a, const Device& b) { return a.kind_ == b.kind_ && a.index_ == b.index_; }

 private:
  Device(DeviceKind kind, int index, int threads) : kind_(kind), index_(index), threads_(threads) {}

  DeviceKind kind_;
  int index_;
  int threads_;
};

/// The CPU, then each GPU. Without an NVIDIA driver there is only the CPU.
FUSIUM_API std::vector<Device> devices();

/// Uninitialized memory on a device, aligned to 256 bytes, for programs that have none of their own.
class FUSIUM_API Buffer {
 public:
  Buffer(const Device& device, std::size_t bytes);

  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] const Device& device() const { return device_; }

  /// Both copies follow earlier work on the default stream, and are complete on return.
  void copy_from_host(const void* source, std::size_t bytes);
  void copy_to_host(void* target, std::size_t bytes) const;

 private:
  struct FUSIUM_API Release {
    Device device;
    void operator()(void* data) const noexcept;
  };

  Device device_;
  std::size_t size_;
  std::unique_ptr<void, Release> data_;
};

}  // namespace fusium

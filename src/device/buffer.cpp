#include <sys/mman.h>
#include <cstring>
#include <fusium/device.hpp>
#include <new>

#include "core/fail.hpp"
#include "cuda/runtime/gpu.hpp"

namespace fusium {
namespace {

constexpr std::align_val_t kAlignment{256};
constexpr std::size_t kHugePage = 2 << 20;

void* allocate(const Device& device, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (device.kind() == DeviceKind::cuda) return cuda::Gpu::at(device.index()).allocate(bytes);
  void* data = bytes < (std::size_t{1} << 62) ? operator new(bytes, kAlignment, std::nothrow) : nullptr;
  if (data == nullptr) fail(ErrorCode::out_of_memory, "cannot allocate {} bytes on cpu", bytes);
  // Packed weights stream faster through huge pages. Where there are none, the advice is ignored.
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(data) % kHugePage;
  if (bytes >= 2 * kHugePage) madvise(static_cast<std::byte*>(data) + skipped, bytes - skipped, MADV_HUGEPAGE);
  return data;
}

void copy(const Buffer& buffer, void* target, const void* source, std::size_t bytes) {
  if (bytes > buffer.size()) invalid("a copy of {} bytes does not fit a buffer of {}", bytes, buffer.size());
  if (bytes == 0) return;
  if (target == nullptr || source == nullptr) invalid("a copy of {} bytes is given a null pointer", bytes);
  if (buffer.device().kind() == DeviceKind::cuda) {
    cuda::Gpu::at(buffer.device().index()).copy(target, source, bytes);
  } else {
    std::memcpy(target, source, bytes);
  }
}

}  // namespace

Buffer::Buffer(const Device& device, std::size_t bytes)
    : device_(device), size_(bytes), data_(allocate(device, bytes), Release{device}) {}

void Buffer::Release::operator()(void* data) const noexcept {
  if (device.kind() == DeviceKind::cuda) {
    cuda::Gpu::at(device.index()).release(data);
  } else {
    operator delete(data, kAlignment);
  }
}

void Buffer::copy_from_host(const void* source, std::size_t bytes) { copy(*this, data(), source, bytes); }
void Buffer::copy_to_host(void* target, std::size_t bytes) const { copy(*this, target, data(), bytes); }

}  // namespace fusium

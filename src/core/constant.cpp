#include <cstdint>
#include <fusium/constant.hpp>

#include "core/constant_store.hpp"
#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium {

std::size_t ConstantStore::packed_bytes() {
  const std::scoped_lock lock(mutex_);
  std::size_t total = 0;
  for (const auto& [key, form] : forms_) total += form.size();
  return total;
}

std::byte* ConstantStore::packed(const std::string& key, std::size_t bytes,
                                 const std::function<void(std::byte*)>& pack) {
  const std::scoped_lock lock(mutex_);
  auto form = forms_.find(key);
  if (form == forms_.end()) {
    Buffer buffer(device_, bytes);
    pack(static_cast<std::byte*>(buffer.data()));
    form = forms_.emplace(key, std::move(buffer)).first;
  }
  return static_cast<std::byte*>(form->second.data());
}

Constant::Constant(const TensorDesc& desc, const Device& device, const void* data)
    : desc_(desc), store_(std::make_shared<ConstantStore>(device, data)) {
  validate_desc("constant", desc);
  if (desc.bytes() > 0 && (data == nullptr || reinterpret_cast<std::uintptr_t>(data) % desc.alignment != 0)) {
    invalid("a constant is at {}; expected a nonzero multiple of {}, the alignment that its description states", data,
            desc.alignment);
  }
}

Constant::Constant(const TensorDesc& desc, Buffer buffer) : Constant(desc, buffer.device(), buffer.data()) {
  if (buffer.size() < desc.bytes())
    invalid("a constant's buffer has {} bytes; expected at least {}", buffer.size(), desc.bytes());
  store_ = std::make_shared<ConstantStore>(device(), store_->data(), std::move(buffer));
}

const Device& Constant::device() const { return store_->device(); }
std::size_t Constant::packed_bytes() const { return store_->packed_bytes(); }

}  // namespace fusium

#pragma once

#include <fusium/device.hpp>
#include <fusium/export.hpp>
#include <fusium/tensor.hpp>
#include <memory>

namespace fusium {

class ConstantStore;

/// A weight that never changes, with the forms that engines have packed it into. Each form is made once, by the first
/// `build` that needs it, and all plans share it. Copies of a Constant share everything too.
class FUSIUM_API Constant {
 public:
  /// Takes the buffer over.
  Constant(const TensorDesc& desc, Buffer buffer);
  /// Borrows memory, which must already be written, and must outlive every plan that uses it.
  Constant(const TensorDesc& desc, const Device& device, const void* data);

  [[nodiscard]] const TensorDesc& desc() const { return desc_; }
  [[nodiscard]] const Device& device() const;
  /// The memory that its packed forms take.
  [[nodiscard]] std::size_t packed_bytes() const;

 private:
  friend class Graph;

  TensorDesc desc_;
  std::shared_ptr<ConstantStore> store_;
};

}  // namespace fusium

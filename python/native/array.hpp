// A Python array's memory, by DLPack.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <fusium/fusium.hpp>

namespace fusium::python {

namespace nb = nanobind;

class Array {
 public:
  /// `name` is for errors. The object must outlive this.
  Array(std::string_view name, nb::handle object);

  /// Sees an array of bytes as one of a 4-bit type, with this many columns.
  void split_bytes(std::string_view name, DType dtype, std::int64_t columns);

  [[nodiscard]] const TensorDesc& desc() const { return desc_; }
  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] bool writable() const { return writable_; }
  [[nodiscard]] bool on_cpu() const { return device_.device_type == kDLCPU; }
  [[nodiscard]] bool shares_device_with(const Array& other) const {
    return on_cpu() == other.on_cpu() && (on_cpu() || device_.device_id == other.device_.device_id);
  }
  /// With at most `threads`, if it is the CPU.
  [[nodiscard]] Device device(int threads = 1) const;
  /// The stream that the array's framework is working on.
  [[nodiscard]] Stream stream() const;

 private:
  void describe(std::string_view name, const DLTensor& tensor);

  const DLPackExchangeAPI* api_ = nullptr;
  nb::object capsule_;
  TensorDesc desc_;
  void* data_ = nullptr;
  DLDevice device_{.device_type = kDLCPU, .device_id = 0};
  Stream stream_ = nullptr;  ///< That of a fusium._hosts._Loan.
  bool writable_ = true;
};

}  // namespace fusium::python

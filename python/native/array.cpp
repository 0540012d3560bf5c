#include "array.hpp"

#include <array>
#include <bit>
#include <cstdint>
#include <unordered_map>

#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium::python {
namespace {

/// The C functions that a type offers in place of __dlpack__, as PyTorch's tensors do. They are many times quicker.
const DLPackExchangeAPI* find_exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (capsule.is_none()) return nullptr;
  const auto* api = static_cast<const DLPackExchangeAPI*>(nb::cast<nb::capsule>(capsule).data("dlpack_exchange_api"));
  return api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync != nullptr ? api
                                                                                                              : nullptr;
}

/// Remembers the answers, as DLPack allows. The GIL guards them, and the types are kept alive.
const DLPackExchangeAPI* exchange_api(nb::handle type) {
  static std::unordered_map<PyObject*, const DLPackExchangeAPI*> known;
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const DLPackExchangeAPI* api = find_exchange_api(type);
  return known[type.inc_ref().ptr()] = api;
}

DType to_dtype(std::string_view name, DLDataType type) {
  if (type.code == kDLBfloat && type.bits == 16) return DType::bf16;
  if (type.code == kDLFloat && type.bits == 16) return DType::f16;
  if (type.code == kDLFloat && type.bits == 32) return DType::f32;
  if (type.code == kDLFloat && type.bits == 64) return DType::f64;
  if (type.code == kDLBool && type.bits == 8) return DType::boolean;
  if (type.code == kDLUInt && type.bits == 8) return DType::u8;
  if (type.code == kDLInt && type.bits == 8) return DType::s8;
  if (type.code == kDLInt && type.bits == 32) return DType::s32;
  if (type.code == kDLInt && type.bits == 64) return DType::s64;
  constexpr std::array kinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  invalid("'{}' has elements of type {}{}; expected a float of 16 to 64 bits, bool, uint8, int8, int32 or int64", name,
          type.code < kinds.size() ? kinds[type.code] : "float", type.bits);
}

}  // namespace

Array::Array(std::string_view name, nb::handle object) : api_(exchange_api(object.type())) {
  if (api_ != nullptr) {
    DLTensor tensor;
    if (api_->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) throw nb::python_error();
    describe(name, tensor);
    return;
  }
  if (!nb::hasattr(object, "__dlpack__"))
    invalid("'{}' is a {}; expected an array", name, nb::inst_name(object).c_str());
  // The capsule is borrowed, not consumed, so its own destructor releases the array.
  capsule_ =
      object.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  const auto capsule = nb::cast<nb::capsule>(capsule_);
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {  // JAX's, from before DLPack had versions.
    describe(name, static_cast<const DLManagedTensor*>(capsule.data())->dl_tensor);
  } else {
    const auto* managed = static_cast<const DLManagedTensorVersioned*>(capsule.data("dltensor_versioned"));
    writable_ = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0;
    describe(name, managed->dl_tensor);
  }
  if (device_.device_type == kDLCUDA) stream_ = std::bit_cast<Stream>(nb::cast<std::uintptr_t>(object.attr("stream")));
}

void Array::describe(std::string_view name, const DLTensor& tensor) {
  device_ = tensor.device;
  if (device_.device_type == kDLCUDAHost) device_ = {.device_type = kDLCPU, .device_id = 0};
  if (device_.device_type != kDLCPU && device_.device_type != kDLCUDA) {
    fail(ErrorCode::unsupported, "'{}' is on a device of DLPack type {}; expected the CPU or a CUDA GPU", name,
         fmt::underlying(device_.device_type));
  }
  data_ = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  desc_.dtype = to_dtype(name, tensor.dtype);
  desc_.shape = std::span<const i64>(tensor.shape, rank);
  desc_.strides = tensor.strides != nullptr ? Dims(std::span<const i64>(tensor.strides, rank))
                                            : TensorDesc(desc_.dtype, desc_.shape).strides;
  desc_.alignment = alignment_after(TensorDesc::default_alignment, reinterpret_cast<std::intptr_t>(data_));
}

void Array::split_bytes(std::string_view name, DType dtype, i64 columns) {
  const i64 bytes = ceil_div(columns, 2);
  if (desc_.dtype != DType::u8 || desc_.rank() == 0 || desc_.shape[-1] != bytes ||
      (bytes > 1 && desc_.strides[-1] != 1 && desc_.elements() > 0)) {
    invalid("'{}' is {} {} with strides {}; expected contiguous rows of {} uint8, for {} columns of {}", name,
            to_string(desc_.dtype), to_string(desc_.shape), to_string(desc_.strides), bytes, columns, to_string(dtype));
  }
  desc_.dtype = dtype;
  for (int d = 0; d < desc_.rank(); ++d) desc_.strides[d] *= 2;
  desc_.shape[-1] = columns;
  desc_.strides[-1] = 1;
}

Device Array::device(int threads) const {
  return on_cpu() ? Device::cpu({.threads = threads}) : Device::cuda(device_.device_id);
}

Stream Array::stream() const {
  Stream stream = stream_;
  if (api_ != nullptr && device_.device_type == kDLCUDA &&
      api_->current_work_stream(kDLCUDA, device_.device_id, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace fusium::python

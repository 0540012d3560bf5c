#include "cuda/runtime/tensor_map.hpp"

#include <bit>

#include "cuda/runtime/driver.hpp"

namespace fusium::cuda {

TensorMapShape::TensorMapShape(DType dtype, std::initializer_list<Axis> axes, int swizzle_bytes, bool tf32)
    : dtype_(dtype), swizzle_bytes_(swizzle_bytes), tf32_(tf32) {
  for (const Axis& axis : axes) {
    sizes_[rank_] = axis.stride == 0 ? 1 : axis.size;
    byte_strides_[rank_] = axis.stride == 0 ? kAlignment : axis.stride * size_of(dtype);
    steps_[rank_] = axis.step;
    box_[rank_++] = axis.box;
  }
}

TensorMap TensorMapShape::at(const void* address) const {
  const CUtensorMapSwizzle swizzle = swizzle_bytes_ == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : swizzle_bytes_ == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : swizzle_bytes_ == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                            : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(&map,
                                        size_of(dtype_) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                        : tf32_              ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                             : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                                        rank_, const_cast<void*>(address), sizes_.data(), &byte_strides_[1],
                                        box_.data(), steps_.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a tensor to the copy engine");
  return std::bit_cast<TensorMap>(map);
}

}  // namespace fusium::cuda

#include "core/element.hpp"

#include <hwy/base.h>

namespace fusium {

double load_element(const void* data, DType dtype, i64 index) {
  switch (dtype) {
    case DType::f16: return static_cast<const _Float16*>(data)[index];
    case DType::bf16: return hwy::F32FromBF16(static_cast<const hwy::bfloat16_t*>(data)[index]);
    case DType::f32: return static_cast<const float*>(data)[index];
    case DType::f64: break;
  }
  return static_cast<const double*>(data)[index];
}

void store_element(void* data, DType dtype, i64 index, double value) {
  switch (dtype) {
    case DType::f16: static_cast<_Float16*>(data)[index] = static_cast<_Float16>(value); break;
    case DType::bf16: static_cast<hwy::bfloat16_t*>(data)[index] = hwy::BF16FromF64(value); break;
    case DType::f32: static_cast<float*>(data)[index] = static_cast<float>(value); break;
    case DType::f64: static_cast<double*>(data)[index] = value; break;
  }
}

void convert(const void* source, DType source_type, void* target, DType target_type, std::size_t count) {
  for (i64 i = 0; i < static_cast<i64>(count); ++i) {
    store_element(target, target_type, i, load_element(source, source_type, i));
  }
}

}  // namespace fusium

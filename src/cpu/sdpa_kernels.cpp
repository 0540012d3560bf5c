#include "cpu/sdpa_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sdpa_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/sdpa_few_rows-inl.hpp"
#include "cpu/sdpa_many_rows-inl.hpp"

namespace fusium::cpu::HWY_NAMESPACE {
namespace {

SdpaKernels kernels() {
  return {.lanes = kLanes,
          .many_rows = attend_many_rows,
          .few_rows = attend_few_rows,
          .merge = merge_splits,
          .clear = clear_rows};
}

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(kernels);
SdpaKernels sdpa_kernels() { return FUSIUM_DISPATCH(kernels)(); }

}  // namespace fusium::cpu
#endif

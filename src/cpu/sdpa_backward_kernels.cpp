#include "cpu/sdpa_backward_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sdpa_backward_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/sdpa_backward-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

void differentiate(const BackwardRun& run, const SdpaTask& task, const BackwardScratch& scratch,
                   const BackwardSums& sums) {
  if (run.problem.dtype == DType::bf16) return Backward<kBf16Words>(run, task, scratch, sums).run();
  Backward<Words32::floats>(run, task, scratch, sums).run();
}

void add_copies(float* sums, i64 count, int copies, i64 pitch) {
  for (int copy = 1; copy < copies; ++copy) {
    for (i64 i = 0; i < count; i += kLanes) store(hn::Add(load(sums + i), load(sums + copy * pitch + i)), sums + i);
  }
}

void store_rows(const float* rows, i64 pitch, float factor, Range positions, int columns, const SideLayout& layout,
                std::byte* head) {
  for (int position = positions.begin; position < positions.end; ++position) {
    store_scaled(rows == nullptr ? nullptr : rows + (position - positions.begin) * pitch, factor, columns, head,
                 layout.dtype, position * layout.strides.row, layout.strides.column);
  }
}

BackwardKernels backward_kernels() {
  return {.lanes = kLanes, .differentiate = differentiate, .add_copies = add_copies, .store_rows = store_rows};
}

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(backward_kernels);
BackwardKernels sdpa_backward_kernels() { return FUSIUM_DISPATCH(backward_kernels)(); }

}  // namespace fusium::cpu
#endif

// Where a finished row of attention goes.
#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/sdpa_params.hpp"

namespace fusium::cuda {

/// What weights that were measured from `old` have to be multiplied by, to be measured from `max`.
FUSIUM_DEVICE float shrink_to(float old, float max, float log2_factor) {
  return fast_exp2((old - (max == -infinity() ? 0 : max)) * log2_factor);
}

template <class Out>
FUSIUM_DEVICE Out* output_row(const SdpaOutput& output, int batch, int head, int position) {
  return static_cast<Out*>(output.o) + output.o_strides.at(batch, head, position);
}

FUSIUM_DEVICE float* part_row(const SdpaOutput& output, const SdpaWork& work, const QueryRow& row) {
  return output.part_rows +
         (output.part_strides.at(work.batch, row.head, row.position) + work.split) * output.part_columns();
}

/// For a row that has been through all its keys: adds its sink and, if `writes`, stores its LSE. Returns what the sink
/// and dropout multiply its output by.
FUSIUM_DEVICE float close_row(const SdpaOutput& output, const SideTensor& sinks, int batch, const QueryRow& row,
                              float max, float sum, bool writes) {
  const float log_sum = logf(sum);
  Sunk sunk{fmaf(max, output.unit, log_sum), 1};
  if (sinks.data != nullptr && row.live) sunk = add_sink(sunk.lse, sinks.at(batch, row.head));
  if (output.lse != nullptr && row.exists && writes)
    output.lse[output.lse_strides.at(batch, row.head, row.position)] = sunk.lse;
  if (output.lse_rest != nullptr && row.exists && writes) {
    const float rest = sunk.factor > 0.5F ? fmaf(max, output.unit, -sunk.lse) + log_sum - logf(sunk.factor) : 0;
    output.lse_rest[output.rest_strides.at(batch, row.head, row.position)] = fabsf(rest) < infinity() ? rest : 0;
  }
  return sunk.factor * output.gain;
}

/// The same at the end of a piece, which may have had only a split of the keys.
FUSIUM_DEVICE float finish_row(const SdpaCommon& c, const SdpaWork& work, const QueryRow& row, float max, float sum,
                               bool writes) {
  const SdpaOutput& output = c.output;
  if (output.parts == nullptr) return close_row(output, c.rules.sinks, work.batch, row, max, sum, writes);
  if (row.exists && writes) {
    output.parts[output.part_strides.at(work.batch, row.head, row.position) + work.split] = {
        max, sum, row.live ? work.splits : 0};
  }
  return 1;
}

}  // namespace fusium::cuda

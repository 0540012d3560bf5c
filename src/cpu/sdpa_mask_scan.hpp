// The one pass over a mask.
#pragma once

#include "cpu/sdpa_run.hpp"

namespace fusium::cpu {

class MaskScan {
 public:
  explicit MaskScan(const SdpaProblem& problem);

  /// The mask's distinct rows; none if there is no mask.
  [[nodiscard]] i64 rows() const { return rows_; }
  /// Fills `memory`, which has room for rows() summaries.
  MaskSummaries run(const SideTensor& mask, MaskSummary* memory, int threads) const;

 private:
  MaskSummary (*summarize_)(const SideTensor& mask, i64 start, int keys);
  int keys_;
  i64 heads_ = 1;
  i64 positions_ = 1;
  i64 rows_ = 0;
};

}  // namespace fusium::cpu

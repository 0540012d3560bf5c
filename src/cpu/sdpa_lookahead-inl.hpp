// Fetches the rows that will be needed next, a few at a time, while a product keeps the processor busy. Rows that lie
// far apart, as in BSHD or in pages, escape the hardware's own prefetching.
#if defined(FUSIUM_CPU_SDPA_LOOKAHEAD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_LOOKAHEAD_INL
#undef FUSIUM_CPU_SDPA_LOOKAHEAD_INL
#else
#define FUSIUM_CPU_SDPA_LOOKAHEAD_INL
#endif

#include "cpu/sdpa_cache-inl.hpp"
#include "cpu/sdpa_rows.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

class Lookahead {
 public:
  Lookahead(const SdpaRun& run, const SdpaTask& task, const CacheReader& k, const CacheReader& v)
      : run_(run), task_(task), k_(k), v_(v), query_(run.problem, task), output_(query_) {}

  void want_keys(Range keys, int per_step) {
    keys_ = keys;
    keys_per_step_ = per_step;
    steps_left_ = greater(steps_left_, ceil_div(keys.end - keys.begin, per_step));
  }
  void want_queries(int first, int count) {
    query_ = RowCursor(run_.problem, task_, first);
    queries_left_ = count;
    steps_left_ = greater(steps_left_, count);
  }
  void want_outputs(int first, int count) {
    output_ = RowCursor(run_.problem, task_, first);
    outputs_left_ = count;
    steps_left_ = greater(steps_left_, count);
  }
  void want_mask(const RowFacts* rows, int count, Range keys) {
    if (run_.rules.mask.strides.column != 1) return;
    mask_row_ = rows;
    mask_keys_ = keys;
    mask_rows_left_ = count;
    steps_left_ = greater(steps_left_, count);
  }

  HWY_INLINE void step() {
    if (steps_left_ > 0) fetch_rows();
  }

 private:
  HWY_INLINE void fetch(SdpaProblem::Operand operand, i64 index, int columns, DType dtype) const {
    const auto size = static_cast<i64>(size_of(dtype));
    prefetch(run_.operands[operand] + index * size, columns * size);
  }

  HWY_NOINLINE void fetch_rows() {
    const SdpaProblem& p = run_.problem;
    --steps_left_;
    if (!keys_.empty()) {
      const Range some{keys_.begin, lesser(keys_.begin + keys_per_step_, keys_.end)};
      k_.prefetch(some);
      if (!p.v_in_k) v_.prefetch(some);
      keys_.begin = some.end;
    }
    if (queries_left_ > 0) {
      --queries_left_;
      fetch(SdpaProblem::kQ, query_.index_in(p.q.strides), p.head_dim, p.dtype);
      query_.advance();
    }
    if (outputs_left_ > 0) {
      --outputs_left_;
      fetch(SdpaProblem::kO, output_.index_in(p.o.strides), p.v_dim, p.out_dtype);
      output_.advance();
    }
    if (mask_rows_left_ > 0) {
      --mask_rows_left_;
      prefetch_elements(run_.rules.mask, mask_row_++->mask_start + mask_keys_.begin, 1,
                        mask_keys_.end - mask_keys_.begin);
    }
  }

  const SdpaRun& run_;
  const SdpaTask& task_;
  const CacheReader& k_;
  const CacheReader& v_;
  RowCursor query_;
  RowCursor output_;
  const RowFacts* mask_row_ = nullptr;
  Range keys_{};
  Range mask_keys_{};
  int keys_per_step_ = 1;
  int steps_left_ = 0;
  int queries_left_ = 0;
  int outputs_left_ = 0;
  int mask_rows_left_ = 0;
};

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// Fetches the rows that will be needed next, a few at a time, while a product keeps the processor busy. Rows that lie
// far apart, as in BSHD or in pages, escape the hardware's own prefetching.
#if defined(FUSIUM_CPU_SDPA_LOOKAHEAD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_LOOKAHEAD_INL
#undef FUSIUM_CPU_SDPA_LOOKAHEAD_INL
#else
#define FUSIUM_CPU_SDPA_LOOKAHEAD_INL
#endif

#include <algorithm>

#include "cpu/sdpa_cache-inl.hpp"
#include "cpu/sdpa_rows.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// For a block of K or V.
class BlockFetcher {
 public:
  /// For these keys of the cache's head and the `heads` - 1 after it: together, about a block's rows.
  HWY_NOINLINE void assign(const CacheReader& cache, Range keys, int heads = 1) {
    next_ = end_ = rows_;
    if (keys.empty()) return;
    const int count = keys.end - keys.begin;
    const std::byte* rows[kRoom];
    cache.prefetch_factors(keys, heads);
    cache.locate_rows(keys, rows);
    const i64 head_pitch = cache.head_pitch();
    for (int key = count - 1; key >= 0 && heads > 1; --key) {
      const std::byte* const row = rows[key];
      for (int head = 0; head < heads; ++head) rows[key * heads + head] = row + head * head_pitch;
    }
    row_bytes_ = cache.row_bytes();
    if (count * row_bytes_ >= 64 << 10) return interleave<4>(rows, count * heads);
    interleave<2>(rows, count * heads);
  }

  HWY_INLINE void fetch(int rows) {
    const std::byte* const* const end = next_ + lesser<i64>(rows, end_ - next_);
    for (const std::byte* const* row = next_; row < end; ++row) prefetch(*row, row_bytes_);
    next_ = end;
  }

 private:
  static constexpr int kRoom = 2 * kMaxBlockKeys;

  /// Memory delivers more to several streams than to one, if each lasts a few pages. So parts of the block take turns.
  template <int kStreams>
  HWY_INLINE void interleave(const std::byte** rows, int count) {
    const int length = ceil_div(count, kStreams);
    std::fill_n(rows + count, kStreams, rows[count - 1]);
    for (int i = 0; i < length; ++i) {
      for (int stream = 0; stream < kStreams; ++stream) rows_[i * kStreams + stream] = rows[stream * length + i];
    }
    end_ = rows_ + length * kStreams;
  }

  const std::byte* rows_[kRoom];
  const std::byte* const* next_ = nullptr;
  const std::byte* const* end_ = nullptr;
  i64 row_bytes_ = 0;
};

/// The same for all that the kernels on panels read and write.
class Lookahead {
 public:
  /// With `backward`, O and dO come with the queries, and the output is dQ.
  Lookahead(const SdpaRun& run, const SdpaTask& task, const CacheReader& k, const CacheReader& v,
            const SdpaBackwardProblem* backward = nullptr)
      : run_(run), backward_(backward), task_(task), k_(k), v_(v), query_(run.problem, task), output_(query_) {}

  void want_keys(Range keys, int per_step) {
    k_rows_.assign(k_, keys);
    if (!run_.problem.v_in_k) v_rows_.assign(v_, keys);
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
  HWY_INLINE void fetch(int operand, i64 index, int columns, DType dtype) const {
    const auto size = static_cast<i64>(size_of(dtype));
    prefetch(run_.operands[operand] + index * size, columns * size);
  }

  HWY_NOINLINE void fetch_rows() {
    const SdpaProblem& p = run_.problem;
    --steps_left_;
    k_rows_.fetch(keys_per_step_);
    v_rows_.fetch(keys_per_step_);
    if (queries_left_ > 0) {
      --queries_left_;
      fetch(SdpaProblem::kQ, query_.index_in(p.q.strides), p.head_dim, p.dtype);
      if (backward_ != nullptr) {
        fetch(SdpaProblem::kO, query_.index_in(p.o.strides), p.v_dim, p.out_dtype);
        fetch(SdpaBackwardProblem::kDO, query_.index_in(backward_->d_o.strides), p.v_dim, p.dtype);
      }
      query_.advance();
    }
    if (outputs_left_ > 0) {
      --outputs_left_;
      if (backward_ == nullptr) {
        fetch(SdpaProblem::kO, output_.index_in(p.o.strides), p.v_dim, p.out_dtype);
      } else if (backward_->dq) {
        fetch(SdpaBackwardProblem::kDQ, output_.index_in(backward_->dq->strides), p.head_dim, p.dtype);
      }
      output_.advance();
    }
    if (mask_rows_left_ > 0) {
      --mask_rows_left_;
      prefetch_elements(run_.rules.mask, mask_row_++->mask_start + mask_keys_.begin, 1,
                        mask_keys_.end - mask_keys_.begin);
    }
  }

  const SdpaRun& run_;
  const SdpaBackwardProblem* backward_;
  const SdpaTask& task_;
  const CacheReader& k_;
  const CacheReader& v_;
  RowCursor query_;
  RowCursor output_;
  const RowFacts* mask_row_ = nullptr;
  BlockFetcher k_rows_;
  BlockFetcher v_rows_;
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

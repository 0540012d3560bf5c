// Attention for too few rows to fill the lanes, as in decoding: the head's columns go across them instead. It is bound
// by memory, so K and V are read where they lie whenever their rows are whole vectors.
#if defined(FUSIUM_CPU_SDPA_FEW_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_FEW_ROWS_INL
#undef FUSIUM_CPU_SDPA_FEW_ROWS_INL
#else
#define FUSIUM_CPU_SDPA_FEW_ROWS_INL
#endif

#include <algorithm>

#include "cpu/microkernel-inl.hpp"
#include "cpu/sdpa_common-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// Writes the sums of the lanes of a, b, c and d.
HWY_INLINE void store_four_sums(Vec a, Vec b, Vec c, Vec d, float* target) {
  const auto fold = [](Vec x, Vec y)
                        FUSIUM_LAMBDA { return hn::Add(hn::InterleaveLower(kF, x, y), hn::InterleaveUpper(kF, x, y)); };
  float blocks[kLanes];
  store(fold(fold(a, c), fold(b, d)), blocks);  // Each four lanes now hold a part of all four sums.
  const hn::FixedTag<float, 4> four;
  auto sums = hn::LoadU(four, blocks);
  FUSIUM_UNROLL
  for (int i = 4; i < kLanes; i += 4) sums = hn::Add(sums, hn::LoadU(four, blocks + i));
  hn::StoreU(sums, four, target);
}

class FewRows {
 public:
  FewRows(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch)
      : run_(run),
        p_(run.problem),
        task_(task),
        scratch_(scratch),
        keys_(run.blocking.keys),
        v_pitch_(run.blocking.v_pitch) {}

  void run() const {
    RowCursor cursor(p_, task_);
    load_queries(run_, cursor, task_.rows, scratch_.q);
    std::fill_n(scratch_.max, task_.rows, -kInfinity);
    std::fill_n(scratch_.sum, task_.rows, 0.0F);
    std::fill_n(scratch_.o, task_.rows * v_pitch_, 0.0F);

    const bool in_place =
        p_.k.strides.column == 1 && p_.v.strides.column == 1 && p_.head_dim % kLanes == 0 && p_.v_dim % kLanes == 0;
    for (int key = task_.key_begin; key < task_.key_end; key += run_.blocking.keys) {
      const int count = lesser(run_.blocking.keys, task_.key_end - key);
      if (in_place) {
        with_element_type(p_.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
          attend(key, count, key_row<T>(run_, SdpaProblem::kK, task_, key), p_.k.strides.row,
                 key_row<T>(run_, SdpaProblem::kV, task_, key), p_.v.strides.row);
        });
      } else {
        load_keys(run_, SdpaProblem::kK, task_, key, count, scratch_.k);
        load_keys(run_, SdpaProblem::kV, task_, key, count, scratch_.v);
        attend<float>(key, count, scratch_.k, run_.blocking.qk_pitch, scratch_.v, v_pitch_);
      }
    }

    cursor = RowCursor(p_, task_);
    for (int row = 0; row < task_.rows; ++row, cursor.advance()) {
      finish_row(run_, task_, cursor, scratch_.o + row * v_pitch_, scratch_.max[row], scratch_.sum[row]);
    }
  }

 private:
  template <class T>
  HWY_NOINLINE void attend(int key, int count, const T* k, i64 k_pitch, const T* v, i64 v_pitch) const {
    for (int first = 0; first < count; first += 4) {
      const T* rows[4];
      for (int i = 0; i < 4; ++i) rows[i] = k + lesser(first + i, count - 1) * k_pitch;
      // V is walked by columns, which no hardware prefetcher follows, so it is fetched while the scores are computed.
      for (int i = first; i < lesser(first + 4, count); ++i) prefetch(v + i * v_pitch, p_.v_dim * sizeof(T));
      cover<kAccumulators / 6>(0, task_.rows,
                               [&]<int kRows>(int row) FUSIUM_LAMBDA { score<kRows>(row, first, rows); });
    }
    weigh(key, count);
    cover<4>(0, task_.rows, [&]<int kRows>(int row) FUSIUM_LAMBDA {
      cover<lesser(kAccumulators * 2 / 3 / kRows, 8)>(
          0, ceil_div(p_.v_dim, kLanes), [&]<int kVectors>(int vector) FUSIUM_LAMBDA {
            Tile<kRows, kVectors> tile;
            tile.accumulate(scratch_.scores + row * keys_, keys_, 1, v + vector * kLanes, v_pitch, count);
            tile.for_each([&](int r, int c) FUSIUM_LAMBDA {
              float* const at = scratch_.o + (row + r) * v_pitch_ + (vector + c) * kLanes;
              store(hn::Add(load(at), tile.sums[r][c]), at);
            });
          });
    });
  }

  template <int kRows, class T>
  HWY_INLINE void score(int row, int first, const T* (&keys)[4]) const {
    const i64 pitch = run_.blocking.qk_pitch;
    Tile<kRows, 4> tile;
    for (int column = 0; column < p_.head_dim; column += kLanes) {
      const Vec k[4] = {load(keys[0] + column), load(keys[1] + column), load(keys[2] + column), load(keys[3] + column)};
      tile.for_each([&](int r, int i) FUSIUM_LAMBDA {
        tile.sums[r][i] = hn::MulAdd(load(scratch_.q + (row + r) * pitch + column), k[i], tile.sums[r][i]);
      });
    }
    FUSIUM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto& [a, b, c, d] = tile.sums[r];
      store_four_sums(a, b, c, d, scratch_.scores + (row + r) * keys_ + first);
    }
  }

  /// Replaces each row's scores by their weights, and shrinks what it has summed so far if its maximum has risen.
  void weigh(int key, int count) const {
    const Visibility visibility = p_.visibility();
    const Vec factor = splat(p_.score_scale().log2_factor);
    RowCursor cursor(p_, task_);
    for (int row = 0; row < task_.rows; ++row, cursor.advance()) {
      float* const scores = scratch_.scores + row * keys_;
      std::fill(scores + std::clamp(visibility.end(cursor.position()) - key, 0, count),
                scores + round_up(count, kLanes), -kInfinity);

      const Vec before = splat(scratch_.max[row]);
      Vec max = before;
      for (int i = 0; i < count; i += kLanes) max = hn::Max(max, load(scores + i));
      max = hn::MaxOfLanes(kF, max);
      const Vec base = softmax_base(max);

      Vec sum = hn::Zero(kF);
      for (int i = 0; i < count; i += kLanes) {
        const Vec weights = softmax_weight(load(scores + i), base, factor);
        sum = hn::Add(sum, weights);
        store(weights, scores + i);
      }
      if (hn::GetLane(max) != scratch_.max[row]) {
        const Vec shrink = softmax_weight(before, base, factor);
        float* const o = scratch_.o + row * v_pitch_;
        for (int i = 0; i < p_.v_dim; i += kLanes) store(hn::Mul(load(o + i), shrink), o + i);
        scratch_.sum[row] *= hn::GetLane(shrink);
        scratch_.max[row] = hn::GetLane(max);
      }
      scratch_.sum[row] += hn::ReduceSum(kF, sum);
    }
  }

  const SdpaRun& run_;
  const SdpaProblem& p_;
  const SdpaTask& task_;
  const SdpaScratch scratch_;
  const i64 keys_;
  const i64 v_pitch_;
};

inline void attend_few_rows(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch) {
  FewRows(run, task, scratch).run();
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

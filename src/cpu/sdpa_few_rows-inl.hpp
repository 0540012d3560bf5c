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
#include "cpu/sdpa_cache-inl.hpp"
#include "cpu/sdpa_common-inl.hpp"
#include "cpu/sdpa_scores-inl.hpp"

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
        k_(run, task, run.k),
        v_(run, task, run.v),
        qk_pitch_(run.blocking.qk_pitch),
        v_pitch_(run.blocking.v_pitch),
        reach_(describe_rows(run, task, 0, task.rows, scratch.facts)) {}

  void run(float* parts) {
    RowCursor cursor(p_, task_);
    load_queries(run_, cursor, task_.rows, scratch_.q);
    start();

    const Range share = task_.share_of(reach_.some);
    const int most = k_.readable_in_place() && v_.readable_in_place() ? kKeys : kKeys / 2;
    const auto first_run = [&](int key) {
      return reach_.first_run({key, share.end}, most, run_.summaries.granule_log2);
    };
    int blocks = 0;
    for (Range block = first_run(share.begin); !block.empty();) {
      const Range next = first_run(block.end);
      attend(block, next);
      if (++blocks % kBlocksInSum == 0) set_aside(blocks == kBlocksInSum);
      block = next;
    }
    if (blocks >= kBlocksInSum) set_aside(false);

    cursor = RowCursor(p_, task_);
    for (int row = 0; row < task_.rows; ++row, cursor.advance()) {
      if (blocks >= kBlocksInSum) {
        const Part part(run_, scratch_.v, row);
        finish_row(run_, parts, row, cursor, part.sums(), part.max(), part.total());
      } else {
        finish_row(run_, parts, row, cursor, scratch_.o + row * v_pitch_, scratch_.max[row], scratch_.sum[row]);
      }
    }
  }

 private:
  static constexpr int kKeys = 64;
  /// Blocks are summed one after another. Starting again after this many keeps a sum within f32's accuracy.
  static constexpr int kBlocksInSum = 512;

  void start() const {
    std::fill_n(scratch_.max, task_.rows, -kInfinity);
    std::fill_n(scratch_.sum, task_.rows, 0.0F);
    std::fill_n(scratch_.o, task_.rows * v_pitch_, 0.0F);
  }

  /// Moves what has been summed into scratch's V, which this kernel has no other use for.
  void set_aside(bool first) const {
    for (int row = 0; row < task_.rows; ++row) {
      const Part part(run_, scratch_.v, row);
      const float* const sums = scratch_.o + row * v_pitch_;
      if (first)
        part.assign(sums, scratch_.max[row], scratch_.sum[row]);
      else
        part.absorb(sums, scratch_.max[row], scratch_.sum[row]);
    }
    start();
  }

  /// Calls body(pointers to the block's rows): where they lie, or else to their conversions.
  template <class Body>
  HWY_INLINE void with_rows(const CacheReader& cache, Range block, bool converted, const Body& body) const {
    if (cache.readable_in_place()) {
      return with_element_type(p_.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
        const T* rows[kKeys];
        cache.locate_rows(block, rows);
        body(rows);
      });
    }
    const i64 pitch = greater(qk_pitch_, v_pitch_);
    if (!converted) cache.convert(block, scratch_.k, pitch);
    const float* rows[kKeys];
    for (int i = 0; i < block.end - block.begin; ++i) rows[i] = scratch_.k + i * pitch;
    body(rows);
  }

  void attend(Range block, Range next) const {
    const int count = block.end - block.begin;
    with_rows(k_, block, false,
              [&](const auto* rows) FUSIUM_LAMBDA { score(rows, count, p_.v_in_k ? Range{} : block); });
    const ScoreChanges changes(run_, reach_, block);
    for (int row = 0; row < task_.rows; ++row) {
      if (changes.any()) changes.apply_to_row(scratch_.facts[row], scratch_.scores + row * kKeys, scratch_.rows);
      weigh(row, count);
    }
    with_rows(v_, block, p_.v_in_k && !k_.readable_in_place(),
              [&](const auto* rows) FUSIUM_LAMBDA { add_values(rows, count, next); });
  }

  /// Meanwhile it fetches these keys of V.
  template <class T>
  HWY_NOINLINE void score(const T* const* k, int count, Range ahead) const {
    for (int first = 0; first < count; first += 4) {
      const T* keys[4];
      for (int i = 0; i < 4; ++i) keys[i] = k[lesser(first + i, count - 1)];
      v_.prefetch(ahead.within({ahead.begin + first, ahead.begin + first + 4}));
      cover<kAccumulators / 6>(0, task_.rows, [&]<int kRows>(int row) FUSIUM_LAMBDA {
        Tile<kRows, 4> tile;
        for (int column = 0; column < p_.head_dim; column += kLanes) {
          const Vec ks[4] = {load(keys[0] + column), load(keys[1] + column), load(keys[2] + column),
                             load(keys[3] + column)};
          tile.for_each([&](int r, int i) FUSIUM_LAMBDA {
            tile.sums[r][i] = hn::MulAdd(load(scratch_.q + (row + r) * qk_pitch_ + column), ks[i], tile.sums[r][i]);
          });
        }
        FUSIUM_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const auto& [a, b, c, d] = tile.sums[r];
          store_four_sums(a, b, c, d, scratch_.scores + (row + r) * kKeys + first);
        }
      });
    }
  }

  /// Replaces a row's scores by their weights, and shrinks what it has summed so far if its maximum has risen.
  HWY_INLINE void weigh(int row, int count) const {
    const Vec factor = splat(run_.units.log2_unit);
    float* const scores = scratch_.scores + row * kKeys;
    std::fill(scores + count, scores + round_up(count, kLanes), -kInfinity);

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

  /// Meanwhile it fetches these keys of K.
  template <class T>
  HWY_NOINLINE void add_values(const T* const* v, int count, Range ahead) const {
    cover<4>(0, task_.rows, [&]<int kRows>(int row) FUSIUM_LAMBDA {
      const float* const weights = scratch_.scores + row * kKeys;
      cover<lesser(kAccumulators * 2 / 3 / kRows, 8)>(
          0, ceil_div(p_.v_dim, kLanes), [&]<int kVectors>(int vector) FUSIUM_LAMBDA {
            k_.prefetch(ahead.within({ahead.begin, ahead.begin + 8}));
            ahead.begin += 8;
            Tile<kRows, kVectors> tile;
            for (int key = 0; key < count; ++key)
              tile.add_step([&](int r) FUSIUM_LAMBDA { return weights[r * kKeys + key]; }, v[key] + vector * kLanes);
            tile.for_each([&](int r, int c) FUSIUM_LAMBDA {
              float* const at = scratch_.o + (row + r) * v_pitch_ + (vector + c) * kLanes;
              store(hn::Add(load(at), tile.sums[r][c]), at);
            });
          });
    });
  }

  const SdpaRun& run_;
  const SdpaProblem& p_;
  const SdpaTask& task_;
  const SdpaScratch scratch_;
  const CacheReader k_;
  const CacheReader v_;
  const i64 qk_pitch_;
  const i64 v_pitch_;
  const Reach reach_;
};

inline void attend_few_rows(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch, float* parts) {
  FewRows(run, task, scratch).run(parts);
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

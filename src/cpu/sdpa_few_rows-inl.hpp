// Attention for too few rows to fill the lanes, as in decoding: the head's columns go across them instead. It is bound
// by memory, so K and V are read where they lie whenever their rows are whole vectors.
#if defined(FUSIUM_CPU_SDPA_FEW_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_FEW_ROWS_INL
#undef FUSIUM_CPU_SDPA_FEW_ROWS_INL
#else
#define FUSIUM_CPU_SDPA_FEW_ROWS_INL
#endif

#include <algorithm>

#include "cpu/sdpa_common-inl.hpp"
#include "cpu/sdpa_few_products-inl.hpp"
#include "cpu/sdpa_scores-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

template <Words32 kKind>
class FewRows {
 public:
  FewRows(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch)
      : run_(run), p_(run.problem), task_(task), scratch_(scratch), all_rows_(task.kv_heads * task.rows) {}

  void run(float* parts) {
    for (int head = 0; head < task_.kv_heads; ++head) {
      const SdpaTask own = task_.of_head(head);
      RowCursor cursor(p_, own);
      load_queries(run_, cursor, task_.rows, queries(head).start);
      if constexpr (kKind == Words32::pairs)
        pair_columns(queries(head).start, queries(head).pitch, task_.rows, p_.head_dim);
      reach_.add(describe_rows(run_, own, 0, task_.rows, scratch_.facts + head * task_.rows));
    }
    start();

    const Range share = task_.share_of(reach_.some);
    const int most = lesser(run_.blocking.few_keys, task_.kv_heads > 1 ? kKeysOfManyHeads : kMaxBlockKeys);
    const auto first_run = [&](int key) {
      return reach_.first_run({key, share.end}, most, run_.summaries.granule_log2);
    };
    first_block_ = first_run(share.begin);
    int blocks = 0;
    for (Range block = first_block_; !block.empty();) {
      const Range next = first_run(block.end);
      for (int head = 0; head < task_.kv_heads; ++head) attend(head, block, next);
      if (++blocks % kBlocksInSum == 0) set_aside(blocks == kBlocksInSum);
      block = next;
    }
    if (blocks >= kBlocksInSum) set_aside(false);

    for_each_row(p_, task_, [&](int row, const RowCursor& cursor) FUSIUM_LAMBDA {
      const Part part(run_, scratch_.v, row);
      if (blocks >= kBlocksInSum) return finish_row(run_, parts, row, cursor, part.sums(), part.max(), part.total());
      finish_row(run_, parts, row, cursor, sums(row), scratch_.max[row], scratch_.sum[row]);
    });
  }

 private:
  /// Blocks are summed one after another. Starting again after this many keeps a sum within f32's accuracy.
  static constexpr int kBlocksInSum = 256;
  /// In a block of several heads, which has to fit L2 with the next.
  static constexpr int kKeysOfManyHeads = 96;

  [[nodiscard]] float* sums(int row) const { return scratch_.o + i64{row} * run_.blocking.v_pitch; }
  [[nodiscard]] FewRowsMatrix queries(int head) const {
    const i64 pitch = run_.blocking.qk_pitch;
    return {.start = scratch_.q + head * task_.rows * pitch,
            .pitch = pitch,
            .rows = task_.rows,
            .columns = p_.head_dim / kPerWord<kKind>};
  }
  [[nodiscard]] FewRowsMatrix outputs(int head) const {
    return {.start = sums(head * task_.rows), .pitch = run_.blocking.v_pitch, .rows = task_.rows, .columns = p_.v_dim};
  }
  [[nodiscard]] CacheReader reader(const KvTensor& tensor, int head) const {
    return {tensor, run_.pages, task_.batch, task_.kv_head + head};
  }

  void start() const {
    std::fill_n(scratch_.max, all_rows_, -kInfinity);
    std::fill_n(scratch_.sum, all_rows_, 0.0F);
    std::fill(sums(0), sums(all_rows_), 0.0F);
  }

  /// Moves what has been summed into scratch's V, which this kernel has no other use for.
  void set_aside(bool first) const {
    for (int row = 0; row < all_rows_; ++row) {
      const Part part(run_, scratch_.v, row);
      if (first) {
        part.assign(sums(row), scratch_.max[row], scratch_.sum[row]);
      } else {
        part.absorb(sums(row), scratch_.max[row], scratch_.sum[row]);
      }
    }
    start();
  }

  /// Calls body(row_at), for which row_at(i) is the block's row i: where it lies, or else its conversion.
  template <class Body>
  HWY_INLINE void with_rows(const CacheReader& cache, Range keys, const Body& body) const {
    const std::byte* rows[kMaxBlockKeys];
    const auto in_place = [&]<class T>(T) FUSIUM_LAMBDA {
      cache.locate_rows(keys, rows);
      body([&rows](i64 i) FUSIUM_LAMBDA { return reinterpret_cast<const T*>(rows[i]); });
    };
    if constexpr (kKind == Words32::pairs) {
      in_place(float{});
    } else if (cache.readable_in_place()) {
      with_element_type(p_.dtype, in_place);
    } else {
      const i64 pitch = greater(run_.blocking.qk_pitch, run_.blocking.v_pitch);
      cache.convert(keys, scratch_.k, pitch);
      body([start = scratch_.k, pitch](i64 i) FUSIUM_LAMBDA { return start + i * pitch; });
    }
  }

  /// Several heads share the fetching of a block: each takes some of its keys, for all of them.
  void fetch_share(const KvTensor& tensor, int head, Range block) {
    const int size = ceil_div(greater(block.end - block.begin, 0), task_.kv_heads);
    fetcher_.assign(reader(tensor, 0), block.within({block.begin + head * size, block.begin + (head + 1) * size}),
                    task_.kv_heads);
  }

  void fetch_beside_scores(int head, Range block, Range next) {
    if (task_.kv_heads > 1 || p_.v_in_k) return fetch_share(run_.k, head, next);
    fetcher_.assign(reader(run_.v, 0), block);
  }

  /// After a task's last block, its thread is likely to go on to the next KV head.
  void fetch_beside_values(int head, Range next) {
    if (p_.v_in_k) return;
    if (task_.kv_heads > 1) return fetch_share(run_.v, head, next);
    const bool moves_on = next.empty() && task_.splits == 1 && task_.kv_head + 1 < p_.kv_heads;
    fetcher_.assign(reader(run_.k, moves_on ? 1 : 0), moves_on ? first_block_ : next);
  }

  void attend(int head, Range block, Range next) {
    const int count = block.end - block.begin;
    fetch_beside_scores(head, block, next);
    with_rows(reader(run_.k, head), block, [&](const auto& key_at) FUSIUM_LAMBDA {
      multiply_keys<kKind>(queries(head), key_at, count, scratch_.scores, fetcher_);
    });

    const ScoreChanges changes(run_, reach_, block);
    for (int i = 0; i < task_.rows; ++i) {
      const int row = head * task_.rows + i;
      float* const scores = scratch_.scores + i * kScorePitch;
      if (changes.any()) changes.apply_to_row(scratch_.facts[row], scores, scratch_.rows);
      weigh(row, scores, count);
    }

    fetch_beside_values(head, next);
    with_rows(reader(run_.v, head), block, [&](const auto& value_at) FUSIUM_LAMBDA {
      if constexpr (kKind == Words32::pairs) {
        static constexpr u16 kZeros[SdpaProblem::kMaxHeadSize] = {};
        const auto pair_at = [value_at, count](i64 i) FUSIUM_LAMBDA {
          const auto row = [&](i64 key) FUSIUM_LAMBDA { return reinterpret_cast<const u16*>(value_at(key)); };
          return RowPair{.first = row(2 * i), .second = 2 * i + 1 < count ? row(2 * i + 1) : kZeros};
        };
        pair_columns(scratch_.scores, kScorePitch, task_.rows, count);
        multiply_values<kKind>(scratch_.scores, pair_at, ceil_div(count, 2), outputs(head), fetcher_);
      } else {
        multiply_values<kKind>(scratch_.scores, value_at, count, outputs(head), fetcher_);
      }
    });
  }

  /// Replaces a row's scores by their weights, and shrinks what it has summed so far if its maximum has risen.
  HWY_INLINE void weigh(int row, float* scores, int count) const {
    const Vec factor = splat(run_.units.log2_unit);
    constexpr int kTogether = 3;
    static_assert(kMaxBlockKeys % (kTogether * kLanes) == 0);
    std::fill(scores + count, scores + round_up(count, kTogether * kLanes), -kInfinity);
    const auto scores_at = [&](int key) FUSIUM_LAMBDA {
      return Bundle<kTogether>::of([&](int i) FUSIUM_LAMBDA { return load(scores + key + i * kLanes); });
    };

    const Vec before = splat(scratch_.max[row]);
    Vec max = before;
    for (int key = 0; key < count; key += kTogether * kLanes) {
      const auto some = scores_at(key);
      max = hn::Max(max, hn::Max(hn::Max(some[0], some[1]), some[2]));
    }
    max = hn::MaxOfLanes(kF, max);
    const Vec base = softmax_base(max);

    Vec sum = hn::Zero(kF);
    for (int key = 0; key < count; key += kTogether * kLanes) {
      const auto weights = softmax_weights(scores_at(key), base, factor);
      sum = hn::Add(sum, hn::Add(hn::Add(weights[0], weights[1]), weights[2]));
      FUSIUM_UNROLL
      for (int i = 0; i < kTogether; ++i) store(weights[i], scores + key + i * kLanes);
    }
    if (hn::GetLane(max) != scratch_.max[row]) {
      const Vec shrink = softmax_weight(before, base, factor);
      float* const o = sums(row);
      for (int i = 0; i < p_.v_dim; i += kLanes) store(hn::Mul(load(o + i), shrink), o + i);
      scratch_.sum[row] *= hn::GetLane(shrink);
      scratch_.max[row] = hn::GetLane(max);
    }
    scratch_.sum[row] += hn::ReduceSum(kF, sum);
  }

  const SdpaRun& run_;
  const SdpaProblem& p_;
  const SdpaTask& task_;
  const SdpaScratch scratch_;
  const int all_rows_;
  Reach reach_;
  Range first_block_{};
  BlockFetcher fetcher_;
};

inline void attend_few_rows(const SdpaRun& run, const SdpaTask& task, const SdpaScratch& scratch, float* parts) {
  const auto in_pairs = [&](const KvTensor& tensor) {
    return tensor.values.kind == Kind::bf16 && tensor.values.strides.column == 1 && tensor.columns % (2 * kLanes) == 0;
  };
  if (in_pairs(run.k) && in_pairs(run.v)) return FewRows<kBf16Words>(run, task, scratch).run(parts);
  FewRows<Words32::floats>(run, task, scratch).run(parts);
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

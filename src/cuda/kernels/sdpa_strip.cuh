// All that happens to one warp's 16 query rows between attention's two products, and after them. Every kernel is built
// around this, and supplies only the loads and the products.
#pragma once

#include "cuda/kernels/sdpa_epilogue.cuh"
#include "cuda/kernels/sdpa_keys.cuh"
#include "cuda/kernels/sdpa_mask.cuh"
#include "cuda/kernels/sdpa_softmax.cuh"

namespace fusium::cuda {

template <class T, SdpaFeatures F, int kKeys>
class Strip {
 public:
  using Work = typename Pieces<F>::Work;
  using Keys = Select<F.ranged, RangedKeys<F, kKeys>, PrefixKeys>;
  using Softmax = OnlineSoftmax<T, kKeys, Keys>;
  using Weights = typename Softmax::Weights;

  Keys keys;
  Softmax softmax;

  /// It has F.strip_bytes(kKeys) of shared memory from `shared` on.
  FUSIUM_DEVICE Strip(const SdpaCommon& c, u32 shared)
      : keys(c, shared), c_(c), alibi_(shared + F.alibi_offset()), mask_(c, shared + F.mask_offset()) {}

  /// For the packed rows from `first` on, whose first tile starts at `key`.
  FUSIUM_DEVICE void begin(const Work& work, int first, int key) {
    keys.begin(work, first);
    softmax.reset();
    if constexpr (F.softcap) factor_ = c_.rules.factor() / c_.rules.softcap;
    if constexpr (!F.softcap && F.rescales) factor_ = c_.rules.factor();
    const QueryRow row = Pieces<F>::query(c_, work, first + lane_index() % 16);
    if constexpr (F.alibi) {
      const float slope = row.live ? c_.rules.slopes.at(work.batch, row.head) : 0;
      shared_at<Alibi>(alibi_ + lane_index() % 16 * 8) = {slope, row.position + work.visibility.diagonal};
      __syncwarp();
    }
    if constexpr (F.dropout) {
      dropout_row(lane_index() % 16) = c_.rules.dropout.row(work.batch, row.head, row.position);
      __syncwarp();
    }
    if constexpr (F.masked()) {
      if (keys.ever_masks()) mask_.begin(work.batch, row);
      prepare_mask(key);
    }
  }

  /// Turns the products of the tile at `key` into weights. The next tile is at `next`, if there is one. `first` says
  /// that `o` holds nothing yet.
  template <int kOutputs>
  FUSIUM_DEVICE void add_tile(float (&s)[kKeys / 2], Weights& p, float (&o)[kOutputs], int key, int next, bool first) {
    change_scores(s, key);
    if constexpr (F.masked()) prepare_mask(next);
    softmax.add_tile(s, p, o, key, first, keys, c_.log2_factor);
    if constexpr (F.dropout) drop(p, key);
  }

  /// Normalizes `o`, which holds these columns, and stores it and the LSE. Returns whether `o` is left for the caller
  /// to stage.
  template <class Out, SdpaStore kStore, int kOutputs>
  FUSIUM_DEVICE bool finish(float (&o)[kOutputs], const Work& work, int first, Range columns) {
    const Range rows = c_.schedule.positions(first, 16);
    const Range written = Pieces<F>::written(c_, work);
    if (rows.within(written).empty()) return false;
    softmax.finish(keys);
    const SdpaOutput& output = c_.output;
    // TMA stops at the tensor's end, but not at a sequence's.
    const bool staged = kStore == SdpaStore::staged && output.parts == nullptr &&
                        (!F.ranged || rows.end <= written.end || written.end == c_.schedule.visibility.rows.end);

    float factor[2] = {fast_reciprocal(softmax.sum[0]), fast_reciprocal(softmax.sum[1])};
    if (F.dropout || output.lse != nullptr || output.parts != nullptr || c_.rules.sinks.data != nullptr) {
      FUSIUM_UNROLL
      for (int half = 0; half < 2; ++half) {
        factor[half] *= finish_row(c_, work, Pieces<F>::query(c_, work, first + lane_row(half)), softmax.max[half],
                                   softmax.sum[half], lane_column() == 0);
      }
    }
    softmax.scale_outputs(o, factor);
    if (staged) return true;

    FUSIUM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = Pieces<F>::query(c_, work, first + lane_row(half));
      if (output.parts != nullptr) {
        store_row<true>(part_row(output, work, row) + columns.begin, 1,
                        row.exists ? round_up(columns.end, 4) - columns.begin : 0, o, half);
      } else if constexpr (kStore != SdpaStore::staged || F.ranged) {
        store_row<kStore != SdpaStore::elements>(
            output_row<Out>(output, work.batch, row.head, row.position) + columns.begin * output.o_strides.column,
            output.o_strides.column, row.exists ? columns.end - columns.begin : 0, o, half);
      }
    }
    return false;
  }

 private:
  struct alignas(8) Alibi {
    float slope;
    int diagonal;
  };

  FUSIUM_DEVICE DropoutRow& dropout_row(int row) const {
    return shared_at<DropoutRow>(alibi_ + F.dropout_offset() - F.alibi_offset() + 8 * row);
  }

  FUSIUM_DEVICE void drop(Weights& p, int key) const {
    const DropoutRow rows[2] = {dropout_row(lane_row(0)), dropout_row(lane_row(1))};
    FUSIUM_UNROLL
    for (int i = 0; i < kKeys / 2; ++i) {
      if (c_.rules.dropout.keeps(rows[half_of(i)], key + lane_column() + column_of(i))) continue;
      p[i * sizeof(T) / 4] &= sizeof(T) == 4 ? 0 : 0xffff0000 >> i % 2 * 16;
    }
  }

  FUSIUM_DEVICE void prepare_mask(int key) {
    masks_ = keys.masks(key);
    if (masks_) mask_.fetch(key);
  }

  /// ScoreRules' formula. Unless F.rescales, its last multiplication is left to the softmax.
  FUSIUM_DEVICE void change_scores(float (&s)[kKeys / 2], int key) const {
    if constexpr (F.softcap) {
      FUSIUM_UNROLL
      for (float& score : s) score = sizeof(T) == 2 ? fast_tanh(score * factor_) : tanhf(score * factor_);
    }
    const float factor = !F.rescales ? 1 : F.softcap ? c_.rules.softcap : factor_;
    if (F.masked() && masks_) {
      mask_.for_each(key, [&](int i, float value) {
        s[i] = F.mask != Kind::boolean ? fmaf(s[i], factor, value) : value != 0 ? s[i] * factor : -infinity();
      });
    } else if constexpr (F.rescales) {
      FUSIUM_UNROLL
      for (float& score : s) score *= factor;
    }
    if constexpr (F.alibi) {
      const Alibi rows[2] = {shared_at<Alibi>(alibi_ + 8 * lane_row(0)), shared_at<Alibi>(alibi_ + 8 * lane_row(1))};
      FUSIUM_UNROLL
      for (int i = 0; i < kKeys / 2; ++i) {
        const Alibi& row = rows[half_of(i)];
        const float distance = static_cast<float>(key + lane_column() - row.diagonal) + column_of(i);
        s[i] = fmaf(-row.slope, fabsf(distance), s[i]);
      }
    }
  }

  const SdpaCommon& c_;
  u32 alibi_;
  StripMask<F, kKeys> mask_;
  bool masks_;    ///< Whether the mask is being fetched for the next tile.
  float factor_;  ///< For the products as they come.
};

}  // namespace fusium::cuda

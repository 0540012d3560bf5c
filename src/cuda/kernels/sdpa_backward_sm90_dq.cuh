// A block's part of dQ, one step at a time: the dS of all its keys, from shared memory, times K.
#pragma once

#include "cuda/kernels/sdpa_backward_sm90_block.cuh"

namespace fusium::cuda {

/// 64 queries by at most 64 columns, in one warpgroup.
template <class T, SdpaBackwardSm90Config C, int kPanel>
class DqPanel {
  using Block = BackwardBlock<T, C>;
  using Job = typename Block::Job;
  static constexpr int kCount = lesser(C.head_dim - 64 * kPanel, 64) / 2;

 public:
  static constexpr bool kLast = kPanel + 1 == Block::FirstTile::kPanels;

  /// As a group of its own. `first` is the first consumer's slot.
  FUSIUM_DEVICE void issue(u32 step, typename Block::KeptSlot first) {
    constexpr int kSteps = Block::kRows / 16;
    FUSIUM_UNROLL
    for (int i = 0; i < C.consumers * kSteps; ++i) {
      const typename Block::KeptSlot keys{first.index + i / kSteps};
      Wgmma<T, 2 * kCount>::template run<Major::mn, Major::mn>(part_,
                                                               Block::ds_tile(step, i / kSteps).mn_major(i % kSteps),
                                                               keys.first().mn_major(i % kSteps, kPanel), i > 0);
    }
    commit_products();
  }

  /// Waits for its group and calls done(). If `wanted`, then passes it on to the sum or, if it is the last part, writes
  /// dQ.
  template <int kPending, class Done>
  FUSIUM_DEVICE void deliver(u32 step, const SdpaGradientParams& p, int warp, bool wanted, Done done) {
    const Job& job = Block::job(step);
    const typename Block::SumBuffer buffer(step, kPanel);
    const u32 flags = job.flags;
    if (wanted && (!Block::kWide || kPanel == 0)) buffer.granted().wait(buffer.parity);
    const bool opens = __any_sync(kWholeWarp, flags & GradientStep::kOpens);
    const bool closes = __any_sync(kWholeWarp, flags & GradientStep::kCloses);
    wait_for_products<kPending>();
    pin(part_);
    done();
    if (!wanted) return;
    if constexpr (Block::kWide) {
      deliver_directly(job, p, warp, opens, closes);
    } else {
      deliver_through(buffer.address() + warp * Block::strip_bytes(kPanel), job, p, warp, opens, closes);
    }
    __syncwarp();
    if (!Block::kWide || kLast) arrive_by_warp(buffer.returned());
  }

 private:
  FUSIUM_DEVICE float4 four(int i) const { return {part_[i], part_[i + 1], part_[i + 2], part_[i + 3]}; }

  FUSIUM_DEVICE void add(int i, float4 others) {
    part_[i] += others.x;
    part_[i + 1] += others.y;
    part_[i + 2] += others.z;
    part_[i + 3] += others.w;
  }

  /// By way of this warp's `strip` of a relay's buffer.
  FUSIUM_DEVICE void deliver_through(u32 strip, const Job& job, const SdpaGradientParams& p, int warp, bool opens,
                                     bool closes) const {
    float4* const own = &shared_at<float4>(strip) + lane_index();
    if (!closes) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; i += 4) own[8 * i] = four(i);
      return;
    }
    const float scale = Block::scale(p.common);
    const GradientRows queries = job.queries;
    if (!opens) discard_from_l2(Block::dq_sums(p.common, job.tile, kPanel) + threadIdx.x % 128 * 32);
    u32 words[kCount / 2];
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const float4 others = opens ? float4{} : own[8 * i];
      words[i / 2] = pack<T>((part_[i] + others.x) * scale, (part_[i + 1] + others.y) * scale);
      words[i / 2 + 1] = pack<T>((part_[i + 2] + others.z) * scale, (part_[i + 3] + others.w) * scale);
    }
    __syncwarp();
    Block::store_panel(words, strip, p.dq, queries, queries.written.begin + 16 * warp, kPanel);
  }

  /// Wide heads leave no shared memory for buffers.
  FUSIUM_DEVICE void deliver_directly(const Job& job, const SdpaGradientParams& p, int warp, bool opens, bool closes) {
    const u32 own = warp * (Block::strip_bytes(kPanel) / 16) + lane_index();
    float4* sums = reinterpret_cast<float4*>(Block::dq_sums(p.common, job.tile, kPanel)) + own;
    asm("" : "+l"(sums));  // Or each offset from it would take two registers of its own.
    if (closes) {
      if (!opens) {
        FUSIUM_UNROLL
        for (int i = 0; i < kCount; i += 4) add(i, __ldcg(sums + 8 * i));
      }
      store_gradient<T, true>(part_, Block::scale(p.common), p.dq, job.queries, job.queries.written.begin + 16 * warp,
                              64 * kPanel);
      if (!opens && lane_index() < kCount) discard_from_l2(sums + 7 * lane_index());
    } else if (opens) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; i += 4) __stcg(sums + 8 * i, four(i));
    } else {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; i += 4) add_to_global(sums + 8 * i, part_ + i);
    }
  }

  float part_[kCount];
};

/// Computes and delivers the panels from kPanel on. done() is called when their products have ended.
template <class T, SdpaBackwardSm90Config C, int kPanel = 0, class Done>
FUSIUM_DEVICE void deliver_panels(const SdpaGradientParams& p, u32 step, typename BackwardBlock<T, C>::KeptSlot keys,
                                  int warp, Done done) {
  DqPanel<T, C, kPanel> panel;
  begin_products();
  panel.issue(step, keys);
  if constexpr (DqPanel<T, C, kPanel>::kLast) {
    panel.template deliver<0>(step, p, warp, true, done);
  } else {
    panel.template deliver<0>(step, p, warp, true, [] {});
    deliver_panels<T, C, kPanel + 1>(p, step, keys, warp, done);
  }
}

/// A warpgroup that does nothing else.
template <class T, SdpaBackwardSm90Config C>
FUSIUM_DEVICE void compute_dq(const SdpaGradientParams& p, int warp) {
  using Block = BackwardBlock<T, C>;
  using State = typename Block::State;
  auto kept = Block::kept_ring();
  for (u32 round = 0, step = 0;; ++round) {
    const State state = Block::wait_for_piece(kept, round);
    if (state == State::finished) return;
    if (state == State::last) kept.release();
    for (bool more = state == State::more; more; ++step) {
      auto ds = Block::ds_ring().after(step);
      const int slot = Block::kept_slot(kept.stage(), 0).index;
      ds.wait_until_full();
      fence_async_proxy();  // For the consumers, which have less time to spare.
      const u32 flags = Block::job(step).flags;
      deliver_panels<T, C>(p, step, {C.head_dim > 64 ? uniform(slot) : slot}, warp, [&] {
        ds.release();
        more = __any_sync(kWholeWarp, (flags & GradientStep::kLast) == 0);
        if (!more) kept.release();
      });
    }
  }
}

}  // namespace fusium::cuda

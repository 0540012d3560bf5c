// A block's part of dQ, one step at a time: the dS of all its keys, from shared memory, times K.
#pragma once

#include "cuda/kernels/sdpa_backward_sm90_block.cuh"

namespace fusium::cuda {

/// 64 queries by at most 64 columns, in one warpgroup.
template <class T, SdpaBackwardSm90Config C, int kPanel>
class DqPanel {
  using Block = BackwardBlock<T, C>;
  static constexpr int kCount = lesser(C.head_dim - 64 * kPanel, 64) / 2;

 public:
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

  /// Waits for its group and calls done(). If `wanted`, then hands it to a relay or, if it is the last part, writes dQ.
  template <int kPending, class Done>
  FUSIUM_DEVICE void deliver(u32 step, const SdpaGradientParams& p, int warp, bool wanted, Done done) {
    const typename Block::Job& job = Block::job(step);
    const typename Block::SumBuffer buffer(step, kPanel);
    const u32 flags = job.flags;
    const u32 strip = buffer.address() + warp * Block::strip_bytes(kPanel);
    float4* const own = &shared_at<float4>(strip) + lane_index();
    if (wanted) buffer.granted().wait(buffer.parity);
    const bool closes = __any_sync(kWholeWarp, flags & GradientStep::kCloses);
    wait_for_products<kPending>();
    pin(part_);
    done();
    if (!wanted) return;
    if (!closes) {
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; i += 4) own[8 * i] = {part_[i], part_[i + 1], part_[i + 2], part_[i + 3]};
    } else {
      const float scale = Block::scale(p.common);
      const GradientRows queries = job.queries;
      if ((flags & GradientStep::kOpens) == 0)
        discard_from_l2(job.sums + kPanel * C.kSumBytes + threadIdx.x % 128 * 128);
      u32 words[kCount / 2];
      FUSIUM_UNROLL
      for (int i = 0; i < kCount; i += 4) {
        const float4 others = (flags & GradientStep::kOpens) != 0 ? float4{} : own[8 * i];
        words[i / 2] = pack<T>((part_[i] + others.x) * scale, (part_[i + 1] + others.y) * scale);
        words[i / 2 + 1] = pack<T>((part_[i + 2] + others.z) * scale, (part_[i + 3] + others.w) * scale);
      }
      __syncwarp();
      Block::store_panel(words, strip, p.dq, queries, queries.written.begin + 16 * warp, kPanel);
    }
    __syncwarp();
    arrive_by_warp(buffer.returned());
  }

 private:
  float part_[kCount];
};

/// A warpgroup that does nothing else.
template <class T, SdpaBackwardSm90Config C>
FUSIUM_DEVICE void compute_dq(const SdpaGradientParams& p, int warp) {
  using Block = BackwardBlock<T, C>;
  using State = typename Block::State;
  constexpr bool kTwo = C.head_dim > 64;
  auto kept = Block::kept_ring();
  for (u32 round = 0, step = 0;; ++round) {
    kept.wait_until_full();
    const auto state = static_cast<State>(uniform(static_cast<int>(Block::piece_note(round).state)));
    if (state == State::finished) return;
    const auto keys = Block::kept_slot(kept.stage(), 0);
    if (state == State::last) kept.release();
    for (bool more = state == State::more; more; ++step) {
      auto ds = Block::ds_ring().after(step);
      DqPanel<T, C, 0> first;
      DqPanel<T, C, kTwo ? 1 : 0> second;
      ds.wait_until_full();
      fence_async_proxy();  // For the consumers, which have less time to spare.
      begin_products();
      first.issue(step, keys);
      if constexpr (kTwo) second.issue(step, keys);
      const State next = Block::job(step).state;
      first.template deliver<0>(step, p, warp, true, [&] {
        ds.release();
        more = __any_sync(kWholeWarp, next == State::more);
        if (!more) kept.release();
      });
      if constexpr (kTwo) second.template deliver<0>(step, p, warp, true, [] {});
    }
  }
}

}  // namespace fusium::cuda

// Attention's gradients on Hopper. A persistent block has a producer warp, three relays, consumer warpgroups that keep
// 64 rows each, and perhaps one more for dQ.
#pragma once

#include "cuda/kernels/sdpa_backward_sm90_consumer.cuh"
#include "cuda/kernels/sdpa_backward_sm90_consumer_f32.cuh"
#include "cuda/kernels/sdpa_backward_sm90_consumer_wide.cuh"
#include "cuda/kernels/sdpa_backward_sm90_producer.cuh"
#include "cuda/kernels/sdpa_backward_sm90_relay.cuh"

namespace fusium::cuda {

/// T is the type of the products' operands.
template <class T, SdpaBackwardSm90Config C>
struct SdpaBackwardSm90 {
  using Params = SdpaBackwardSm90Params;
  static constexpr int kMaxThreads = greater(C.threads(), 384);  // It sets the registers at the start.
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    if (warp == 0 && elect_one()) BackwardBlock<T, C>::init();
    __syncthreads();
    if (warp < 4) {
      release_registers<kLeanProducer ? 24 : 40>();
      if (warp == 0) {
        BackwardProducer<T, C>(p).run();
      } else if constexpr (C.relays) {
        if (elect_one()) relay_sums<T, C>(p.gradients.common, warp - 1);
      }
    } else {
      consume(p.gradients, warp / 4 - 1, warp % 4);
    }
  }

 private:
  static constexpr bool kLeanProducer = C.adds_dq && !C.features.ranged;

  static FUSIUM_DEVICE void consume(const SdpaGradientParams& p, int consumer, int warp) {
    constexpr int kRegisters = kMaxThreads > 384 ? 200 : kLeanProducer ? 240 : 232;
    if (BackwardBlock<T, C>::kDqApart && consumer == BackwardBlock<T, C>::kWarpgroups) {
      if constexpr (kMaxThreads > 384) release_registers<72>();
      if constexpr (C.relays) compute_dq<T, C>(p, warp);
      return;
    }
    claim_registers<kRegisters>();
    if constexpr (C.wide()) {
      if (consumer == 0) {
        BackwardConsumerWide<T, C, true>(p, warp).run();
      } else {
        BackwardConsumerWide<T, C, false>(p, warp).run();
      }
    } else if constexpr (C.planes > 1) {
      BackwardConsumerF32<C>(p, consumer, warp).run();
    } else if constexpr (C.relays && !BackwardBlock<T, C>::kDqApart) {
      if (consumer == 0) {
        BackwardConsumer<T, C, (C.head_dim > 64 ? 1 : -1)>(p, 0, warp).run();
      } else {
        BackwardConsumer<T, C, 0>(p, 1, warp).run();
      }
    } else {
      BackwardConsumer<T, C, -1>(p, consumer, warp).run();
    }
  }
};

}  // namespace fusium::cuda

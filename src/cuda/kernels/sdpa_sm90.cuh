// Attention's forward pass on Hopper. A persistent block has one producer warpgroup, which draws the work and loads it,
// and consumer warpgroups of 64 query rows each, which take turns on the tensor cores.
#pragma once

#include "cuda/kernels/sdpa_sm90_consumer.cuh"
#include "cuda/kernels/sdpa_sm90_consumer_f32.cuh"
#include "cuda/kernels/sdpa_sm90_producer.cuh"

namespace fusium::cuda {

template <class T, class Out, SdpaSm90Config C>
struct SdpaSm90 {
  using Params = SdpaSm90Params<C.cluster>;
  static constexpr int kMaxThreads = 128 * (1 + C.warpgroups);
  static constexpr int kMinBlocks = 1;

  static FUSIUM_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    SdpaBlock<T, C>::set_up(p, warp);
    if (warp < 4) {
      if constexpr (C.warpgroups > 1) release_registers<C.producer_registers>();
      SdpaProducer<T, C>(p).run(warp);
    } else {
      if constexpr (C.warpgroups > 1) claim_registers<C.consumer_registers()>();
      Select<kSame<T, f32>, SdpaConsumerF32<Out, C>, SdpaConsumer<T, Out, C>>(p, warp - 4).run();
    }
  }
};

}  // namespace fusium::cuda

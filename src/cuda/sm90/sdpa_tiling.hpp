// Chooses the sm90 attention kernel's configuration.
#pragma once

#include "cuda/gpu_info.hpp"
#include "cuda/kernels/sdpa_sm90_config.hpp"
#include "cuda/sdpa_planning.hpp"

namespace fusium::cuda::sm90 {

/// Heads wider than this are halved between two blocks.
constexpr int kWidestHead = 320;

/// Whether K and V have to come through the producer's registers.
bool needs_converting(const SdpaProblem& problem);

struct SdpaTiles {
  SdpaSm90Config config;
  int consumers;
  SdpaCut cut;
  int k_split;   ///< The first block's columns.
  int v_split;
};

/// `store` is the best way that O allows.
SdpaTiles choose_tiles(const SdpaProblem& problem, SdpaStore store, const GpuInfo& gpu);

}  // namespace fusium::cuda::sm90

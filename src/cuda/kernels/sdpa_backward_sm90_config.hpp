// What the host and the sm90 kernel of attention's backward pass agree on.
#pragma once

#include "cuda/kernels/sdpa_backward_params.hpp"
#include "cuda/kernels/sdpa_sm90_config.hpp"

namespace fusium::cuda {

struct SdpaBackwardSm90Config {
  static constexpr int kRows = TileRows::kRows;  ///< That a consumer keeps, and in a step.
  static constexpr int kConsumers = 2;           ///< A launch may have fewer.
  static constexpr int kNoteBytes = 3072;        ///< For a TileRows, and what else the producer has to say.

  int head_dim;  ///< Rounded up to 16.
  int v_dim;
  int kept_stages;
  int stages;
  SdpaFeatures features;

  /// Of 64 rows: their two tiles, and a note.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int slot_bytes() const {
    return kRows * (round_up(2 * head_dim, kPanelBytes) + round_up(2 * v_dim, kPanelBytes)) + kNoteBytes;
  }
  // Shared memory holds the kept slots, the streamed ones, and the barriers.
  [[nodiscard]] FUSIUM_PORTABLE constexpr int barrier_offset() const {
    return (kConsumers * kept_stages + stages) * slot_bytes();
  }
  [[nodiscard]] FUSIUM_PORTABLE constexpr int shared_bytes() const {
    return barrier_offset() + 16 * (kept_stages + stages);
  }
};

/// All four are (column, row, head, batch).
struct SdpaBackwardSm90Params {
  HeadMap kept[2];
  HeadMap streamed[2];
  SdpaGradientParams gradients;
  void* tickets;
};

}  // namespace fusium::cuda

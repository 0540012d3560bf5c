#include "cuda/sm90/mirror_shape.hpp"

#include <algorithm>

namespace fusium::cuda::sm90 {

MirrorShape::MirrorShape(const TensorDesc& y) : y_(y) {
  std::ranges::sort(order_, {}, [&](int d) { return y.shape[d] == 1 ? ~u64{0} : y.strides[d]; });
}

Access MirrorShape::kind() const {
  if (y_.strides[order_[0]] != 1) return Access::elements;
  return order_[0] == ConvProblem::kChannel ? Access::mirror_channels_last
         : order_[0] == ConvProblem::kWidth ? Access::mirror_channels_first
                                            : Access::elements;
}

std::pair<MirrorLayout, int> MirrorShape::layout_of(const std::array<int, 4>& box, int columns) const {
  MirrorLayout layout{.pitches = {}, .runs = {}, .run_count = 1, .by_consumers = false, .run_axis = 0, .run_size = 0};
  const auto element_bytes = static_cast<int>(size_of(y_.dtype));
  const std::array sizes{box[0], box[1], box[2], box[3], columns};
  int bytes = element_bytes;
  bool whole = true;  // Whether the run covers all its dimensions so far, and so may go on.
  for (const u8 d : order_) {
    const auto size = static_cast<int>(lesser<i64>(sizes[d], y_.shape[d]));
    const i64 stride = y_.strides[d] * element_bytes;
    if (whole && stride == bytes) {
      layout.pitches[d] = bytes;
      layout.run_axis = d;
      layout.run_size = size;
      whole = size == y_.shape[d];
    } else if (size > 1) {
      // An odd number of 16 bytes spreads neighbouring runs over the banks.
      layout.pitches[d] = (round_up(bytes, 16) | 16) + static_cast<int>(stride % 16);
      layout.runs[d] = size;
      layout.run_count *= size;
      whole = false;
    }
    bytes += (size - 1) * layout.pitches[d];
  }
  return {layout, bytes + 16};
}

}  // namespace fusium::cuda::sm90

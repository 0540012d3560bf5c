// How the sm90 matrix kernel cuts a convolution into tiles and patches.
#pragma once

#include <array>
#include <limits>

#include "cuda/conv_planning.hpp"
#include "cuda/gpu_info.hpp"
#include "cuda/kernels/conv_sm90_config.hpp"

namespace fusium::cuda::sm90 {

constexpr double kMemoryBytesPerCycle = 1600;
constexpr double kLaunchCycles = 4000;
constexpr double kNoLimit = std::numeric_limits<double>::infinity();

struct ConvTiling {
  ConvSm90Config config{};
  int consumers = 0;  ///< That share a tile.
  int teams = 1;
  int halo_axes = 0;            ///< How many of the axes, from the width outwards, have a halo.
  std::array<int, 4> box{};     ///< A tile's outputs along the batch, depth, height and width.
  std::array<int, 4> extent{};  ///< Its patch's inputs. The width is that of one piece.
  int pieces = 1;
  int skew = 0;
  int patch_stride = 0;
  int patch_stages = 0;
  int raw_stages = 0;
  int weight_stages = 0;
  Access slab = Access::elements;  ///< The kind of slab or mirror that outputs go through, if they do.
  int slab_columns = 0;
  SlabLayout slabs{};
  int runs = 0;  ///< In a mirror.
  bool consumers_move = false;
  double cycles = kNoLimit;  ///< The estimate for the whole problem.

  [[nodiscard]] bool has_halo(int axis) const { return axis >= 3 - halo_axes; }
  [[nodiscard]] int patch_rows() const { return extent[0] * extent[1] * extent[2] * extent[3] * pieces; }
};

/// The kind of slab by which TMA can move a tensor of the output's shape; Access::elements if it cannot.
Access slab_kind(const TensorDesc& tensor);
/// The post-op whose operand comes through the output's slabs, if there is one.
const PostStep* staged_step(const ConvProblem& problem);

/// How the kernel gets at x.
enum class Reading : u8 {
  channels_last,
  transposed,  ///< From channels first, in shared memory.
  across,      ///< From channels first, as it lies. In 16 bits the form must be pointwise.
};

/// The tiling with the shortest estimated time. If there is none under `limit`, `consumers` is 0. With channels last
/// and no limit there is always one.
ConvTiling choose_tiling(const ConvProblem& problem, const ConvForm& form, Reading reading, const GpuInfo& gpu,
                         double limit);

}  // namespace fusium::cuda::sm90

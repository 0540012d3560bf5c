#include "cuda/sm90/conv_tiling.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace fusium::cuda::sm90 {
namespace {

constexpr int kMaxBox = 256;  // TMA's limit on each side.

/// A few sizes worth trying along one axis, at most `most`: each cuts `length` as evenly as it can into multiples of
/// `unit`.
class Sides {
 public:
  Sides(int length, int most, int unit, int tries) {
    for (int side = lesser(most, round_up(length, unit)) / unit * unit; side >= unit && count_ < tries;) {
      const int even = round_up(ceil_div(length, ceil_div(length, side)), unit);
      sides_[count_++] = even;
      side = static_cast<int>(std::bit_floor(static_cast<u32>(even - 1)));
    }
  }

  [[nodiscard]] const int* begin() const { return sides_.data(); }
  [[nodiscard]] const int* end() const { return sides_.data() + count_; }

 private:
  std::array<int, 8> sides_{};
  int count_ = 0;
};

class Search {
 public:
  Search(const ConvProblem& p, const ConvForm& form, Reading reading, const GpuInfo& gpu)
      : form_(form),
        gpu_(gpu),
        transposes_(reading == Reading::transposed),
        across_(reading == Reading::across && size_of(p.dtype()) == 2),
        picks_(reading == Reading::across && !across_),
        lines_(transposes_ || picks_),
        math_(math_of(p)),
        flush_steps_(steps_between_flushes(p, form)),
        element_bytes_(static_cast<int>(size_of(p.dtype()))),
        output_bytes_(static_cast<int>(size_of(p.y.dtype))),
        width_is_contiguous_(p.y.strides[ConvProblem::kWidth] == 1),
        slab_(form.phases[0].value * form.phases[1].value * form.phases[2].value == 1 ? slab_kind(p.y)
                                                                                      : Access::elements),
        has_operand_(std::ranges::any_of(
            p.post, [](const PostStep& step) { return is_binary(step.kind) && !is_per_channel(step.other); })),
        memory_cycles_(static_cast<double>((p.x.elements() + p.weight.elements()) * element_bytes_) /
                       kMemoryBytesPerCycle) {}

  /// Four kinds of tile: the two largest that registers allow, a small one, and one narrow enough that a few rows
  /// occupy every multiprocessor. They depend on the channels alone, so the size of the input chooses among just four
  /// kernels.
  ConvTiling run() {
    const int most = flush_steps_ > 0 ? 128 : 256;
    const auto even = [&](int limit) {
      const int columns = ceil_div(form_.columns, ceil_div(form_.columns, limit));
      return round_up(columns, columns > 96 ? 64 : columns > 16 ? 32 : 16);
    };
    const int cluster = i64{form_.channels} * form_.taps() * element_bytes_ > 512 ? 2 : 1;
    for (const int columns : {even(most), even(most / 2)}) {
      if (columns < even(most) && most == 256 && form_.taps() == 1 && form_.columns >= 2048) {
        try_kind(64, 1,
                 cluster);  // A wide product has no use for a taller tile, but may have for one between the small two.
        break;
      }
      if (columns < even(most) && even(most) == 256 && form_.columns % 192 == 0) {
        try_kind(192, 1, cluster);  // It fills the last wave differently, which gains more than a taller tile.
        break;
      }
      try_kind(columns, lesser(most / columns, 4), columns >= 128 ? cluster : 1);
      if (even(most) == even(most / 2) && columns <= 64) {
        try_kind(columns, 2, 1);
        break;
      }
    }
    try_kind(even(128), 1, 1);
    const int narrow = round_up(ceil_div(form_.columns * form_.groups, gpu_.multiprocessors), 16);
    if (greater(narrow, 32) < even(128)) try_kind(greater(narrow, 32), 1, 1);
    return best_;
  }

 private:
  void try_kind(int columns, int strips, int cluster) {
    ConvTiling t;
    t.config = {.columns = columns,
                .strips = strips,
                .chunk_bytes = 0,
                .patch_taps = 0,
                .stage_taps = 0,
                .gathers = false,
                .transposes = transposes_,
                .x_across = across_ || picks_,
                .weight_across = false,
                .math = math_,
                .flush_stages = 0,
                .cluster = cluster};
    const i64 channel_bytes = i64{form_.channels} * element_bytes_;
    for (t.halo_axes = lines_ ? 1 : 0; t.halo_axes <= 3; ++t.halo_axes) {
      if (t.halo_axes > (lines_ ? 1 : 0) && form_.axes[3 - t.halo_axes].taps == 1) continue;
      for (const int chunk : {128, 64, 32}) {
        // A narrower chunk is for channels that would leave a wider one part empty, or for a patch that is too large.
        const bool less_padding = chunk == 128 || round_up(channel_bytes, chunk) < round_up(channel_bytes, 2 * chunk);
        if (transposes_
                ? chunk != 64
                : (chunk > 32 && channel_bytes <= chunk / 2) || (!less_padding && (chunk == 32 || t.halo_axes == 0)))
          continue;
        t.config.chunk_bytes = chunk;
        if (!choose_stage(t)) continue;
        for (t.consumers = 2; t.consumers >= (strips == 1 && cluster == 1 ? 1 : 2); --t.consumers) try_boxes(t);
      }
    }
  }

  /// A stage of weights holds as many of a patch's taps as divide them and keep it small.
  bool choose_stage(ConvTiling& t) const {
    ConvSm90Config& c = t.config;
    c.patch_taps = 1;
    c.gathers = lines_ || planes_of(math_) > 1;
    for (int axis = 0; axis < 3; ++axis) {
      if (t.has_halo(axis)) c.patch_taps *= form_.axes[axis].taps;
    }
    if (c.patch_taps > ConvSm90Config::kMaxPatchTaps) return false;
    c.gathers = c.gathers || c.patch_taps > 1;
    c.stage_taps = lesser(c.patch_taps, 384 / c.chunk_bytes);
    while (c.stage_taps > 1 && (c.patch_taps % c.stage_taps != 0 || c.stage_bytes() > 24 << 10)) --c.stage_taps;
    c.flush_stages = ceil_div(flush_steps_, c.stage_taps * c.chunk_bytes / 32);
    return true;
  }

  void try_boxes(ConvTiling& t) {
    const auto& [depth, height, width] = form_.axes;
    const int rows = 64 * t.config.strips * t.consumers;
    const bool line = form_.batch == 1 && depth.out == 1 && height.out == 1;
    int unit = lines_ ? 16 / element_bytes_ : width_is_contiguous_ && width.out % 2 == 0 ? 2 : 1;
    if (slab_ == Access::slab_channels_first) unit = greater(unit, 16 / output_bytes_);
    if (width.out > rows && rows > 64 && height.out == 1) unit = 64;  // Long lines are moved in equal pieces.
    if (across_) {
      try_box(t, {1, 1, 1, rows});
      if (height.out > 1) try_box(t, {1, 1, rows / 64, 64});
      return;
    }
    for (const int w : Sides(width.out, rows, unit, line ? 3 : 7)) {
      for (const int h : Sides(height.out, rows / w, 1, 5)) {
        for (const int d : Sides(depth.out, rows / w / h, 1, 3)) {
          const int n = ceil_div(form_.batch, ceil_div(form_.batch, lesser(rows / w / h / d, kMaxBox)));
          try_box(t, {n, d, h, w});
        }
      }
    }
  }

  void try_box(ConvTiling& t, const std::array<int, 4>& box) {
    t.box = box;
    if (!shape_patch(t) || !choose_slabs(t)) return;
    t.cycles = estimate(t);
    if (best_.consumers == 0 || t.cycles < best_.cycles) best_ = t;
  }

  bool shape_patch(ConvTiling& t) const {
    t.extent[0] = t.box[0];
    t.pieces = 1;
    for (int axis = 0; axis < 3; ++axis) {
      const ConvAxis& a = form_.axes[axis];
      if (t.has_halo(axis) && i64{t.box[1 + axis]} * a.stride > 1 << 14) return false;
      t.extent[1 + axis] = t.has_halo(axis) ? a.span(t.box[1 + axis]) : t.box[1 + axis];
      if (axis < 2 && t.extent[1 + axis] > kMaxBox / (t.has_halo(axis) ? 1 : a.stride)) return false;
    }

    int& width = t.extent[3];
    const int vector = 16 / element_bytes_;
    t.skew = lines_ ? (-form_.axes[2].before % vector + vector) % vector : 0;
    width = lines_ ? round_up(t.skew + width, vector) : width;
    const int limit = across_  ? 64
                      : lines_ ? kMaxBox - 8
                               : kMaxBox / (t.has_halo(2) ? 1 : form_.axes[2].stride) / 8 * 8;
    if (width > limit) {
      if (t.extent[0] * t.extent[1] * t.extent[2] > 1) return false;
      t.pieces = ceil_div(width, limit);
      width = round_up(ceil_div(width, t.pieces), 8);
    }
    if (transposes_ && element_bytes_ == 2 && width % 32 == 0) width += 8;  // Or channels would share banks.
    if (picks_) {
      if (t.pieces > 1 && form_.axes[2].taps > 1) return false;
      width = round_up(width + 8, 16) - 8;  // Eight pixels of four channels then lie in different banks.
    }
    return t.patch_rows() < 1 << 14;
  }

  /// Takes as much for slabs as the other buffers can spare, or none.
  bool choose_slabs(ConvTiling& t) const {
    const ConvSm90Config& c = t.config;
    const bool first = slab_ == Access::slab_channels_first;
    const int rows = 64 * c.strips * t.consumers;
    const int steps = form_.taps() * ceil_div(form_.channels, 32 / element_bytes_);
    t.slab = slab_;
    for (t.slab_columns = (first && rows > 128 ? 64 : 128) / output_bytes_; is_slab(slab_) && t.slab_columns >= 16;
         t.slab_columns /= 2) {
      if (c.columns % t.slab_columns != 0 || (form_.groups > 1 && form_.group_out() % t.slab_columns != 0) ||
          !shape_slab(t, rows))
        continue;
      const int in_tile = c.columns / t.slab_columns;
      // A short sum needs little of the other buffers, and leaves the outputs little time to drain.
      const int wanted = std::clamp(steps <= 16 ? 128 : 64 * 1024 / t.slabs.stride, 1,
                                    lesser(steps <= 16 ? 2 * in_tile : in_tile, ConvSm90Config::kMaxStages));
      for (t.slabs.count = wanted; t.slabs.count >= lesser(in_tile, 2); --t.slabs.count) {
        if (choose_buffers(t) && (t.slabs.count <= 2 || steps <= 16 || t.weight_stages >= 3)) return true;
      }
    }
    t.slab = Access::elements;
    t.slabs = {};
    return choose_buffers(t);
  }

  bool shape_slab(ConvTiling& t, int rows) const {
    const int width = t.box[3];
    const int column_bytes = t.slab_columns * output_bytes_;
    SlabLayout& s = t.slabs;
    s.bytes = t.box[0] * t.box[1] * t.box[2] * width * column_bytes;
    if (slab_ == Access::slab_channels_last) {
      if (width > kMaxBox && width % 16 != 0) return false;
      s.piece_width = width > kMaxBox ? width / 2 : width;
      s.piece_stride = s.piece_width.value * column_bytes;
      s.stride = rows * column_bytes;
      return true;
    }
    // Rows past the box are written too, so each piece has room for their lines.
    s.piece_width = width * output_bytes_ % kPanelBytes == 0 ? kPanelBytes / output_bytes_ : width;
    const int run_bytes = s.piece_width.value * output_bytes_;
    s.swizzle_mask = run_bytes == 32 || run_bytes == 64 || run_bytes == 128 ? run_bytes - 16 : 0;
    s.piece_stride = round_up(ceil_div(rows, width) * s.piece_width.value * column_bytes, kTileAlignment);
    s.stride = width / s.piece_width.value * s.piece_stride;
    return s.piece_width.value <= kMaxBox;
  }

  bool choose_buffers(ConvTiling& t) const {
    const ConvSm90Config& c = t.config;
    t.patch_stride =
        round_up(greater(t.patch_rows(), c.gathers ? 0 : 64 * c.strips * t.consumers) * c.chunk_bytes, kTileAlignment);
    const int room = gpu_.shared_bytes - ConvSm90Config::kBarrierBytes - t.slabs.count * t.slabs.stride -
                     (transposes_ ? 2 * t.patch_stride : 0);
    // Both rings reach about equally far ahead.
    const int stages_in_patch = c.patch_taps / c.stage_taps;
    const int patches =
        std::clamp(room / (t.patch_stride + stages_in_patch * c.stage_bytes()), 2, ConvSm90Config::kMaxStages);
    t.weight_stages = lesser((room - patches * t.patch_stride) / c.stage_bytes(), ConvSm90Config::kMaxStages);
    t.patch_stages = transposes_ ? 2 : patches;
    t.raw_stages = transposes_ ? patches : 0;
    if (t.weight_stages < 0) return false;
    if (c.one_ring()) t.weight_stages = t.patch_stages = lesser(t.weight_stages, patches);
    return t.weight_stages >= lesser(stages_in_patch + 1, 3);
  }

  /// A tile takes as long as the slowest of the tensor cores, shared memory and L2, and then its epilogue.
  [[nodiscard]] double estimate(const ConvTiling& t) const {
    constexpr double kL2BytesPerCycle = 36;
    constexpr double kStepLatency = 85;  // Each step of a sum waits for the one before.
    constexpr double kLoadLatency = 1200;
    const ConvSm90Config& c = t.config;
    const auto tap_groups = form_.taps() / c.patch_taps;
    const auto patch_stages = c.patch_taps / c.stage_taps;
    const auto chunk_steps = c.chunk_bytes / 32;
    const double patches = static_cast<double>(tap_groups) * ceil_div(form_.channels, c.chunk_bytes / element_bytes_);
    const double stages = patches * patch_stages;
    const double products = patches * c.patch_taps * chunk_steps * c.strips * t.consumers;
    const double patch_bytes = patches * t.patch_rows() * c.chunk_bytes;
    const double weight_bytes = stages * c.stage_bytes();

    // ldmatrix reads eight rows at once, which share banks if they are strided or run over the end of a line.
    const int w = t.box[3];
    const double conflicts = (t.has_halo(2) ? std::gcd(form_.axes[2].stride, 8) : 1) *
                             (t.extent[3] != w && w % 8 != 0 ? 1 + lesser(6.0 / w, 1) : 1);
    const double steps = products / c.strips / t.consumers;
    const double tensor =
        std::max(products * c.planes() * c.columns / 2 + stages * 20, steps * kStepLatency * (c.gathers ? 1.6 : 1));
    const double shared = products * (c.planes() * c.columns / 4.0 + 16 * conflicts) +
                          (patch_bytes * (transposes_ ? 3.5 : 1) + weight_bytes) / 128;
    const double run_bytes = lines_ ? t.extent[3] * element_bytes_ : across_ ? kPanelBytes : c.chunk_bytes;
    // L2 serves dozens of blocks that want the same weights at the same time much as it serves a cluster.
    double row_tiles = ceil_div(form_.batch, t.box[0]);
    for (int axis = 0; axis < 3; ++axis) row_tiles *= ceil_div(form_.axes[axis].out, t.box[1 + axis]);
    const bool popular = form_.groups * form_.columns <= 256 && row_tiles >= gpu_.multiprocessors;
    const int readers = popular ? 3 : c.cluster;
    const double l2 = (patch_bytes * (1 + 24 / run_bytes) / 1.2 + weight_bytes / readers) / kL2BytesPerCycle;
    const double latency =
        kLoadLatency * std::max(patches / (greater(t.patch_stages, t.raw_stages) - 0.5), stages / t.weight_stages);
    const double sector_use =
        width_is_contiguous_ && w < form_.axes[2].out ? lesser(w * form_.inner_phases * output_bytes_ / 64.0, 1) : 1;
    const double direct = (width_is_contiguous_ ? 16 : 10) * (has_operand_ ? 2 : 1);
    const double staged =
        t.slab_columns * output_bytes_ < kPanelBytes && !width_is_contiguous_ && c.columns > t.slab_columns ? 5 : 4;
    const double epilogue = 300 + c.strips * c.columns * (is_slab(t.slab) ? staged : direct) / sector_use;

    const double tiles =
        std::ceil(row_tiles / c.cluster) * c.cluster * form_.groups * ceil_div(form_.columns, c.columns);
    const double slowest = std::max({tensor, shared, l2, latency});
    const double cycles =
        std::ceil(tiles / gpu_.multiprocessors) * (slowest + 0.1 * (shared + l2) + epilogue) + 300 * c.cluster;
    return std::max(cycles, memory_cycles_ + 0.1 * cycles);
  }

  const ConvForm& form_;
  const GpuInfo& gpu_;
  bool transposes_;
  bool across_;  ///< By the tensor cores.
  bool picks_;   ///< Across, by each thread.
  bool lines_;   ///< Whether a patch arrives as aligned lines of pixels.
  F32Math math_;
  int flush_steps_;
  int element_bytes_;
  int output_bytes_;
  bool width_is_contiguous_;
  Access slab_;
  bool has_operand_;
  double memory_cycles_;
  ConvTiling best_;
};

}  // namespace

Access slab_kind(const TensorDesc& tensor) {
  const auto is_contiguous = [&](int dimension) {
    return runs_aligned(tensor, dimension, 16) && tensor.shape[dimension] * size_of(tensor.dtype) % 16 == 0 &&
           has_ordinary_strides(tensor);
  };
  return is_contiguous(ConvProblem::kChannel) ? Access::slab_channels_last
         : is_contiguous(ConvProblem::kWidth) ? Access::slab_channels_first
                                              : Access::elements;
}

const PostStep* staged_step(const ConvProblem& p) {
  const auto step = std::ranges::find_if(p.post, [&](const PostStep& s) {
    return is_binary(s.kind) && !is_per_channel(s.other) && s.other.dtype == p.y.dtype &&
           slab_kind(s.other) == slab_kind(p.y);
  });
  return step == p.post.end() ? nullptr : &*step;
}

ConvTiling choose_tiling(const ConvProblem& problem, const ConvForm& form, Reading reading, const GpuInfo& gpu) {
  return Search(problem, form, reading, gpu).run();
}

}  // namespace fusium::cuda::sm90

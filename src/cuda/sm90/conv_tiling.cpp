#include "cuda/sm90/conv_tiling.hpp"

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <utility>

#include "cuda/sides.hpp"
#include "cuda/sm90/conv_setting.hpp"

namespace fusium::cuda::sm90 {
namespace {

constexpr int kMaxBox = 256;  // TMA's limit on each side.

/// The few boxes that are worth a full estimate.
class Shortlist {
 public:
  using Box = std::array<int, 4>;

  void offer(const Box& box, const std::array<double, 2>& ranks) {
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      const auto worst = std::ranges::max_element(std::span(entries_).subspan(i * kEach, kEach), {}, &Entry::rank);
      if (ranks[i] < worst->rank) *worst = {box, ranks[i]};
    }
  }

  template <class Body>
  void for_each(Body body) const {
    for (const Entry& entry : entries_) {
      if (entry.box[0] > 0 && &*std::ranges::find(entries_, entry.box, &Entry::box) == &entry) body(entry.box);
    }
  }

 private:
  static constexpr std::size_t kEach = 2;  // By each rank.
  struct Entry {
    Box box{};
    double rank = kNoLimit;
  };
  std::array<Entry, 2 * kEach> entries_{};
};

class Search : ConvSetting {
 public:
  using ConvSetting::ConvSetting;

  /// The kinds of tile depend on the channels alone, so the size of the input chooses among a handful of kernels. They
  /// are the widths that cut the columns evenly, as tall as registers allow and as low as can be, and one so narrow
  /// that a few rows occupy every multiprocessor.
  ConvTiling run(double limit) {
    best_.cycles = limit;
    const int most = flush_steps > 0 ? 128 : 256;
    int tried = 0;
    for (const int widest : {256, 192, 128, 96, 64}) {
      const int columns = even_width(widest);
      if (columns > most || std::exchange(tried, columns) == columns) continue;
      if (const int strips = lesser(most / columns, 4); strips > 1 && (columns >= 128 || columns >= form.columns)) {
        try_kind(columns, strips);
        if (strips == 4) try_kind(columns, 2);
      }
      try_kind(columns, 1);
    }
    const int narrow = greater(round_up(ceil_div(form.columns * form.groups, gpu.multiprocessors), 16), 32);
    if ((narrow < tried || (narrow < 128 && narrow % 32 != 0)) && !weight_across) try_kind(narrow, 1);
    return best_;
  }

 private:
  /// A weight that lies across comes in panels of 64 columns, or would be packed on every run.
  [[nodiscard]] int even_width(int widest) const {
    const int columns = ceil_div(form.columns, ceil_div(form.columns, widest));
    return round_up(columns, columns > 160 || weight_across ? 64 : columns > 16 ? 32 : 16);
  }

  void try_kind(int columns, int strips) {
    if (least(columns, strips) >= best_.cycles) return;
    try_kind(columns, strips, 1);
    if (columns >= 128 && steps > 16 && (strips * columns >= 192 || form.taps() == 1)) try_kind(columns, strips, 2);
  }

  void try_kind(int columns, int strips, int cluster) {
    ConvTiling t;
    t.config = {.columns = columns,
                .strips = strips,
                .chunk_bytes = 0,
                .patch_taps = 0,
                .stage_taps = 0,
                .gathers = false,
                .transposes = transposes,
                .x_across = across || picks,
                .weight_across = false,
                .math = math,
                .flush_stages = 0,
                .cluster = cluster};
    const i64 channel_bytes = i64{form.channels} * element_bytes;
    for (t.halo_axes = lines ? 1 : 0; t.halo_axes <= 3; ++t.halo_axes) {
      if (t.halo_axes > (lines ? 1 : 0) && form.axes[3 - t.halo_axes].taps == 1) continue;
      for (const int chunk : {128, 64, 32}) {
        // A narrower chunk is for channels that would leave a wider one part empty, or for a patch that is too large.
        const bool less_padding = chunk == 128 || round_up(channel_bytes, chunk) < round_up(channel_bytes, 2 * chunk);
        if (transposes
                ? chunk != 64
                : (chunk > 32 && channel_bytes <= chunk / 2) || (!less_padding && (chunk == 32 || t.halo_axes == 0)))
          continue;
        t.config.chunk_bytes = chunk;
        if (choose_stage(t)) try_consumers(t);
      }
    }
  }

  void try_consumers(ConvTiling& t) {
    const ConvSm90Config& c = t.config;
    const auto try_with = [&](int consumers, int teams) {
      t.consumers = consumers;
      t.teams = teams;
      boxes_for(t).for_each([&](const Shortlist::Box& box) { try_box(t, box); });
    };
    try_with(2, 1);
    // A consumer alone cannot hide the gathering of its fragments, nor the loads of a smaller tile.
    if (!c.gathers && c.strips == 2 && c.columns == 128 && is_slab(staging)) try_with(1, 2);
    if (c.strips == 1 && c.cluster == 1) try_with(1, 1);
  }

  /// A stage of weights holds as many of a patch's taps as divide them and keep it small.
  bool choose_stage(ConvTiling& t) const {
    ConvSm90Config& c = t.config;
    c.patch_taps = 1;
    c.gathers = lines || planes_of(math) > 1;
    for (int axis = 0; axis < 3; ++axis) {
      if (t.has_halo(axis)) c.patch_taps *= form.axes[axis].taps;
    }
    if (c.patch_taps > ConvSm90Config::kMaxPatchTaps) return false;
    c.gathers = c.gathers || c.patch_taps > 1;
    c.weight_across = weight_across && !c.gathers && c.columns % 64 == 0;
    c.stage_taps = lesser(c.patch_taps, 384 / c.chunk_bytes);
    while (c.stage_taps > 1 && (c.patch_taps % c.stage_taps != 0 || c.stage_bytes() > 24 << 10)) --c.stage_taps;
    c.flush_stages = ceil_div(flush_steps, c.stage_taps * c.chunk_bytes / 32);
    return true;
  }

  /// Kinds of tile with as many rows share a list.
  const Shortlist& boxes_for(ConvTiling& t) {
    const int rows = 64 * t.config.strips * t.consumers;
    std::optional<Shortlist>& list = shortlists_[t.halo_axes][std::bit_width(static_cast<u32>(rows / 128))];
    if (list) return *list;
    Shortlist& boxes = list.emplace();
    for_each_box(rows, [&](const Shortlist::Box& box) {
      t.box = box;
      if (shape_patch(t)) boxes.offer(box, ranks(t, rows));
    });
    return boxes;
  }

  template <class Body>
  void for_each_box(int rows, Body body) const {
    const auto& [depth, height, width] = form.axes;
    const bool line = form.batch == 1 && depth.out == 1 && height.out == 1;
    int unit = lines ? 16 / element_bytes : width_is_contiguous && width.out % 2 == 0 ? 2 : 1;
    if (staging == Access::slab_channels_first) unit = greater(unit, 16 / output_bytes);
    if (width.out > rows && rows > 64 && height.out == 1) unit = 64;  // Long lines are moved in equal pieces.
    if (across) {
      body({1, 1, 1, rows});
      if (height.out > 1) body({1, 1, rows / 64, 64});
      return;
    }
    for (const int w : Sides(width.out, rows, unit, line ? 2 : 7)) {
      for (const int h : Sides(height.out, rows / w, 1, 5)) {
        for (const int d : Sides(depth.out, rows / w / h, 1, 3))
          body({ceil_div(form.batch, ceil_div(form.batch, lesser(rows / w / h / d, kMaxBox))), d, h, w});
      }
    }
  }

  void try_box(ConvTiling& t, const std::array<int, 4>& box) {
    t.box = box;
    if (!shape_patch(t)) return;
    t.consumers_move = false;
    if (choose_slabs(t)) keep_if_best(t);
    for (const bool consumers_move : {false, true}) {
      t.consumers_move = consumers_move;
      if (is_mirror(staging) && choose_mirror(t)) keep_if_best(t);
    }
  }

  void keep_if_best(ConvTiling& t) {
    t.cycles = estimate(t);
    if (t.cycles < best_.cycles) best_ = t;
  }

  bool shape_patch(ConvTiling& t) const {
    t.extent[0] = t.box[0];
    t.pieces = 1;
    for (int axis = 0; axis < 3; ++axis) {
      const ConvAxis& a = form.axes[axis];
      if (t.has_halo(axis) && i64{t.box[1 + axis]} * a.stride > 1 << 14) return false;
      t.extent[1 + axis] = t.has_halo(axis) ? a.span(t.box[1 + axis]) : t.box[1 + axis];
      if (axis < 2 && t.extent[1 + axis] > kMaxBox / (t.has_halo(axis) ? 1 : a.stride)) return false;
    }

    int& width = t.extent[3];
    const int vector = 16 / element_bytes;
    t.skew = lines ? (-form.axes[2].before % vector + vector) % vector : 0;
    width = lines ? round_up(t.skew + width, vector) : width;
    const int limit = across ? 64 : lines ? kMaxBox - 8 : kMaxBox / (t.has_halo(2) ? 1 : form.axes[2].stride) / 8 * 8;
    if (width > limit) {
      if (t.extent[0] * t.extent[1] * t.extent[2] > 1) return false;
      t.pieces = ceil_div(width, limit);
      width = round_up(ceil_div(width, t.pieces), 8);
    }
    if (transposes && element_bytes == 2 && width % 32 == 0) width += 8;  // Or channels would share banks.
    if (picks) {
      if (t.pieces > 1 && form.axes[2].taps > 1) return false;
      width = round_up(width + 8, 16) - 8;  // Eight pixels of four channels then lie in different banks.
    }
    return t.patch_rows() < 1 << 14;
  }

  /// Takes as much for slabs as the other buffers can spare, or none.
  bool choose_slabs(ConvTiling& t) const {
    const ConvSm90Config& c = t.config;
    const bool first = staging == Access::slab_channels_first;
    const int rows = 64 * c.strips * t.consumers;
    t.slab = staging;
    for (t.slab_columns = (first && rows > 128 ? 64 : 128) / output_bytes; is_slab(staging) && t.slab_columns >= 16;
         t.slab_columns /= 2) {
      if (c.columns % t.slab_columns != 0 || (form.groups > 1 && form.group_out() % t.slab_columns != 0) ||
          !shape_slab(t, rows))
        continue;
      const int in_tile = c.columns / t.slab_columns;
      // A short sum needs little of the other buffers, and leaves the outputs little time to drain.
      const int wanted =
          std::clamp(steps <= 16 ? 128 : 64 * 1024 / t.teams / t.slabs.stride, 1,
                     lesser(steps <= 16 ? 2 * in_tile / t.teams : in_tile, (ConvSm90Config::kMaxStages - 1) / t.teams));
      for (t.slabs.count = wanted; t.slabs.count >= lesser(in_tile, 2); --t.slabs.count) {
        if (choose_buffers(t) && (t.slabs.count <= 2 || steps <= 16 || t.weight_stages >= 3)) return true;
      }
    }
    t.slab = Access::elements;
    t.slabs = {};
    return choose_buffers(t);
  }

  bool choose_mirror(ConvTiling& t) const {
    const auto [layout, bytes] = mirror.layout_of(t.box, lesser(t.config.columns, form.group_out()));
    t.slab = staging;
    t.runs = layout.run_count;
    t.slabs.stride = round_up(bytes, kTileAlignment);
    for (t.slabs.count = steps <= 16 && !t.consumers_move ? 2 : 1; t.slabs.count > 0; --t.slabs.count) {
      if (choose_buffers(t)) return true;
    }
    return false;
  }

  bool shape_slab(ConvTiling& t, int rows) const {
    const int width = t.box[3];
    const int column_bytes = t.slab_columns * output_bytes;
    SlabLayout& s = t.slabs;
    s.bytes = t.box[0] * t.box[1] * t.box[2] * width * column_bytes;
    if (staging == Access::slab_channels_last) {
      if (width > kMaxBox && width % 16 != 0) return false;
      s.piece_width = width > kMaxBox ? width / 2 : width;
      s.piece_stride = s.piece_width.value * column_bytes;
      s.stride = rows * column_bytes;
      return true;
    }
    // Rows past the box are written too, so each piece has room for their lines.
    s.piece_width = width * output_bytes % kPanelBytes == 0 ? kPanelBytes / output_bytes : width;
    const int run_bytes = s.piece_width.value * output_bytes;
    s.swizzle_mask = run_bytes == 32 || run_bytes == 64 || run_bytes == 128 ? run_bytes - 16 : 0;
    s.piece_stride = round_up(ceil_div(rows, width) * s.piece_width.value * column_bytes, kTileAlignment);
    s.stride = width / s.piece_width.value * s.piece_stride;
    return s.piece_width.value <= kMaxBox;
  }

  bool choose_buffers(ConvTiling& t) const {
    const ConvSm90Config& c = t.config;
    t.patch_stride =
        round_up(greater(t.patch_rows(), c.gathers ? 0 : 64 * c.strips * t.consumers) * c.chunk_bytes, kTileAlignment);
    const int room = gpu.shared_bytes - ConvSm90Config::kBarrierBytes - t.teams * t.slabs.count * t.slabs.stride -
                     (transposes ? 2 * t.patch_stride : 0);
    // Both rings reach about equally far ahead.
    const int stages_in_patch = c.patch_taps / c.stage_taps;
    const int patches =
        std::clamp(room / (t.patch_stride + stages_in_patch * c.stage_bytes()), 2, ConvSm90Config::kMaxStages);
    t.weight_stages = lesser((room - patches * t.patch_stride) / c.stage_bytes(), ConvSm90Config::kMaxStages);
    t.patch_stages = transposes ? 2 : patches;
    t.raw_stages = transposes ? patches : 0;
    if (t.weight_stages < 0) return false;
    if (c.one_ring()) t.weight_stages = t.patch_stages = lesser(t.weight_stages, patches);
    return t.weight_stages >= lesser(stages_in_patch + 1, 3);
  }

  std::optional<Shortlist> shortlists_[4][4];  ///< By the axes with a halo, and the rows from 64 to 512.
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

ConvTiling choose_tiling(const ConvProblem& problem, const ConvForm& form, Reading reading, const GpuInfo& gpu,
                         double limit) {
  return Search(problem, form, reading, gpu).run(limit);
}

}  // namespace fusium::cuda::sm90

// The matrix product of a patch and panels of weights. It takes every problem, and is the choice for most.
//
// A patch and the sums share L2. Each piece of a panel stays in L1 while all of the box's pixels go past it.
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/amx.hpp"
#include "cpu/conv_method.hpp"
#include "cpu/panels.hpp"

namespace fusium::cpu {
namespace {

constexpr i64 kMostPixels = 3 << 10;
/// Bounds a panel that is packed on the way.
constexpr i64 kMostDepth = 2304;
constexpr i64 kMostOffsets = 1 << 15;
/// With no more boxes than this, packing a panel for each into L1 is cheaper than a trip of all weights through memory.
constexpr i64 kFewBoxes = 3;

/// For a patch, and again for the sums. AVX-512 comes with 1 MB of L2, and AMX with 2 MB.
i64 block_bytes(const ProductKernels& kernels) { return (kernels.amx() ? 800 : kernels.lanes >= 16 ? 352 : 224) << 10; }

/// The steps that are summed in registers: 24 KB of AVX2's weights. Starting again from zero also keeps long sums
/// accurate.
i64 most_steps(const ProductKernels& kernels) {
  return kernels.amx() ? 768 : kernels.panel == 3 * kernels.lanes ? 256 : 384;
}

ProductKernels kernels_for(const ConvProblem& p) {
  ProductKernels kernels = product_kernels(p.dtype(), p.in_channels() % 2 == 0);
  // With fewer channels, AMX would multiply little but zeros.
  if (kernels.amx()) return p.in_channels() < 6 ? product_kernels(p.dtype(), false) : kernels;
  // A last panel of one vector takes nearly as long as one of two.
  const int vectors = ceil_div(p.out_channels(), kernels.lanes);
  if (kernels.panel == 2 * kernels.lanes && vectors % 2 == 1 && vectors % 3 != 1 && vectors < 16) {
    kernels.panel = 3 * kernels.lanes;
    kernels.tile_rows = 4;
  }
  return kernels;
}

/// Whether the only post-op is a bias that the kernel can start its sums from.
bool starts_from_bias(const ConvProblem& p, const ProductKernels& kernels) {
  if (p.post.size() != 1 || kernels.amx()) return false;
  const PostStep& step = p.post[0];
  return step.kind == PostKind::add && step.form == PostForm::value && step.a == 1 &&
         step.other.dtype == sum_type(p.dtype()) && pixel_strides(step.other) == Pixels{} &&
         step.other.strides[ConvProblem::kChannel] == 1;
}

/// The words of a pixel.
i64 words_of(const ConvProblem& p, const ProductKernels& kernels) { return p.in_channels() / (kernels.pairs ? 2 : 1); }

bool packs_ahead(const ConvProblem& p, const Blocking& blocking) {
  return p.constant != nullptr || blocking.pixels.count() > kFewBoxes || mixes_phases(p);
}

/// Whether x is a patch as it lies: a matrix of the kernel's words, whose boxes a Row can span, and whose rows do not
/// all fall into one set of L1. AMX needs whole squares, in whole cache lines.
bool reads_in_place(const ConvProblem& p, const ProductKernels& kernels, const Blocking& b) {
  const i64 pitch = p.x.strides[ConvProblem::kWidth];
  const i64 bytes = pitch * static_cast<i64>(size_of(p.dtype()));
  const bool has_words = kernels.pairs ? bytes % 4 == 0 && p.x.alignment >= 4 : p.dtype() == sum_type(p.dtype());
  if (kernels.amx() && (p.in_channels() % (2 * kAmxSide) != 0 || bytes % 64 != 0 ||
                        b.pixels.box[ConvProblem::kWidth] < kAmxSide || (bytes % 2048 == 0 && b.range > 128)))
    return false;
  return has_words && p.pointwise() && p.x.strides[ConvProblem::kChannel] == 1 &&
         p.x.elements() == p.x.shape[ConvProblem::kWidth] * p.x.shape[ConvProblem::kChannel] && pitch > 0 &&
         pitch <= std::numeric_limits<int>::max() / kMostPixels && bytes % 4096 != 0;
}

Pitches patch_pitches(const ConvProblem& p, const ProductKernels& kernels, const Blocking& b, const Patch& patch) {
  if (reads_in_place(p, kernels, b))
    return {.pixel = p.x.strides[ConvProblem::kWidth] / (kernels.pairs ? 2 : 1), .channel = 1};
  // Too few channels to fill a vector are staged faster as planes, if that is how x has them.
  const bool planes = p.in_channels() < kernels.lanes && p.x.strides[ConvProblem::kWidth] == 1 && !kernels.pairs;
  if (planes) return {.pixel = 1, .channel = patch.pixels()};
  // Steps go from segment to segment, and many of those must not share a few sets of L1.
  const i64 pitch = staggered(round_up(b.chunk, kernels.unit));
  const bool crowded = !kernels.amx() && patch.segments() > 4 && patch.pixels() / patch.segments() * pitch % 256 == 0;
  return {.pixel = crowded ? b.chunk | 1 : pitch, .channel = 1};
}

class Direct final : public ConvMethod {
 public:
  Direct(const ConvProblem& p, const Blocking& blocking, const ProductKernels& kernels, bool ahead, bool may_write_y)
      : kernels_(kernels),
        patch_(p, blocking.pixels.box),
        packer_(p, patch_, kernels.pairs, kernels.unit),
        type_(sum_type(p.dtype())),
        panels_{p.groups(), p.out_channels(), kernels.lanes, kernels.panel},
        // Where the weight's rows run along the output channels, a single panel would read a scrap of each.
        pieces_{.shape = {panels_.count(), packer_.inputs()},
                .box = p.weight.strides[ConvProblem::kOut] == 1 ? Grid<2>::Index{16, 32}
                                                                : Grid<2>::Index{1, packer_.inputs()}},
        chunk_(round_up(blocking.chunk, kernels.unit)),
        channel_stride_(p.x.strides[ConvProblem::kChannel] * (kernels_.pairs ? 2 : 1)),
        y_strides_(pixel_strides(p.y)),
        words_(words_of(p, kernels)),
        in_place_(reads_in_place(p, kernels, blocking)),
        pitches_(patch_pitches(p, kernels, blocking, patch_)),
        patch_elements_(in_place_ ? 0 : patch_.pixels() * greater(pitches_.pixel, chunk_)),
        offsets_(tap_offsets(packer_.taps(), chunk_, pitches_, kernels.unit)) {
    const i64 pixels = blocking.pixels.box_volume();
    patch_at_ = scratch.reserve(patch_elements_ + (kernels.unit - 1) * pitches_.pixel, size_of(type_));
    writes_y = may_write_y && can_sum_in_y(p, p.out_channels(), kernels.lanes);
    adds_bias = writes_y && starts_from_bias(p, kernels);
    sums_at_ = scratch.reserve(writes_y ? 0 : pixels * sum_pitch(blocking.range), size_of(type_));
    rows_at_ = scratch.reserve(pixels, sizeof(Row));
    if (ahead) {
      packing = {.format = packer_.format("panels", kernels_.panel, kernels_.lanes),
                 .pieces = pieces_.count(),
                 .elements = panels_.total_width() * packer_.depth()};
    } else {
      panel_at_ = scratch.reserve(chunk_ * packer_.taps().phases[0].count * panels_.at(0).width, size_of(type_));
    }
  }

  void pack(i64 piece, Elements weight, Elements packed) const override {
    const auto [first, size] = pieces_.at(piece);
    for (i64 index = first[0]; index < first[0] + size[0]; ++index) {
      const Panel panel = panels_.at(index);
      packer_.pack(weight, panel, first[1], size[1], packed + panels_.start(panel) * packer_.depth());
    }
  }

  void compute(const ConvTask& task, Block& block) const override {
    Elements patch{task.scratch + patch_at_, type_};
    const Elements sums = writes_y ? task.y + (dot(task.box.origin, y_strides_) + block.origin[ConvProblem::kChannel])
                                   : Elements{task.scratch + sums_at_, type_};
    auto* const rows = reinterpret_cast<Row*>(task.scratch + rows_at_);
    const Pixels strides = writes_y ? y_strides_ : dense_strides(task.box.size, sum_pitch(task.channels));
    set_sums(block, sums, strides, 1);
    if (patch_.has_gaps()) std::memset(sums.data, 0, task.box.size[0] * strides[0] * size_of(type_));
    patch_.clear(task.box, patch, patch_elements_, task.last_box);

    // Into y there is one phase, whose rows follow from the size of the box.
    const bool listed = writes_y && task.last_box && task.last_box->size == task.box.size;
    const AmxScope scope(kernels_.amx());
    for (i64 input = 0; input < words_; input += chunk_) {
      const Elements x = task.x + (task.group * words_ + input) * channel_stride_;
      if (in_place_) {
        patch = Elements{x.data, type_} + task.box.origin[ConvProblem::kWidth] * pitches_.pixel;
      } else if (!task.same_input || chunk_ < words_) {
        const i64 words = lesser(chunk_, words_ - input);
        if (words % kernels_.unit != 0) std::memset(patch.data, 0, patch_elements_ * size_of(type_));
        patch_.stage(task.box, x, words, kernels_.pairs, patch, pitches_);
      }
      for (const Phase& phase : packer_.taps().phases) {
        const int count = listed ? static_cast<int>(task.box.volume())
                                 : patch_.list_rows(patch_.outputs(task.box, phase), pitches_.pixel, strides, rows);
        if (count == 0) continue;
        multiply(task, phase, input,
                 {.x = patch,
                  .rows = rows,
                  .row_count = count,
                  .offsets = &offsets_[phase.begin * chunk_],
                  .steps = 0,
                  .weights = {},
                  .sums = sums,
                  .x_pitch = static_cast<int>(pitches_.pixel),
                  .x_ends = in_place_});
      }
    }
  }

 private:
  [[nodiscard]] i64 sum_pitch(i64 channels) const { return staggered(round_up(channels, kernels_.lanes)); }

  /// In the packed weight.
  [[nodiscard]] i64 start_of(const Panel& panel, const Phase& phase, i64 input) const {
    return panels_.start(panel) * packer_.depth() +
           (phase.begin * packer_.inputs() + input * phase.count) * panel.width;
  }

  /// One chunk of one phase, against each of the task's panels.
  void multiply(const ConvTask& task, const Phase& phase, i64 input, const Product& whole) const {
    const i64 inputs = lesser(chunk_, packer_.inputs() - input);
    const i64 depth = inputs * phase.count;
    const i64 steps = even_piece(depth, most_steps(kernels_), kernels_.unit);
    for (i64 channel = 0; channel < task.channels; channel += kernels_.panel) {
      const Panel panel = panels_.at(task.group, task.channel + channel);
      Elements weights{task.scratch + panel_at_, type_};
      Elements next_panel = weights;
      if (task.packed.data == nullptr) {
        packer_.pack(task.weight, panel, phase, input, inputs, weights);
      } else {
        weights = task.packed + start_of(panel, phase, input);
        next_panel = weights + packer_.depth() * panel.width;
      }
      Product product = whole;
      product.sums = whole.sums + channel;
      if (adds_bias) product.bias = (task.bias + panel.first_output).data;
      for (i64 step = 0; step < depth; step += steps) {
        product.offsets = whole.offsets + step;
        product.steps = static_cast<int>(lesser(steps, depth - step));
        product.weights = weights + step * panel.width;
        const Elements next = step + steps < depth ? product.weights + steps * panel.width : next_panel;
        kernels_.multiply(product, static_cast<int>(panel.width) / kernels_.lanes, input + step > 0, next.data);
      }
    }
  }

  ProductKernels kernels_;
  Patch patch_;
  PanelPacker packer_;
  DType type_;
  PanelGrid panels_;
  Grid<2> pieces_;  ///< Panels by input channels.
  i64 chunk_;
  i64 channel_stride_;
  Pixels y_strides_;
  i64 words_;
  bool in_place_;
  Pitches pitches_;
  i64 patch_elements_;
  std::vector<int> offsets_;
  i64 patch_at_ = 0;
  i64 sums_at_ = 0;
  i64 rows_at_ = 0;
  i64 panel_at_ = 0;
};

double cycles_of(const ConvProblem& p, const ProductKernels& kernels, const Blocking& b, const Patch& patch,
                 int threads) {
  const double inputs = round_up(words_of(p, kernels), kernels.unit);
  const double chunks = std::ceil(inputs / b.chunk);
  const double vectors = ceil_div(b.range, kernels.lanes);
  double phases = 1;
  double rows = 1;  // In a phase.
  for (int i = 0; i < 4; ++i) {
    phases *= lesser<i64>(patch.axis(i).phases(), b.pixels.box[i]);
    rows *= ceil_div(b.pixels.box[i], patch.axis(i).output_step());
  }
  const double depth =
      inputs * p.taps() * phases / (patch.axis(1).phases() * patch.axis(2).phases() * patch.axis(3).phases());
  if (kernels.amx()) {
    // Its squares also cover what lies between the lines of a box.
    const i64 width = ceil_div(b.pixels.box[3], patch.axis(3).output_step());
    rows = rows / width * lesser(patch.axis(3).length, round_up(width, kAmxSide));
  }
  const double pieces = phases * chunks * std::ceil(depth / phases / chunks / most_steps(kernels));
  double products = cost::products(kernels, rows, b.range, depth, pieces);
  if (kernels.amx()) {
    // It waits for every line that it stores to, so it gains from sums that fit L1, and loses much if L2 overflows.
    const double sum_bytes = b.pixels.box_volume() * vectors * 64;
    const double block = sum_bytes + patch.volume() * b.chunk * sizeof(float);
    products += rows * vectors * pieces * (sum_bytes > 32 << 10 ? 4 : 0);
    products *= 1 + 0.2 * block / (1 << 20);
  }
  const double bytes = depth * vectors * kernels.lanes * static_cast<double>(size_of(sum_type(p.dtype())));
  const double multiplying = packs_ahead(p, b)
                                 ? cost::streaming(products, bytes, bytes * b.ranges() * b.groups, threads)
                                 : products + depth * vectors * 2 * cost::kTranspose;
  // Each piece of a row begins with a wait for memory.
  const double copying = reads_in_place(p, kernels, b) ? 0 : inputs / kernels.lanes * cost::stage(p, kernels.lanes);
  const double staging = patch.volume() *
                         (copying + inputs * 3 * cost::shared_byte(threads) + (chunks - 1) * cost::kCall + 2) /
                         (chunks > 1 ? 1 : lesser<double>(b.ranges(), b.rounds(threads)));
  const bool finished = can_sum_in_y(p, p.out_channels(), kernels.lanes) && b.range == b.channels &&
                        (p.post.empty() || starts_from_bias(p, kernels));
  const double finishing = finished ? 0 : cost::finish(p, b, kernels.lanes);
  const double packing =
      p.constant == nullptr && packs_ahead(p, b) ? depth * vectors * b.ranges() * b.groups * 3 * cost::kTranspose : 0;
  return packing / threads + b.rounds(threads) * (multiplying + staging + finishing + cost::kTask * phases);
}

/// The most input channels in a chunk, whatever room the patch has.
i64 most_inputs(const ConvProblem& p, const Patch& patch) {
  i64 taps = 1;  // In the largest phase.
  for (int i = 1; i < 4; ++i) taps *= ceil_div(patch.axis(i).axis.taps, patch.axis(i).tap_step());
  return lesser(kMostDepth / taps, kMostOffsets / p.taps());
}

Blocking plan(const ConvProblem& p, int threads) {
  const ProductKernels kernels = kernels_for(p);
  const auto word = static_cast<i64>(size_of(sum_type(p.dtype())));
  const i64 inputs = round_up(words_of(p, kernels), kernels.unit);
  const i64 room = block_bytes(kernels);
  const i64 narrowest = lesser<i64>(kernels.panel, round_up(p.out_channels(), kernels.lanes));
  Blocking best;
  i64 last_volume = 0;
  for (i64 pixels = kMostPixels; pixels > 0; pixels /= 2) {
    Blocking b{.pixels = pixel_grid(p, pixels, 256), .groups = p.groups(), .channels = p.out_channels()};
    const i64 volume = b.pixels.box_volume();
    if (std::exchange(last_volume, volume) == volume || volume * narrowest * word > room) continue;
    const Patch patch(p, b.pixels.box);
    const auto fitting = static_cast<i64>(room / (patch.volume() * word));
    if (fitting < kernels.unit && volume > 1) continue;
    const i64 most = lesser(fitting, most_inputs(p, patch));
    b.chunk = most >= inputs ? inputs : even_piece(inputs, most, most >= 16 ? 16 : kernels.unit);
    const double before = best.cycles;
    for (i64 range = room / (volume * word);; range = b.range / 2) {
      b.range = lesser(even_piece(b.channels, range, kernels.panel), b.channels);
      b.cycles = cycles_of(p, kernels, b, patch, threads);
      if (b.cycles < best.cycles) best = b;
      if (b.range <= kernels.panel || (b.tasks() >= 16 * threads && !kernels.amx())) break;
    }
    if (best.cycles == before && b.pixels.count() >= 16 * threads && b.chunk == inputs && !kernels.amx()) break;
  }
  return best;
}

std::unique_ptr<ConvMethod> make(const ConvProblem& p, const Blocking& blocking) {
  return std::make_unique<Direct>(p, blocking, kernels_for(p), packs_ahead(p, blocking), true);
}

}  // namespace

const ConvAlgorithm kDirect{.plan = plan, .make = make};

std::unique_ptr<ConvMethod> make_unpacked_direct(const ConvProblem& problem, const Blocking& blocking) {
  return std::make_unique<Direct>(problem, blocking, product_kernels(problem.dtype(), false), false, false);
}

}  // namespace fusium::cpu

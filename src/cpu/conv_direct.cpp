// The matrix product of a patch and panels of weights. It takes every problem, and is the choice for most.
//
// A patch and the sums share L2. Each piece of a panel stays in L1 while all of the box's pixels go past it.
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/conv_method.hpp"
#include "cpu/panels.hpp"

namespace fusium::cpu {
namespace {

constexpr i64 kMostPixels = 3 << 10;
constexpr i64 kPatchBytes = 224 << 10;
constexpr i64 kSumBytes = 224 << 10;
/// The steps that are summed in registers: 24 KB of AVX2's weights. Starting again from zero also keeps long sums
/// accurate.
constexpr i64 kMostSteps = 384;
/// Bounds a panel that is packed on the way.
constexpr i64 kMostDepth = 2304;
constexpr i64 kMostOffsets = 1 << 15;
/// With no more boxes than this, packing a panel for each into L1 is cheaper than a trip of all weights through memory.
constexpr i64 kFewBoxes = 3;

ProductKernels kernels_for(const ConvProblem& p) { return product_kernels(p.dtype(), p.in_channels() % 2 == 0); }

bool packs_ahead(const ConvProblem& p, const Blocking& blocking) {
  return p.constant != nullptr || blocking.pixels.count() > kFewBoxes;
}

/// Whether x is a patch as it lies: a matrix of the sum type, whose boxes a Row can span, and whose rows do not all
/// fall into one set of L1.
bool reads_in_place(const ConvProblem& p) {
  const i64 pitch = p.x.strides[ConvProblem::kWidth];
  return p.pointwise() && p.dtype() == sum_type(p.dtype()) && p.x.strides[ConvProblem::kChannel] == 1 &&
         p.x.elements() == p.x.shape[ConvProblem::kWidth] * p.x.shape[ConvProblem::kChannel] &&
         pitch <= std::numeric_limits<int>::max() / kMostPixels && pitch * size_of(p.dtype()) % 4096 != 0;
}

Pitches patch_pitches(const ConvProblem& p, const ProductKernels& kernels, const Patch& patch, i64 chunk) {
  if (reads_in_place(p)) return {.pixel = p.x.strides[ConvProblem::kWidth], .channel = 1};
  // Too few channels to fill a vector are staged faster as planes, if that is how x has them.
  const bool planes = p.in_channels() < kernels.lanes && p.x.strides[ConvProblem::kWidth] == 1 && !kernels.pairs;
  return planes ? Pitches{.pixel = 1, .channel = patch.pixels()} : Pitches{.pixel = staggered(chunk), .channel = 1};
}

class Direct final : public ConvMethod {
 public:
  Direct(const ConvProblem& p, const Blocking& blocking, const ProductKernels& kernels, bool ahead)
      : kernels_(kernels),
        patch_(p, blocking.pixels.box),
        packer_(p, patch_, kernels_.pairs),
        type_(sum_type(p.dtype())),
        panels_{p.groups(), p.out_channels(), kernels.lanes, kernels.panel},
        chunk_(blocking.chunk),
        channel_stride_(p.x.strides[ConvProblem::kChannel] * (kernels_.pairs ? 2 : 1)),
        in_place_(reads_in_place(p)),
        pitches_(patch_pitches(p, kernels, patch_, chunk_)),
        patch_elements_(in_place_ ? 0 : patch_.pixels() * greater(pitches_.pixel, chunk_)),
        offsets_(tap_offsets(packer_.taps(), chunk_, pitches_)) {
    const i64 pixels = blocking.pixels.box_volume();
    patch_at_ = scratch.reserve(patch_elements_, size_of(type_));
    sums_at_ = scratch.reserve(pixels * sum_pitch(blocking.range), size_of(type_));
    rows_at_ = scratch.reserve(pixels, sizeof(Row));
    if (ahead) {
      packing = {.format = packer_.format("panels", kernels_.panel, kernels_.lanes),
                 .pieces = panels_.count(),
                 .elements = panels_.total_width() * packer_.depth()};
    } else {
      panel_at_ = scratch.reserve(chunk_ * packer_.taps().phases[0].count * panels_.at(0).width, size_of(type_));
    }
  }

  void pack(i64 piece, Elements weight, Elements packed) const override {
    const Panel panel = panels_.at(piece);
    packer_.pack(weight, panel, packed + panels_.start(panel) * packer_.depth());
  }

  void compute(const ConvTask& task, Block& block) const override {
    Elements patch{task.scratch + patch_at_, type_};
    const Elements sums{task.scratch + sums_at_, type_};
    auto* const rows = reinterpret_cast<Row*>(task.scratch + rows_at_);
    const Pixels strides = dense_strides(task.box.size, sum_pitch(task.channels));
    set_sums(block, sums, strides, 1);
    if (patch_.has_gaps()) std::memset(sums.data, 0, task.box.size[0] * strides[0] * size_of(type_));
    if (!task.same_box) patch_.clear(task.box, patch, patch_elements_);

    const i64 inputs = packer_.inputs();
    for (i64 input = 0; input < inputs; input += chunk_) {
      const Elements x = task.x + (task.group * inputs + input) * channel_stride_;
      if (in_place_) {
        patch = x + task.box.origin[ConvProblem::kWidth] * pitches_.pixel;
      } else if (!task.same_input || chunk_ < inputs) {
        patch_.stage(task.box, x, lesser(chunk_, inputs - input), kernels_.pairs, patch, pitches_);
      }
      for (const Phase& phase : packer_.taps().phases) {
        const int count = patch_.list_rows(patch_.outputs(task.box, phase), pitches_.pixel, strides, rows);
        if (count == 0) continue;
        multiply(task, phase, input,
                 {.x = patch,
                  .rows = rows,
                  .row_count = count,
                  .offsets = &offsets_[phase.begin * chunk_],
                  .steps = 0,
                  .weights = {},
                  .sums = sums});
      }
    }
  }

 private:
  [[nodiscard]] i64 sum_pitch(i64 channels) const { return staggered(round_up(channels, kernels_.lanes)); }

  /// One chunk of one phase, against each of the task's panels.
  void multiply(const ConvTask& task, const Phase& phase, i64 input, const Product& whole) const {
    const i64 inputs = lesser(chunk_, packer_.inputs() - input);
    const i64 depth = inputs * phase.count;
    const i64 steps = even_piece(depth, kMostSteps);
    const i64 first_row = phase.begin * packer_.inputs() + input * phase.count;
    for (i64 channel = 0; channel < task.channels; channel += kernels_.panel) {
      const Panel panel = panels_.at(task.group, task.channel + channel);
      Elements weights{task.scratch + panel_at_, type_};
      Elements next_panel = weights;
      if (task.packed.data == nullptr) {
        packer_.pack(task.weight, panel, phase, input, inputs, weights);
      } else {
        weights = task.packed + (panels_.start(panel) * packer_.depth() + first_row * panel.width);
        next_panel = weights + packer_.depth() * panel.width;
      }
      Product product = whole;
      product.sums = whole.sums + channel;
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
  i64 chunk_;
  i64 channel_stride_;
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
  const double inputs = kernels.pairs ? p.in_channels() / 2.0 : p.in_channels();
  const double chunks = std::ceil(inputs / b.chunk);
  const double vectors = ceil_div(b.range, kernels.lanes);
  const double panels = ceil_div(b.range, kernels.panel);
  double phases = 1;
  double rows = 1;  // In a phase.
  for (int i = 0; i < 4; ++i) {
    phases *= lesser<i64>(patch.axis(i).phases(), b.pixels.box[i]);
    rows *= ceil_div(b.pixels.box[i], patch.axis(i).output_step());
  }
  const double depth =
      inputs * p.taps() * phases / (patch.axis(1).phases() * patch.axis(2).phases() * patch.axis(3).phases());
  const double tiles = std::ceil(rows / kernels.tile_rows) * panels;
  const double products = depth * greater(rows * vectors * cost::kMultiplyAdd, tiles * cost::kLatency) +
                          tiles * phases * chunks * std::ceil(depth / phases / chunks / kMostSteps) * cost::kCall;
  const double bytes = depth * vectors * kernels.lanes * static_cast<double>(size_of(sum_type(p.dtype())));
  const double multiplying = packs_ahead(p, b) ? cost::streaming(products, bytes, bytes * b.ranges() * b.groups)
                                               : products + depth * vectors * 2 * cost::kTranspose;
  // Each piece of a row begins with a wait for memory.
  const double staging = patch.volume() *
                         (inputs / kernels.lanes * cost::stage(p, kernels.lanes) + (chunks - 1) * cost::kCall + 2) /
                         (chunks > 1 ? 1 : lesser<double>(b.ranges(), b.rounds(threads)));
  const double finishing = cost::finish(p, b, kernels.lanes);
  const double packing =
      p.constant == nullptr && packs_ahead(p, b) ? depth * vectors * b.ranges() * b.groups * 3 * cost::kTranspose : 0;
  return packing / threads + b.rounds(threads) * (multiplying + staging + finishing + cost::kTask * phases);
}

/// The most input channels in a chunk, whatever room the patch has.
i64 most_inputs(const ConvProblem& p, const Blocking& b, const Patch& patch) {
  i64 taps = 1;  // In the largest phase.
  for (int i = 1; i < 4; ++i) taps *= ceil_div(patch.axis(i).axis.taps, patch.axis(i).tap_step());
  // Where the weight's rows run along the output channels and reading it is all the cost, a chunk is as many rows as
  // the processor follows at once.
  const bool streams_rows =
      !packs_ahead(p, b) && p.weight.strides[ConvProblem::kOut] == 1 && b.pixels.box_volume() <= 16;
  return lesser((streams_rows ? 16 : kMostDepth) / taps, kMostOffsets / p.taps());
}

Blocking plan(const ConvProblem& p, int threads) {
  const ProductKernels kernels = kernels_for(p);
  const auto word = static_cast<i64>(size_of(sum_type(p.dtype())));
  const i64 inputs = p.in_channels() / (kernels.pairs ? 2 : 1);
  const i64 narrowest = lesser<i64>(kernels.panel, round_up(p.out_channels(), kernels.lanes));
  Blocking best;
  i64 last_volume = 0;
  for (i64 pixels = kMostPixels; pixels > 0; pixels /= 2) {
    Blocking b{.pixels = pixel_grid(p, pixels, 256), .groups = p.groups(), .channels = p.out_channels()};
    const i64 volume = b.pixels.box_volume();
    if (std::exchange(last_volume, volume) == volume || volume * narrowest * word > kSumBytes) continue;
    const Patch patch(p, b.pixels.box);
    const auto fitting = static_cast<i64>(kPatchBytes / (patch.volume() * word));
    if (fitting == 0 && volume > 1) continue;
    const i64 most = lesser(fitting, most_inputs(p, b, patch));
    b.chunk = most >= inputs ? inputs : even_piece(inputs, most, most >= 16 ? 16 : 1);
    const double before = best.cycles;
    for (i64 range = kSumBytes / (volume * word);; range = b.range / 2) {
      b.range = lesser(even_piece(b.channels, range, kernels.panel), b.channels);
      b.cycles = cycles_of(p, kernels, b, patch, threads);
      if (b.cycles < best.cycles) best = b;
      if (b.range <= kernels.panel || b.tasks() >= 16 * threads) break;
    }
    if (best.cycles == before && b.pixels.count() >= 16 * threads && b.chunk == inputs) break;
  }
  return best;
}

std::unique_ptr<ConvMethod> make(const ConvProblem& p, const Blocking& blocking) {
  return std::make_unique<Direct>(p, blocking, kernels_for(p), packs_ahead(p, blocking));
}

}  // namespace

const ConvAlgorithm kDirect{.plan = plan, .make = make};

std::unique_ptr<ConvMethod> make_unpacked_direct(const ConvProblem& problem, const Blocking& blocking) {
  return std::make_unique<Direct>(problem, blocking, product_kernels(problem.dtype(), false), false);
}

}  // namespace fusium::cpu

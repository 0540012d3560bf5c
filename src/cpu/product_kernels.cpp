#include "cpu/product_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/product_kernels.cpp"
#include <hwy/foreach_target.h>

#include <numeric>
#include <utility>

#include "cpu/amx.hpp"
#include "cpu/microkernel-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

/// Each row needs an address register.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kAccumulators / kTileRows;

template <class Real>
constexpr int kLanesOf = static_cast<int>(hn::MaxLanes(hn::ScalableTag<Real>()));

/// Makes the compiler hold a pointer as it is, where it would add up its parts again at each use.
template <class T>
HWY_INLINE void keep_address(T*& pointer) {
  asm("" : "+r"(pointer));
}

/// The size of the next tile, such that the last ones are equal: a small one has too few sums to hide their latency.
template <int kMost>
HWY_INLINE int next_tile(int left) {
  return left > 3 * kMost ? kMost : left > 2 * kMost ? ceil_div(left, 3) : left > kMost ? ceil_div(left, 2) : left;
}

/// The array of entry<1>(), ..., entry<kCount>().
template <int kCount, class Entry>
constexpr auto table_of(const Entry& entry) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{entry.template operator()<kIndex + 1>()...};
  }(std::make_integer_sequence<int, kCount>());
}

template <class Real, Words32 kKind, int kRows, int kVectors>
HWY_INLINE void multiply_tile(const Product& p, const Row* rows, bool add, const std::byte*& next, i64 next_step) {
  const hn::ScalableTag<Real> tag;
  constexpr int kWidth = kVectors * kLanesOf<Real>;
  const Real* x[kRows];
  FUSIUM_UNROLL
  for (int row = 0; row < kRows; ++row) {
    x[row] = p.x.as<Real>() + rows[row].x;
    keep_address(x[row]);
  }
  Tile<kRows, kVectors, kKind, Real> tile;
  const Real* weights = p.weights.as<Real>();
  const int* const end = p.offsets + p.steps;
  // Unrolled by GCC, the loop moves sums between registers and runs a fifth slower.
#pragma GCC unroll 1
  for (const int* offset = p.offsets; offset != end; ++offset, weights += kWidth, next += next_step) {
    const i64 at = *offset;
    __builtin_prefetch(next, 0, 2);
    tile.add_step([&](int row) FUSIUM_LAMBDA { return x[row][at]; }, weights);
  }

  Real* sums[kRows];
  FUSIUM_UNROLL
  for (int row = 0; row < kRows; ++row) sums[row] = p.sums.as<Real>() + rows[row].sum;
  if (add) {
    tile.for_each([&](int row, int vector) FUSIUM_LAMBDA {
      tile.sums[row][vector] = hn::Add(tile.sums[row][vector], hn::LoadU(tag, sums[row] + vector * kLanesOf<Real>));
    });
  } else if (const auto* const bias = reinterpret_cast<const Real*>(p.bias)) {
    tile.for_each([&](int row, int vector) FUSIUM_LAMBDA {
      tile.sums[row][vector] = hn::Add(tile.sums[row][vector], hn::LoadU(tag, bias + vector * kLanesOf<Real>));
    });
  }
  tile.for_each([&](int row, int vector)
                    FUSIUM_LAMBDA { hn::StoreU(tile.sums[row][vector], tag, sums[row] + vector * kLanesOf<Real>); });
}

/// A run of whole tiles. It returns how far the fetching has come.
template <class Real, Words32 kKind, int kRows, int kVectors>
HWY_NOINLINE const std::byte* multiply_tiles(const Product& product, const Row* rows, const Row* end, bool add,
                                             const std::byte* next, i64 next_step) {
  // A short sum is over before memory has taken its results.
  constexpr int kAhead = 4 * kRows;
  constexpr int kLines = ceil_div(kVectors * kLanes, 16);
  const bool brief = product.steps <= 32;
  for (; rows != end; rows += kRows) {
    if (brief && end - rows >= kAhead + kRows) {
      for_each_pair<kRows, kLines>([&](int row, int line) FUSIUM_LAMBDA {
        if (line == 0) __builtin_prefetch(product.x.as<Real>() + rows[kAhead + row].x);
        __builtin_prefetch((product.sums.as<Real>() + rows[kAhead + row].sum) + line * (64 / sizeof(Real)), 1);
      });
    }
    multiply_tile<Real, kKind, kRows, kVectors>(product, rows, add, next, next_step);
  }
  return next;
}

template <class Real, Words32 kKind>
void multiply(const Product& p, int vectors, bool add, const std::byte* next) {
  static constexpr auto kTiles = table_of<greater(kTileVectors, 3)>([]<int kVectors>() {
    return table_of<kTileRows>(
        []<int kRows>() { return &multiply_tiles<Real, kKind, lesser(kRows, kMaxRows<kVectors>), kVectors>; });
  });
  // Tiles differ by at most a row: a small one has too few sums to hide their latency.
  const int tiles = vectors > kTileVectors ? ceil_div(p.row_count, kMaxRows<3>) : ceil_div(p.row_count, kTileRows);
  const int rows = p.row_count / tiles;
  const Row* const smaller = p.rows + p.row_count % tiles * (rows + 1);
  // They share the fetching, each at most a line in a step.
  const int next_step = next == nullptr ? 0 : lesser(ceil_div(vectors * kLanes * int{sizeof(float)}, tiles), 64);
  if (next == nullptr) next = p.weights.data;
  if (smaller != p.rows) next = kTiles[vectors - 1][rows](p, p.rows, smaller, add, next, next_step);
  kTiles[vectors - 1][rows - 1](p, smaller, p.rows + p.row_count, add, next, next_step);
}

template <Words32 kKind>
void gather(const float* source, std::span<const int> offsets, int steps, int vectors, float* target) {
  static constexpr std::array<float, kTileVectors * kLanes> kZeros{};
  const auto from = [&](i64 i) FUSIUM_LAMBDA { return i < std::ssize(offsets) ? source + offsets[i] : kZeros.data(); };
  for (i64 step = 0; step < steps; ++step) {
    const float* const first = from(kKind == Words32::pairs ? 2 * step : step);
    const float* const second = kKind == Words32::pairs ? from(2 * step + 1) : first;
    FUSIUM_UNROLL
    for (int i = 0; i < kTileVectors * kLanes; i += kLanes) {
      if (i == vectors * kLanes) break;
      store(kKind == Words32::pairs ? make_pairs(load(first + i), load(second + i)) : load(first + i), target + i);
    }
    target += vectors * kLanes;
  }
}

enum class LineKind : u8 { vector_weights, scalar_weights, indirect };

template <class Real, LineKind kKind>
using PixelOf = std::conditional_t<kKind == LineKind::indirect, const Real*, Real>;

/// The vectors of channels that share a pointer's load, where there are registers for them.
template <int kRun>
constexpr int kPointerVectors = kRun <= 3 && HWY_REGISTERS >= 32 ? 2 : 1;

/// Without runs, a tile of pointers is bound by its loads. A short and deep one reads memory more nearly in order.
constexpr int kShortTile = 4;
constexpr int kDeepTile = 3;

/// Calls body<vectors>(first vector, load, store) for a pixel's `channels`. No access goes past the last of them.
template <class Real, int kMostVectors, class Body>
HWY_INLINE void cover_channels(int channels, const Body& body) {
  using Tag = hn::ScalableTag<Real>;
  const int whole = channels / kLanesOf<Real>;
  cover<kMostVectors>(0, whole, [&]<int kVectors>(int first) FUSIUM_LAMBDA {
    body.template operator()<kVectors>(
        first, [](const Real* at) FUSIUM_LAMBDA { return hn::LoadU(Tag(), at); },
        [](hn::Vec<Tag> values, Real* at) FUSIUM_LAMBDA { hn::StoreU(values, Tag(), at); });
  });
  if (const std::size_t rest = channels % kLanesOf<Real>; rest > 0) {
    body.template operator()<1>(
        whole, [rest](const Real* at) FUSIUM_LAMBDA { return hn::LoadN(Tag(), at, rest); },
        [rest](hn::Vec<Tag> values, Real* at) FUSIUM_LAMBDA { hn::StoreN(values, Tag(), at, rest); });
  }
}

template <class Real, LineKind kKind, int kRun, int kCount>
HWY_NOINLINE void lanewise_tile(const Product& p, const Line& line, const PixelOf<Real, kKind>* x, Real* target,
                                const std::byte*& next) {
  constexpr bool kScalarWeights = kKind == LineKind::scalar_weights;
  constexpr bool kIndirect = kKind == LineKind::indirect;
  constexpr int kWidth = kLanesOf<Real>;
  const hn::ScalableTag<Real> tag;
  // Constants where they can be: channel lanes go along a row of a plane.
  const i64 x_step = kScalarWeights ? line.x_step : kIndirect ? 1 : kWidth;
  const i64 run_step = kScalarWeights && kRun > 1 ? line.run_step : 1;
  const i64 sum_step = line.sum_step;
  const i64 weight_step = line.weight_step;
  const i64 next_step = kIndirect ? line.next_step : 0;
  const i64 steps = p.steps;
  const int* const offsets = p.offsets;
  const Real* weights = p.weights.as<Real>();
  constexpr int kMostVectors = !kIndirect ? 1 : kRun == 1 ? kDeepTile : kPointerVectors<kRun>;
  const auto multiply_vectors = [&]<int kVectors>(i64 first, [[maybe_unused]] const auto& load_at,
                                                  const auto& store_at) FUSIUM_LAMBDA {
    const i64 channel = first * kWidth;
    Tile<kCount, kVectors, Words32::floats, Real> tile;
    const i64 share = kCount * kVectors * next_step;
    i64 runs_left = run_step;  // Runs interleave; after those come the next.
#pragma GCC unroll 1
    for (i64 step = 0; step < steps; ++step) {
      // In one burst, a tile's fetching would fill the queue of misses and stall the loads.
      if (HWY_UNLIKELY(share > 0)) prefetch(std::exchange(next, next + share), share);
      const auto* inputs = x + offsets[step];
      hn::Vec<decltype(tag)> factors[kRun][kVectors];
      for_each_pair<kRun, kVectors>([&](int tap, int vector) FUSIUM_LAMBDA {
        const i64 at = step + tap * run_step;
        factors[tap][vector] =
            kScalarWeights ? hn::Set(tag, weights[at]) : hn::LoadU(tag, weights + vector * weight_step + at * kWidth);
      });
      for_each_pair<kCount + kRun - 1, kVectors>([&](int i, int vector) FUSIUM_LAMBDA {
        if (vector == 0 && i > 0) inputs += x_step;
        if (vector == 0 && (kScalarWeights || i == 0)) keep_address(inputs);
        hn::Vec<decltype(tag)> input;
        if constexpr (kIndirect) {
          input = load_at(*inputs + channel + vector * kWidth);
        } else {
          input = hn::LoadU(tag, inputs);
        }
        if constexpr (kRun > 1) keep_in_register(input);
        FUSIUM_UNROLL
        for (int tap = 0; tap < kRun; ++tap) {
          if (i >= tap && i - tap < kCount)
            tile.sums[i - tap][vector] = hn::MulAdd(input, factors[tap][vector], tile.sums[i - tap][vector]);
        }
      });
      if (--runs_left == 0) {
        runs_left = run_step;
        step += (kRun - 1) * run_step;
      }
    }
    weights += kVectors * weight_step;
    // GCC would park each row's address in a vector register, from where it returns only after the products.
    Real* sums = target + channel;
    tile.for_each([&](int i, int vector) FUSIUM_LAMBDA {
      if (vector == 0 && i > 0) sums += sum_step;
      if (vector == 0) keep_address(sums);
      store_at(tile.sums[i][vector], sums + vector * kWidth);
    });
  };
  cover_channels<Real, kMostVectors>(kIndirect ? line.channels : kWidth, multiply_vectors);
}

template <class Real, LineKind kKind, int kRun>
void lanewise(const Product& p, const Line& line) {
  constexpr int kMost =
      kKind == LineKind::indirect && kRun == 1 ? kShortTile : lesser(HWY_REGISTERS - 1 - kRun, kLineTile);
  static constexpr auto kTiles =
      table_of<kMost>([]<int kCount>() { return &lanewise_tile<Real, kKind, kRun, kCount>; });
  const std::byte* next = line.next;
  for (const Row& row : std::span(p.rows, p.row_count)) {
    for (int first = 0; first < line.count;) {
      const int size = next_tile<kMost>(line.count - first);
      kTiles[size - 1](p, line, p.x.as<PixelOf<Real, kKind>>() + row.x + first * line.x_step,
                       p.sums.as<Real>() + row.sum + first * line.sum_step, next);
      first += size;
    }
  }
}

/// Adds to the gradients of kRuns runs of taps from `step` on. A window of dy slides along each line, so that a vector
/// of x is loaded once for a whole run.
template <class Real, int kRun, int kRuns>
HWY_NOINLINE void gradient_tile(const Product& p, const Line& line, int step) {
  constexpr int kWidth = kLanesOf<Real>;
  const hn::ScalableTag<Real> tag;
  const i64 count = line.count;
  const i64 dy_step = line.sum_step;
  const auto add_vectors = [&]<int kVectors>(i64 first, const auto& load_at, const auto&) FUSIUM_LAMBDA {
    const i64 channel = first * kWidth;
    Tile<kRuns * kRun, kVectors, Words32::floats, Real> tile;
    for (const Row& row : std::span(p.rows, p.row_count)) {
      const Real* const* x[kRuns];
      FUSIUM_UNROLL
      for (int run = 0; run < kRuns; ++run) x[run] = p.x.as<const Real*>() + row.x + p.offsets[step + run * kRun];
      const Real* dy = p.sums.as<Real>() + row.sum + channel;
      Tile<kRun, kVectors, Words32::floats, Real> window;
      // At the ends of a line, only some of the taps meet dy.
      const auto advance = [&](i64 i, int first_tap, int last_tap) FUSIUM_LAMBDA {
        window.for_each([&](int age, int vector) FUSIUM_LAMBDA {
          const int tap = kRun - 1 - age;
          if (tap > 0) window.sums[tap][vector] = window.sums[tap - 1][vector];
          if (tap == 0 && first_tap == 0) window.sums[0][vector] = load_at(dy + vector * kWidth);
        });
        for_each_pair<kRuns, kVectors>([&](int run, int vector) FUSIUM_LAMBDA {
          auto input = load_at(x[run][i] + channel + vector * kWidth);
          if constexpr (kRun > 1) keep_in_register(input);
          FUSIUM_UNROLL
          for (int tap = 0; tap < kRun; ++tap) {
            auto& sum = tile.sums[run * kRun + tap][vector];
            if (tap >= first_tap && tap <= last_tap) sum = hn::MulAdd(input, window.sums[tap][vector], sum);
          }
        });
      };
      FUSIUM_UNROLL
      for (int i = 0; i < kRun - 1; ++i, dy += dy_step) {
        if (i < count) advance(i, 0, i);
      }
#pragma GCC unroll 1
      for (i64 i = kRun - 1; i < count; ++i, dy += dy_step) advance(i, 0, kRun - 1);
      FUSIUM_UNROLL
      for (int tap = 1; tap < kRun; ++tap) advance(count + tap - 1, tap, kRun - 1);
    }
    Real* const gradients = p.weights.as<Real>() + first * line.weight_step + step * kWidth;
    const i64 weight_step = line.weight_step;
    tile.for_each([&](int tap, int vector) FUSIUM_LAMBDA {
      Real* const at = gradients + vector * weight_step + tap * kWidth;
      hn::StoreU(hn::Add(hn::LoadU(tag, at), tile.sums[tap][vector]), tag, at);
    });
  };
  cover_channels<Real, kPointerVectors<kRun>>(line.channels, add_vectors);
}

template <class Real, int kRun>
void indirect_gradient(const Product& p, const Line& line) {
  // The window takes as many registers as a run's sums, and each run needs an address register.
  constexpr int kMost = lesser((HWY_REGISTERS - 1) / (kRun * kPointerVectors<kRun>)-1, 9);
  static constexpr auto kTiles = table_of<kMost>([]<int kRuns>() { return &gradient_tile<Real, kRun, kRuns>; });
  for (int step = 0; step < p.steps;) {
    const int runs = next_tile<kMost>((p.steps - step) / kRun);
    kTiles[runs - 1](p, line, step);
    step += runs * kRun;
  }
}

/// The array of kernel<run>() for each length of run.
template <class Real, class Kernel>
constexpr ProductKernels::Lanewise by_run(const Kernel& kernel) {
  // f64 is too rare to be worth the code for runs.
  constexpr int kGrowth = std::is_same_v<Real, float> ? 2 : 0;
  return table_of<4>([&]<int kEntry>() { return kernel.template operator()<1 + (kEntry - 1) * kGrowth>(); });
}

template <class Real, LineKind kKind>
constexpr ProductKernels::Lanewise lanewise_kernels() {
  return by_run<Real>([]<int kRun>() { return &lanewise<Real, kKind, kRun>; });
}

template <class Real>
void spread(const Matrix& patch, i64 pixels, const int* channels, i64 planes, Elements target, i64 plane_pitch) {
  const hn::ScalableTag<Real> tag;
  const hn::RebindToSigned<decltype(tag)> integers;
  using Integer = hn::TFromD<decltype(integers)>;
  constexpr int kWidth = kLanesOf<Real>;
  constexpr int kBlock = 16 / sizeof(Real);
  const Real* const source = patch.start.as<Real>();
  const i64 pitch = patch.row_stride;
  for (i64 plane = 0; plane < planes; ++plane) {
    Integer sources[kWidth];
    u8 bytes[kWidth * sizeof(Real)];
    bool within_blocks = true;
    for (int i = 0; i < kWidth; ++i) {
      sources[i] = static_cast<Integer>(channels[i] + plane);
      within_blocks = within_blocks && sources[i] / kBlock == i / kBlock;
      std::iota(&bytes[i * sizeof(Real)], &bytes[i * sizeof(Real)] + sizeof(Real), sources[i] % kBlock * sizeof(Real));
    }
    Real* const first = target.as<Real>() + plane * plane_pitch;
    const auto for_each_pixel = [&](const auto& vector_at) FUSIUM_LAMBDA {
#pragma GCC unroll 4
      for (i64 i = 0; i < pixels; ++i) hn::StoreU(vector_at(source + i * pitch), tag, first + i * kWidth);
    };
    // From the cheapest shuffle to the most general.
    if (within_blocks) {
      const hn::Repartition<u8, decltype(tag)> octets;
      const auto order = hn::LoadU(octets, bytes);
      for_each_pixel([&](const Real* at) FUSIUM_LAMBDA {
        return hn::BitCast(tag, hn::TableLookupBytes(hn::BitCast(octets, hn::LoadU(tag, at)), order));
      });
    } else if (const Integer least = sources[0]; sources[kWidth - 1] - least < kWidth) {
      const auto order = hn::IndicesFromVec(tag, hn::Sub(hn::LoadU(integers, sources), hn::Set(integers, least)));
      for_each_pixel([&](const Real* at)
                         FUSIUM_LAMBDA { return hn::TableLookupLanes(hn::LoadU(tag, at + least), order); });
    } else {
      const auto order = hn::LoadU(integers, sources);
      for_each_pixel([&](const Real* at) FUSIUM_LAMBDA { return hn::GatherIndex(tag, at, order); });
    }
  }
}

template <class Real, Words32 kKind>
ProductKernels kernels_for() {
  return {.lanes = kLanesOf<Real>,
          .tile_rows = kTileRows,
          .panel = kTileVectors * kLanesOf<Real>,
          .pairs = kKind == Words32::pairs,
          .unit = 1,
          .multiply = multiply<Real, kKind>,
          .gather = gather<kKind>,
          .vector_weights = lanewise_kernels<Real, LineKind::vector_weights>(),
          .scalar_weights = lanewise_kernels<Real, LineKind::scalar_weights>(),
          .indirect = lanewise_kernels<float, LineKind::indirect>(),
          .indirect_gradient = by_run<Real>([]<int kRun>() { return &indirect_gradient<Real, kRun>; }),
          .spread = spread<Real>};
}

ProductKernels kernels(DType dtype, bool may_pair) {
  if (dtype == DType::f64) return kernels_for<double, Words32::floats>();
  if (dtype == DType::bf16 && may_pair) return kernels_for<float, kHasPairs ? Words32::pairs : Words32::floats>();
  return kernels_for<float, Words32::floats>();
}

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(kernels);
ProductKernels product_kernels(DType dtype, bool may_pair) {
  ProductKernels chosen = FUSIUM_DISPATCH(kernels)(dtype, may_pair);
  if (chosen.pairs && instruction_set().amx) {
    chosen.tile_rows = chosen.panel = 2 * kAmxSide;
    chosen.unit = kAmxSide;
    chosen.multiply = amx_multiply_rows;
  }
  return chosen;
}

}  // namespace fusium::cpu
#endif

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
HWY_INLINE void keep_address(const T*& pointer) {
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
  const bool brief = product.steps <= 32;
  for (; rows != end; rows += kRows) {
    for (int row = kAhead; brief && row < lesser<i64>(kAhead + kRows, end - rows); ++row) {
      __builtin_prefetch(product.x.as<Real>() + rows[row].x);
      for (int i = 0; i < kVectors; ++i)
        __builtin_prefetch(product.sums.as<Real>() + rows[row].sum + i * kLanesOf<Real>, 1);
    }
    multiply_tile<Real, kKind, kRows, kVectors>(product, rows, add, next, next_step);
  }
  return next;
}

template <class Real, Words32 kKind>
void multiply(const Product& p, int vectors, bool add, const std::byte* next) {
  static constexpr auto kTiles = table_of<kTileVectors>([]<int kVectors>() {
    return table_of<kTileRows>([]<int kRows>() { return &multiply_tiles<Real, kKind, kRows, kVectors>; });
  });
  // Tiles differ by at most a row: a small one has too few sums to hide their latency.
  const int tiles = ceil_div(p.row_count, kTileRows);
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

template <class Real, LineKind kKind, int kRun, int kCount>
HWY_NOINLINE void lanewise_tile(const Product& p, const Line& line, const PixelOf<Real, kKind>* x, Real* target,
                                const std::byte*& next) {
  constexpr bool kScalarWeights = kKind == LineKind::scalar_weights;
  constexpr bool kIndirect = kKind == LineKind::indirect;
  const hn::ScalableTag<Real> tag;
  // Constants where they can be: channel lanes go along a row of a plane.
  const i64 x_step = kScalarWeights ? line.x_step : kIndirect ? 1 : kLanesOf<Real>;
  const i64 run_step = kScalarWeights && kRun > 1 ? line.run_step : 1;
  const i64 channels = (kIndirect ? line.vectors : 1) * kLanesOf<Real>;
  const i64 sum_step = line.sum_step;
  const Real* weights = p.weights.as<Real>();
  for (i64 channel = 0; channel < channels; channel += kLanesOf<Real>, weights += line.weight_step) {
    Tile<kCount, 1, Words32::floats, Real> tile;
    if (kIndirect) prefetch(std::exchange(next, next + kCount * line.next_step), kCount * line.next_step);
    i64 runs_left = run_step;  // Runs interleave; after those come the next.
#pragma GCC unroll 1
    for (i64 step = 0; step < p.steps; ++step) {
      const auto* inputs = x + p.offsets[step];
      hn::Vec<decltype(tag)> factors[kRun];
      FUSIUM_UNROLL
      for (int tap = 0; tap < kRun; ++tap) {
        const i64 at = step + tap * run_step;
        factors[tap] = kScalarWeights ? hn::Set(tag, weights[at]) : hn::LoadU(tag, weights + at * kLanesOf<Real>);
      }
      FUSIUM_UNROLL
      for (int i = 0; i < kCount + kRun - 1; ++i, inputs += x_step) {
        if (kScalarWeights || i == 0) keep_address(inputs);
        hn::Vec<decltype(tag)> input;
        if constexpr (kIndirect) {
          input = hn::LoadU(tag, *inputs + channel);
        } else {
          input = hn::LoadU(tag, inputs);
        }
        if constexpr (kRun > 1) keep_in_register(input);
        FUSIUM_UNROLL
        for (int tap = 0; tap < kRun; ++tap) {
          if (i >= tap && i - tap < kCount)
            tile.sums[i - tap][0] = hn::MulAdd(input, factors[tap], tile.sums[i - tap][0]);
        }
      }
      if (--runs_left == 0) {
        runs_left = run_step;
        step += (kRun - 1) * run_step;
      }
    }
    Real* sums = target + channel;
    tile.for_each([&](int i, int)
                      FUSIUM_LAMBDA { hn::StoreU(tile.sums[i][0], tag, std::exchange(sums, sums + sum_step)); });
  }
}

template <class Real, LineKind kKind, int kRun>
void lanewise(const Product& p, const Line& line) {
  constexpr int kMost = lesser(HWY_REGISTERS - 1 - kRun, kLineTile);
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

template <class Real, LineKind kKind>
constexpr ProductKernels::Lanewise lanewise_kernels() {
  // f64 is too rare to be worth the code for runs.
  return table_of<4>(
      []<int kEntry>() { return &lanewise < Real, kKind, std::is_same_v<Real, float> ? 2 * kEntry - 1 : 1 > ; });
}

template <class Real, int kRows>
HWY_NOINLINE void add_lanewise_tile(const Product& p, const Row* rows) {
  const hn::ScalableTag<Real> tag;
  const Real* x[kRows];
  FUSIUM_UNROLL
  for (int row = 0; row < kRows; ++row) {
    x[row] = p.x.as<Real>() + rows[row].x;
    keep_address(x[row]);
  }
  Tile<kRows, 1, Words32::floats, Real> tile;
  const Real* weights = p.weights.as<Real>();
  const i64 pitch = p.x_pitch;
#pragma GCC unroll 1
  for (const i64 at : std::span(p.offsets, p.steps)) {
    const auto factor = hn::LoadU(tag, std::exchange(weights, weights + pitch));
    tile.for_each([&](int row, int) FUSIUM_LAMBDA {
      tile.sums[row][0] = hn::MulAdd(hn::LoadU(tag, x[row] + at), factor, tile.sums[row][0]);
    });
  }
  tile.for_each([&](int row, int) FUSIUM_LAMBDA {
    Real* const sums = p.sums.as<Real>() + rows[row].sum;
    hn::StoreU(hn::Add(hn::LoadU(tag, sums), tile.sums[row][0]), tag, sums);
  });
}

template <class Real>
void add_lanewise(const Product& p) {
  static constexpr auto kTiles = table_of<kLineTile>([]<int kRows>() { return &add_lanewise_tile<Real, kRows>; });
  for (int first = 0; first < p.row_count;) {
    const int size = next_tile<kLineTile>(p.row_count - first);
    kTiles[size - 1](p, p.rows + first);
    first += size;
  }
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
          .add_lanewise = add_lanewise<Real>,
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

#include "cpu/product_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/product_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/microkernel-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

/// Each row needs an address register.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kAccumulators / kTileRows;

template <class Real>
constexpr int kLanesOf = static_cast<int>(hn::MaxLanes(hn::ScalableTag<Real>()));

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
HWY_NOINLINE void multiply_tile(const Product& p, const Row* rows, bool add, const std::byte* next, i64 next_step) {
  const hn::ScalableTag<Real> tag;
  constexpr int kWidth = kVectors * kLanesOf<Real>;
  const Real* x[kRows];
  FUSIUM_UNROLL
  for (int row = 0; row < kRows; ++row) {
    x[row] = p.x.as<Real>() + rows[row].x;
    asm("" : "+r"(x[row]));  // Or the compiler adds the parts of each address anew at every step.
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

template <class Real, Words32 kKind>
void multiply(const Product& p, int vectors, bool add, const std::byte* next) {
  static constexpr auto kTiles = table_of<kTileVectors>([]<int kVectors>() {
    return table_of<kTileRows>([]<int kRows>() { return &multiply_tile<Real, kKind, kRows, kVectors>; });
  });
  // The tiles share the fetching, each at most a line in a step.
  const int next_step = lesser(ceil_div(vectors * kLanes * int{sizeof(float)}, ceil_div(p.row_count, kTileRows)), 64);
  for (int row = 0; row < p.row_count; next += p.steps * next_step) {
    const int rows = next_tile<kTileRows>(p.row_count - row);
    kTiles[vectors - 1][rows - 1](p, p.rows + row, add, next, next_step);
    row += rows;
  }
}

template <class Real, bool kScalarWeights, int kRun, int kCount>
HWY_NOINLINE void lanewise_tile(const Product& p, const Real* x, Real* target, i64 sum_step) {
  const hn::ScalableTag<Real> tag;
  constexpr int kWidth = kLanesOf<Real>;
  Tile<kCount, 1, Words32::floats, Real> tile;
  const Real* weights = p.weights.as<Real>();
#pragma GCC unroll 1
  for (int step = 0; step < p.steps; step += kRun, weights += kScalarWeights ? kRun : kRun * kWidth) {
    const Real* inputs = x + p.offsets[step];
    asm("" : "+r"(inputs));
    hn::Vec<decltype(tag)> factors[kRun];
    FUSIUM_UNROLL
    for (int tap = 0; tap < kRun; ++tap) {
      factors[tap] = kScalarWeights ? hn::Set(tag, weights[tap]) : hn::LoadU(tag, weights + tap * kWidth);
    }
    FUSIUM_UNROLL
    for (int i = 0; i < kCount + kRun - 1; ++i) {
      auto input = hn::LoadU(tag, inputs + i * kWidth);
      if constexpr (kRun > 1) keep_in_register(input);
      FUSIUM_UNROLL
      for (int tap = 0; tap < kRun; ++tap) {
        if (i >= tap && i - tap < kCount)
          tile.sums[i - tap][0] = hn::MulAdd(input, factors[tap], tile.sums[i - tap][0]);
      }
    }
  }
  tile.for_each([&](int i, int) FUSIUM_LAMBDA { hn::StoreU(tile.sums[i][0], tag, target + i * sum_step); });
}

template <class Real, bool kScalarWeights, int kRun>
void lanewise(const Product& p, int count, int sum_step) {
  constexpr int kMost = lesser(HWY_REGISTERS - 1 - kRun, 10);  // Ten sums hide the latency of two multipliers.
  static constexpr auto kTiles =
      table_of<kMost>([]<int kCount>() { return &lanewise_tile<Real, kScalarWeights, kRun, kCount>; });
  for (const Row& row : std::span(p.rows, p.row_count)) {
    for (int first = 0; first < count;) {
      const int size = next_tile<kMost>(count - first);
      kTiles[size - 1](p, p.x.as<Real>() + row.x + first * kLanesOf<Real>,
                       p.sums.as<Real>() + row.sum + first * sum_step, sum_step);
      first += size;
    }
  }
}

template <class Real>
void spread(Elements patch, i64 pitch, i64 pixels, const int* channels, Elements target) {
  const hn::ScalableTag<Real> tag;
  const hn::RebindToSigned<decltype(tag)> integers;
  constexpr int kWidth = kLanesOf<Real>;
  hn::TFromD<decltype(integers)> distances[kWidth];
  for (int i = 0; i < kWidth; ++i) distances[i] = channels[i] - channels[0];
  const auto indices = hn::LoadU(integers, distances);
  const auto for_each_pixel = [&](const auto& vector_at) FUSIUM_LAMBDA {
#pragma GCC unroll 4
    for (i64 i = 0; i < pixels; ++i) hn::StoreU(vector_at(i), tag, target.as<Real>() + i * kWidth);
  };
  const Real* const source = patch.as<Real>() + channels[0];
  if (distances[kWidth - 1] < kWidth) {
    const auto lanes = hn::IndicesFromVec(tag, indices);
    for_each_pixel([&](i64 i)
                       FUSIUM_LAMBDA { return hn::TableLookupLanes(hn::LoadU(tag, source + i * pitch), lanes); });
  } else {
    for_each_pixel([&](i64 i) FUSIUM_LAMBDA { return hn::GatherIndex(tag, source + i * pitch, indices); });
  }
}

template <class Real, Words32 kKind>
ProductKernels kernels_for() {
  constexpr bool kSlides = std::is_same_v<Real, float>;  // f64 is too rare to be worth the code.
  return {.lanes = kLanesOf<Real>,
          .tile_rows = kTileRows,
          .panel = kTileVectors * kLanesOf<Real>,
          .pairs = kKind == Words32::pairs,
          .multiply = multiply<Real, kKind>,
          .scale = lanewise<Real, true, 1>,
          .slide = {lanewise<Real, false, 1>, lanewise < Real, false, kSlides ? 3 : 1 >, lanewise < Real, false,
                    kSlides ? 5 : 1 >, lanewise < Real, false, kSlides ? 7 : 1 > },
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
ProductKernels product_kernels(DType dtype, bool may_pair) { return HWY_DYNAMIC_DISPATCH(kernels)(dtype, may_pair); }

}  // namespace fusium::cpu
#endif

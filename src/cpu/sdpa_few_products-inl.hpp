// The two products for a few rows of Q and a block of keys. Four rows at a time share each load of K or V, and the next
// block is fetched meanwhile.
#if defined(FUSIUM_CPU_SDPA_FEW_PRODUCTS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_SDPA_FEW_PRODUCTS_INL
#undef FUSIUM_CPU_SDPA_FEW_PRODUCTS_INL
#else
#define FUSIUM_CPU_SDPA_FEW_PRODUCTS_INL
#endif

#include "cpu/sdpa_common-inl.hpp"
#include "cpu/sdpa_lookahead-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// Writes the sums of the lanes of a, b, c and d.
HWY_INLINE void store_four_sums(Vec a, Vec b, Vec c, Vec d, float* target) {
  const auto fold = [](Vec x, Vec y)
                        FUSIUM_LAMBDA { return hn::Add(hn::InterleaveLower(kF, x, y), hn::InterleaveUpper(kF, x, y)); };
  float blocks[kLanes];
  store(fold(fold(a, c), fold(b, d)), blocks);  // Each four lanes now hold a part of all four sums.
  const hn::FixedTag<float, 4> four;
  auto sums = hn::LoadU(four, blocks);
  FUSIUM_UNROLL
  for (int i = 4; i < kLanes; i += 4) sums = hn::Add(sums, hn::LoadU(four, blocks + i));
  hn::StoreU(sums, four, target);
}

constexpr int kFewRowsTogether = 4;

/// Rows of Q or of O, in f32.
struct FewRowsMatrix {
  float* start;
  i64 pitch;
  int rows;
  int columns;

  [[nodiscard]] float* row(int index) const { return start + index * pitch; }
  /// How often a product goes through a block.
  [[nodiscard]] int passes() const { return ceil_div(rows, kFewRowsTogether); }
};

/// Adds scalar_of(row) times each of the vectors.
template <int kRows, int kVectors, Words32 kKind, class Scalar>
HWY_INLINE void add_outer_product(Tile<kRows, kVectors, kKind>& tile, const Scalar& scalar_of,
                                  const Bundle<kVectors>& vectors) {
  FUSIUM_UNROLL
  for (int row = 0; row < kRows; ++row) {
    Vec scalar = scalar_of(row);
    keep_in_register(scalar);
    FUSIUM_UNROLL
    for (int v = 0; v < kVectors; ++v) tile.sums[row][v] = multiply_add<kKind>(scalar, vectors[v], tile.sums[row][v]);
  }
}

/// scores = Q K^T, with kScorePitch from row to row. key_at(i) points to a row of floating-point numbers, or of pairs.
template <Words32 kKind, class KeyAt>
HWY_NOINLINE void multiply_keys(const FewRowsMatrix q, const KeyAt key_at, int count, float* scores,
                                BlockFetcher& ahead) {
  cover<kFewRowsTogether>(0, q.rows, [&]<int kRows>(int row) FUSIUM_LAMBDA {
    constexpr int kKeys = lesser(kAccumulators / kRows, 4);
    const float* const queries = q.row(row);
    const int fetches = ceil_div(kKeys, q.passes());
    for (int first = 0; first < count; first += kKeys) {
      ahead.fetch(fetches);
      decltype(key_at(0)) keys[kKeys];
      for (int i = 0; i < kKeys; ++i) keys[i] = key_at(lesser(first + i, count - 1));
      Tile<kRows, kKeys, kKind> tile;
#pragma GCC unroll 2
      for (i64 column = 0; column < q.columns; column += kLanes) {
        add_outer_product(
            tile, [&](int r) FUSIUM_LAMBDA { return load(queries + r * q.pitch + column); },
            Bundle<kKeys>::of([&](int i) FUSIUM_LAMBDA { return load(keys[i] + column); }));
      }
      FUSIUM_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto& sums = tile.sums[r];
        store_four_sums(sums[0], sums[1], sums[2], sums[kKeys - 1], scores + (row + r) * kScorePitch + first);
      }
    }
  });
}

/// Two rows of bf16, read as one row of pairs.
struct RowPair {
  const u16* first;
  const u16* second;

  RowPair operator+(i64 columns) const { return {.first = first + columns, .second = second + columns}; }
};

HWY_INLINE Vec load(RowPair rows) {
  const hn::Repartition<u16, Floats> halves;
  const auto load_half = [&](const u16* row) FUSIUM_LAMBDA {
    return hn::ResizeBitCast(halves, hn::LoadU(hn::Rebind<u16, Floats>(), row));
  };
  return hn::BitCast(kF, hn::InterleaveWholeLower(halves, load_half(rows.first), load_half(rows.second)));
}

/// O += weights V, likewise. With pairs, two keys count as one.
template <Words32 kKind, class ValueAt>
HWY_NOINLINE void multiply_values(const float* weights, const ValueAt value_at, int count, const FewRowsMatrix o,
                                  BlockFetcher& ahead) {
  constexpr int kKeysPerFetch = 16;
  const int vectors = ceil_div(o.columns, kLanes);
  cover<kFewRowsTogether>(0, o.rows, [&]<int kRows>(int row) FUSIUM_LAMBDA {
    constexpr int kRoom = kAccumulators / kRows;
    cover<(kRoom >= 8 ? 8 : lesser(kRoom, 4))>(0, vectors, [&]<int kVectors>(int vector) FUSIUM_LAMBDA {
      const int fetches = ceil_div(kKeysPerFetch * kPerWord<kKind> * kVectors, vectors * o.passes());
      const i64 column = i64{vector} * kLanes;
      const float* const own_weights = weights + row * kScorePitch;
      Tile<kRows, kVectors, kKind> tile;
      for (i64 first = 0; first < count; first += kKeysPerFetch) {
        ahead.fetch(fetches);
        const i64 end = lesser<i64>(first + kKeysPerFetch, count);
#pragma GCC unroll 2
        for (i64 key = first; key < end; ++key) {
          add_outer_product(
              tile, [&](int r) FUSIUM_LAMBDA { return splat(own_weights[r * kScorePitch + key]); },
              Bundle<kVectors>::of([&](int v) FUSIUM_LAMBDA { return load(value_at(key) + column + v * kLanes); }));
        }
      }
      tile.for_each([&](int r, int v) FUSIUM_LAMBDA {
        float* const at = o.row(row + r) + column + v * kLanes;
        store(hn::Add(load(at), tile.sums[r][v]), at);
      });
    });
  });
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

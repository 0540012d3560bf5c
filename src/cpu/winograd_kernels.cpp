#include "cpu/winograd_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/winograd_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"
#include "cpu/winograd_matrices.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

/// Calls write(i, element i of the product) for a table and the vector of read(0), read(1), ... Once the loops are
/// unrolled the factors are constants, so zeros and ones cost nothing.
template <auto kTable, class Read, class Write>
HWY_INLINE void transform_line(const Read& read, const Write& write) {
  constexpr int kFrom = kTable[0].size();
  constexpr int kTo = kTable.size();
  Vec line[kFrom];
  FUSIUM_UNROLL
  for (int k = 0; k < kFrom; ++k) line[k] = read(k);
  FUSIUM_UNROLL
  for (int i = 0; i < kTo; ++i) {
    Vec sum = hn::Zero(kF);
    bool first = true;
    FUSIUM_UNROLL
    for (int k = kFrom - 1; k >= 0; --k) {
      const auto factor = static_cast<float>(kTable[i][k]);
      if (factor == 0) continue;
      if (factor == 1) {
        sum = first ? line[k] : hn::Add(sum, line[k]);
      } else {
        sum = first ? hn::Mul(line[k], splat(factor)) : hn::MulAdd(line[k], splat(factor), sum);
      }
      first = false;
    }
    write(i, sum);
  }
}

/// read(row, column) and write(row, column, value) address a square, or a line as its row 0.
template <bool kSquare, auto kTable, class Read, class Write>
HWY_INLINE void transform(const Read& read, const Write& write) {
  if constexpr (kSquare) {
    constexpr int kFrom = kTable[0].size();
    constexpr int kTo = kTable.size();
    Vec half[kTo][kFrom];
#pragma GCC unroll 1
    for (int column = 0; column < kFrom; ++column) {
      transform_line<kTable>([&](int row) FUSIUM_LAMBDA { return read(row, column); },
                             [&](int row, Vec value) FUSIUM_LAMBDA { half[row][column] = value; });
    }
#pragma GCC unroll 1
    for (int row = 0; row < kTo; ++row) {
      transform_line<kTable>([&](int column) FUSIUM_LAMBDA { return half[row][column]; },
                             [&](int column, Vec value) FUSIUM_LAMBDA { write(row, column, value); });
    }
  } else {
    transform_line<kTable>([&](int column) FUSIUM_LAMBDA { return read(0, column); },
                           [&](int column, Vec value) FUSIUM_LAMBDA { write(0, column, value); });
  }
}

/// Calls body(y, x, the tile's first pixel, its first point) for each vector of channels of each tile.
template <class Body>
HWY_INLINE void for_each_tile(const Image& image, i64 channels, Points points, const Body& body) {
  for (i64 y = 0; y < image.height; y += kWinogradTile) {
    for (i64 first = 0; first < image.width; first += kWinogradTile * image.spacing) {
      for (i64 x = first; x < first + image.spacing; ++x, points.data += points.tile_pitch) {
        float* const corner = image.data + y * image.row_pitch + x * image.pixel_pitch;
        for (i64 channel = 0; channel < channels; channel += kLanes)
          body(y, x, corner + channel, points.data + channel);
      }
    }
  }
}

template <bool kSquare, const auto& kMatrices>
struct Transforms {
  static constexpr int kSide = kMatrices.inputs.size();
  static constexpr int kTaps = kMatrices.kTaps;

  static void inputs(Image source, i64 channels, Points target) {
    for_each_tile(source, channels, target, [&](i64, i64, const float* pixels, float* points) FUSIUM_LAMBDA {
      transform<kSquare, kMatrices.inputs>(
          [&](int row, int column) FUSIUM_LAMBDA {
            return load(pixels + row * source.row_pitch + column * source.spacing * source.pixel_pitch);
          },
          [&](int row, int column, Vec value)
              FUSIUM_LAMBDA { store(value, points + (row * kSide + column) * target.point_pitch); });
    });
  }

  static void filter(const float* const* taps, i64 channels, Points target) {
    for (i64 channel = 0; channel < channels; channel += kLanes) {
      transform<kSquare, kMatrices.filter>(
          [&](int row, int column) FUSIUM_LAMBDA { return load(taps[row * kTaps + column] + channel); },
          [&](int row, int column, Vec value)
              FUSIUM_LAMBDA { store(value, target.data + (row * kSide + column) * target.point_pitch + channel); });
    }
  }

  static bool outputs(Points products, i64 channels, Image target) {
    Vec poison = hn::Zero(kF);  // A finite value less itself has no bits set.
    for_each_tile(target, channels, products, [&](i64 y, i64 x, float* pixels, const float* points) FUSIUM_LAMBDA {
      transform<kSquare, kMatrices.outputs>(
          [&](int row, int column)
              FUSIUM_LAMBDA { return load(points + (row * kSide + column) * products.point_pitch); },
          [&](int row, int column, Vec value) FUSIUM_LAMBDA {
            if (y + row >= target.height || x + column * target.spacing >= target.width) return;
            poison = hn::Or(poison, hn::Sub(value, value));
            store(value, pixels + row * target.row_pitch + column * target.spacing * target.pixel_pitch);
          });
    });
    return hn::AllFalse(kF, hn::IsNaN(poison));
  }

  static constexpr WinogradKernels kKernels{.points = kSquare ? kSide * kSide : kSide,
                                            .taps = kSquare ? kTaps * kTaps : kTaps,
                                            .inputs = inputs,
                                            .filter = filter,
                                            .outputs = outputs};
};

WinogradKernels kernels(bool square) {
  return square ? Transforms<true, kThreeTaps>::kKernels : Transforms<false, kFourTaps>::kKernels;
}

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(kernels);
WinogradKernels winograd_kernels(bool square) { return FUSIUM_DISPATCH(kernels)(square); }

}  // namespace fusium::cpu
#endif

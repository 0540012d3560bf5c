// The matrices of Winograd's method, derived from its points. Filters and outputs are polynomials that are evaluated at
// the points, and the inputs' matrix interpolates between those. The last point is infinity.
#pragma once

#include <array>

#include "cpu/winograd_kernels.hpp"

namespace fusium::cpu {

template <std::size_t kPoints>
struct WinogradMatrices {
  static constexpr std::size_t kTaps = kPoints + 1 - kWinogradTile;
  template <std::size_t kRows, std::size_t kColumns>
  using Table = std::array<std::array<double, kColumns>, kRows>;

  constexpr explicit WinogradMatrices(const std::array<double, kPoints - 1>& points) {
    for (std::size_t i = 0; i < kPoints; ++i) {
      // The coefficients of the polynomial whose roots are the other points.
      inputs[i][0] = 1;
      for (std::size_t other = 0; other < points.size(); ++other) {
        for (std::size_t k = kPoints; other != i && k-- > 0;) {
          inputs[i][k] = (k > 0 ? inputs[i][k - 1] : 0) - points[other] * inputs[i][k];
        }
      }
    }
    for (std::size_t i = 0; i < points.size(); ++i) {
      double value = 0;
      for (std::size_t k = kPoints; k-- > 0;) value = value * points[i] + inputs[i][k];
      double power = 1;
      for (std::size_t k = 0; k < kWinogradTile; ++k, power *= points[i]) {
        if (k < kTaps) filter[i][k] = power / value;
        outputs[k][i] = power;
      }
    }
    filter.back().back() = outputs.back().back() = 1;
  }

  Table<kPoints, kPoints> inputs{};
  Table<kPoints, kTaps> filter{};
  Table<kWinogradTile, kPoints> outputs{};
};

// The points are exact in f32, as are the inputs' and outputs' matrices. In a square, these magnify rounding errors 4.8
// times, where the usual 0, 1 and 2 would 10.8 times.
constexpr WinogradMatrices<6> kThreeTaps({0, 0.625, -0.625, 1.5, -1.5});
// Along a line, these magnify them 3.2 times.
constexpr WinogradMatrices<7> kFourTaps({0.25, -0.25, 0.75, -0.75, 1.75, -1.75});

}  // namespace fusium::cpu

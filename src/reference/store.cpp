// Quantization is defined down to the bit, so each step here is rounded to f32.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/element.hpp"
#include "reference/operations.hpp"

namespace fusium::reference {
namespace {

double f32(double value) { return static_cast<float>(value); }

struct Interval {
  double low = 0;
  double high = 0;
  bool finite = true;

  void include(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
    finite = finite && std::isfinite(value);
  }
};

Interval integers_of(DType dtype) {
  const double count = std::exp2(bits_of(dtype));
  const double low = dtype == DType::u4 || dtype == DType::u8 ? 0 : -count / 2;
  return {.low = low, .high = low + count - 1};
}

/// The next scale at or above `value` that a type holds, or its greatest. Only f16's may be subnormal.
double rounded_up(double value, DType dtype) {
  if (value == 0) return 0;
  const int digits = dtype == DType::f16 ? 11 : dtype == DType::bf16 ? 8 : 24;
  const int top = dtype == DType::f16 ? 15 : 127;
  const double step = std::exp2(std::max(std::ilogb(value), 1 - top) + 1 - digits);
  const double least = dtype == DType::f16 ? 0 : std::numeric_limits<float>::min();
  return std::clamp(std::ceil(value / step) * step, least, std::exp2(top + 1) - std::exp2(top + 1 - digits));
}

/// How many steps of `scale` are nearest to `value`.
double steps_in(double value, double scale) {
  const double steps = std::nearbyint(f32(value * f32(1 / scale)));
  return std::isnan(steps) ? 0 : steps;
}

/// One row of a cache's tensors.
class Row {
 public:
  /// `data` begins with the values, the scales and the zero points.
  Row(const KvLayout& cache, int columns, std::span<std::byte* const> data, std::array<i64, 3> place)
      : cache_(cache), groups_(columns / cache.group), data_(data), place_(place) {}

  void fit(int group, const Interval& values, bool with_zero_point) const {
    if (!cache_.scales) return;
    const Interval levels = integers_of(cache_.dtype);
    Interval zero{.low = zero_point(group), .high = zero_point(group)};
    if (with_zero_point && cache_.zero_points) {
      const Interval held = integers_of(cache_.zero_points->dtype);
      zero = {.low = std::max(held.low, levels.low), .high = std::min(held.high, levels.high)};
    }
    const double above = levels.high - zero.low;
    const double below = zero.high - levels.low;
    const double height = above > 0 ? values.high : 0;
    const double depth = below > 0 ? std::abs(values.low) : 0;
    const double span = height + depth > 1 ? 2 * f32((height + depth) / 2) : f32(height + depth);
    const double least =
        f32(std::max({span / (levels.high - levels.low), height / std::max(above, 1.0), depth / std::max(below, 1.0)}));
    const double scale = values.finite ? rounded_up(least, cache_.scales->dtype) : std::nan("");
    store_element(data_[1], cache_.scales->dtype, index(*cache_.scales, group), scale);

    if (!with_zero_point || !cache_.zero_points) return;
    const DType dtype = cache_.zero_points->dtype;
    const i64 at = index(*cache_.zero_points, group);
    store_element(data_[2], dtype, at, std::clamp(levels.low - steps_in(values.low, scale), zero.low, zero.high));
    if (bits_of(dtype) == 4 && group == groups_ - 1 && group % 2 == 0) store_element(data_[2], dtype, at + 1, 0);
  }

  void write(int column, double value) const {
    if (const int group = column / cache_.group; cache_.scales)
      value = steps_in(f32(value), load_element(data_[1], cache_.scales->dtype, index(*cache_.scales, group))) +
              zero_point(group);
    store_element(data_[0], cache_.dtype, index(cache_, column), value);
  }

 private:
  [[nodiscard]] i64 index(const HeadLayout& layout, int column) const {
    return layout.strides.at(place_[0], place_[1], place_[2]) + column * layout.strides.column;
  }
  [[nodiscard]] double zero_point(int group) const {
    if (!cache_.zero_points) return 0;
    return load_element(data_[2], cache_.zero_points->dtype, index(*cache_.zero_points, group));
  }

  const KvLayout& cache_;
  int groups_;
  std::span<std::byte* const> data_;
  std::array<i64, 3> place_;
};

double read(const HeadLayout& layout, DType dtype, const std::byte* data, i64 batch, i64 head, i64 row, i64 column) {
  return load_element(data, dtype, layout.strides.at(batch, head, row) + column * layout.strides.column);
}

/// A token's batch entry or page and its row there, unless it is skipped.
std::optional<std::pair<i64, i64>> locate(const StoreProblem& p, std::span<std::byte* const> operands, int batch,
                                          int token) {
  const auto index = [&](const SideLayout& layout, int operand, i64 column) {
    return read(layout, layout.dtype, operands[operand], batch, 0, 0, column);
  };
  const double given = p.positions ? index(*p.positions, StoreProblem::kPositions, p.consecutive ? 0 : token) : 0;
  const double position = given + (p.consecutive ? token : 0);
  if (given < 0 || position >= p.capacity) return std::nullopt;
  const auto row = static_cast<i64>(position);
  if (!p.pages) return std::pair(batch, row);
  const i64 size = i64{1} << p.pages->size_log2;
  const double page = index(p.pages->table, StoreProblem::kPageTable, row / size);
  if (page < 0 || page >= p.pages->pool) return std::nullopt;
  return std::pair(static_cast<i64>(page), row % size);
}

}  // namespace

void run(const StoreProblem& p, const Arguments& arguments, int) {
  const NewTokens& x = p.source;
  for (i64 i = 0; i < x.rows(); ++i) {
    const auto batch = static_cast<int>(i / x.tokens / x.heads);
    const i64 head = i / x.tokens % x.heads;
    const auto token = static_cast<int>(i % x.tokens);
    const auto place = locate(p, arguments.operands, batch, token);
    if (!place) continue;
    const Row row(p.cache, x.columns, arguments.operands.subspan(StoreProblem::kCache),
                  {place->first, head, place->second});
    const auto value = [&](int d) {
      return read(x, x.dtype, arguments.operands[StoreProblem::kNew], batch, head, token, d);
    };
    for (int group = 0; p.fits_scales && group < x.columns / p.cache.group; ++group) {
      Interval values;
      for (int d = 0; d < p.cache.group; ++d) values.include(f32(value(group * p.cache.group + d)));
      row.fit(group, values, p.fits_zero_points);
    }
    for (int d = 0; d < x.columns; ++d) row.write(d, value(d));
  }
}

void run(const CalibrateProblem& p, const Arguments& arguments, int) {
  const NewTokens& x = p.source;
  const int sharing = p.by_head ? 1 : x.heads;
  for (int first = 0; first < x.heads; first += sharing) {
    for (int group = 0; group < x.columns / p.cache.group; ++group) {
      Interval values;
      for (i64 i = 0; i < i64{x.batch} * sharing * x.tokens; ++i) {
        for (int d = 0; d < p.cache.group; ++d) {
          values.include(f32(read(x, x.dtype, arguments.operands[CalibrateProblem::kSource], i / x.tokens / sharing,
                                  first + i / x.tokens % sharing, i % x.tokens, group * p.cache.group + d)));
        }
      }
      Row(p.cache, x.columns, arguments.operands, {0, first, 0}).fit(group, values, true);
    }
  }
}

}  // namespace fusium::reference

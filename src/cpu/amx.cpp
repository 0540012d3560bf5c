#include "cpu/amx.hpp"

#include <bit>

#include "cpu/amx_instructions.hpp"

namespace fusium::cpu {
namespace {

/// A square's rows of the left operand, and where their sums go.
struct Band {
  const float* left;
  float* sums;
  i64 sum_pitch;
  bool add;
};

template <int kRegister, int kColumns>
[[gnu::always_inline]] inline void begin_sums(const Band& band) {
  if (band.add) {
    amx::load<kRegister>(band.sums, band.sum_pitch);
    if constexpr (kColumns == 2) amx::load<kRegister + 1>(band.sums + kAmxSide, band.sum_pitch);
  } else {
    amx::zero<kRegister>();
    if constexpr (kColumns == 2) amx::zero<kRegister + 1>();
  }
}

template <int kRegister, int kColumns>
[[gnu::always_inline]] inline void end_sums(const Band& band) {
  amx::store<kRegister>(band.sums, band.sum_pitch);
  if constexpr (kColumns == 2) amx::store<kRegister + 1>(band.sums + kAmxSide, band.sum_pitch);
}

/// The main loop, on up to two by two squares. Registers 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7
/// the right. offset_of(step) says where a square of the left begins.
template <int kBands, int kColumns, bool kOnce, class Offset>
[[gnu::always_inline]] inline void multiply_squares(const Band* bands, i64 left_pitch, const float* right,
                                                    i64 right_pitch, int steps, const Offset& offset_of) {
  const Band upper = bands[0];
  const Band lower = bands[kBands - 1];
  begin_sums<0, kColumns>(upper);
  if constexpr (kBands == 2) begin_sums<2, kColumns>(lower);
  for (int step = 0; step < steps; step += kAmxSide, right += kAmxSide * right_pitch) {
    const i64 offset = offset_of(step);
    amx::load<4, kOnce>(upper.left + offset, left_pitch);
    amx::load<6>(right, right_pitch);
    amx::multiply_add<0, 4, 6>();
    if constexpr (kColumns == 2) {
      amx::load<7>(right + kAmxSide, right_pitch);
      amx::multiply_add<1, 4, 7>();
    }
    if constexpr (kBands == 2) {
      amx::load<5, kOnce>(lower.left + offset, left_pitch);
      amx::multiply_add<2, 5, 6>();
      if constexpr (kColumns == 2) amx::multiply_add<3, 5, 7>();
    }
  }
  end_sums<0, kColumns>(upper);
  if constexpr (kBands == 2) end_sums<2, kColumns>(lower);
}

template <bool kOnce, class... Arguments>
[[gnu::always_inline]] inline void multiply_bands(bool two_bands, bool two_columns, const Arguments&... arguments) {
  if (two_bands) {
    two_columns ? multiply_squares<2, 2, kOnce>(arguments...) : multiply_squares<2, 1, kOnce>(arguments...);
  } else {
    two_columns ? multiply_squares<1, 2, kOnce>(arguments...) : multiply_squares<1, 1, kOnce>(arguments...);
  }
}

/// The rows of a Product that lie within a square's height of the first, in the patch. Between two lines of an image
/// are pixels that have no row. The sums of such a band pass through a buffer, from which the rows take theirs.
class RowBand {
 public:
  /// Takes rows from `row` on, and returns the first that is left.
  FUSIUM_AMX_TARGET const Row* take(const Product& p, const Row* row, bool add, Band& band) {
    const Row* const end = p.rows + p.row_count;
    const Row first = *row;
    band = {.left = p.x.as<float>() + first.x, .sums = buffer_, .sum_pitch = kPitch, .add = false};
    rows_ = row;
    buffered_ = 0;
    if (end - row >= kAmxSide) {
      const int sum_pitch = row[1].sum - first.sum;
      int uneven = 0;
      for (int i = 0; i < kAmxSide; ++i)
        uneven |= (row[i].x - first.x - i * p.x_pitch) | (row[i].sum - first.sum - i * sum_pitch);
      if (uneven == 0) {
        band = {.left = band.left, .sums = p.sums.as<float>() + first.sum, .sum_pitch = sum_pitch, .add = add};
        return row + kAmxSide;
      }
    }
    const int start = p.x_ends ? (end - 1)->x - (kAmxSide - 1) * p.x_pitch : first.x;
    band.left = p.x.as<float>() + start;
    for (int i = 0; i < kAmxSide && row != end; ++i) {
      const bool taken = row->x == start + i * p.x_pitch;
      buffered_ |= u32{taken} << i;
      row += taken ? 1 : 0;
    }
    return row;
  }

  FUSIUM_AMX_TARGET void hand_out(float* sums, int vectors, bool add) const {
    using Vector [[gnu::vector_size(kAmxSide * sizeof(float)), gnu::aligned(sizeof(float)), gnu::may_alias]] = float;
    const Row* row = rows_;
    for (u32 left = buffered_; left != 0; left &= left - 1, ++row) {
      const auto* const from = reinterpret_cast<const Vector*>(buffer_ + std::countr_zero(left) * kPitch);
      auto* const to = reinterpret_cast<Vector*>(sums + row->sum);
      to[0] = add ? to[0] + from[0] : from[0];
      if (vectors == 2) to[1] = add ? to[1] + from[1] : from[1];
    }
  }

 private:
  static constexpr i64 kPitch = i64{2} * kAmxSide;

  alignas(64) float buffer_[kAmxSide * kPitch];
  const Row* rows_;
  u32 buffered_;  ///< A bit for each row of the buffer that is wanted.
};

}  // namespace

bool enable_amx() { return amx::request_permission(); }

AmxScope::AmxScope(bool wanted) : wanted_(wanted) {
  static constexpr amx::Configuration kSquares = [] {
    amx::Configuration shapes{.palette = 1, .reserved = {}, .row_bytes = {}, .rows = {}};
    for (int i = 0; i < 8; ++i) {
      shapes.row_bytes[i] = kAmxSide * sizeof(float);
      shapes.rows[i] = kAmxSide;
    }
    return shapes;
  }();
  if (wanted_) amx::configure(kSquares);
}

AmxScope::~AmxScope() {
  if (wanted_) amx::release();
}

void amx_multiply(const AmxProduct& p) {
  for (i64 column = 0; column < p.columns; column += i64{2} * kAmxSide) {
    for (i64 row = 0; row < p.rows; row += i64{2} * kAmxSide) {
      const auto band_at = [&](i64 first) {
        return Band{.left = static_cast<const float*>(p.left) + first * p.left_pitch,
                    .sums = p.sums + first * p.sum_pitch + column,
                    .sum_pitch = p.sum_pitch,
                    .add = p.add};
      };
      const Band bands[]{band_at(row), band_at(row + kAmxSide)};
      multiply_bands<false>(row + kAmxSide < p.rows, column + kAmxSide < p.columns, bands, p.left_pitch,
                            p.right + column, p.right_pitch, p.steps, [](int step) { return step; });
    }
  }
}

FUSIUM_AMX_TARGET void amx_multiply_rows(const Product& p, int vectors, bool add, const std::byte* next) {
  const int lines = next == nullptr ? 0 : ceil_div(vectors * kAmxSide, ceil_div(p.row_count, 2 * kAmxSide));
  const auto offset_of = [&](int step) {
    for (int i = 0; i < lines; ++i, next += 64) __builtin_prefetch(next, 0, 2);
    return p.offsets[step];
  };
  // Without taps, no line of x is read twice, and a large x would only push the weights out of L1.
  const bool once = p.offsets[p.steps - 1] - p.offsets[0] == p.steps - 1 && i64{p.row_count} * p.steps > 8 << 10;
  const float* const weights = p.weights.as<float>();
  const int width = vectors * kAmxSide;
  const Row* const end = p.rows + p.row_count;
  for (const Row* row = p.rows; row != end;) {
    RowBand rows[2];
    Band bands[2];
    int count = 0;
    for (; count < 2 && row != end; ++count) row = rows[count].take(p, row, add, bands[count]);
    if (once) {
      multiply_bands<true>(count == 2, vectors == 2, bands, p.x_pitch, weights, width, p.steps, offset_of);
    } else {
      multiply_bands<false>(count == 2, vectors == 2, bands, p.x_pitch, weights, width, p.steps, offset_of);
    }
    for (int i = 0; i < count; ++i) rows[i].hand_out(p.sums.as<float>(), vectors, add);
  }
}

}  // namespace fusium::cpu

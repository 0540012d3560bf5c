#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/element.hpp"
#include "core/parallel.hpp"
#include "reference/operations.hpp"

namespace fusium::reference {
namespace {

using enum SdpaProblem::Operand;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Span {
  i64 begin;
  i64 end;
};

class Attention {
 public:
  Attention(const SdpaProblem& problem, const Arguments& arguments) : p_(problem), operands_(arguments.operands) {}

  /// `batch` is ignored if the queries are packed.
  void attend(i64 batch, i64 head, i64 row) const {
    if (p_.q_packed) {
      batch = 0;
      while (batch + 1 < p_.batch && row >= queries(batch).end) ++batch;
    }
    const Span rows = queries(batch);
    const bool exists = row >= rows.begin && row < rows.end;
    const Span keys = exists ? span(p_.kv_extents, kKvExtents, p_.kv_packed, p_.kv_len, batch) : Span{};
    const i64 diagonal = p_.bottom_right ? keys.end - (rows.end - row) : keys.begin + (row - rows.begin);
    const i64 kv_head = head / p_.group();

    std::array<double, SdpaProblem::kMaxHeadSize> q{};
    for (int d = 0; d < p_.head_dim; ++d) q[d] = read(kQ, p_.q, p_.dtype, batch, head, row, d);
    const auto mask = [&](i64 key) {
      if (!p_.mask) return 0.0;
      const double value = read(kMask, *p_.mask, batch, head, row, key);
      return p_.mask->dtype != DType::boolean ? value : value != 0 ? 0 : -kInfinity;
    };
    const auto visible = [&](i64 key) {
      return key >= diagonal - p_.window_left && key <= diagonal + p_.window_right && mask(key) != -kInfinity;
    };
    const auto score = [&](i64 key) {
      const auto [outer, token] = locate(batch, key);
      double s = 0;
      for (int d = 0; d < p_.head_dim; ++d) s += q[d] * cached(kK, p_.k, outer, kv_head, token, d);
      s *= scale();
      if (p_.softcap != 0) s = p_.softcap * std::tanh(s / p_.softcap);
      if (p_.slopes) s -= read(kSlopes, *p_.slopes, batch, head) * static_cast<double>(std::abs(key - diagonal));
      return s + mask(key);
    };

    // Scores are computed twice, so that no memory is needed for them.
    const double sink = p_.sinks && exists ? read(kSinks, *p_.sinks, batch, head) : -kInfinity;
    double largest = sink;
    for (i64 key = keys.begin; key < keys.end; ++key) {
      if (visible(key)) largest = std::max(largest, score(key));
    }
    if (largest == -kInfinity) largest = 0;

    double total = std::exp(sink - largest);
    std::array<double, SdpaProblem::kMaxHeadSize> sums{};
    for (i64 key = keys.begin; key < keys.end; ++key) {
      if (!visible(key)) continue;
      const double weight = std::exp(score(key) - largest);
      total += weight;
      const auto [outer, token] = locate(batch, key);
      for (int d = 0; d < p_.v_dim; ++d) sums[d] += weight * cached(kV, p_.v, outer, kv_head, token, d);
    }

    for (int d = 0; d < p_.v_dim; ++d) {
      store_element(operands_[kO], p_.out_dtype, p_.o.strides.at(batch, head, row) + d * p_.o.strides.column,
                    total == 0 ? 0 : sums[d] / total);
    }
    if (p_.has_lse)
      store_element(operands_[kLse], DType::f32, p_.lse.strides.at(batch, head, row), largest + std::log(total));
  }

 private:
  [[nodiscard]] double read(int operand, const HeadLayout& layout, DType dtype, i64 b, i64 h, i64 row,
                            i64 column) const {
    return load_element(operands_[operand], dtype, layout.strides.at(b, h, row) + column * layout.strides.column);
  }
  [[nodiscard]] double read(int operand, const SideLayout& layout, i64 b, i64 h = 0, i64 row = 0,
                            i64 column = 0) const {
    return read(operand, layout, layout.dtype, b, h, row, column);
  }

  static i64 clamped(double value, i64 low, i64 high) {
    return static_cast<i64>(std::clamp(value, static_cast<double>(low), static_cast<double>(high)));
  }

  [[nodiscard]] Span span(const std::optional<SideLayout>& extents, int operand, bool packed, i64 size,
                          i64 batch) const {
    if (!extents) return {.begin = 0, .end = size};
    const i64 begin = packed ? clamped(read(operand, *extents, batch), 0, size) : 0;
    return {.begin = begin, .end = clamped(read(operand, *extents, packed ? batch + 1 : batch), begin, size)};
  }
  [[nodiscard]] Span queries(i64 batch) const { return span(p_.q_extents, kQExtents, p_.q_packed, p_.q_len, batch); }

  [[nodiscard]] double scale() const {
    if (!p_.device_scale) return p_.scale;
    const double value = read(kScale, *p_.device_scale, 0);
    return p_.invert_device_scale ? 1 / value : value;
  }

  /// A key's batch entry or page, and its row there.
  [[nodiscard]] std::pair<i64, i64> locate(i64 batch, i64 key) const {
    if (!p_.pages) return {batch, key};
    const i64 size = i64{1} << p_.pages->size_log2;
    return {clamped(read(kPageTable, p_.pages->table, batch, 0, 0, key / size), 0, p_.pages->pool - 1), key % size};
  }

  [[nodiscard]] double cached(int operand, const KvLayout& kv, i64 outer, i64 head, i64 row, i64 column) const {
    double value = read(operand, kv, kv.dtype, outer, head, row, column);
    if (kv.zero_points) value -= read(operand + 2, *kv.zero_points, outer, head, row, column / kv.group);
    if (kv.scales) value *= read(operand + 1, *kv.scales, outer, head, row, column / kv.group);
    return value;
  }

  const SdpaProblem& p_;
  SdpaProblem::Operands operands_;
};

}  // namespace

void run(const SdpaProblem& p, const Arguments& arguments, int threads) {
  const Attention attention(p, arguments);
  parallel_for(i64{p.q_packed ? 1 : p.batch} * p.heads * p.q_len, threads, [&](i64 row, int) {
    attention.attend(row / p.q_len / p.heads, row / p.q_len % p.heads, row % p.q_len);
  });
}

}  // namespace fusium::reference

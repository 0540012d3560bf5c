#include "reference/sdpa_row.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/element.hpp"

namespace fusium::reference {
namespace {

using enum SdpaProblem::Operand;

i64 clamped(double value, i64 low, i64 high) {
  return static_cast<i64>(std::clamp(value, static_cast<double>(low), static_cast<double>(high)));
}

}  // namespace

SdpaRow::SdpaRow(const SdpaProblem& problem, SdpaProblem::Operands operands, i64 batch, i64 head, i64 row)
    : p_(problem),
      operands_(operands),
      batch_(problem.q_packed ? 0 : batch),
      head_(head),
      row_(row),
      kv_head_(head / problem.group()) {
  const auto queries = [&] { return span(p_.q_extents, kQExtents, p_.q_packed, p_.q_len); };
  while (p_.q_packed && batch_ + 1 < p_.batch && row >= queries().end) ++batch_;
  const Span rows = queries();
  exists_ = row >= rows.begin && row < rows.end;
  if (exists_) keys_ = span(p_.kv_extents, kKvExtents, p_.kv_packed, p_.kv_len);
  diagonal_ = p_.bottom_right ? keys_.end - (rows.end - row) : keys_.begin + (row - rows.begin);

  scale_ = p_.device_scale ? element(kScale, *p_.device_scale, 0) : p_.scale;
  if (p_.invert_device_scale) scale_ = 1 / scale_;
  draws_ =
      p_.score_rules(operands).dropout.row(static_cast<int>(batch_), static_cast<int>(head), static_cast<int>(row));
  for (int d = 0; d < p_.head_dim; ++d) q_[d] = read(kQ, p_.q, p_.dtype, d);
}

bool SdpaRow::sees(i64 key) const {
  return key >= diagonal_ - p_.window_left && key <= diagonal_ + p_.window_right && mask(key) != -kInfinity;
}

SdpaRow::Score SdpaRow::score(i64 key) const {
  const double dot = std::inner_product(q_.begin(), q_.begin() + p_.head_dim, k(key).begin(), 0.0);
  Score s{.value = dot * scale_, .by_dot = scale_};
  if (p_.softcap != 0) {
    const double capped = std::tanh(s.value / p_.softcap);
    s = {.value = p_.softcap * capped, .by_dot = scale_ * (1 - capped * capped)};
  }
  if (p_.slopes) s.value -= read(kSlopes, *p_.slopes) * static_cast<double>(std::abs(key - diagonal_));
  s.value += mask(key);
  return s;
}

double SdpaRow::sink() const { return p_.sinks && exists_ ? read(kSinks, *p_.sinks) : -kInfinity; }

double SdpaRow::kept(i64 key) const {
  if (p_.dropout.threshold == 0) return 1;
  return p_.dropout.keeps(draws_, static_cast<int>(key)) ? p_.dropout.gain : 0;
}

double SdpaRow::read(int operand, const HeadLayout& layout, DType dtype, i64 column) const {
  return load_element(operands_[operand], dtype, index(layout, column));
}

double SdpaRow::element(int operand, const SideLayout& layout, i64 b, i64 h, i64 row, i64 column) const {
  return load_element(operands_[operand], layout.dtype, layout.strides.at(b, h, row) + column * layout.strides.column);
}

SdpaRow::Span SdpaRow::span(const std::optional<SideLayout>& extents, int operand, bool packed, i64 size) const {
  if (!extents) return {.begin = 0, .end = size};
  const i64 begin = packed ? clamped(element(operand, *extents, batch_), 0, size) : 0;
  return {.begin = begin, .end = clamped(element(operand, *extents, packed ? batch_ + 1 : batch_), begin, size)};
}

double SdpaRow::mask(i64 key) const {
  if (!p_.mask) return 0;
  const double value = read(kMask, *p_.mask, key);
  return p_.mask->dtype != DType::boolean ? value : value != 0 ? 0 : -kInfinity;
}

SdpaRow::Columns SdpaRow::cached(int operand, const KvLayout& kv, i64 key, int columns) const {
  i64 outer = batch_;
  if (p_.pages) {
    const i64 size = i64{1} << p_.pages->size_log2;
    outer = clamped(element(kPageTable, p_.pages->table, batch_, 0, 0, key / size), 0, p_.pages->pool - 1);
    key %= size;
  }
  Columns values;
  load_elements(operands_[operand], kv.dtype, kv.strides.at(outer, kv_head_, key), kv.strides.column,
                std::span(values).first(columns));
  for (int d = 0; kv.zero_points && d < columns; ++d)
    values[d] -= element(operand + 2, *kv.zero_points, outer, kv_head_, key, d / kv.group);
  for (int d = 0; kv.scales && d < columns; ++d)
    values[d] *= element(operand + 1, *kv.scales, outer, kv_head_, key, d / kv.group);
  return values;
}

}  // namespace fusium::reference

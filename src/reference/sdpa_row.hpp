// One query's view of attention, which both passes of the reference are written in.
#pragma once

#include <array>
#include <limits>

#include "core/sdpa_problem.hpp"

namespace fusium::reference {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class SdpaRow {
 public:
  /// A head's columns. What follows them is not set.
  using Columns = std::array<double, SdpaProblem::kMaxHeadSize>;
  struct Span {
    i64 begin;
    i64 end;
  };
  struct Score {
    double value;
    double by_dot;  ///< Its derivative by q . k.
  };

  /// `batch` is ignored if the queries are packed.
  SdpaRow(const SdpaProblem& problem, SdpaProblem::Operands operands, i64 batch, i64 head, i64 row);

  [[nodiscard]] i64 batch() const { return batch_; }
  /// Whether it lies in its sequence. If not, it has no keys and no sink.
  [[nodiscard]] bool exists() const { return exists_; }
  /// Those of its sequence.
  [[nodiscard]] Span keys() const { return keys_; }
  [[nodiscard]] bool sees(i64 key) const;
  [[nodiscard]] Score score(i64 key) const;
  [[nodiscard]] double sink() const;
  /// What dropout multiplies a key's weight by.
  [[nodiscard]] double kept(i64 key) const;

  [[nodiscard]] const Columns& q() const { return q_; }
  [[nodiscard]] Columns k(i64 key) const { return cached(SdpaProblem::kK, p_.k, key, p_.head_dim); }
  [[nodiscard]] Columns v(i64 key) const { return cached(SdpaProblem::kV, p_.v, key, p_.v_dim); }

  /// Where a column of this row lies, in a tensor that has a row for each query.
  [[nodiscard]] i64 index(const HeadLayout& layout, i64 column = 0) const {
    return layout.strides.at(batch_, head_, row_) + column * layout.strides.column;
  }
  [[nodiscard]] double read(int operand, const HeadLayout& layout, DType dtype, i64 column = 0) const;
  [[nodiscard]] double read(int operand, const SideLayout& layout, i64 column = 0) const {
    return read(operand, layout, layout.dtype, column);
  }

 private:
  [[nodiscard]] double element(int operand, const SideLayout& layout, i64 b, i64 h = 0, i64 row = 0,
                               i64 column = 0) const;
  [[nodiscard]] Span span(const std::optional<SideLayout>& extents, int operand, bool packed, i64 size) const;
  [[nodiscard]] double mask(i64 key) const;
  [[nodiscard]] Columns cached(int operand, const KvLayout& kv, i64 key, int columns) const;

  const SdpaProblem& p_;
  SdpaProblem::Operands operands_;
  i64 batch_;
  i64 head_;
  i64 row_;
  i64 kv_head_;
  bool exists_ = false;
  Span keys_{};
  i64 diagonal_ = 0;
  double scale_ = 1;
  DropoutRow draws_{};
  Columns q_{};
};

}  // namespace fusium::reference

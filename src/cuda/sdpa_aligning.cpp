#include "cuda/sdpa_aligning.hpp"

#include "cuda/elementwise_planning.hpp"
#include "cuda/sdpa_planning.hpp"

namespace fusium::cuda {
namespace {

constexpr int kRowAlignment = 16;

/// Q, K or V, and its copy. That has one of whatever the original repeats.
class RowCopy {
 public:
  RowCopy(const SdpaProblem& p, SdpaProblem::Operand which)
      : operand(which),
        dtype_(p.dtype),
        source_(which == SdpaProblem::kQ   ? p.q
                : which == SdpaProblem::kK ? p.k
                                           : p.v) {
    const bool is_q = which == SdpaProblem::kQ;
    shape_ = {1, source_.strides.batch == 0 ? 1 : p.batch, is_q ? p.heads : p.kv_heads, is_q ? p.q_len : p.kv_len,
              which == SdpaProblem::kV ? p.v_dim : p.head_dim};
    if (!is_q && source_.strides.head == 0) shape_[2] = 1;
  }

  [[nodiscard]] bool needed() const { return !source_.rows_aligned(kRowAlignment, dtype_); }
  [[nodiscard]] i64 rows() const { return shape_[1] * shape_[2] * shape_[3]; }
  [[nodiscard]] i64 bytes() const { return rows() * pitch() * static_cast<i64>(size_of(dtype_)); }

  [[nodiscard]] HeadLayout target() const {
    const auto stride = [&](int d, i64 dense) { return shape_[d] > 1 ? dense : 0; };
    return {.strides = {.batch = stride(1, shape_[2] * shape_[3] * pitch()),
                        .head = stride(2, shape_[3] * pitch()),
                        .row = stride(3, pitch()),
                        .column = 1}};
  }

  /// Pairs of 16-bit elements move as one f32, where they can.
  [[nodiscard]] Launch launch(std::size_t offset) const {
    const int joined = size_of(dtype_) == 2 && shape_[4] % 2 == 0 && source_.rows_aligned(4, dtype_) ? 2 : 1;
    const auto desc = [&](const HeadLayout& layout) {
      const HeadStrides& s = layout.strides;
      Dims shape = shape_;
      shape[4] /= joined;
      return TensorDesc(joined > 1 ? DType::f32 : dtype_, shape,
                        {0, s.batch / joined, s.head / joined, s.row / joined, s.column}, layout.alignment);
    };
    Program copy = plan_elementwise({.x = desc(source_), .y = desc(target())});
    copy.rebind([offset, operand = operand](const Arguments& arguments, Operands& operands) {
      operands[ElementwiseProblem::kX] = arguments.operands[operand];
      operands[ElementwiseProblem::kY] = arguments.workspace + offset;
    });
    return std::move(copy.launches.front());
  }

  SdpaProblem::Operand operand;

 private:
  [[nodiscard]] i64 pitch() const { return round_up(shape_[4], kRowAlignment / static_cast<i64>(size_of(dtype_))); }

  DType dtype_;
  HeadLayout source_;
  Dims shape_;
};

std::array<RowCopy, 3> copies_of(const SdpaProblem& p) {
  return {RowCopy(p, SdpaProblem::kQ), RowCopy(p, SdpaProblem::kK), RowCopy(p, SdpaProblem::kV)};
}

}  // namespace

bool should_align(const SdpaProblem& p) {
  constexpr int kFewestReaders = 64;  // Rows for each key, and keys for each row.
  if (p.k.scales || p.v.scales || p.pages || lesser(p.head_dim, p.v_dim) == 0 || size_of(p.dtype) != 2 ||
      lesser(rows_per_kv_head(p), i64{p.kv_len}) <= kFewestReaders)
    return false;
  const auto copies = copies_of(p);
  return std::ranges::any_of(copies, &RowCopy::needed) &&
         std::ranges::all_of(copies, [](const RowCopy& copy) { return copy.rows() < 1 << 30; });
}

SdpaProblem aligned(const SdpaProblem& p) {
  SdpaProblem rest = p;
  const std::array<HeadLayout*, 3> layouts{&rest.q, &rest.k, &rest.v};
  for (int i = 0; const RowCopy& copy : copies_of(p)) {
    if (copy.needed()) *layouts[i] = copy.target();
    ++i;
  }
  rest.v_in_k = p.v_in_k && p.k.rows_aligned(kRowAlignment, p.dtype);
  return rest;
}

Program plan_aligned(const SdpaProblem& p, const std::function<Program(const SdpaProblem&)>& plan) {
  Program program = plan(aligned(p));
  std::size_t copies = 0;
  for (const RowCopy& copy : copies_of(p)) {
    if (!copy.needed()) continue;
    const std::size_t offset = program.reserve(copy.bytes());
    program.rebind(
        [offset, operand = copy.operand](const Arguments& arguments, Operands& operands) {
          operands[operand] = arguments.workspace + offset;
        },
        copies++);
    program.launches.insert(program.launches.begin(), copy.launch(offset));
  }
  return program;
}

}  // namespace fusium::cuda

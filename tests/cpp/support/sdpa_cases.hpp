// The attention problems that every engine is tested on.
#pragma once

#include <fusium/fusium.hpp>
#include <ostream>
#include <string>
#include <vector>

#include "core/sdpa_problem.hpp"
#include "support/host_tensor.hpp"

namespace fusium::test {

enum class Arrangement : u8 {
  bhsd,
  bshd,
  packed,          ///< Rows are slices of wider ones, as in packed QKV.
  transposed,      ///< Columns are contiguous instead of rows.
  misaligned,      ///< Starts one element into a buffer, and rows are an odd distance apart.
  every_other,     ///< No dimension is contiguous.
  expanded,        ///< K and V repeat over batch and heads by stride 0.
  strided_output,  ///< Only O is awkward.
};

enum class Data : u8 {
  peaked,  ///< Normal, with scores of deviation 3.
  rising,  ///< Scores climb from key to key, so that the maximum keeps moving.
  needle,  ///< One late key outweighs all the rest.
  huge,    ///< All scores are the same enormous number.
  very_negative,
  positive,        ///< Flat scores and positive values: a long sum that drifts if it is truncated.
  nan_head,        ///< One head of Q is NaN.
  infinite_value,  ///< One element of V is infinite.
  wide_range,      ///< Columns of Q from 1e-18 to 1e18, and of K their inverses.
};

struct SdpaCase {
  std::string name;
  i64 batch = 1;
  i64 heads = 2;
  i64 kv_heads = heads;
  i64 q_len = 70;
  i64 kv_len = q_len;
  i64 head_dim = 64;
  i64 v_dim = head_dim;
  SdpaOptions options{};
  Arrangement arrangement = Arrangement::bhsd;
  Data data = Data::peaked;
  bool lse = true;
  bool f32_output = false;
  DType dtype = DType::f32;

  [[nodiscard]] TensorDesc q() const;
  [[nodiscard]] TensorDesc k() const;
  [[nodiscard]] TensorDesc v() const;
  [[nodiscard]] TensorDesc o() const;
  void fill(HostTensor& q, HostTensor& k, HostTensor& v) const;
  /// As the graph hands it to an engine; nothing if there is nothing to compute.
  [[nodiscard]] std::optional<SdpaProblem> problem() const;

  friend std::ostream& operator<<(std::ostream& out, const SdpaCase& c) { return out << c.name; }
};

std::vector<SdpaCase> sdpa_cases();

}  // namespace fusium::test

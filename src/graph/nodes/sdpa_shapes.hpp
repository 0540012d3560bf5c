// Checks attention's arguments, and infers the shapes that both of its passes work with.
#pragma once

#include "graph/nodes/kv_cache.hpp"
#include "graph/nodes/sdpa.hpp"

namespace fusium::detail {

class SdpaShapes {
 public:
  SdpaShapes(std::string node, const SdpaValues& values, const SdpaOptions& options);

  [[nodiscard]] const SdpaValues& values() const { return values_; }
  /// All of the problem that does not depend on layouts.
  [[nodiscard]] const SdpaProblem& common() const { return common_; }
  [[nodiscard]] const Dims& batch() const { return batch_; }
  /// `first` is kK or kV.
  [[nodiscard]] KvValues kv(int first) const { return {values_[first], values_[first + 1], values_[first + 2]}; }
  [[nodiscard]] bool paged() const { return values_[SdpaProblem::kPageTable] != nullptr; }

  /// A dense tensor of every batch entry's and head's rows, laid out like Q.
  [[nodiscard]] TensorDesc by_query(i64 columns) const;
  /// The same for the keys, laid out like K or V, which is `model`.
  [[nodiscard]] TensorDesc by_key(const Value& model) const;
  /// One with an element for each batch entry and head.
  [[nodiscard]] TensorDesc by_head(DType dtype) const;
  /// A tensor in the place of `operand`, as (batch..., head, row, column). A pool's pages are left out.
  [[nodiscard]] TensorDesc over_batch(int operand, const Value* value) const;

 private:
  [[nodiscard]] TensorDesc dense(Dims shape, const Value& model) const;
  [[nodiscard]] int limited(i64 size) const;
  /// The sequences that `offsets` marks out in these tensors.
  [[nodiscard]] Dims packed_batch(const Value& offsets, std::initializer_list<const Value*> tensors) const;

  void check_matrices();
  void infer_heads();
  void infer_batch(const SdpaOptions& options);
  void infer_band(const SdpaOptions& options);
  void infer_scale(const SdpaOptions& options);
  void check_scores(const SdpaOptions& options);
  void infer_dropout(const SdpaOptions& options);

  std::string name_;
  SdpaValues values_;
  const Value& q_;
  const Value& k_;
  const Value& v_;
  SdpaProblem common_;
  Dims batch_;
  Dims out_batch_;  ///< The same, unless the queries are packed.
  i64 k_groups_ = 1;
  i64 v_groups_ = 1;
};

}  // namespace fusium::detail

#pragma once

#include <functional>
#include <fusium/fusium.hpp>
#include <vector>

#include "core/portable/prelude.hpp"

namespace fusium::test {

/// A tensor in host memory that is awkward on purpose: it is aligned no better than its description says, and every
/// byte around and between its elements is part of a NaN.
class HostTensor {
 public:
  explicit HostTensor(const TensorDesc& desc);

  [[nodiscard]] const TensorDesc& desc() const { return desc_; }
  /// The whole allocation, and where in it the tensor starts.
  [[nodiscard]] std::vector<std::byte>& storage() { return storage_; }
  [[nodiscard]] const std::vector<std::byte>& storage() const { return storage_; }
  [[nodiscard]] std::size_t start() const { return start_; }

  /// Sets each element to value(its index).
  void fill(const std::function<double(const Dims&)>& value);
  /// Sets each element to change(its index, its value).
  void transform(const std::function<double(const Dims&, double)>& change);
  void fill_normal(unsigned seed, double deviation = 1);
  /// The tensor is broadcast to the index.
  [[nodiscard]] double at(const Dims& index) const;
  /// In row-major order.
  [[nodiscard]] std::vector<double> values() const;
  /// Whether all that is not an element is as it was. The elements are whole bytes.
  [[nodiscard]] bool surroundings_intact() const;

 private:
  [[nodiscard]] i64 offset_of(const Dims& index) const;

  TensorDesc desc_;
  std::size_t start_;
  std::vector<std::byte> storage_;
};

/// Calls body(index) for each index of `shape`, in row-major order.
void for_each_index(const Dims& shape, const std::function<void(const Dims&)>& body);

double rounded(double value, DType dtype);

/// The relative L2 error. Infinite unless `values` is NaN, or the same infinity, exactly where `expected` is.
double relative_error(const std::vector<double>& values, const std::vector<double>& expected);

/// The accuracy rule's bound, given the error of the plain formula.
double allowed_error(double plain_error, DType dtype);

}  // namespace fusium::test

#include "support/host_tensor.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <utility>

#include "core/element.hpp"

namespace fusium::test {
namespace {

constexpr std::size_t kGuardBytes = 512;
constexpr std::byte kPoison{0xff};

/// Calls body(index, offset) for each element, the last dimension fastest.
template <class Body>
void for_each_element(const TensorDesc& desc, const Body& body) {
  Dims index = desc.shape;
  for (int d = 0; d < desc.rank(); ++d) index[d] = 0;
  i64 offset = 0;
  for (i64 left = desc.elements(); left > 0; --left) {
    body(index, offset);
    for (int d = desc.rank() - 1; d >= 0; --d) {
      if (++index[d] < desc.shape[d]) {
        offset += desc.strides[d];
        break;
      }
      offset -= (std::exchange(index[d], 0) - 1) * desc.strides[d];
    }
  }
}

}  // namespace

void for_each_index(const Dims& shape, const std::function<void(const Dims&)>& body) {
  for_each_element(TensorDesc(DType::f32, shape), [&](const Dims& index, i64) { body(index); });
}

HostTensor::HostTensor(const TensorDesc& desc)
    : desc_(desc), start_(kGuardBytes + desc.alignment), storage_(start_ + desc.bytes() + kGuardBytes, kPoison) {}

i64 HostTensor::offset_of(const Dims& index) const {
  i64 offset = 0;
  for (int d = -desc_.rank(); d < 0; ++d) offset += desc_.shape[d] == 1 ? 0 : index[d] * desc_.strides[d];
  return offset;
}

void HostTensor::fill(const std::function<double(const Dims&)>& value) {
  for_each_element(desc_, [&](const Dims& index, i64 offset) {
    store_element(&storage_[start_], desc_.dtype, offset, value(index));
  });
}

void HostTensor::transform(const std::function<double(const Dims&, double)>& change) {
  const HostTensor before = *this;
  fill([&](const Dims& index) { return change(index, before.at(index)); });
}

void HostTensor::fill_normal(unsigned seed, double deviation) {
  std::mt19937 generator(seed);
  std::normal_distribution<double> normal(0, deviation);
  fill([&](const Dims&) { return normal(generator); });
}

double HostTensor::at(const Dims& index) const {
  return load_element(&storage_[start_], desc_.dtype, offset_of(index));
}

std::vector<double> HostTensor::values() const {
  std::vector<double> result;
  result.reserve(desc_.elements());
  for_each_element(
      desc_, [&](const Dims&, i64 offset) { result.push_back(load_element(&storage_[start_], desc_.dtype, offset)); });
  return result;
}

bool HostTensor::surroundings_intact() const {
  std::vector<std::byte> rest = storage_;
  const std::size_t size = size_of(desc_.dtype);
  for_each_element(desc_, [&](const Dims&, i64 offset) { std::fill_n(&rest[start_ + offset * size], size, kPoison); });
  return std::ranges::all_of(rest, [](std::byte b) { return b == kPoison; });
}

double rounded(double value, DType dtype) {
  double element = 0;
  store_element(&element, dtype, 0, value);
  return load_element(&element, dtype, 0);
}

double relative_error(const std::vector<double>& values, const std::vector<double>& expected) {
  constexpr double kWrong = std::numeric_limits<double>::infinity();
  if (values.size() != expected.size()) return kWrong;
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isfinite(values[i]) && std::isfinite(expected[i])) {
      error += (values[i] - expected[i]) * (values[i] - expected[i]);
      norm += expected[i] * expected[i];
    } else if (values[i] != expected[i] && !(std::isnan(values[i]) && std::isnan(expected[i]))) {
      return kWrong;
    }
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

double allowed_error(double plain_error, DType dtype) {
  return std::max(2 * plain_error, dtype == DType::f32 ? 3e-6 : 1e-13);
}

}  // namespace fusium::test

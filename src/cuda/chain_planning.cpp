#include "cuda/chain_planning.hpp"

#include <fmt/ranges.h>

#include <algorithm>

namespace fusium::cuda {

TensorRef tensor_ref(const TensorDesc& desc, void* data) {
  TensorRef ref{.data = data, .strides = {}};
  std::ranges::copy(desc.strides, ref.strides);
  return ref;
}

bool runs_aligned(const TensorDesc& desc, int dimension, i64 bytes) {
  for (int d = 0; d < desc.rank(); ++d) {
    if (d != dimension && desc.strides[d] * static_cast<i64>(size_of(desc.dtype)) % bytes != 0) return false;
  }
  return (desc.strides[dimension] == 1 || desc.shape[dimension] <= 1) && static_cast<i64>(desc.alignment) >= bytes;
}

int widest_vector(const TensorDesc& tensor, int dimension, int most) {
  const auto size = static_cast<int>(size_of(tensor.dtype));
  int vector = lesser(most, 16 / size);
  while (vector > 1 && !(runs_aligned(tensor, dimension, i64{vector} * size) && tensor.shape[dimension] % vector == 0))
    vector /= 2;
  return vector;
}

bool is_per_channel(const TensorDesc& desc) {
  return std::all_of(desc.strides.begin(), desc.strides.end() - 1, [](i64 stride) { return stride == 0; });
}

std::string to_source(Access access) { return fmt::format("Access({})", fmt::underlying(access)); }

std::string chain_type(const PostChain& post, const std::function<Access(const TensorDesc&)>& access_of) {
  std::vector<std::string> steps;
  for (const PostStep& step : post) {
    if (step.keeps()) {
      Access access = access_of(step.other);
      if (access == Access::channel || access == Access::channel_pairs) access = Access::elements;  // It has one pixel.
      steps.push_back(fmt::format("Keep<{}, {}>", to_string(step.other.dtype), to_source(access)));
      continue;
    }
    const std::string_view name = to_string(static_cast<Op>(step.kind));
    const std::string form =
        step.form == PostForm::value ? "" : fmt::format(", PostForm({})", fmt::underlying(step.form));
    steps.push_back(is_binary(step.kind)
                        ? fmt::format("Binary<PostKind::{}, {}, {}, {}{}>", name, to_string(step.other.dtype),
                                      to_source(access_of(step.other)), step.reversed, form)
                        : fmt::format("Unary<PostKind::{}{}>", name, form));
  }
  return fmt::format("Chain<{}>", fmt::join(steps, ", "));
}

ChainBinder::ChainBinder(const PostChain& post, DType dtype) {
  for (const PostStep& step : post) {
    const TensorRef other = tensor_ref(step.other);
    steps_.push_back(
        dtype == DType::f64
            ? StepParams{.other = other, .wide = {step.a, step.b}}
            : StepParams{.other = other, .narrow = {static_cast<float>(step.a), static_cast<float>(step.b)}});
  }
}

void ChainBinder::bind(std::span<std::byte* const> others, HostChain& chain) const {
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    chain.steps[i] = steps_[i];
    chain.steps[i].other.data = others[i];
  }
}

}  // namespace fusium::cuda

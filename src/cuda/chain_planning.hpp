// A problem's post-ops, as the type and the parameters of a kernel's Chain.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "core/post_ops.hpp"
#include "cuda/kernels/chain_params.hpp"

namespace fusium::cuda {

using HostChain = ChainParams<kMaxSteps>;
static_assert(kMaxSteps == kMaxPostOps + 1);

/// A five-dimensional tensor's strides, with an address or without.
TensorRef tensor_ref(const TensorDesc& desc, void* data = nullptr);

/// Whether `dimension` is contiguous and every run along it starts on a multiple of `bytes`.
bool runs_aligned(const TensorDesc& desc, int dimension, i64 bytes);

/// The widest power of two, of at most `most` elements, that tiles `dimension` with aligned vectors.
int widest_vector(const TensorDesc& tensor, int dimension, int most);

/// Whether an operand varies along the last dimension at most.
bool is_per_channel(const TensorDesc& desc);

std::string to_source(Access access);

/// access_of(operand) says how the kernel is to read or write it.
std::string chain_type(const PostChain& post, const std::function<Access(const TensorDesc&)>& access_of);

class ChainBinder {
 public:
  ChainBinder(const PostChain& post, DType dtype);

  /// `others` has an address for each step.
  void bind(std::span<std::byte* const> others, HostChain& chain) const;

 private:
  std::vector<StepParams> steps_;
};

}  // namespace fusium::cuda

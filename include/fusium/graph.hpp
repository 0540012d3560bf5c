#pragma once

#include <fusium/constant.hpp>
#include <fusium/device.hpp>
#include <fusium/export.hpp>
#include <fusium/options.hpp>
#include <fusium/plan.hpp>
#include <fusium/tensor.hpp>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace fusium {

/// Which engines `build` tries. By default: all of the device's but "reference", fastest first.
struct BuildOptions {
  std::string engine{};                ///< Only this one.
  std::vector<std::string> prefer{};   ///< These first, in this order.
  std::vector<std::string> disable{};  ///< Never these.
};

/// What one engine says to one node.
struct EngineAnswer {
  std::string node;
  std::string_view engine;
  bool accepted = false;
  std::string reason;  ///< Why not, if it was not accepted.
};

FUSIUM_API std::string to_string(const EngineAnswer& answer);

/// The names of a device's engines, in order of priority.
FUSIUM_API std::vector<std::string_view> engines(const Device& device);

struct SdpaResult {
  Tensor o;    ///< (..., Hq, Lq, Dv), laid out like Q.
  Tensor lse;  ///< (..., Hq, Lq) in f32: the natural log of each row's sum of exponentials.
  /// Like `lse`: what rounding it to f32 lost. The backward pass can do without it unless a row's scores are enormous,
  /// as they are when a mask holds only its type's lowest number there. `merge` neither reads nor gives it.
  Tensor lse_rest{};

  /// For `auto [o, lse] = ...`.
  template <std::size_t Index>
  [[nodiscard]] Tensor get() const {
    return Index == 0 ? o : lse;
  }
};

/// All but d_mask have the whole batch and every head: the caller sums over what it broadcast.
struct SdpaGradients {
  Tensor dq;                      ///< (..., Hq, Lq, D), laid out like Q.
  Tensor dk;                      ///< (..., Hkv, Lkv, D), laid out like K.
  Tensor dv;                      ///< (..., Hkv, Lkv, Dv), laid out like V.
  std::optional<Tensor> d_mask;   ///< If the mask is additive: in its shape and type.
  std::optional<Tensor> d_sinks;  ///< If there are sinks: (..., Hq) in f32, or in f64 if Q is.
};

struct Quantized {
  Tensor data;
  Quantization quantization;
};

/// Each has the type, the shape and the order in memory of what it is the gradient of.
struct WeightedGradients {
  Tensor x;
  Tensor weight;
  Tensor bias;
};

/// Both have the result's shape: that of a broadcast operand is still to be summed.
struct BinaryGradients {
  Tensor x;
  Tensor other;
};

class Graph;

namespace detail {
struct GraphState;
const GraphState& state_of(const Graph& graph);
struct KvValues;
struct Link;
struct SdpaValues;
struct WeightedInputs;
}  // namespace detail

/// Operations on tensors of fixed shapes. Each method checks its arguments at once.
class FUSIUM_API Graph {
 public:
  Graph();
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  Tensor input(std::string name, const TensorDesc& desc);

  /// A tensor whose data the plan holds, so that it is not bound.
  Tensor constant(std::string name, const Constant& constant);

  /// softmax(scale * Q K^T) V, for Q (..., Hq, Lq, D), K (..., Hkv, Lkv, D) and V (..., Hkv, Lkv, Dv).
  SdpaResult sdpa(const Tensor& q, const Tensor& k, const Tensor& v, const SdpaOptions& options = {});

  /// The gradients of the `sdpa` that gave `forward` for the same arguments, from those of O and, if it has one, the
  /// LSE. Only the ones that are needed are computed. K and V may be neither quantized nor paged.
  SdpaGradients sdpa_backward(const Tensor& q, const Tensor& k, const Tensor& v, const SdpaResult& forward,
                              const Tensor& d_o, const SdpaOptions& options = {},
                              const std::optional<Tensor>& d_lse = {});

  /// Attention over all of the parts' keys, from the results for each part. They agree in type and shape.
  SdpaResult merge(const std::vector<SdpaResult>& parts, const std::string& name = {});

  /// Writes `tokens` (B, H, T, D) into `cache` (B, H, L, D), which is an input or a view of one. `positions` is (B) for
  /// each entry's first token or (B, T) for every token; one that is negative or has no place in the cache is skipped.
  /// It runs whatever the outputs are. Later nodes see what it wrote, and earlier ones do not.
  void store(const Tensor& cache, const Tensor& tokens, const Tensor& positions, const StoreOptions& options = {});

  /// x (..., H, L, D) as s8, u8, s4 or u4. The results are contiguous, but each 4-bit row starts on a byte.
  Quantized quantize(const Tensor& x, DType dtype, const QuantizeOptions& options = {});

  /// x W^T, for x (..., K) and the weight (N, K). The result is contiguous.
  Tensor linear(const Tensor& x, const Tensor& weight, const LinearOptions& options = {});

  /// x is (batch, Cin, ...) or (Cin, ...) with one to three spatial dimensions, and the weight (Cout, Cin / groups,
  /// ...) or, if transposed, (Cin, Cout / groups, ...). The result is laid out like x.
  Tensor conv(const Tensor& x, const Tensor& weight, const ConvOptions& options = {});

  /// The gradients, given that of the result before any post-ops. Only those that an output depends on are computed.
  /// The options are the forward node's: a bias is not read, and post-ops are refused.
  WeightedGradients linear_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                    const LinearOptions& options = {});
  WeightedGradients conv_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                  const ConvOptions& options = {});

  /// An elementwise node runs inside the linear, conv or elementwise node that makes its input, and takes it unrounded.
  /// If that is also an output, or a later node reads it too, the same kernel stores it.
  Tensor unary(Op op, const Tensor& x, std::optional<double> a = {}, std::optional<double> b = {});
  /// x OP alpha * other, in x's type. The two broadcast against each other.
  Tensor binary(Op op, const Tensor& x, const Tensor& other, double alpha = 1);

  /// dy times the derivative at x. Where that is zero, so is the gradient, whatever dy is.
  Tensor unary_backward(Op op, const Tensor& dy, const Tensor& x, std::optional<double> a = {},
                        std::optional<double> b = {});
  BinaryGradients binary_backward(Op op, const Tensor& dy, const Tensor& x, const Tensor& other, double alpha = 1);

  /// Views cost nothing unless they are outputs. One size of a reshape may be -1; where strides cannot do it, it
  /// copies.
  Tensor reshape(const Tensor& x, const Dims& shape);
  Tensor permute(const Tensor& x, const Dims& order);
  Tensor slice(const Tensor& x, int dimension, std::int64_t begin, std::int64_t end, std::int64_t step = 1);

  /// Marks a result as one that the caller binds. What no output depends on is not computed.
  void output(const Tensor& tensor);
  /// The same, with a type, strides and alignment of the caller's choice. The shape must be the inferred one.
  void output(const Tensor& tensor, const TensorDesc& desc);

  /// Every engine's answer for every step, in the order in which `build` asks them. Compiles nothing.
  [[nodiscard]] std::vector<EngineAnswer> explain(const Device& device, const BuildOptions& options = {}) const;
  [[nodiscard]] Plan build(const Device& device, const BuildOptions& options = {}) const;

 private:
  friend const detail::GraphState& detail::state_of(const Graph& graph);

  [[nodiscard]] detail::Value& own(const Tensor& tensor) const;
  /// The same, for a tensor that is computed with.
  [[nodiscard]] detail::Value& floating(const Tensor& tensor) const;
  /// Null if there is none.
  [[nodiscard]] const detail::Value* own_if_given(const std::optional<Tensor>& tensor) const;
  [[nodiscard]] detail::KvValues own_kv(const Tensor& data, const std::optional<Quantization>& quantization) const;
  [[nodiscard]] detail::SdpaValues own_sdpa(const Tensor& q, const Tensor& k, const Tensor& v,
                                            const SdpaOptions& options) const;
  [[nodiscard]] detail::Link link(std::string_view node, const PostOp& post) const;
  [[nodiscard]] detail::WeightedInputs weighted(std::string_view node, const Tensor& x, const Tensor& weight,
                                                const std::optional<Tensor>& bias,
                                                const std::vector<PostOp>& post) const;
  [[nodiscard]] Tensor handle(const detail::Value& value) const;

  std::unique_ptr<detail::GraphState> state_;
};

}  // namespace fusium

template <>
struct std::tuple_size<fusium::SdpaResult> : std::integral_constant<std::size_t, 2> {};
template <std::size_t Index>
struct std::tuple_element<Index, fusium::SdpaResult> : std::type_identity<fusium::Tensor> {};

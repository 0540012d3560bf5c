// The options of each operation. docs/operations.md defines what they mean.
#pragma once

#include <cstdint>
#include <fusium/export.hpp>
#include <fusium/op_list.hpp>
#include <fusium/tensor.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace fusium {

enum class Causal : std::uint8_t {
  none,
  top_left,      ///< Query i sees keys 0 to i.
  bottom_right,  ///< The last query sees every key, and each query before it one key fewer.
};

/// How many keys a query sees on each side of the causal diagonal, or of the top-left one without `causal`.
struct Window {
  std::optional<std::int64_t> left{};  ///< By default, all.
  std::optional<std::int64_t> right{};
};

/// Gives a tensor (..., H, L, D) of s8, u8, s4 or u4 its values: (element - zero point) * scale. Both broadcast to
/// (..., H, L, G), for G groups of D / G neighbouring columns.
struct Quantization {
  Tensor scales;                        ///< f16, bf16 or f32.
  std::optional<Tensor> zero_points{};  ///< s4, u4, s8, u8 or s32.
};

struct SdpaOptions {
  Causal causal = Causal::none;
  Window window{};
  std::optional<Tensor> mask{};  ///< Boolean (true attends) or additive; broadcasts to (..., Hq, Lq, Lkv).

  std::optional<double> scale{};         ///< Multiplies Q K^T. The default is 1 / sqrt(D).
  std::optional<Tensor> scale_tensor{};  ///< The same, as one element on the device.
  bool invert_scale = false;             ///< Divide by the scale, which must then be given.
  std::optional<double> softcap{};       ///< A scaled score s becomes softcap * tanh(s / softcap).
  std::optional<Tensor> alibi{};         ///< (..., Hq): takes slope * |distance from the diagonal| off each score.
  std::optional<Tensor> sinks{};         ///< (..., Hq): a logit that joins only the softmax's sum.

  // All s32 or s64. Values outside their tensor are clamped to it.
  std::optional<Tensor> q_lengths{};  ///< One for each batch entry. Rows past it get zeros.
  std::optional<Tensor> kv_lengths{};
  std::optional<Tensor> q_offsets{};  ///< (B + 1), rising: where each sequence starts in a Q of (Hq, tokens, D).
  std::optional<Tensor> kv_offsets{};
  std::optional<Tensor> page_table{};  ///< (B, pages). K and V are then pools: (pool, Hkv, page size, D).

  std::optional<Quantization> k_quantization{};
  std::optional<Quantization> v_quantization{};

  double dropout = 0;  ///< The probability that a weight is zeroed. The others are divided by 1 - dropout.
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;             ///< Each offset gives another mask for the same seed.
  std::optional<Tensor> seed_tensor{};  ///< s64 (2), on the device: added to the seed and the offset.

  bool deterministic = false;  ///< Makes the backward pass repeat bit for bit, as the forward pass always does.
  std::string name{};          ///< The node's name in errors and explanations.
};

struct StoreOptions {
  std::optional<Tensor> page_table{};  ///< (B, pages). The cache is then a pool: (pool, H, page size, D).
  /// The cache's. Scales and zero points that every token has its own of are written; shared ones are used.
  std::optional<Quantization> quantization{};
  std::string name{};
};

/// What has a scale of its own, in a tensor (..., H, L, D).
enum class Per : std::uint8_t {
  token,    ///< The scales are (..., H, L, 1).
  channel,  ///< (1..., H, 1, D).
  head,     ///< (1..., H, 1, 1).
  tensor,
};

struct QuantizeOptions {
  std::variant<Per, std::int64_t> group = Per::token;  ///< A number is that many neighbouring columns of a token.
  std::optional<DType> scale_dtype{};                  ///< By default the input's, or f32 for f64.
  std::optional<bool> zero_points{};                   ///< By default, if the data is unsigned or they have a type.
  std::optional<DType> zero_point_dtype{};             ///< By default the data's.
  std::string name{};
};

/// An elementwise operation on x. op_list.hpp has the names, with their parameters a and b.
enum class Op : std::uint8_t {
  FUSIUM_POST_OPS(FUSIUM_ENUMERATOR)  //
  accumulate,  ///< x + a * (what the output held before); a = 1. With a = 0 the output is not read.
  swish = silu,
};

FUSIUM_API std::string_view to_string(Op op);
/// Throws for an unknown name, and lists the known ones.
FUSIUM_API Op op_named(std::string_view name);

struct PostOp {
  PostOp(Op op, std::optional<double> a = {}, std::optional<double> b = {}) : op(op), a(a), b(b) {}
  PostOp(Op op, Tensor other, double alpha = 1) : op(op), a(alpha), other(std::move(other)) {}

  Op op;
  std::optional<double> a;
  std::optional<double> b;
  std::optional<Tensor> other;
};

struct LinearOptions {
  std::optional<Tensor> bias{};  ///< (N).
  std::vector<PostOp> post{};    ///< At most 32, applied in order after the bias, before the result is rounded.
  bool tf32 = false;             ///< Lets a GPU round f32 operands to 11 bits.
  std::string name{};
};

/// A value for each spatial dimension, or one that stands for them all.
struct PerAxis : Dims {
  PerAxis(std::int64_t all) : Dims{all} {}
  PerAxis(std::initializer_list<std::int64_t> each) : Dims(each) {}
  PerAxis(const Dims& each) : Dims(each) {}
};

struct ConvOptions {
  std::optional<Tensor> bias{};  ///< (output channels).
  PerAxis stride = 1;
  PerAxis padding = 0;  ///< On both sides, or before the input if `padding_after` is given.
  std::optional<PerAxis> padding_after{};
  PerAxis dilation = 1;
  std::int64_t groups = 1;
  bool transposed = false;
  PerAxis output_padding = 0;  ///< Lengthens a transposed convolution's output at its end.
  std::vector<PostOp> post{};  ///< As in LinearOptions.
  bool tf32 = false;
  std::string name{};
};

}  // namespace fusium

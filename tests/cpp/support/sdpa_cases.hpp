// The attention problems that every engine is tested on.
#pragma once

#include <fusium/fusium.hpp>
#include <map>
#include <ostream>
#include <string>
#include <vector>

#include "core/sdpa_problem.hpp"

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
  low,             ///< Peaked scores near -120, whose exponentials are 0 in f32.
  positive,        ///< Flat scores and positive values: a long sum that drifts if it is truncated.
  nan_head,        ///< One head of Q is NaN.
  infinite_value,  ///< One element of V is infinite.
  wide_range,      ///< Columns of Q from 1e-18 to 1e18, and of K their inverses.
};

/// Which keys a mask shows. The last query faces the last key.
enum class Pattern : u8 {
  all,
  padding,       ///< The first keys, fewer in each batch entry.
  left_padding,  ///< The last keys, likewise.
  documents,     ///< Causal, within runs of growing length.
  window,        ///< Causal, and at most 100 keys.
  blocks,        ///< Every third block of 128 x 128, so that there are empty tiles between full ones.
  scattered,     ///< Two keys in three, at random.
  corner,        ///< The first 33 keys, to the first 33 rows. The other rows see nothing.
};

enum class MaskType : u8 { boolean, f32, like_q };

/// What an additive mask holds for the keys that it shows.
enum class Shown : u8 { zero, bias, nearly_lowest };

struct MaskCase {
  Pattern pattern;
  MaskType type = MaskType::boolean;
  std::string_view spans = "qk";  ///< Which of "bhqk" it is not broadcast along.
  Shown shown = Shown::zero;
  bool lowest = false;  ///< It hides keys by the type's lowest number, rather than -inf.
  Arrangement arrangement = Arrangement::bhsd;
};

/// Lengths or offsets. Whatever lies outside the sequences is NaN.
struct ExtentsCase {
  std::vector<i64> values;
  bool packed = false;
  DType dtype = DType::s32;
};

struct PagesCase {
  i64 size;
  DType dtype = DType::s32;
  bool stray = false;  ///< Two entries that are in use lie outside the pool.
};

struct QuantizationCase {
  DType dtype;
  DType scales = DType::f16;
  std::optional<DType> zero_points{};
  std::string_view spans = "bhl";  ///< Which of "bhl" the scales and zero points are not broadcast along.
  i64 group = 0;                   ///< 0 for the whole row.
};

/// ALiBi's slopes, or the sinks.
struct PerHeadCase {
  DType dtype = DType::f32;
  bool by_batch = false;
};

struct BackwardCase {
  std::string_view wanted = "qkvms";  ///< Which gradients, of those that there are: Q, K, V, the mask and the sinks.
  std::optional<Arrangement> d_o{};   ///< By default O's. `expanded` makes it one element, as a sum's gradient is.
  bool d_lse = false;
};

/// Rows or keys [begin, end) of their tensor.
struct Span {
  i64 begin;
  i64 end;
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
  SdpaOptions options{};  ///< Those that are not tensors.
  Arrangement arrangement = Arrangement::bhsd;
  Data data = Data::peaked;
  bool lse = true;
  bool lse_rest = false;
  bool f32_output = false;
  DType dtype = DType::f32;

  std::optional<MaskCase> mask{};
  std::optional<DType> device_scale{};  ///< Passes options.scale as a tensor of this type.
  std::optional<PerHeadCase> alibi{};
  std::optional<PerHeadCase> sinks{};
  std::optional<ExtentsCase> queries{};  ///< If they are packed, q_len counts those of all sequences.
  std::optional<ExtentsCase> keys{};
  std::optional<PagesCase> pages{};  ///< kv_len is then what the table has room for.
  std::optional<QuantizationCase> k_quantization{};
  std::optional<QuantizationCase> v_quantization{};
  bool v_in_k = false;  ///< V is a slice of K.
  bool device_seed = false;
  std::optional<BackwardCase> backward{};
  std::map<std::string, TensorDesc> layouts{};  ///< Of inputs that do not follow the arrangement.

  struct Added {
    std::map<std::string, Tensor> inputs;
    SdpaResult result;
    Tensor v;
    SdpaOptions options;
  };

  /// Every input of the graph, by name; dO and dLSE too, if there is a backward pass.
  [[nodiscard]] std::map<std::string, TensorDesc> inputs() const;
  [[nodiscard]] TensorDesc o() const;
  [[nodiscard]] Span rows_of(i64 sequence) const;
  [[nodiscard]] Span keys_of(i64 sequence) const;
  /// Adds the inputs and the node, but marks no output.
  Added add_to(Graph& graph) const;
  /// As the graph hands it to an engine; nothing if there is nothing to compute.
  [[nodiscard]] std::optional<SdpaProblem> problem() const;

  friend std::ostream& operator<<(std::ostream& out, const SdpaCase& c) { return out << c.name; }
};

/// All of them.
std::vector<SdpaCase> sdpa_cases();
/// Those with masks, windows, changes to the scores, lengths, pages, quantization or wide heads.
std::vector<SdpaCase> sdpa_option_cases();
std::vector<SdpaCase> sdpa_backward_cases();

}  // namespace fusium::test

// The linear and convolution problems that every engine is tested on.
#pragma once

#include <fusium/fusium.hpp>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "core/portable/prelude.hpp"

namespace fusium::test {

/// How an (N, C, ...) tensor lies in memory. For a linear layer's (M, K), `last` is row-major and `first` column-major.
enum class Channels : u8 {
  last,
  first,
  padded,      ///< Last, in a wider buffer with aligned rows.
  misaligned,  ///< Last, one element into a buffer and with odd strides.
  first_misaligned,
  scattered,  ///< No dimension is contiguous.
  repeated,   ///< Last, with stride 0 over the batch.
};

/// Which of the result's dimensions a post-op's operand has.
enum class Spread : u8 { full, channel, pixel, image, scalar };

struct PostCase {
  Op op;
  std::optional<double> a{};
  std::optional<double> b{};
  Spread spread = Spread::full;
  std::optional<Channels> layout{};  ///< By default the output's.
  bool f32 = false;                  ///< Whether the operand is f32 beside a 16-bit problem.
  std::optional<Channels> kept{};    ///< If set, the step's input is an output too, and lies so.
};

enum class Values : u8 {
  normal,
  positive,
  wide_range,  ///< Channels of x from 1e-18 to 1e18, and the weights their inverses.
  one_infinite,
  one_nan,
};

struct ConvCase {
  std::string name;
  i64 batch = 2;  ///< A linear layer's rows.
  i64 in = 64;
  i64 out = 64;
  Dims size{};  ///< Empty for a linear layer.
  PerAxis kernel = 3;
  ConvOptions options{};
  Channels layout = Channels::last;
  Channels weight_layout = layout;
  Channels out_layout = layout;
  bool bias = true;
  std::vector<PostCase> post{};
  Values values = Values::normal;
  bool constant = false;
  bool f32_output = false;
  DType dtype = DType::f32;

  [[nodiscard]] TensorDesc x() const;
  [[nodiscard]] TensorDesc weight() const;
  [[nodiscard]] TensorDesc y(const Dims& shape) const;
  [[nodiscard]] TensorDesc operand(const PostCase& post, const Dims& y_shape) const;

  friend std::ostream& operator<<(std::ostream& stream, const ConvCase& c) { return stream << c.name; }
};

std::vector<ConvCase> conv_cases();
/// Those that have to be large to reach a part of a GPU's kernels. The first word of a name says which.
std::vector<ConvCase> large_conv_cases();

/// For HostTensor::transform.
double to_tf32(const Dims& index, double x);

/// A case's graph. The inputs are x, the weight, the bias if there is one, and the post-ops' operands.
struct ConvGraph {
  /// With `stepwise`, each step reads the one before from an output, which rounds it: the plain formula. `accumulate`
  /// then adds an input.
  explicit ConvGraph(const ConvCase& c, const Constant* weight = nullptr, bool stepwise = false);

  Graph graph;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;       ///< The result is last.
  std::vector<std::size_t> checked;  ///< Which of them the case asks for.
};

}  // namespace fusium::test

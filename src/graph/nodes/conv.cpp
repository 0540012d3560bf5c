#include "graph/nodes/weighted.hpp"

#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium::detail {
namespace {

/// Checks a convolution's operands and options, and works out its geometry.
class ConvChecker {
 public:
  ConvChecker(std::string_view node, const Value& weight, const ConvOptions& options)
      : name_(node), spatial_(weight.desc.rank() - 2), groups_(options.groups), transposed_(options.transposed) {}

  [[nodiscard]] WeightedGeometry geometry(const Value& x, const Value& weight, const ConvOptions& options) const {
    if (spatial_ < 1 || spatial_ > 3)
      invalid("{}: {} has {} dimension(s); expected 3, 4 or 5", name_, weight.described(), weight.desc.rank());
    if (x.desc.rank() != spatial_ + 2 && x.desc.rank() != spatial_ + 1) {
      invalid("{}: {} has {} dimension(s); expected {}, as '{}' has, or {} without a batch", name_, x.described(),
              x.desc.rank(), spatial_ + 2, weight.name, spatial_ + 1);
    }
    std::array<ConvAxis, 3> axes{};
    Dims shape = x.desc.shape;
    shape[channel_axis()] = output_channels(x, weight);
    for (int axis = 0; axis < spatial_; ++axis) {
      axes[3 - spatial_ + axis] = make_axis(axis, x, weight, options);
      shape[axis - spatial_] = axes[3 - spatial_ + axis].out;
    }

    double pixels = x.desc.rank() == spatial_ + 2 ? static_cast<double>(shape[0]) : 1;
    auto depth = static_cast<double>(greater(weight.desc.shape[transposed_ ? 0 : 1], 1));
    for (const ConvAxis& axis : axes) {
      pixels *= greater(axis.in, axis.out);
      depth *= axis.taps;
    }
    check_limit("the number of pixels", pixels);
    check_limit("the number of taps times channels", depth);
    check_limit("the number of channels",
                static_cast<double>(greater(shape[channel_axis()], x.desc.shape[channel_axis()])));
    return {.spatial = spatial_,
            .groups = groups_,
            .transposed = transposed_,
            .tf32 = options.tf32,
            .axes = axes,
            .x_shape = x.desc.shape,
            .y_shape = shape};
  }

 private:
  [[nodiscard]] int channel_axis() const { return -spatial_ - 1; }
  void check_limit(std::string_view what, double size) const { check_conv_limit(name_, what, size); }

  [[nodiscard]] i64 output_channels(const Value& x, const Value& weight) const {
    const Dims& w = weight.desc.shape;
    if (groups_ < 1) invalid("{}: groups is {}; expected at least 1", name_, groups_);
    check_limit("the number of groups or channels", static_cast<double>(std::max({groups_, w[0], w[1]})));
    if (w[0] % groups_ != 0) {
      invalid("{}: {} has {} {} channels; expected a multiple of groups, {}", name_, weight.described(), w[0],
              transposed_ ? "input" : "output", groups_);
    }
    if (const i64 expected = transposed_ ? w[0] : w[1] * groups_; x.desc.shape[channel_axis()] != expected) {
      invalid("{}: {} has {} channels; expected {}, for {} with groups = {}", name_, x.described(),
              x.desc.shape[channel_axis()], expected, weight.described(), groups_);
    }
    return transposed_ ? w[1] * groups_ : w[0];
  }

  [[nodiscard]] i64 option(std::string_view what, const PerAxis& values, int axis, i64 least) const {
    if (values.size() != 1 && values.size() != spatial_) {
      invalid("{}: {} is {}; expected one value, or {}, one for each spatial dimension", name_, what, to_string(values),
              spatial_);
    }
    const i64 value = values[values.size() == 1 ? 0 : axis];
    if (value < least) invalid("{}: {} is {}; expected at least {}", name_, what, value, least);
    check_limit(what, static_cast<double>(value));
    return value;
  }

  [[nodiscard]] ConvAxis make_axis(int axis, const Value& x, const Value& weight, const ConvOptions& options) const {
    const i64 in = x.desc.shape[axis - spatial_];
    const i64 taps = weight.desc.shape[axis - spatial_];
    const i64 stride = option("stride", options.stride, axis, 1);
    const i64 dilation = option("dilation", options.dilation, axis, 1);
    const i64 before = option("padding", options.padding, axis, 0);
    const i64 padding = before + option("padding", options.padding_after.value_or(options.padding), axis, 0);
    const i64 extra = option("output_padding", options.output_padding, axis, 0);
    if (taps < 1)
      invalid("{}: {} has no taps in spatial dimension {}; expected at least 1", name_, weight.described(), axis);
    check_limit("a size", static_cast<double>(greater(in, taps)));
    if (const i64 limit = transposed_ ? greater(stride, dilation) : 1; extra >= limit) {
      invalid("{}: output_padding is {}; expected less than {}, {}", name_, extra, limit,
              transposed_ ? "the larger of stride and dilation" : "since the convolution is not transposed");
    }

    const i64 kernel = (taps - 1) * dilation + 1;
    const i64 padded = transposed_ ? (in - 1) * stride + kernel + extra : in + padding;
    check_limit("a padded size", static_cast<double>(padded));
    if (!transposed_ && kernel > padded) {
      invalid("{}: the kernel of '{}' spans {} in spatial dimension {}; expected at most {}, the padded size of '{}'",
              name_, weight.name, kernel, axis, padded, x.name);
    }
    if (transposed_ && padding >= padded) {
      invalid("{}: padding removes {} in spatial dimension {}; expected less than {}, the size of the output before it",
              name_, padding, axis, padded);
    }
    return {.in = static_cast<int>(in),
            .out = static_cast<int>(transposed_ ? padded - padding : (padded - kernel) / stride + 1),
            .taps = static_cast<int>(taps),
            .stride = static_cast<int>(stride),
            .dilation = taps == 1 ? 1 : static_cast<int>(dilation),
            .before = static_cast<int>(before)};
  }

  std::string_view name_;
  int spatial_;
  i64 groups_;
  bool transposed_;
};

}  // namespace

WeightedGeometry conv_geometry(std::string_view node, const Value& x, const Value& weight, const ConvOptions& options) {
  return ConvChecker(node, weight, options).geometry(x, weight, options);
}

const Value& add_conv(GraphState& graph, std::string name, const WeightedInputs& inputs, const ConvOptions& options) {
  const WeightedGeometry geometry = conv_geometry(name, inputs.x, inputs.weight, options);
  const TensorDesc result(inputs.x.desc.dtype, geometry.y_shape, dense_strides_like(geometry.y_shape, inputs.x.desc));
  return add_weighted(graph, std::move(name), inputs, geometry, result);
}

}  // namespace fusium::detail

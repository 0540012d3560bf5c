#include "graph/nodes/quantize.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/nodes/store.hpp"
#include "graph/nodes/view.hpp"

namespace fusium::detail {
namespace {

/// A store that fills a new cache, after a pass that finds its scales if tokens share them.
class QuantizeNode final : public Node {
 public:
  const Value* sample = nullptr;  ///< For shared scales: the input in at most four dimensions.
  bool by_head = false;
  KvValues cache;

  void lower(const Needed&, std::vector<Call>& calls) const override {
    for (const Value* output : outputs) check_writable(name, *output);
    if (sample != nullptr && cache.scales->desc.elements() > 0) calibrate(calls);
    const bool fits = sample == nullptr;
    lower_store(name, {.tokens = inputs[0], .cache = cache}, {fits, fits && cache.zero_points != nullptr}, calls);
  }

 private:
  void calibrate(std::vector<Call>& calls) const {
    const auto in_four = [](const Value* value) {
      const TensorDesc desc = value != nullptr ? value->desc : TensorDesc();
      Dims shape{1, 1, 1, 1};
      for (int d = -1; d >= -lesser(desc.rank(), 4); --d) shape[d] = desc.shape[d];
      return broadcast_to(desc, shape);
    };
    const std::array descs{in_four(cache.data), in_four(cache.scales), in_four(cache.zero_points)};
    CalibrateProblem problem{
        .source = new_tokens(in_four(sample)), .cache = kv_layout(cache, descs), .by_head = by_head};
    if (problem.source.rows() == 0) {
      problem.source.heads = greater(problem.source.heads, 1);
      problem.source.tokens = 0;
    }
    calls.push_back({.node = name,
                     .problem = problem,
                     .operands = {sample->locate(), cache.scales->locate(),
                                  cache.zero_points != nullptr ? cache.zero_points->locate() : OperandRef()}});
  }
};

Dims scales_shape(std::string_view node, const Value& x, const std::variant<Per, i64>& group) {
  Dims shape = x.desc.shape;
  if (const i64* columns = std::get_if<i64>(&group)) {
    if (*columns < 1 || shape[-1] % *columns != 0)
      invalid("{}: group is {}; expected a divisor of {}, the head size of '{}'", node, *columns, shape[-1], x.name);
    shape[-1] /= *columns;
    return shape;
  }
  const Per per = std::get<Per>(group);
  for (int d = -shape.size(); d < 0; ++d) {
    const bool own = per == Per::token ? d < -1 : (d == -3 && per != Per::tensor) || (d == -1 && per == Per::channel);
    if (!own) shape[d] = 1;
  }
  return shape;
}

/// Contiguous, with 4-bit rows padded to whole bytes.
TensorDesc rows_of(DType dtype, const Dims& shape) {
  Dims padded = shape;
  if (bits_of(dtype) == 4) padded[-1] = round_up(padded[-1], 2);
  return {dtype, shape, TensorDesc(dtype, padded).strides};
}

}  // namespace

KvValues add_quantize(GraphState& graph, const Value& x, DType dtype, const QuantizeOptions& options) {
  const std::string name = graph.node_name("quantize", options.name);
  check_new_tokens(name, x);
  const Dims& shape = x.desc.shape;
  if (shape[-1] == 0 || (bits_of(dtype) == 4 && shape[-1] % 2 != 0))
    invalid("{}: {} has head size {}; expected at least 1 and, for 4 bits, an even one", name, x.described(),
            shape[-1]);
  if (options.zero_point_dtype && !options.zero_points.value_or(true))
    invalid("{}: zero_point_dtype is given, but there are to be no zero points", name);
  const bool has_zero_points =
      options.zero_points.value_or(options.zero_point_dtype || dtype == DType::u4 || dtype == DType::u8);

  const Dims groups = scales_shape(name, x, options.group);
  const DType scale_dtype = options.scale_dtype.value_or(x.desc.dtype == DType::f64 ? DType::f32 : x.desc.dtype);
  std::vector<Value> results{{.name = name + ".data", .desc = rows_of(dtype, shape)},
                             {.name = name + ".scales", .desc = rows_of(scale_dtype, groups)}};
  if (has_zero_points)
    results.push_back(
        {.name = name + ".zero_points", .desc = rows_of(options.zero_point_dtype.value_or(dtype), groups)});
  check_kv(name, {results.data(), &results[1], has_zero_points ? &results[2] : nullptr}, dtype);

  auto node = std::make_unique<QuantizeNode>();
  node->name = name;
  node->inputs = {&x};
  if (const Per* per = std::get_if<Per>(&options.group); per != nullptr && *per != Per::token) {
    const i64 batch = TensorDesc(dtype, subrange(shape, 0, greater(shape.size() - 3, 0))).elements();
    node->sample = shape.size() > 4 ? &add_reshape(graph, x, {batch, shape[-3], shape[-2], shape[-1]}) : &x;
    node->inputs.push_back(node->sample);
    node->by_head = *per != Per::tensor;
  }
  for (const Value& result : results) {
    Value& value = graph.add_value(result.name, result.desc);
    value.fixed_type = true;
    node->outputs.push_back(&value);
  }
  const KvValues cache{node->outputs[0], node->outputs[1], has_zero_points ? node->outputs[2] : nullptr};
  node->cache = cache;
  graph.nodes.push_back(std::move(node));
  return cache;
}

}  // namespace fusium::detail

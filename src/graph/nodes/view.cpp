#include "graph/nodes/view.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/nodes/elementwise.hpp"

namespace fusium::detail {
namespace {

class ViewNode final : public Node {
 public:
  explicit ViewNode(Value view) : view_(std::move(view)) {
    name = view_.name;
    inputs = {view_.viewed.value};
  }

  void lower(const Needed&, std::vector<Call>& calls) const override {
    if (outputs[0]->role == Role::output)
      lower_elementwise(view_, {.name = name, .links = {}, .result = outputs[0]}, calls);
  }

 private:
  Value view_;  ///< As it was made: marking it as an output may change the graph's own.
};

const Value& add_view(GraphState& graph, std::string name, const Value& x, TensorDesc desc, i64 first_element) {
  const i64 offset = byte_offset_of(first_element, desc.dtype);
  desc.alignment = alignment_after(desc.alignment, offset);
  const OperandRef viewed = x.locate(offset);
  Value& view =
      graph.add_node(std::make_unique<ViewNode>(Value{.name = std::move(name), .desc = desc, .viewed = viewed}), desc);
  view.viewed = viewed;
  graph.values[viewed.value->index]->fixed_layout = true;
  return view;
}

/// The strides that give `desc`'s elements, in row-major order, another shape; nothing if there are none.
std::optional<Dims> reshaped_strides(const TensorDesc& desc, const Dims& shape) {
  Dims strides = TensorDesc(desc.dtype, shape).strides;
  if (desc.elements() == 0) return strides;
  int old = desc.rank();
  i64 left = 1;  // What remains of a run of old dimensions that is evenly spaced, `stride` apart.
  i64 stride = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    while (left % shape[d] != 0) {
      if (desc.shape[--old] == 1) continue;
      if (left == 1) stride = desc.strides[old];
      if (desc.strides[old] != stride * left) return std::nullopt;
      left *= desc.shape[old];
    }
    strides[d] = stride;
    stride *= shape[d];
    left /= shape[d];
  }
  return strides;
}

int checked_dimension(std::string_view node, const Value& x, i64 dimension) {
  const int rank = x.desc.rank();
  if (dimension < -rank || dimension >= rank) invalid("{}: {} has no dimension {}", node, x.described(), dimension);
  return static_cast<int>(dimension < 0 ? dimension + rank : dimension);
}

}  // namespace

const Value& add_reshape(GraphState& graph, const Value& x, const Dims& shape) {
  const std::string name = graph.node_name("reshape");
  Dims known = shape;
  const auto unknown = static_cast<int>(std::ranges::find(shape, -1) - shape.begin());
  if (unknown < shape.size()) known[unknown] = 1;
  validate_desc(name, {x.desc.dtype, known});
  if (unknown < shape.size())
    known[unknown] = x.desc.elements() / greater(TensorDesc(x.desc.dtype, known).elements(), 1);
  if (TensorDesc(x.desc.dtype, known).elements() != x.desc.elements()) {
    invalid("{}: {} has {} elements, which do not make shape {}", name, x.described(), x.desc.elements(),
            to_string(shape));
  }
  if (const std::optional<Dims> strides = reshaped_strides(x.desc, known)) {
    return add_view(graph, name, x, {x.desc.dtype, known, *strides, x.desc.alignment}, 0);
  }
  if (!is_floating(x.desc.dtype)) {
    fail(ErrorCode::unsupported, "{}: no strides give {} the shape {}, and {} is not copied", name, x.described(),
         to_string(shape), to_string(x.desc.dtype));
  }
  return add_view(graph, name, add_copy(graph, x), {x.desc.dtype, known}, 0);
}

const Value& add_permute(GraphState& graph, const Value& x, const Dims& order) {
  const std::string name = graph.node_name("permute");
  std::vector<int> dimensions;
  for (const i64 dimension : order) dimensions.push_back(checked_dimension(name, x, dimension));
  for (int d = 0; d < x.desc.rank(); ++d) {
    if (std::ranges::count(dimensions, d) != 1)
      invalid("{}: the order is {}; expected each dimension of {} once", name, to_string(order), x.described());
  }
  return add_view(graph, name, x, permuted(x.desc, dimensions), 0);
}

const Value& add_slice(GraphState& graph, const Value& x, int dimension, i64 begin, i64 end, i64 step) {
  const std::string name = graph.node_name("slice");
  const int d = checked_dimension(name, x, dimension);
  if (begin < 0 || begin > end || end > x.desc.shape[d] || step < 1) {
    invalid(
        "{}: the range is [{}, {}) with step {}; expected one within [0, {}], the size of dimension {} of '{}', and a "
        "positive step",
        name, begin, end, step, x.desc.shape[d], d, x.name);
  }
  TensorDesc desc = x.desc;
  desc.shape[d] = begin == end ? 0 : (end - begin - 1) / step + 1;
  if (desc.shape[d] > 1) desc.strides[d] *= step;
  return add_view(graph, name, x, desc, begin * x.desc.strides[d]);
}

}  // namespace fusium::detail

#include "call.hpp"

#include <algorithm>
#include <utility>

#include "bindings.hpp"
#include "core/fail.hpp"
#include "core/portable/prelude.hpp"

namespace fusium::python {
namespace {

nb::object to_tuple(const Dims& dims) {
  nb::object tuple = nb::steal(PyTuple_New(dims.size()));
  for (int i = 0; i < dims.size(); ++i) PyTuple_SET_ITEM(tuple.ptr(), i, PyLong_FromLong(dims[i]));
  return tuple;
}

/// How many columns a floating array has, if they are the first ones of `whole`.
std::optional<i64> leading_columns(const Array& part, const Array& whole) {
  if (part.data() != whole.data() || !is_floating(part.desc().dtype)) return std::nullopt;
  TensorDesc widened = part.desc();
  if (widened.rank() < 2 || widened.rank() != whole.desc().rank() || widened.elements() == 0) return std::nullopt;
  const i64 columns = std::exchange(widened.shape[-1], whole.desc().shape[-1]);
  return widened == whole.desc() && columns <= widened.shape[-1] ? std::optional(columns) : std::nullopt;
}

/// 4-bit elements are kept in arrays of bytes.
TensorDesc as_allocated(TensorDesc desc) {
  if (bits_of(desc.dtype) != 4) return desc;
  desc.dtype = DType::u8;
  desc.shape[-1] = ceil_div(desc.shape[-1], 2);
  for (int d = 0; d + 1 < desc.rank(); ++d) desc.strides[d] /= 2;
  return desc;
}

/// The arguments of Host.empty.
struct Allocation {
  explicit Allocation(const TensorDesc& desc)
      : shape(to_tuple(desc.shape)), strides(to_tuple(desc.strides)), dtype(nb::int_(static_cast<int>(desc.dtype))) {}

  [[nodiscard]] nb::object make(nb::handle host, nb::handle like) const {
    static const nb::handle empty = PyUnicode_InternFromString("empty");
    return host.attr(empty)(like, shape, strides, dtype);
  }

  nb::object shape, strides, dtype;
};

}  // namespace

struct PreparedCall {
  Plan plan;
  std::vector<Tensor> tensors;  ///< Those of the arguments, and then those of the results to allocate.
  std::vector<Allocation> results;
  nb::str engine;
  nb::object rule;  ///< Its address is part of the key.
};

namespace {

/// Only code that holds the GIL touches it.
struct Shared {
  static constexpr std::size_t kMaxPlans = 2048;

  BuildOptions engines;
  int engines_changed = 0;  ///< Part of every key.
  PlanCache plans;
};

Shared& shared() {
  static auto* const instance = new Shared;  // Never destroyed: it holds Python objects.
  return *instance;
}

}  // namespace

BuildOptions exchange_engine_choice(const BuildOptions& choice) {
  ++shared().engines_changed;
  return std::exchange(shared().engines, choice);
}

ConstantArray::ConstantArray(nb::handle object) : ConstantArray(object, Array("weight", object)) {}

ConstantArray::ConstantArray(nb::handle object, const Array& memory)
    : array(nb::borrow(object)), data(memory.data()), constant(memory.desc(), memory.device(), data) {}

void execute(const Plan& plan, std::span<const Binding> bindings, nb::handle host, nb::handle like, Stream stream) {
  // A GPU's workspace comes from the framework, whose allocator knows when the stream has done with it.
  const auto bytes = static_cast<i64>(plan.workspace_size());
  const bool on_cpu = plan.device().kind() == DeviceKind::cpu;
  const nb::object scratch =
      on_cpu || bytes == 0 ? nb::object() : Allocation({DType::f32, {ceil_div(bytes, 4)}}).make(host, like);
  const Buffer buffer(plan.device(), on_cpu ? bytes : 0);
  void* const workspace = scratch.is_valid() ? Array("workspace", scratch).data() : buffer.data();
  const nb::gil_scoped_release unlocked;
  plan.execute(bindings, workspace, stream);
}

Call::Call(std::string_view function, nb::handle host) : host_(host) {
  key_.reserve(512);
  key_ = function;
  arguments_.reserve(4);
}

void Call::input(std::string_view name, nb::handle object) { add({name, object, Array(name, object)}); }

void Call::inputs(const nb::dict& arrays, const nb::dict& nibbles) {
  for (const auto [key, object] : arrays) {
    const auto name = nb::cast<std::string_view>(key);
    Argument argument{name, object, Array(name, object)};
    if (!nibbles.empty() && nibbles.contains(key)) {
      const auto [dtype, columns] = nb::cast<std::tuple<int, i64>>(nibbles[key]);
      argument.array.split_bytes(name, static_cast<DType>(dtype), columns);
    }
    key_.append(name).push_back(' ');
    add(std::move(argument));
  }
}

std::optional<i64> Call::drop_if_columns_of(std::string_view part, std::string_view whole) {
  const auto narrow = std::ranges::find(arguments_, part, &Argument::name);
  const Array& wide = std::ranges::find(arguments_, whole, &Argument::name)->array;
  const std::optional<i64> columns = leading_columns(narrow->array, wide);
  option(columns);
  if (columns) arguments_.erase(narrow);
  return columns;
}

void Call::add(Argument&& argument) {
  const auto& [name, object, array] = arguments_.emplace_back(std::move(argument));
  if (const Argument& first = arguments_.front(); !array.shares_device_with(first.array)) {
    invalid("'{}' is on {}; expected {}, where '{}' is", name, array.device().name(), first.array.device().name(),
            first.name);
  }
  const TensorDesc& desc = array.desc();
  option(desc.dtype);
  option(desc.alignment);
  option(desc.rank());
  for (const Dims* dims : {&desc.shape, &desc.strides})
    key_.append(reinterpret_cast<const char*>(dims->begin()), dims->size() * sizeof(i64));
}

nb::handle Call::weight(nb::handle object) {
  if (nb::isinstance<ConstantArray>(object)) {
    constant_ = nb::inst_ptr<ConstantArray>(object);
    constant_index_ = arguments_.size();
    if (Array("weight", constant_->array).data() != constant_->data)
      invalid("the constant's array has been given other memory; make a new constant");
  }
  input("weight", constant_ != nullptr ? constant_->array : object);
  return arguments_.back().object;
}

void Call::output(nb::handle out) {
  if (PyFunction_Check(out.ptr())) {
    rule_ = out;
  } else if (nb::isinstance<Layout>(out)) {
    layout_ = nb::cast<Layout>(out);
  }
  has_output_ = !out.is_none() && !layout_ && !rule_.is_valid();
  option(reinterpret_cast<std::uintptr_t>(rule_.ptr()));
  option(layout_);
  option(has_output_);
  if (has_output_) input("out", out);
}

void Call::integers(nb::handle values) {
  const bool nested = PyList_Check(values.ptr()) || PyTuple_Check(values.ptr());
  const i64 number = nested ? PySequence_Fast_GET_SIZE(values.ptr()) : PyLong_AsLongLong(values.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    invalid("an option is {}; expected an integer of 64 bits", nb::repr(values).c_str());
  }
  option(nested);
  option(number);
  for (i64 i = 0; nested && i < PySequence_Fast_GET_SIZE(values.ptr()); ++i)
    integers(PySequence_Fast_GET_ITEM(values.ptr(), i));
}

std::shared_ptr<const PreparedCall> Call::prepare(const Define& define, const Device& device) const {
  Graph graph;
  std::vector<Tensor> tensors;
  for (const Argument& argument : std::span(arguments_).first(arguments_.size() - (has_output_ ? 1 : 0))) {
    const std::string name(argument.name);
    const bool constant = constant_ != nullptr && tensors.size() == constant_index_;
    tensors.push_back(constant ? graph.constant(name, constant_->constant) : graph.input(name, argument.array.desc()));
  }
  std::vector<Allocation> results;
  for (const Tensor& result : define(graph, tensors)) {
    const bool given = tensors.size() < arguments_.size();
    const TensorDesc desc = layout_ ? TensorDesc(result.desc().dtype, result.desc().shape, *layout_) : result.desc();
    graph.output(result, given ? arguments_.back().array.desc() : desc);
    if (!given) results.emplace_back(as_allocated(desc));
    tensors.push_back(result);
  }

  const Plan plan = [&, engines = shared().engines] {
    const nb::gil_scoped_release unlocked;  // It may compile.
    return graph.build(device, engines);
  }();
  const std::vector<StepInfo> steps = plan.steps();
  const std::string_view engine = steps.empty() ? "none" : steps.back().engine;
  return std::make_shared<PreparedCall>(PreparedCall{.plan = plan,
                                                     .tensors = std::move(tensors),
                                                     .results = std::move(results),
                                                     .engine = nb::str(engine.data(), engine.size()),
                                                     .rule = nb::borrow(rule_)});
}

nb::object Call::run(const Define& define) {
  const Argument& first = arguments_.front();
  const bool on_cpu = first.array.on_cpu();
  static const nb::handle threads = PyUnicode_InternFromString("threads");
  const Device device = first.array.device(on_cpu ? nb::cast<int>(host_.attr(threads)()) : 0);
  option(device.index());
  option(device.threads());

  option(shared().engines_changed);
  PlanCache& plans = constant_ != nullptr ? constant_->plans : shared().plans;
  const auto found = plans.find(key_);
  const std::shared_ptr<const PreparedCall> prepared = found != plans.end() ? found->second : prepare(define, device);
  if (prepared.use_count() == 1) {
    if (plans.size() >= Shared::kMaxPlans) plans.clear();
    plans.emplace(key_, prepared);
  }

  nb::list results;
  std::vector<Binding> bindings;
  bindings.reserve(prepared->tensors.size());
  const auto bind = [&](void* data) { bindings.push_back({prepared->tensors[bindings.size()], data}); };
  for (const Argument& argument : arguments_) {
    if (!argument.array.writable() && prepared->plan.writes(prepared->tensors[bindings.size()]))
      invalid("'{}' is read-only", argument.name);
    bind(argument.array.data());
  }
  if (has_output_) results.append(arguments_.back().object);
  for (const Allocation& allocation : prepared->results) {
    const nb::object result = allocation.make(host_, first.object);
    bind(Array("result", result).data());
    results.append(result);
  }
  results.append(prepared->engine);

  if (constant_ != nullptr) bindings.erase(bindings.begin() + static_cast<std::ptrdiff_t>(constant_index_));
  execute(prepared->plan, bindings, host_, first.object, first.array.stream());
  return results;
}

}  // namespace fusium::python

#pragma once

#include <cstddef>
#include <fusium/device.hpp>
#include <fusium/export.hpp>
#include <fusium/tensor.hpp>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fusium {

/// An address on the plan's device. Its size and device are checked where they are known.
struct Memory {
  Memory() = default;
  Memory(const void* data, std::size_t size = std::numeric_limits<std::size_t>::max()) : data(data), size(size) {}
  Memory(const Buffer& buffer) : data(buffer.data()), size(buffer.size()), device(buffer.device()) {}

  const void* data = nullptr;
  std::size_t size = 0;
  std::optional<Device> device;
};

struct Binding {
  Tensor tensor;
  Memory memory;
};

/// One of the calls that a plan makes.
struct StepInfo {
  std::string node;
  std::string_view engine;
};

namespace detail {
struct PlanState;
}

/// A graph compiled for one device and fixed shapes. Copies share their state, which never changes.
class FUSIUM_API Plan {
 public:
  [[nodiscard]] const Device& device() const;
  /// The scratch bytes that one `execute` needs, at any alignment and with any content.
  [[nodiscard]] std::size_t workspace_size() const;
  [[nodiscard]] std::vector<StepInfo> steps() const;
  /// Whether `execute` writes the tensor's memory: it is an output, or an input that is stored into.
  [[nodiscard]] bool writes(const Tensor& tensor) const;

  /// Runs the graph; on a GPU, enqueues it. Every input and output must be bound, and what is written may share no
  /// range of bytes with anything else. Allocates, compiles and synchronizes nothing. Many threads may call it at once,
  /// each with its own workspace.
  void execute(std::span<const Binding> bindings, const Memory& workspace = {}, Stream stream = nullptr) const;
  void execute(std::initializer_list<Binding> bindings, const Memory& workspace = {}, Stream stream = nullptr) const {
    execute(std::span(bindings.begin(), bindings.size()), workspace, stream);
  }

 private:
  friend class Graph;
  explicit Plan(std::shared_ptr<const detail::PlanState> state) : state_(std::move(state)) {}

  std::shared_ptr<const detail::PlanState> state_;
};

}  // namespace fusium

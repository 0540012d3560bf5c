#include <algorithm>
#include <array>
#include <bitset>
#include <cstdint>
#include <fusium/plan.hpp>

#include "core/fail.hpp"
#include "graph/plan_state.hpp"

namespace fusium {
namespace {

using detail::Location;
using detail::PlanState;
using detail::Port;

std::uintptr_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }
std::byte* writable(const void* data) { return static_cast<std::byte*>(const_cast<void*>(data)); }

void check_memory(std::string_view name, const Memory& memory, std::size_t bytes, std::size_t alignment,
                  const Device& device) {
  if (bytes == 0) return;
  if (memory.data == nullptr) invalid("'{}' is bound to a null pointer; expected {} bytes", name, bytes);
  if (memory.size < bytes) invalid("'{}' is bound to {} bytes; expected at least {}", name, memory.size, bytes);
  if (memory.device && *memory.device != device) {
    invalid("'{}' is on {}; expected {}, the plan's device", name, memory.device->name(), device.name());
  }
  if (address_of(memory.data) % alignment != 0) {
    invalid("'{}' is at {}; expected a multiple of {}, the alignment that its description states", name, memory.data,
            alignment);
  }
}

bool intersect(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes) {
  return a_bytes > 0 && b_bytes > 0 && address_of(a) < address_of(b) + b_bytes &&
         address_of(b) < address_of(a) + a_bytes;
}

const Port* find_port(const PlanState& plan, const detail::Value& value) {
  const auto port = std::ranges::lower_bound(plan.ports, value.index, {}, [](const Port& p) { return p.value->index; });
  return port != plan.ports.end() && port->value.get() == &value ? &*port : nullptr;
}

void check_overlaps(const PlanState& plan, std::span<std::byte* const> addresses, const void* workspace) {
  for (std::size_t i = 0; i < plan.ports.size(); ++i) {
    const Port& port = plan.ports[i];
    if (intersect(addresses[i], port.bytes, workspace, plan.workspace_size)) {
      invalid("'{}' overlaps the workspace", port.value->name);
    }
    if (!port.written) continue;
    for (std::size_t j = 0; j < plan.ports.size(); ++j) {
      if (j != i && intersect(addresses[i], port.bytes, addresses[j], plan.ports[j].bytes)) {
        invalid("{} '{}' overlaps '{}'", port.value->stored_into ? "cache" : "output", port.value->name,
                plan.ports[j].value->name);
      }
    }
  }
}

}  // namespace

const Device& Plan::device() const { return state_->device; }
std::size_t Plan::workspace_size() const { return state_->workspace_size; }

std::vector<StepInfo> Plan::steps() const {
  std::vector<StepInfo> infos;
  infos.reserve(state_->steps.size());
  for (const auto& step : state_->steps) infos.push_back(step.info);
  return infos;
}

bool Plan::writes(const Tensor& tensor) const {
  const Port* port = find_port(*state_, tensor.value());
  return port != nullptr && port->written;
}

void Plan::execute(std::span<const Binding> bindings, const Memory& workspace, Stream stream) const {
  const PlanState& plan = *state_;
  std::array<std::byte*, PlanState::kMaxPorts> addresses;
  std::bitset<PlanState::kMaxPorts> bound;

  for (const auto& [tensor, memory] : bindings) {
    const detail::Value& value = tensor.value();
    const Port* port = find_port(plan, value);
    if (port == nullptr || value.constant) {
      invalid("'{}' is bound, but is not an input or output of this plan", value.name);
    }
    const auto index = port - plan.ports.data();
    if (bound[index]) invalid("'{}' is bound twice", value.name);
    check_memory(value.name, memory, port->bytes, port->alignment, plan.device);
    bound[index] = true;
    addresses[index] = writable(memory.data);
  }
  for (std::size_t i = 0; i < plan.ports.size(); ++i) {
    if (const auto& constant = plan.ports[i].value->constant) {
      addresses[i] = writable(constant->data());
      continue;
    }
    if (!bound[i]) invalid("'{}' is not bound", plan.ports[i].value->name);
  }
  check_memory("workspace", workspace, plan.workspace_size, 1, plan.device);
  check_overlaps(plan, addresses, workspace.data);

  std::byte* const base = writable(workspace.data) + (-address_of(workspace.data) % kWorkspaceAlignment);
  for (const auto& step : plan.steps) {
    std::array<std::byte*, kMaxOperands> operands;
    std::ranges::transform(step.operands, operands.begin(), [&](const Location& location) -> std::byte* {
      if (location.port == Location::kAbsent) return nullptr;
      return (location.port == Location::kWorkspace ? base : addresses[location.port]) + location.offset;
    });
    step.step->run({.operands = std::span(operands.data(), step.operands.size()),
                    .workspace = base + step.scratch_offset,
                    .stream = stream});
  }
}

}  // namespace fusium

#include "support/run.hpp"

#include <algorithm>

#include "cpu/instruction_sets.hpp"
#include "graph/lower.hpp"

namespace fusium::test {
namespace {

std::vector<std::byte> download(const Buffer& buffer) {
  std::vector<std::byte> bytes(buffer.size());
  buffer.copy_to_host(bytes.data(), bytes.size());
  return bytes;
}

Memory memory_of(const Buffer& buffer, const HostTensor& tensor) {
  return {static_cast<const std::byte*>(buffer.data()) + tensor.start(), tensor.desc().bytes()};
}

bool may_add_in_any_order(const Graph& graph, const Tensor& output, const Target& target) {
  return target.device.kind() != DeviceKind::cpu &&
         (output.name().ends_with("dq") || output.name().ends_with("d_mask")) &&
         std::ranges::any_of(detail::lower(detail::state_of(graph)), [](const detail::Call& call) {
           const auto* backward = std::get_if<SdpaBackwardProblem>(&call.problem);
           return backward != nullptr && !backward->deterministic;
         });
}

}  // namespace

Buffer upload(const Device& device, const HostTensor& tensor) {
  Buffer buffer(device, tensor.storage().size());
  buffer.copy_from_host(tensor.storage().data(), buffer.size());
  return buffer;
}

void for_each_cpu_target(const std::function<void(const Target&)>& body) {
  int threads = 3;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    SCOPED_TRACE(set.name);
    cpu::choose_instruction_set(set);
    body({.device = Device::cpu({.threads = threads}), .engine = "simd"});
    threads = threads % 3 + 1;
  }
  cpu::choose_instruction_set(cpu::instruction_sets().front());
}

void for_each_gpu_target(const std::function<void(const Target&)>& body) {
  for (const std::string_view engine : engines(Device::cuda())) {
    SCOPED_TRACE(engine);
    body({.device = Device::cuda(), .engine = std::string(engine)});
  }
}

bool run(const Graph& graph, const Target& target, const HostBindings& inputs, const HostBindings& outputs) {
  for (const EngineAnswer& answer : graph.explain(target.device, {.engine = target.engine})) {
    if (answer.engine == target.engine && !answer.accepted) return false;
  }
  const Plan plan = graph.build(target.device, {.engine = target.engine});

  std::vector<Buffer> buffers;
  std::vector<Binding> bindings;
  for (const HostBindings* side : {&outputs, &inputs}) {
    for (const auto& [tensor, host] : *side) {
      buffers.push_back(upload(target.device, *host));
      bindings.push_back({tensor, memory_of(buffers.back(), *host)});
    }
  }
  const auto halves = static_cast<i64>(ceil_div(plan.workspace_size(), 2));
  HostTensor scratch(TensorDesc(DType::f16, {halves}, {1}, 2));
  const Buffer workspace = upload(target.device, scratch);

  plan.execute(bindings, memory_of(workspace, scratch));
  std::vector<std::vector<std::byte>> results;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    results.push_back(download(buffers[i]));
    buffers[i].copy_from_host(outputs[i].second->storage().data(), buffers[i].size());
  }
  if (target.engine != "reference") plan.execute(bindings, memory_of(workspace, scratch));

  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto& [tensor, host] = outputs[i];
    host->storage() = target.engine == "reference" ? results[i] : download(buffers[i]);
    if (host->storage() != results[i]) {
      const std::vector<double> second = host->values();
      host->storage() = results[i];
      EXPECT_TRUE(may_add_in_any_order(graph, tensor, target)) << tensor.name() << " differs between runs";
      EXPECT_LE(relative_error(second, host->values()), host->desc().dtype == DType::f32 ? 3e-6 : 0x1p-9)
          << tensor.name() << " differs by more than rounding";
    }
    EXPECT_TRUE(host->surroundings_intact()) << "memory around " << tensor.name() << " was written";
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    EXPECT_TRUE(download(buffers[outputs.size() + i]) == inputs[i].second->storage())
        << inputs[i].first.name() << " was written";
  }
  scratch.storage() = download(workspace);
  EXPECT_TRUE(scratch.surroundings_intact()) << "memory around the workspace was written";
  return true;
}

testing::AssertionResult throws(const std::function<void()>& call, ErrorCode code,
                                const std::vector<std::string>& parts) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    const auto has = [&](const std::string& part) { return message.find(part) != std::string::npos; };
    return testing::AssertionResult(error.code() == code && std::ranges::all_of(parts, has))
           << "code " << static_cast<int>(error.code()) << ": " << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace fusium::test

#include <fusium/device.hpp>

#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "cpu/instruction_sets.hpp"
#include "cuda/runtime/gpu.hpp"

namespace fusium {

Device Device::cpu(CpuOptions options) {
  if (options.threads < 0) invalid("threads is {}; expected a positive count, or 0 for the default", options.threads);
  constexpr int kMostThreads = 1024;  // OpenMP ends the process if it cannot start as many as it is asked for.
  return {DeviceKind::cpu, 0, lesser(options.threads > 0 ? options.threads : default_threads(), kMostThreads)};
}

Device Device::cuda(int index) { return {DeviceKind::cuda, cuda::Gpu::at(index).index(), 0}; }

std::string Device::name() const { return kind_ == DeviceKind::cpu ? "cpu" : fmt::format("cuda:{}", index_); }

std::string Device::description() const {
  if (kind_ == DeviceKind::cpu) return fmt::format("{}, {} threads", cpu::instruction_set().name, threads_);
  const cuda::Gpu& gpu = cuda::Gpu::at(index_);
  return fmt::format("{}, sm_{}, {} multiprocessors", gpu.name(), gpu.info().arch, gpu.info().multiprocessors);
}

void Device::synchronize(Stream stream) const {
  if (kind_ == DeviceKind::cuda) cuda::Gpu::at(index_).synchronize(stream);
}

std::vector<Device> devices() {
  std::vector<Device> all{Device::cpu()};
  for (int index = 0; index < cuda::Gpu::count(); ++index) all.push_back(Device::cuda(index));
  return all;
}

}  // namespace fusium

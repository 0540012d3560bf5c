#include "support/far_apart.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "cuda/runtime/gpu.hpp"
#include "graph/state.hpp"

namespace fusium::test {
namespace {

/// Calls body(offset in the host tensor's storage, offset in the far one's memory, bytes) for each stretch that they
/// share.
void for_each_piece(const HostTensor& host, const TensorDesc& far, const std::function<void(i64, i64, i64)>& body) {
  const TensorDesc near = in_whole_bytes(host.desc());
  const auto size = static_cast<i64>(size_of(near.dtype));
  const auto total = static_cast<i64>(near.bytes());
  const auto start = static_cast<i64>(host.start());
  const auto d = static_cast<int>(std::ranges::mismatch(near.strides, far.strides).in1 - near.strides.begin());
  if (d == near.rank()) return total > 0 ? body(start, 0, total) : void();
  const i64 step = near.strides[d] * size;
  for (i64 i = 0; i < near.shape[d]; ++i)
    body(start + i * step, i * far.strides[d] * size, lesser(step, total - i * step));
}

}  // namespace

SparseBuffer::SparseBuffer(const Device& device, std::size_t bytes, std::size_t alignment, Edge edge)
    : device_(device) {
  if (device.kind() == DeviceKind::cuda) {
    const auto buffer = std::make_shared<Buffer>(device, alignment + bytes);
    owner_ = buffer;
    data_ = static_cast<std::byte*>(buffer->data()) + alignment;
    return;
  }
  const std::size_t page = getpagesize();
  const std::size_t usable = round_up(bytes, page);
  const std::size_t all = usable + 2 * page;
  void* const start = mmap(nullptr, all, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  owner_ = {start, [all](void* at) { munmap(at, all); }};
  data_ = static_cast<std::byte*>(start) + page;
  if (mprotect(data_, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  madvise(data_, usable, MADV_NOHUGEPAGE);
  if (edge == Edge::last) data_ += usable - round_up(bytes, alignment);
}

void SparseBuffer::copy(void* target, const void* source, std::size_t bytes) const {
  if (device_.kind() == DeviceKind::cuda) return cuda::Gpu::at(device_.index()).copy(target, source, bytes);
  std::memcpy(target, source, bytes);
}

void move_far_apart(Trial& trial, Dice& dice) {
  std::vector<detail::Value*> ports;
  for (const auto& value : detail::state_of(trial.graph).values) {
    if (value->role == detail::Role::input || value->role == detail::Role::output) ports.push_back(value.get());
  }
  const std::vector<int> order = dice.permutation(static_cast<int>(ports.size()));
  for (const int index : std::span(order).first(lesser(order.size(), std::size_t{3}))) {
    TensorDesc& desc = ports[index]->desc;
    const i64 bits = bits_of(desc.dtype);
    const i64 span = dice.pick({(i64{8} << 31) / bits, (i64{8} << 32) / bits, i64{1} << 31});
    int outermost = -1;
    for (int d = 0; d < desc.rank() - (bits == 4 ? 1 : 0); ++d) {
      if (desc.shape[d] > 1 && desc.strides[d] > (outermost < 0 ? 0 : desc.strides[outermost])) outermost = d;
    }
    if (outermost < 0 || desc.elements() == 0 || ports[index]->fixed_layout) continue;
    desc.strides[outermost] += round_up(ceil_div(span, desc.shape[outermost] - 1), 256);
  }
}

Results run_far_apart(const Trial& trial, const Target& target, SparseBuffer::Edge edge) {
  const Plan plan = trial.graph.build(target.device, {.engine = target.engine});
  std::vector<SparseBuffer> buffers;
  std::vector<Binding> bindings;
  for (const auto* side : {&trial.written, &trial.inputs}) {
    for (const auto& [tensor, host] : *side) {
      const SparseBuffer& buffer =
          buffers.emplace_back(target.device, tensor.desc().bytes(), host.desc().alignment, edge);
      std::byte* const start = buffer.data();
      const std::byte* const source = host.storage().data();
      for_each_piece(host, in_whole_bytes(tensor.desc()),
                     [&](i64 near, i64 far, i64 bytes) { buffer.copy(start + far, source + near, bytes); });
      bindings.push_back({tensor, start});
    }
  }
  const SparseBuffer workspace(target.device, plan.workspace_size(), 1, edge);
  plan.execute(bindings, workspace.data());
  target.device.synchronize();

  Results results;
  for (const auto& [tensor, before] : trial.written) {
    HostTensor host = before;
    const SparseBuffer& buffer = buffers[results.size()];
    for_each_piece(host, in_whole_bytes(tensor.desc()), [&](i64 near, i64 far, i64 bytes) {
      buffer.copy(host.storage().data() + near, buffer.data() + far, bytes);
    });
    results.push_back(host.values());
  }
  return results;
}

}  // namespace fusium::test

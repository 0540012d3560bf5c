#include "cuda/runtime/gpu.hpp"

#include <array>
#include <deque>

#include "cuda/runtime/compiler.hpp"
#include "cuda/runtime/driver.hpp"

namespace fusium::cuda {
namespace {

std::deque<Gpu>& all_gpus() {
  // Never destroyed: a Buffer in a static variable may outlive it.
  static auto* const gpus = [] {
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "count the GPUs");
    auto found = std::make_unique<std::deque<Gpu>>();
    for (int index = 0; index < count; ++index) found->emplace_back(index);
    return found.release();
  }();
  return *gpus;
}

CUdeviceptr address(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

}  // namespace

int Gpu::count() { return has_driver() ? static_cast<int>(all_gpus().size()) : 0; }

Gpu& Gpu::at(int index) {
  std::deque<Gpu>& gpus = all_gpus();
  if (index < 0 || index >= std::ssize(gpus)) invalid("there is no GPU {}; this machine has {}", index, gpus.size());
  return gpus[index];
}

Gpu::Gpu(int index) : index_(index) {
  check(driver().cuDeviceGet(&device_, index), "find a GPU");
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size(), device_), "name a GPU");
  name_ = name.data();
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device_), "describe a GPU");
    return value;
  };
  info_ = {.arch = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                   attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
           .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
           .shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
           .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)};
}

Gpu::Scope::Scope(Gpu& gpu) {
  CUcontext wanted = nullptr;
  {
    // A context takes hundreds of megabytes, so it is made only for GPUs that are used.
    const std::scoped_lock lock(gpu.mutex_);
    if (gpu.context_ == nullptr) check(driver().cuDevicePrimaryCtxRetain(&gpu.context_, gpu.device_), "make a context");
    wanted = gpu.context_;
  }
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "find the current context");
  pushed_ = current != wanted;
  if (pushed_) check(driver().cuCtxPushCurrent(wanted), "enter a context");
}

Gpu::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

Gpu::Aside::Aside(Gpu& gpu) : gpu_(gpu), scope_(gpu) { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
Gpu::Aside::~Aside() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

Stream Gpu::Aside::stream() const {
  const std::scoped_lock lock(gpu_.mutex_);
  if (gpu_.own_stream_ == nullptr)
    check(driver().cuStreamCreate(&gpu_.own_stream_, CU_STREAM_NON_BLOCKING), "make a stream");
  return gpu_.own_stream_;
}

void* Gpu::allocate(std::size_t bytes) {
  const Scope scope(*this);
  CUdeviceptr data = 0;
  // compute-sanitizer takes a copy of a tensor's last few bytes by cp.async for one of all 16.
  check(driver().cuMemAlloc(&data, greater(bytes, round_up(bytes, 16))),
        fmt::format("allocate {} bytes on cuda:{}", bytes, index_));
  return reinterpret_cast<void*>(data);  // NOLINT(performance-no-int-to-ptr)
}

void Gpu::release(void* data) noexcept {
  try {
    const Aside aside(*this);
    driver().cuMemFree(address(data));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the context is gone, and its memory with it.
  }
}

void Gpu::copy(void* target, const void* source, std::size_t bytes) {
  const Scope scope(*this);
  check(driver().cuMemcpy(address(target), address(source), bytes), "copy memory");
  synchronize(nullptr);  // A copy from pageable memory returns once it is staged.
}

void Gpu::synchronize(Stream stream) {
  const Scope scope(*this);
  check(driver().cuStreamSynchronize(static_cast<CUstream>(stream)), "finish a stream's work");
}

CUfunction Gpu::function(const KernelSource& kernel) {
  std::unique_lock all(mutex_);
  Loaded& loaded = functions_[kernel.type];
  all.unlock();
  const std::scoped_lock one(loaded.mutex);  // Different kernels compile side by side.
  if (loaded.function == nullptr) loaded.function = load(kernel.text(), kernel.entry_point());
  return loaded.function;
}

CUfunction Gpu::load(const std::string& source, const std::string& entry_point) {
  const Binary binary = compile(source, info_.arch);
  const Driver& api = driver();
  const Aside aside(*this);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  check(api.cuModuleLoadData(&module, binary.cubin.data()), "load a kernel");
  check(api.cuModuleGetFunction(&function, module, entry_point.c_str()), "find a kernel");
  check(api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, info_.shared_bytes),
        "grant a kernel its shared memory");
  return function;
}

}  // namespace fusium::cuda

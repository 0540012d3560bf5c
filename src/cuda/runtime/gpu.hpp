#pragma once

#include <cuda.h>

#include <cstddef>
#include <fusium/device.hpp>
#include <mutex>
#include <string>
#include <unordered_map>

#include "cuda/gpu_info.hpp"
#include "cuda/kernel_source.hpp"

namespace fusium::cuda {

/// One GPU, used through its primary context: the one that the CUDA runtime, and so PyTorch, uses too.
class Gpu {
 public:
  /// Zero without a driver.
  static int count();
  /// Throws if there is no such GPU.
  static Gpu& at(int index);

  explicit Gpu(int index);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const GpuInfo& info() const { return info_; }

  /// Makes the GPU's context current on this thread while it lives.
  class Scope {
   public:
    explicit Scope(Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_ = false;
  };

  /// While it lives this thread may allocate, load kernels and work on a stream of Fusium's own, even if another stream
  /// is being captured: none of that touches the other stream.
  class Aside {
   public:
    explicit Aside(Gpu& gpu);
    Aside(const Aside&) = delete;
    Aside& operator=(const Aside&) = delete;
    ~Aside();

    [[nodiscard]] Stream stream() const;

   private:
    Gpu& gpu_;
    Scope scope_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  [[nodiscard]] void* allocate(std::size_t bytes);
  void release(void* data) noexcept;
  /// In either direction; complete on return.
  void copy(void* target, const void* source, std::size_t bytes);
  void synchronize(Stream stream);

  /// The kernel, compiled and loaded on first use and kept for the life of the process.
  [[nodiscard]] CUfunction function(const KernelSource& kernel);
  [[nodiscard]] CUfunction load(const std::string& source, const std::string& entry_point);

 private:
  struct Loaded {
    std::mutex mutex;
    CUfunction function = nullptr;
  };

  int index_;
  CUdevice device_ = 0;
  std::string name_;
  GpuInfo info_;

  std::mutex mutex_;  ///< Guards the rest.
  CUcontext context_ = nullptr;
  CUstream own_stream_ = nullptr;
  std::unordered_map<std::string, Loaded> functions_;
};

}  // namespace fusium::cuda

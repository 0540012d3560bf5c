#pragma once

#include <cuda.h>

#include <string_view>

#include "cuda/runtime/library.hpp"

namespace fusium::cuda {

/// The part of NVIDIA's driver that Fusium calls.
struct Driver {
  void* library;

  FUSIUM_IMPORT(cuInit);
  FUSIUM_IMPORT(cuDriverGetVersion);
  FUSIUM_IMPORT(cuGetErrorString);
  FUSIUM_IMPORT(cuDeviceGetCount);
  FUSIUM_IMPORT(cuDeviceGet);
  FUSIUM_IMPORT(cuDeviceGetName);
  FUSIUM_IMPORT(cuDeviceGetAttribute);
  FUSIUM_IMPORT(cuDevicePrimaryCtxRetain);
  FUSIUM_IMPORT(cuCtxGetCurrent);
  FUSIUM_IMPORT(cuCtxPushCurrent);
  FUSIUM_IMPORT(cuCtxPopCurrent);
  FUSIUM_IMPORT(cuMemAlloc);
  FUSIUM_IMPORT(cuMemFree);
  FUSIUM_IMPORT(cuMemcpy);
  FUSIUM_IMPORT(cuStreamCreate);
  FUSIUM_IMPORT(cuStreamSynchronize);
  FUSIUM_IMPORT(cuThreadExchangeStreamCaptureMode);
  FUSIUM_IMPORT(cuModuleLoadData);
  FUSIUM_IMPORT(cuModuleGetFunction);
  FUSIUM_IMPORT(cuFuncSetAttribute);
  FUSIUM_IMPORT(cuLaunchKernelEx);
  FUSIUM_IMPORT(cuTensorMapEncodeTiled);
};

/// The driver, loaded and initialized on first use. Throws the reason if it cannot be.
const Driver& driver();
bool has_driver();

/// Throws unless `result` is success. `action` completes "CUDA failed to ...".
void check(CUresult result, std::string_view action);

}  // namespace fusium::cuda

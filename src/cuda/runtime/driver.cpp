#include "cuda/runtime/driver.hpp"

#include <variant>

namespace fusium::cuda {
namespace {

const char* describe(const Driver& api, CUresult result) {
  const char* text = "unknown error";
  return api.cuGetErrorString(result, &text) == CUDA_SUCCESS ? text : "unknown error";
}

std::variant<Driver, Error> load() {
  try {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) fail(ErrorCode::device, "there is no NVIDIA driver: {}", dlerror());
    const Driver api{.library = library};
    if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
      fail(ErrorCode::device, "the NVIDIA driver does not start: {}", describe(api, result));
    }
    return api;
  } catch (const Error& error) {
    return error;
  }
}

const std::variant<Driver, Error>& loaded() {
  static const auto outcome = load();
  return outcome;
}

}  // namespace

bool has_driver() { return std::holds_alternative<Driver>(loaded()); }

const Driver& driver() {
  if (!has_driver()) throw Error(std::get<Error>(loaded()));
  return std::get<Driver>(loaded());
}

void check(CUresult result, std::string_view action) {
  if (result == CUDA_SUCCESS) return;
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorCode::out_of_memory : ErrorCode::device, "CUDA failed to {}: {}",
       action, describe(driver(), result));
}

}  // namespace fusium::cuda

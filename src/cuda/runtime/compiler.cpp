#include "cuda/runtime/compiler.hpp"

#include <fmt/ranges.h>
#include <nvrtc.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/embedded.hpp"

namespace fusium::cuda {
namespace {

struct Nvrtc {
  void* library;
  std::string path;

  FUSIUM_IMPORT(nvrtcVersion);
  FUSIUM_IMPORT(nvrtcGetErrorString);
  FUSIUM_IMPORT(nvrtcCreateProgram);
  FUSIUM_IMPORT(nvrtcDestroyProgram);
  FUSIUM_IMPORT(nvrtcCompileProgram);
  FUSIUM_IMPORT(nvrtcGetProgramLogSize);
  FUSIUM_IMPORT(nvrtcGetProgramLog);
  FUSIUM_IMPORT(nvrtcGetCUBINSize);
  FUSIUM_IMPORT(nvrtcGetCUBIN);
};

struct SearchPath {
  std::mutex mutex;
  std::vector<std::string> folders;
};

SearchPath& search_path() {
  static SearchPath path;
  return path;
}

/// Where to try, in order. A driver runs code only from compilers of its own major version or older.
std::vector<std::string> candidates() {
  if (const char* chosen = std::getenv("FUSIUM_NVRTC")) return {chosen};
  int newest = 13000;
  if (has_driver()) check(driver().cuDriverGetVersion(&newest), "tell its version");

  const std::scoped_lock lock(search_path().mutex);
  std::vector<std::string> paths;
  for (int major = newest / 1000; major >= 12; --major) {
    const std::string file = fmt::format("libnvrtc.so.{}", major);
    for (const std::string& folder : search_path().folders) paths.push_back(fmt::format("{}/{}", folder, file));
    paths.push_back(file);
    paths.push_back("/usr/local/cuda/lib64/" + file);
  }
  return paths;
}

Nvrtc load() {
  const std::vector<std::string> paths = candidates();
  for (const std::string& path : paths) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) continue;
    Nvrtc api{.library = library, .path = path};
    // NVRTC opens its builtins by name alone, which fails outside the loader's path unless they are already loaded.
    int major = 0;
    int minor = 0;
    api.nvrtcVersion(&major, &minor);
    const auto builtins =
        std::filesystem::path(path).replace_filename(fmt::format("libnvrtc-builtins.so.{}.{}", major, minor));
    dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
    return api;
  }
  fail(ErrorCode::device,
       "libnvrtc, which compiles the GPU kernels, was not found (tried {}); install it with `pip install "
       "nvidia-cuda-nvrtc` (nvidia-cuda-nvrtc-cu12 for a driver of CUDA 12) or the CUDA toolkit, or set FUSIUM_NVRTC "
       "to its path",
       fmt::join(paths, ", "));
}

const Nvrtc& nvrtc() {
  static const Nvrtc api = load();
  return api;
}

int nvrtc_version() {
  int major = 0;
  int minor = 0;
  nvrtc().nvrtcVersion(&major, &minor);
  return major * 100 + minor;
}

/// Adds the headers that `text` includes, directly or not, and that are not yet in `found`.
void collect_includes(std::string_view text, std::vector<Header>& found) {
  for (const Header& header : embedded_headers()) {
    if (std::ranges::count(found, header.name, &Header::name) > 0) continue;
    if (text.find(fmt::format("#include \"{}\"", header.name)) == std::string_view::npos) continue;
    found.push_back(header);
    collect_includes(header.text, found);
  }
}

/// All that decides what a source compiles to.
struct Job {
  Job(const std::string& source, int arch)
      : options{fmt::format("--gpu-architecture=sm_{}{}", arch, arch == 90 ? "a" : ""), "--std=c++20",
                "--device-as-default-execution-space", "--ptxas-options=--verbose"} {
    // From 12.9 NVRTC keeps a cache of its own, and a hit there comes without the assembler's report.
    if (nvrtc_version() >= 1209) options.emplace_back("--no-cache");
    collect_includes(source, headers);
    key = fmt::format("nvrtc {} {}\n", nvrtc_version(), fmt::join(options, " "));
    for (const Header& header : headers) {
      key += fmt::format("{} {:016x}\n", header.name, std::hash<std::string_view>()(header.text));
    }
    key += source;
  }

  std::vector<std::string> options;
  std::vector<Header> headers;
  std::string key;
};

std::atomic<void (*)()> next_listener = nullptr;

Binary run_nvrtc(const std::string& source, const Job& job) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : job.headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  std::vector<const char*> options(job.options.size());
  std::ranges::transform(job.options, options.begin(), &std::string::c_str);

  Binary binary;
  const auto require = [&](nvrtcResult result) {
    if (result == NVRTC_SUCCESS) return;
    fail(result == NVRTC_ERROR_OUT_OF_MEMORY ? ErrorCode::out_of_memory : ErrorCode::device,
         "NVRTC failed to compile a kernel: {}\n{}", api.nvrtcGetErrorString(result), binary.log);
  };
  nvrtcProgram program = nullptr;
  require(api.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(),
                                 names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram)> owner(&program, api.nvrtcDestroyProgram);

  const nvrtcResult result = api.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  std::size_t size = 0;
  require(api.nvrtcGetProgramLogSize(program, &size));
  binary.log.resize(size);
  require(api.nvrtcGetProgramLog(program, binary.log.data()));
  std::erase(binary.log, '\0');  // It ends in more than one.
  require(result);
  require(api.nvrtcGetCUBINSize(program, &size));
  binary.cubin.resize(size);
  require(api.nvrtcGetCUBIN(program, binary.cubin.data()));
  return binary;
}

}  // namespace

void add_compiler_folders(const std::vector<std::string>& folders) {
  const std::scoped_lock lock(search_path().mutex);
  search_path().folders.insert(search_path().folders.end(), folders.begin(), folders.end());
}

void before_next_compilation(void (*listener)()) { next_listener = listener; }

std::string describe_compiler() {
  return fmt::format("NVRTC {}.{}, {}", nvrtc_version() / 100, nvrtc_version() % 100, nvrtc().path);
}

bool is_compiled(const std::string& source, int arch, const DiskCache& cache) {
  return cache.find(Job(source, arch).key).has_value();
}

Binary compile(const std::string& source, int arch, const DiskCache& cache) {
  const Job job(source, arch);
  if (std::optional<Binary> cached = cache.find(job.key)) return *std::move(cached);
  if (const auto listener = next_listener.exchange(nullptr)) listener();
  Binary binary = run_nvrtc(source, job);
  cache.insert(job.key, binary);
  return binary;
}

}  // namespace fusium::cuda

#include "cuda/runtime/cache.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

namespace fusium::cuda {
namespace {

// An entry is: the checksum of the rest, the key, a zero byte, the log, a zero byte, the cubin.
constexpr std::size_t kDigestSize = 16;

std::string digest(std::string_view bytes) { return fmt::format("{:016x}", std::hash<std::string_view>()(bytes)); }

std::filesystem::path folder_from(const char* variable, const char* below) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? std::filesystem::path(value) / below : std::filesystem::path();
}

}  // namespace

std::filesystem::path DiskCache::default_folder() {
  for (const auto& folder : {folder_from("FUSIUM_CACHE_DIR", ""), folder_from("XDG_CACHE_HOME", "fusium")}) {
    if (!folder.empty()) return folder;
  }
  return folder_from("HOME", ".cache/fusium");
}

std::filesystem::path DiskCache::path_of(const std::string& key) const { return folder_ / (digest(key) + ".kernel"); }

std::optional<Binary> DiskCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream buffer;
  buffer << std::ifstream(path_of(key), std::ios::binary).rdbuf();
  const std::string entry = std::move(buffer).str();
  if (entry.size() < kDigestSize) return std::nullopt;

  std::string_view body = std::string_view(entry).substr(kDigestSize);
  if (!entry.starts_with(digest(body)) || !body.starts_with(key + '\0')) return std::nullopt;
  body.remove_prefix(key.size() + 1);
  const std::size_t log_size = body.find('\0');
  return Binary{.cubin = std::string(body.substr(log_size + 1)), .log = std::string(body.substr(0, log_size))};
}

void DiskCache::insert(const std::string& key, const Binary& binary) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  if (std::filesystem::create_directories(folder_, ignored)) {
    std::filesystem::permissions(folder_, std::filesystem::perms::owner_all, ignored);
  }
  const std::string body = key + '\0' + binary.log + '\0' + binary.cubin;
  const std::filesystem::path partial = folder_ / fmt::format("{}.{:08x}.partial", digest(key), std::random_device()());
  std::ofstream file(partial, std::ios::binary);
  file << digest(body) << body;
  file.close();
  if (file) std::filesystem::rename(partial, path_of(key), ignored);
  std::filesystem::remove(partial, ignored);
}

std::vector<std::filesystem::path> DiskCache::files() const {
  std::vector<std::filesystem::path> own;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, ignored)) {
    const std::filesystem::path& file = entry.path();
    const bool digest_first = file.filename().string().find_first_not_of("0123456789abcdef") == kDigestSize;
    if (digest_first && (file.extension() == ".kernel" || file.extension() == ".partial")) own.push_back(file);
  }
  return own;
}

}  // namespace fusium::cuda

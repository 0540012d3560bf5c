// Compiled kernels on disk. The cache is disposable: whatever goes wrong with it is a miss.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace fusium::cuda {

struct Binary {
  std::string cubin;
  std::string log;  ///< The assembler's report: registers, spills and warnings.
};

class DiskCache {
 public:
  /// $FUSIUM_CACHE_DIR, or else "fusium" in $XDG_CACHE_HOME or ~/.cache. Empty if there is no home.
  static std::filesystem::path default_folder();

  /// With an empty `folder`, nothing is kept.
  explicit DiskCache(std::filesystem::path folder = default_folder()) : folder_(std::move(folder)) {}

  [[nodiscard]] std::optional<Binary> find(const std::string& key) const;
  /// Other processes see the whole entry or none of it.
  void insert(const std::string& key, const Binary& binary) const;
  /// The cache's own files, unfinished ones included. The folder may hold others.
  [[nodiscard]] std::vector<std::filesystem::path> files() const;

 private:
  [[nodiscard]] std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path folder_;
};

}  // namespace fusium::cuda

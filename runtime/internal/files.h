#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/api.h"

namespace kiln::detail {

/// The most that Kiln reads of a bundle, a cache entry or a source file.
inline constexpr size_t max_file_bytes = size_t{2} << 30;

/// An open file descriptor, or -1.
class KILN_API File {
 public:
  explicit File(int descriptor = -1) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(other.release()) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  explicit operator bool() const { return descriptor_ >= 0; }
  int get() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }

  /// All of a regular file. Throws the bare cause.
  std::string read_all() const;
  /// False, with `errno` set, on failure.
  bool write_all(std::string_view bytes) const;

 private:
  int descriptor_;
};

KILN_API std::string read_whole_file(const std::string& path);
/// Changes when the file does. Empty if it does not exist.
std::string identity_of_file(const std::string& path);
/// Empty if the variable is not set.
KILN_API std::string environment(const char* name);
/// KILN_CACHE_DIR, or else a folder among the user's caches. Empty if there is no home folder.
std::string cache_directory();
/// Makes `path` and its parents, for this user alone. False, with `errno` set, on failure.
bool make_directories(const std::string& path);
/// What `errno` says.
KILN_API std::string system_error_text();

}  // namespace kiln::detail

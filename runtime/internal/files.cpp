#include "runtime/internal/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "runtime/internal/text.h"

namespace kiln::detail {

std::string system_error_text() { return std::generic_category().message(errno); }

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::string File::read_all() const {
  struct stat status{};
  if (descriptor_ < 0 || fstat(descriptor_, &status) != 0) refuse(system_error_text());
  if (!S_ISREG(status.st_mode)) refuse("it is not a regular file");
  if (static_cast<size_t>(status.st_size) > max_file_bytes) refuse("it is larger than 2 GiB");
  std::string bytes(status.st_size, '\0');
  size_t done = 0;
  while (done < bytes.size()) {
    const ssize_t count = pread(descriptor_, &bytes[done], bytes.size() - done, done);
    if (count == 0) break;
    if (count > 0) done += count;
    if (count < 0 && errno != EINTR) refuse(system_error_text());
  }
  bytes.resize(done);
  return bytes;
}

bool File::write_all(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count >= 0) bytes.remove_prefix(count);
    if (count < 0 && errno != EINTR) return false;
  }
  return true;
}

std::string read_whole_file(const std::string& path) {
  try {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    return File(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)).read_all();
  } catch (const Error& error) {
    refuse("cannot read ", path, ": ", error.what());
  }
}

std::string identity_of_file(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  return concat(path, " ", status.st_size, " ", status.st_mtim.tv_sec, ".", status.st_mtim.tv_nsec);
}

std::string cache_directory() {
  if (std::string given = environment("KILN_CACHE_DIR"); !given.empty()) return given;
  std::string root = environment("XDG_CACHE_HOME");
  if (root.empty() && !environment("HOME").empty()) root = environment("HOME") + "/.cache";
  return root.empty() ? "" : root + "/kiln";
}

bool make_directories(const std::string& path) {
  for (size_t slash = path.find('/', 1); slash != std::string::npos;
       slash = path.find('/', slash + 1)) {
    mkdir(path.substr(0, slash).c_str(), 0700);
  }
  return mkdir(path.c_str(), 0700) == 0 || errno == EEXIST;
}

}  // namespace kiln::detail

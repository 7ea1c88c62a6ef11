#include "dsl/core/module.h"

#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <map>
#include <mutex>

#include "dsl/core/jit.h"
#include "runtime/bundle.h"
#include "runtime/internal/files.h"
#include "runtime/internal/host_compiler.h"
#include "runtime/internal/shared_library.h"
#include "runtime/internal/text.h"
#include "runtime/internal/wire.h"

namespace kiln {
namespace {

using detail::refuse;

constexpr std::string_view how_to_define = R"(
  at namespace scope, write: const auto kernel = kiln::define("name", function, {"x", "y"});)";

/// What the library that this thread is opening has defined.
struct Definitions {
  std::vector<std::pair<Kernel, const char*>> kernels;  // Each with its definer's ABI stamp.
  std::string first_error;
};
thread_local Definitions* definitions = nullptr;

bool is_source(const std::string& path) {
  for (const char* suffix : {".cpp", ".cc", ".cxx"}) {
    if (path.ends_with(suffix)) return true;
  }
  return false;
}

/// Made before any of the library's code runs.
void check_library(const std::string& path, std::string_view bytes) {
  Elf64_Ehdr header{};
  std::memcpy(&header, bytes.data(), std::min(sizeof header, bytes.size()));
  // The loader would die of SIGBUS. The table of sections comes last in the file.
  if (bytes.size() < sizeof header || header.e_shoff > bytes.size() ||
      size_t{header.e_shnum} * header.e_shentsize > bytes.size() - header.e_shoff) {
    refuse("cannot load ", path, ": it is truncated");
  }
  const std::string_view ours = detail::abi_stamp, prefix = ours.substr(0, ours.find(' ') + 1);
  const size_t at = bytes.find(prefix);
  if (at == std::string_view::npos) {
    refuse(path, " defines no kernels", how_to_define);
  }
  const std::string_view rest = bytes.substr(at, 100), theirs = rest.substr(0, rest.find('\0'));
  if (theirs != ours) {
    refuse(path, " was built for '", theirs, "', but this is '", ours, "'\n  build it again");
  }
}

std::vector<Kernel> open(const std::string& path, std::string_view bytes, bool from_file) {
  Definitions defined;
  Definitions* outer = std::exchange(definitions, &defined);
  void* handle = nullptr;
  try {
    const std::string file = path.find('/') == std::string::npos ? "./" + path : path;
    handle =
        from_file ? dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL) : detail::open_library(bytes, path);
    if (handle == nullptr) refuse("cannot load ", dlerror());
  } catch (const std::exception& error) {
    defined.first_error = error.what();
  }
  definitions = outer;
  if (!defined.first_error.empty()) refuse(defined.first_error);

  // It may also have made other libraries, such as Kiln's own, define theirs.
  void* own = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&own));
  std::vector<Kernel> kernels;
  for (const auto& [kernel, stamp] : defined.kernels) {
    Dl_info info{};
    void* definer = nullptr;
    dladdr1(stamp, &info, &definer, RTLD_DL_LINKMAP);
    if (definer == own) kernels.push_back(kernel);
  }
  return kernels;
}

Module module_of(const std::string& path, const std::string& bytes, bool is_library) {
  check_library(path, bytes);

  // A library is initialised once and never closed, so its kernels are kept for later calls.
  static std::recursive_mutex mutex;
  static auto& opened = *new std::map<std::string, std::vector<Kernel>>;
  const std::lock_guard lock(mutex);
  std::vector<Kernel>& kernels = opened[detail::digest(bytes)];
  // From its file, a library finds its neighbours. But the loader skips a path that it has seen,
  // even if the file is new.
  if (kernels.empty() && is_library) kernels = open(path, bytes, true);
  if (kernels.empty()) kernels = open(path, bytes, false);
  if (kernels.empty()) {
    refuse(path, " defines no kernels", how_to_define);
  }
  return Module(kernels);
}

}  // namespace

const Kernel& detail::remember(const Kernel& kernel, const char* stamp) {
  if (definitions != nullptr) definitions->kernels.emplace_back(kernel, stamp);
  return kernel;  // NOLINT(bugprone-return-const-ref-from-parameter): `define` copies it at once.
}

void detail::refuse_definition(const std::string& message) {
  if (definitions == nullptr) refuse(message);
  if (definitions->first_error.empty()) definitions->first_error = message;
}

Module load_module(const std::string& path) {
  const std::string bytes = detail::read_whole_file(path);
  const bool is_library = bytes.starts_with(ELFMAG);
  if (!is_library && !is_source(path)) return read_bundle(path);
  return module_of(path, is_library ? bytes : detail::build_library(path, {}), is_library);
}

Module load_source(const std::string& text) {
  return module_of(detail::name_of_text, detail::build_library_from_text(text), false);
}

}  // namespace kiln

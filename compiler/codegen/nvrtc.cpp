#include "compiler/codegen/nvrtc.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>
#include <memory>
#include <vector>

#include "runtime/internal/disk_cache.h"
#include "runtime/internal/shared_library.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

namespace fs = std::filesystem;

constexpr size_t most_source_bytes = 1 << 20;

/// NVRTC's functions all give 0 on success. They are declared by their use, so that building Kiln
/// needs no toolkit.
class Nvrtc {
 public:
  static const Nvrtc& get() {
    static const Nvrtc opened;
    return opened;
  }

  template <class... Arguments>
  bool succeeds(const char* function, Arguments... arguments) const {
    void* address = dlsym(library_, function);
    if (address == nullptr) fail("NVRTC lacks ", function);
    return reinterpret_cast<int (*)(Arguments...)>(address)(arguments...) == 0;
  }

  std::string text(void* program, const std::string& what) const {
    size_t size = 0;
    succeeds(concat("nvrtcGet", what, "Size").c_str(), program, &size);
    std::string result(size + 1, '\0');
    succeeds(concat("nvrtcGet", what).c_str(), program, result.data());
    return result.substr(0, result.find('\0'));
  }

  std::string identity;
  std::vector<std::string> include_options;

 private:
  Nvrtc() {
    const std::string home = environment("CUDA_HOME"),
                      toolkit = home.empty() ? "/usr/local/cuda" : home;
    std::string deps = environment("KILN_DEPS_DIR");  // Where `tools/dev setup` puts it.
    if (deps.empty()) deps = environment("HOME") + "/.cache/kiln/deps";
    for (const std::string& folder :
         {toolkit + "/lib64/", toolkit + "/lib/", std::string(), deps + "/lib/"}) {
      if (library_ == nullptr) library_ = dlopen((folder + "libnvrtc.so.13").c_str(), RTLD_LAZY);
    }
    if (library_ == nullptr) {
      refuse(
          "CUDA C++ needs libnvrtc.so.13, which was not found\n  set CUDA_HOME to a CUDA 13 "
          "toolkit");
    }
    identity = identity_of_library(dlsym(library_, "nvrtcVersion"));
    const link_map* loaded = nullptr;
    dlinfo(library_, RTLD_DI_LINKMAP, static_cast<void*>(&loaded));
    const fs::path folder = fs::path(loaded->l_name).parent_path();
    // NVRTC opens this by its bare name, which fails outside the loader's path unless it is open.
    int major = 0, minor = 0;
    succeeds("nvrtcVersion", &major, &minor);
    dlopen((folder / concat("libnvrtc-builtins.so.", major, ".", minor)).c_str(), RTLD_LAZY);
    for (const char* headers : {"../include", "../include/cccl"}) {
      include_options.push_back("-I" + (folder / headers).string());
    }
  }

  void* library_ = nullptr;
};

/// The cache cannot see a header change, so only the toolkit's own may be included.
void check_includes(const std::string& source) {
  for (std::string line : split(source, '\n')) {
    std::erase_if(line, [](unsigned char c) { return std::isspace(c) != 0; });
    if (!line.starts_with("#include")) continue;
    if (line.starts_with("#include<") && line[9] != '/' && line.find("..") == std::string::npos)
      continue;
    refuse(
        "CUDA C++ may include only the toolkit's headers, as <name>\n"
        "  read your own header, and put its text before the source");
  }
}

std::string first_errors(const std::string& log) {
  std::string text;
  int count = 0;
  for (const std::string& line : split(log, '\n')) {
    if (line.find("error") != std::string::npos && !line.ends_with("\".") && count++ < 3) {
      text += "\n  " + line.substr(0, 300);
    }
  }
  return text;
}

/// The entry's name, a newline and the PTX.
std::string run(const Nvrtc& nvrtc, const std::string& source, const std::string& kernel,
                std::string_view target) {
  void* program = nullptr;
  if (!nvrtc.succeeds("nvrtcCreateProgram", &program, source.c_str(), "source.cu", 0, nullptr,
                      nullptr)) {
    fail("NVRTC could not start");
  }
  const auto destroy = [&](void** made) { nvrtc.succeeds("nvrtcDestroyProgram", made); };
  const std::unique_ptr<void*, decltype(destroy)> owner(&program, destroy);
  nvrtc.succeeds("nvrtcAddNameExpression", program, kernel.c_str());

  const std::string architecture = concat("-arch=compute_", target.substr(3));
  std::vector options{architecture.c_str(), "-std=c++20", "--no-cache", "--no-source-include",
                      "-lineinfo"};
  for (const std::string& option : nvrtc.include_options) options.push_back(option.c_str());
  if (!nvrtc.succeeds("nvrtcCompileProgram", program, static_cast<int>(options.size()),
                      options.data())) {
    refuse("the CUDA C++ does not compile:", first_errors(nvrtc.text(program, "ProgramLog")));
  }
  const char* entry = nullptr;
  if (!nvrtc.succeeds("nvrtcGetLoweredName", program, kernel.c_str(), &entry)) {
    refuse("the CUDA C++ has no kernel ", kernel);
  }
  return concat(entry, "\n", nvrtc.text(program, "PTX"));
}

}  // namespace

CudaModule compile_cuda(const std::string& source, const std::string& kernel,
                        std::string_view target) {
  if (source.size() > most_source_bytes) refuse("the CUDA C++ is longer than 1 MiB");
  if ((source + kernel).find('\0') != std::string::npos) refuse("the CUDA C++ holds a NUL");
  check_includes(source);
  const Nvrtc& nvrtc = Nvrtc::get();
  const std::string key =
      concat("nvrtc 1\n", nvrtc.identity, "\n", target, "\n", kernel.size(), " ", kernel, source);
  const std::string made = DiskCache::of_process().get_or_make(
      key, concat("CUDA C++ for ", target), [&] { return run(nvrtc, source, kernel, target); });
  const size_t newline = made.find('\n');
  return {made.substr(newline + 1), made.substr(0, newline)};
}

}  // namespace kiln::detail

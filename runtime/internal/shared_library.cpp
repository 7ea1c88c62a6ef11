#include "runtime/internal/shared_library.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <span>

#include "runtime/internal/files.h"
#include "runtime/internal/text.h"
#include "runtime/internal/wire.h"

namespace kiln::detail {

std::string path_of_library(const void* address) {
  Dl_info info{};
  if (dladdr(address, &info) == 0) fail("cannot find where Kiln's libraries are");
  return info.dli_fname;
}

void* open_library(std::string_view bytes, const std::string& name) {
  // From memory, so that neither eviction nor a noexec mount matters. The descriptor stays open:
  // the loader knows libraries by path, and must never see this one again.
  File file(memfd_create("kiln-library", MFD_CLOEXEC));
  if (!file || !file.write_all(bytes)) fail("cannot load ", name, ": ", system_error_text());
  void* handle = dlopen(concat("/proc/self/fd/", file.release()).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) refuse("cannot load ", name, ": ", dlerror());
  return handle;
}

std::string identity_of_library(const void* address) {
  struct Search {
    uintptr_t address;
    std::string build_id;
  } search{reinterpret_cast<uintptr_t>(address)};
  const auto visit = [](dl_phdr_info* library, size_t, void* context) {
    Search& found = *static_cast<Search*>(context);
    const std::span segments(library->dlpi_phdr, library->dlpi_phnum);
    const auto holds = [&](const ElfW(Phdr) & segment) {
      return found.address - (library->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
    };
    if (std::ranges::none_of(segments, holds)) return 0;
    for (const ElfW(Phdr) & segment : segments) {
      if (segment.p_type != PT_NOTE) continue;
      const std::string_view notes(
          reinterpret_cast<const char*>(library->dlpi_addr + segment.p_vaddr), segment.p_memsz);
      constexpr std::string_view build_id_note("\3\0\0\0GNU\0", 8);
      if (notes.find(build_id_note) != std::string_view::npos) found.build_id = digest(notes);
    }
    return 1;
  };
  dl_iterate_phdr(visit, &search);
  return search.build_id.empty() ? identity_of_file(path_of_library(address)) : search.build_id;
}

}  // namespace kiln::detail

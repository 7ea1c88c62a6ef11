#include "runtime/cuda/ptx_version.h"

#include <cstdio>
#include <string>

#include "runtime/cuda/driver.h"
#include "runtime/internal/text.h"

namespace kiln::cuda {
namespace {

/// PTX 8.0 came with CUDA 12.0 and 9.0 with 13.0. CUDA 12.6 brought no new version.
int cuda_version_for(int major, int minor) {
  return 1000 * (major + 4) + 10 * (major == 8 && minor > 5 ? minor + 1 : minor);
}

}  // namespace

void check_ptx_version(std::string_view ptx, std::string_view entry, int driver_version) {
  const size_t start = ptx.find(".version");
  if (start == std::string_view::npos) return;
  const std::string line(ptx.substr(start, ptx.find('\n', start) - start));
  unsigned char major = 0, minor = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the driver judges the rest.
  std::sscanf(line.c_str(), ".version %2hhu.%1hhu", &major, &minor);
  const int needed = cuda_version_for(major, minor);
  if (needed <= driver_version) return;
  const size_t note = line.find(ptx_version_note);
  detail::refuse(note == std::string::npos ? entry : line.substr(note + ptx_version_note.size()),
                 " needs a driver for CUDA ", version_name(needed), " (PTX ", int{major}, ".",
                 int{minor}, ")\n  this NVIDIA driver supports CUDA ",
                 version_name(driver_version));
}

}  // namespace kiln::cuda

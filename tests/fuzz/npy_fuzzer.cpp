#include <cstdlib>
#include <sstream>

#include "runtime/error.h"
#include "tools/kiln/npy.h"

// Any bytes are read or refused, and a tensor that comes out survives being written and read.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kiln;
  using namespace kiln::cli;
  HostTensor tensor;
  try {
    std::istringstream stream(std::string(reinterpret_cast<const char*>(data), size));
    tensor = parse_npy(stream);
  } catch (const kiln::Error&) {
    return 0;
  }
  std::istringstream written(format_npy(tensor));
  const HostTensor again = parse_npy(written);
  if (again.dtype != tensor.dtype || again.shape != tensor.shape || again.bytes != tensor.bytes)
    std::abort();
  return 0;
}

#include <cstdlib>
#include <sstream>

#include "runtime/error.h"
#include "runtime/safetensors.h"

// Any bytes are read or refused, and no tensor is larger than its file.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  const kiln::SafetensorsFile file(
      std::make_unique<std::istringstream>(std::string(reinterpret_cast<const char*>(data), size)));
  for (const std::string& name : file.names())
    if (file.read(name).bytes.size() > size) std::abort();
  return 0;
} catch (const kiln::Error&) {
  return 0;
}

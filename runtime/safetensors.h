#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "dtype.h"

namespace kiln {

/// A row-major tensor in the host's memory.
struct HostTensor {
  DType dtype = f32;
  std::vector<int64_t> shape;
  std::string bytes;
};

/// A file of named tensors, such as a model's weights. Only the tensors that are asked for are
/// read. Errors give the cause, and leave it to the caller to name the file. Its header has at most
/// 100 MB.
class KILN_API SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::string& path);
  explicit SafetensorsFile(std::unique_ptr<std::istream> stream);

  /// In alphabetical order.
  std::vector<std::string> names() const;
  /// Copies share one stream, so only one thread may read at a time.
  HostTensor read(const std::string& name) const;

 private:
  struct Contents;
  std::shared_ptr<Contents> contents_;
};

/// The format's name for a dtype, such as "F8_E4M3".
KILN_API std::string_view safetensors_name(DType dtype);

}  // namespace kiln

#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "runtime/safetensors.h"

namespace kiln::cli {

/// The product of the extents. Throws on more than `max_rank` axes or 2^48 elements.
int64_t element_count(const std::vector<int64_t>& shape);
HostTensor convert(const HostTensor& tensor, DType dtype);

/// Reads formats 1 to 3, in either byte order and either axis order.
HostTensor parse_npy(std::istream& stream);
HostTensor read_npy(const std::string& path);
/// A type that NumPy lacks, such as bf16, is written as float32.
std::string format_npy(const HostTensor& tensor);

}  // namespace kiln::cli

#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernel.h"

namespace kiln {

/// The kernels of one bundle, shared library or source file. They may outlive it.
class KILN_API Module {
 public:
  /// Throws if two kernels have one name.
  explicit Module(std::vector<Kernel> kernels);

  std::span<const Kernel> kernels() const { return kernels_; }
  /// Null if there is none of that name.
  const Kernel* find(std::string_view name) const;
  /// Throws, listing the names, if there is none.
  const Kernel& operator[](std::string_view name) const;

 private:
  std::vector<Kernel> kernels_;
};

}  // namespace kiln

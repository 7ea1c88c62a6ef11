#include "runtime/module.h"

#include <set>

#include "runtime/internal/text.h"

namespace kiln {

Module::Module(std::vector<Kernel> kernels) : kernels_(std::move(kernels)) {
  std::set<std::string_view> names;
  for (const Kernel& kernel : kernels_) {
    if (!names.insert(kernel.name()).second) {
      detail::refuse("two kernels are named '", kernel.name(), "'");
    }
  }
}

const Kernel* Module::find(std::string_view name) const {
  for (const Kernel& kernel : kernels_) {
    if (kernel.name() == name) return &kernel;
  }
  return nullptr;
}

const Kernel& Module::operator[](std::string_view name) const {
  if (const Kernel* kernel = find(name)) return *kernel;
  std::string names;
  for (const Kernel& kernel : kernels_) names += (names.empty() ? "" : ", ") + kernel.name();
  detail::refuse("there is no kernel '", name, "'; the module has ",
                 names.empty() ? "none" : names);
}

}  // namespace kiln

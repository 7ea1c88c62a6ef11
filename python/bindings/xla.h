#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

/// What kiln/_xla.py needs.
void bind_xla(nanobind::module_& module);

}  // namespace kiln::python

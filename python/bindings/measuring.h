#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

/// Adds what _measuring.py builds `tune` and `profile` on.
void bind_measuring(nanobind::module_& module);

}  // namespace kiln::python

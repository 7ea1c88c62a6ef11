#pragma once

#include <nanobind/nanobind.h>

#include "runtime/tensor_view.h"

namespace kiln::python {

namespace nb = nanobind;

/// What DLPack leaves out about PyTorch's tensors. Every launch asks, so no Python code runs here.
class PyTorch {
 public:
  /// Turns off function modes while it lives. Under one, as after `torch.set_default_device`, each
  /// question below would take a microsecond in Python.
  class WithoutModes {
   public:
    explicit WithoutModes(const PyTorch& pytorch);
    WithoutModes(const WithoutModes&) = delete;
    WithoutModes& operator=(const WithoutModes&) = delete;
    ~WithoutModes();

   private:
    nb::object exit_;
  };

  /// `dtypes` maps Kiln's names to PyTorch's types.
  explicit PyTorch(nb::object dtypes);

  /// Whether forward-mode differentiation, a tracer or a dispatch mode is watching this thread.
  bool is_watching() const;
  bool needs_gradient(nb::handle tensor) const;
  /// False for a lazily negated view, and for a tensor with no storage, such as a zero tensor.
  bool holds_its_values(nb::handle tensor, const TensorView& view) const;
  /// False for an inference tensor outside inference mode.
  bool may_write(nb::handle tensor) const;
  /// Makes autograd refuse to use what it saved of the tensor.
  void bump_version(nb::handle tensor) const;
  nb::object empty(nb::handle like, nb::handle shape, DType dtype) const;

 private:
  nb::module_ torch_ = nb::module_::import_("torch");
  nb::object dtypes_, forward_ad_, is_tracing_, count_modes_, is_grad_enabled_, increment_version_,
      is_neg_, is_inference_, has_function_mode_;
  nb::object level_ = nb::steal(PyUnicode_InternFromString("_current_level"));
  nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
};

}  // namespace kiln::python

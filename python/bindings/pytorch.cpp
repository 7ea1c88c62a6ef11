#include "pytorch.h"

#include <nanobind/stl/string_view.h>

namespace kiln::python {
namespace {

bool is_true(const nb::object& answer) { return answer.is(Py_True); }

}  // namespace

PyTorch::PyTorch(nb::object dtypes) : dtypes_(std::move(dtypes)) {
  const nb::object native = torch_.attr("_C"), tensor = torch_.attr("Tensor");
  forward_ad_ = nb::module_::import_("torch.autograd.forward_ad");
  is_tracing_ = native.attr("_is_tracing");
  count_modes_ = native.attr("_len_torch_dispatch_stack");
  is_grad_enabled_ = torch_.attr("is_grad_enabled");
  increment_version_ = native.attr("_increment_version");
  has_function_mode_ = native.attr("_is_torch_function_mode_enabled");
  is_neg_ = tensor.attr("is_neg");
  is_inference_ = tensor.attr("is_inference");
}

PyTorch::WithoutModes::WithoutModes(const PyTorch& pytorch) {
  if (!is_true(pytorch.has_function_mode_())) return;
  const nb::object guard = pytorch.torch_.attr("_C").attr("DisableTorchFunction")();
  guard.attr("__enter__")();
  exit_ = guard.attr("__exit__");
}

PyTorch::WithoutModes::~WithoutModes() {
  if (exit_.is_valid())
    Py_XDECREF(PyObject_CallFunctionObjArgs(exit_.ptr(), Py_None, Py_None, Py_None, nullptr));
}

bool PyTorch::is_watching() const {
  return nb::cast<int>(nb::getattr(forward_ad_, level_)) >= 0 || is_true(is_tracing_()) ||
         nb::cast<int>(count_modes_()) > 0;
}

bool PyTorch::needs_gradient(nb::handle tensor) const {
  return is_true(nb::getattr(tensor, requires_grad_)) && is_true(is_grad_enabled_());
}

bool PyTorch::holds_its_values(nb::handle tensor, const TensorView& view) const {
  if (is_true(is_neg_(tensor))) return false;
  // Without storage, the address is just the view's offset. Real ones are seldom so low.
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  return address >= uintptr_t{1} << 36 || element_count(view) == 0 ||
         address != nb::cast<uintptr_t>(tensor.attr("storage_offset")()) * size_of(view.dtype);
}

bool PyTorch::may_write(nb::handle tensor) const {
  return !is_true(is_inference_(tensor)) || is_true(torch_.attr("is_inference_mode_enabled")());
}

void PyTorch::bump_version(nb::handle tensor) const { increment_version_(nb::make_tuple(tensor)); }

nb::object PyTorch::empty(nb::handle like, nb::handle shape, DType dtype) const {
  return like.attr("new_empty")(shape, nb::arg("dtype") = dtypes_[nb::cast(name_of(dtype))]);
}

}  // namespace kiln::python

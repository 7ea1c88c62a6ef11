#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arguments.h"
#include "measuring.h"
#include "runtime/bundle.h"
#include "runtime/internal/framework_call.h"
#include "runtime/internal/text.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"
#include "xla.h"

#ifdef KILN_HAS_COMPILER
#include "dsl/core/module.h"
#include "kernels/library.h"
#endif

namespace kiln::python {
namespace {

/// Python knows the library's gradients by name, which a user's kernel may share.
struct LibraryKernel : Kernel {};

nb::object call(nb::handle self, const nb::args& positional, const nb::kwargs& named,
                bool autograd) {
  if (!nb::inst_ready(self)) throw nb::type_error("a kernel comes from kiln.load or kiln.library");
  const Kernel& kernel = *nb::inst_ptr<Kernel>(self);
  Arguments arguments(kernel, positional, named, autograd);
  if (const nb::handle adapter = arguments.tracing_adapter(); adapter.is_valid()) {
    return adapter.attr("call")(self, positional, named);
  }
  arguments.draw_missing_seed();
  Device& device = arguments.device();
  nb::object result = nb::borrow(arguments.out());
  if (!result.is_valid()) {
    nb::list outputs;
    for (const TensorView& type :
         without_gil([&] { return kernel.outputs(device, arguments.call()); })) {
      outputs.append(arguments.add_output(type));
    }
    result = outputs.size() == 1 ? nb::object(outputs[0]) : nb::tuple(outputs);
  }
  arguments.check_writes(0);
  const detail::Needs needs = without_gil([&] {
    return detail::launch_unless_it_has_needs(kernel, device, arguments.stream(), arguments.call());
  });
  if (needs.any()) {
    arguments.check_writes(needs.written_inputs);
    arguments.add_workspace(needs.workspace_bytes);
    without_gil([&] { kernel.launch({device, arguments.stream()}, arguments.call()); });
  }
  arguments.finish_writes(needs.written_inputs);
  return result;
}

/// As a method, `call` would have its arguments unpacked and packed again.
PyObject* call_slot(PyObject* self, PyObject* positional, PyObject* named) noexcept try {
  return call(self, nb::borrow<nb::args>(positional),
              named != nullptr ? nb::borrow<nb::kwargs>(named) : nb::kwargs(), true)
      .release()
      .ptr();
} catch (...) {
  // A bound function translates whatever it throws.
  return PyObject_CallNoArgs(nb::cpp_function([]() -> void { throw; }).ptr());
}

std::vector<TensorView> outputs(const Kernel& kernel, const nb::args& positional,
                                const nb::kwargs& named) {
  return query(kernel, positional, named,
               [&](Device& device, const Call& with) { return kernel.outputs(device, with); });
}

void prepare(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named) {
  query(kernel, positional, named,
        [&](Device& device, const Call& with) { kernel.prepare(device, with); });
}

template <class Kind>
Kind configured(const Kind& kernel, const nb::kwargs& values) {
  Configuration configuration;
  for (const auto& [name, value] : values) {
    Choice& choice = configuration.emplace_back(Choice{nb::cast<std::string>(name)});
    if (!nb::try_cast(value, choice.value))
      detail::refuse("'", choice.name, "' must be an integer");
  }
  return Kind{kernel.with(configuration)};
}

/// The parts of a call's plan that a framework's compiler needs; see _plans.py.
nb::tuple plan_of(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named) {
  const auto variant = query(kernel, positional, named, [&](Device& device, const Call& with) {
    return kernel.variant(device.target(), with);
  });
  const detail::Plan& plan = variant->plan;
  nb::list expressions, shapes, written;
  for (const detail::Expr& e : plan.expressions) {
    expressions.append(nb::make_tuple(name_of(e.op), e.a, e.b, e.c, e.value));
  }
  for (const detail::Output& output : plan.outputs) shapes.append(output.shape);
  for (size_t i = 0; i < kernel.parameters().size(); ++i) {
    if (plan.signature[i].written) written.append(kernel.parameters()[i].name);
  }
  return nb::make_tuple(expressions, plan.guards, shapes, written);
}

/// The tensors that a call would write, of those that it is given.
nb::list written_by(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named) {
  const Arguments arguments(kernel, positional, named);
  const Device& device = arguments.device();
  const auto variant =
      without_gil([&] { return kernel.variant(device.target(), arguments.call()); });
  uint64_t inputs = 0;
  for (size_t i = 0; i < kernel.parameters().size(); ++i)
    inputs |= uint64_t{variant->plan.signature[i].written} << i;
  return arguments.written(inputs);
}

nb::list parameters_of(const Kernel& kernel) {
  static constexpr std::array kinds = {"tensor", "scalar", "int", "float", "bool", "dtype"};
  const nb::object make = nb::module_::import_("kiln._plans").attr("Parameter");
  nb::list parameters;
  for (const Parameter& p : kernel.parameters()) {
    const char* kind = kinds[static_cast<int>(p.kind)];
    if (p.kind == Parameter::Kind::scalar) {
      kind = is_float(p.dtype) ? "float" : p.dtype == boolean ? "bool" : "int";
    }
    parameters.append(make(to_python(p.name), kind, p.has_default));
  }
  return parameters;
}

void make_view(TensorView* view, std::string_view dtype, const std::vector<int64_t>& shape,
               const std::vector<int64_t>& strides, uintptr_t address, int device, bool read_only) {
  const std::optional<DType> type = dtype_named(dtype);
  if (!type) detail::refuse("there is no dtype '", dtype, "'");
  if (!strides.empty() && strides.size() != shape.size()) {
    detail::refuse("a tensor of ", shape.size(), " axes has ", strides.size(), " strides");
  }
  new (view) TensorView(row_major(reinterpret_cast<void*>(address), *type, shape));
  std::ranges::copy(strides, view->strides.begin());
  view->device = device;
  view->read_only = read_only;
}

std::vector<Kernel> load(const std::string& path) {
#ifdef KILN_HAS_COMPILER
  const Module module = load_module(path);
#else
  const Module module = read_bundle(path);
#endif
  return {module.kernels().begin(), module.kernels().end()};
}

std::vector<LibraryKernel> library_kernels() {
  std::vector<LibraryKernel> kernels;
#ifdef KILN_HAS_COMPILER
  for (const Kernel& kernel : library()) kernels.push_back({kernel});
#endif
  return kernels;
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    const char* type = error.kind() == Error::Kind::bad_input ? "InputError"
                       : error.kind() == Error::Kind::finding ? "Finding"
                                                              : "Error";
    const nb::object raised = nb::module_::import_("kiln._errors").attr(type);
    PyErr_SetObject(raised.ptr(), to_python(error.what()).ptr());
  }
}

void bind(nb::module_& module) {
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // Frameworks' registries keep kernels to the end.
  nb::register_exception_translator(translate);

  nb::class_<TensorView>(module, "Spec", "A tensor's dtype, shape and layout.")
      .def("__init__", make_view, "dtype"_a, "shape"_a, "strides"_a = nb::tuple(), "address"_a = 0,
           "device"_a = TensorView::unstated, "read_only"_a = false)
      .def_prop_ro("dtype", [](const TensorView& view) { return name_of(view.dtype); })
      .def_prop_ro("shape", shape_of)
      .def("__repr__", [](const TensorView& view) { return describe(view); });

  static const PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_slot)}, {}};
  nb::class_<Kernel>(module, "Kernel", nb::type_slots(slots),
                     "Calling it launches, and returns the outputs: new ones, or those of out=.")
      .def_prop_ro("name", [](const Kernel& kernel) { return to_python(kernel.name()); })
      .def_prop_ro("parameters", parameters_of)
      .def("outputs", outputs, "The dtypes and shapes that a call would give.")
      .def("prepare", prepare, "Compile and load what a call would need.")
      .def("configured", configured<Kernel>, "The same kernel with these values for its tunables.")
      .def("_plan", plan_of)
      .def("_written", written_by)
      .def("_launch", [](nb::handle_t<Kernel> self, const nb::args& positional,
                         const nb::kwargs& named) { return call(self, positional, named, false); })
      .def("__repr__",
           [](const Kernel& kernel) { return to_python("<kernel " + kernel.name() + ">"); });
  nb::class_<LibraryKernel, Kernel>(module, "LibraryKernel", nb::type_slots(slots))
      .def("configured", configured<LibraryKernel>);

  module.def("load", [](const nb::bytes& path) {
    const std::string text(path.c_str(), path.size());
    return without_gil([&] { return load(text); });
  });
  module.def("library", library_kernels);
  module.def("simulate", [](const std::string& target, int sms) {
    // An earlier simulator is kept, since other threads and traced calls may still use it.
    host_device() = make_simulator({.target = target, .sms = sms}).release();
  });
  module.attr("version") = KILN_VERSION;
  bind_measuring(module);
  bind_xla(module);
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_core, module) { kiln::python::bind(module); }

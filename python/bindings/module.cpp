#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arguments.h"
#include "measuring.h"
#include "runtime/bundle.h"
#include "runtime/internal/framework_call.h"
#include "runtime/internal/text.h"
#include "runtime/internal/variant_table.h"
#include "runtime/pairing.h"
#include "runtime/plan.h"
#include "runtime/ranges.h"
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

/// A spec that has ranges keeps their axes and least extents in `_least`.
std::vector<SizeRange> ranges_in(const Kernel& kernel, const nb::args& positional,
                                 const nb::kwargs& named) {
  std::vector<SizeRange> ranges;
  size_t next = 0;
  for (const Parameter& parameter : kernel.parameters()) {
    const nb::str name = to_python(parameter.name);
    nb::object given = nb::none();
    if (named.contains(name))
      given = named[name];
    else if (!parameter.has_default && next < positional.size())
      given = positional[next++];
    if (!nb::isinstance<TensorView>(given)) continue;
    for (const auto& [axis, least] : nb::cast<nb::dict>(nb::getattr(given, "_least", nb::dict())))
      ranges.push_back({parameter.name, nb::cast<int>(axis), nb::cast<int64_t>(least)});
  }
  return ranges;
}

void prepare(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named) {
  const std::vector<SizeRange> ranges = ranges_in(kernel, positional, named);
  query(kernel, positional, named, [&](Device& device, const Call& with) {
    if (ranges.empty()) return kernel.prepare(device, with);
    kiln::prepare(kernel, device, with, ranges);
  });
}

template <class Kind>
nb::object enrolled(const Kernel& kernel) {
  const nb::object made = nb::cast(Kind{kernel});
  nb::module_::import_("kiln._tracing").attr("enrol")(made);
  return made;
}

/// `torch.compile` looks for a `__call__` that is written in Python. Assigning one would replace
/// the type's slot and slow every launch, so it goes into the type's dictionary alone.
void show_call_to_tracers(nb::handle kind) {
  kind.attr("_call") = kind.attr("__call__");
  nb::steal<nb::dict>(PyObject_GenericGetDict(kind.ptr(), nullptr))["__call__"] =
      nb::module_::import_("kiln._tracing").attr("call");
  PyType_Modified(reinterpret_cast<PyTypeObject*>(kind.ptr()));
}

template <class Kind>
nb::object configured(nb::handle_t<Kind> self, const nb::kwargs& values) {
  Configuration configuration;
  for (const auto& [name, value] : values) {
    Choice& choice = configuration.emplace_back(Choice{nb::cast<std::string>(name)});
    if (!nb::try_cast(value, choice.value))
      detail::refuse("'", choice.name, "' must be an integer");
  }
  const nb::object kernel = enrolled<Kind>(nb::cast<const Kind&>(self).with(configuration));
  for (const char* name : {"backward", "_pairing"}) kernel.attr(name) = self.attr(name);
  return kernel;
}

nb::object default_of(const Parameter& parameter) {
  const Argument& value = parameter.default_value;
  if (value.kind == Argument::Kind::real) return nb::float_(value.real);
  if (value.kind != Argument::Kind::integer) return nb::none();
  if (parameter.kind == Parameter::Kind::dtype)
    return nb::cast(name_of(static_cast<DType>(value.integer)));
  if (parameter.kind == Parameter::Kind::flag) return nb::bool_(value.integer != 0);
  return nb::int_(value.integer);
}

/// How `backward` is called; see _plans.py.
nb::object pairing_of(const Kernel& forward, const Kernel& backward) {
  static constexpr std::array kinds = {"argument", "gradient", "output", "want", "setting"};
  const nb::module_ plans = nb::module_::import_("kiln._plans");
  const Pairing pairing(forward, backward);
  nb::list sources, gradients;
  for (size_t i = 0; i < pairing.sources.size(); ++i) {
    const auto [kind, index] = pairing.sources[i];
    const Parameter& parameter = backward.parameters()[i];
    sources.append(plans.attr("Source")(
        to_python(parameter.name), kinds[static_cast<int>(kind)], index, parameter.has_default,
        kind == Pairing::Source::Kind::argument ? default_of(forward.parameters()[index])
                                                : nb::none()));
  }
  for (const int index : pairing.gradients)
    gradients.append(to_python(forward.parameters()[index].name));
  return plans.attr("Pairing")(sources, gradients, backward.table().source() == nullptr);
}

/// The kernels as Python's, each with its backward kernel if that is among them.
template <class Kind>
nb::list paired(std::span<const Kernel> kernels) {
  nb::list all;
  for (const Kernel& kernel : kernels) all.append(enrolled<Kind>(kernel));
  for (size_t i = 0; i < kernels.size(); ++i) {
    const Kernel* backward = find_backward(kernels[i], kernels);
    if (backward == nullptr) continue;
    all[i].attr("backward") = all[backward - kernels.data()];
    all[i].attr("_pairing") = pairing_of(kernels[i], *backward);
  }
  return all;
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

Module load(const std::string& path) {
#ifdef KILN_HAS_COMPILER
  return load_module(path);
#else
  return read_bundle(path);
#endif
}

Module load_text([[maybe_unused]] const std::string& text) {
#ifdef KILN_HAS_COMPILER
  return load_source(text);
#else
  detail::refuse("this package was built without the compiler, and loads only bundles");
#endif
}

nb::list library_kernels() {
#ifdef KILN_HAS_COMPILER
  return paired<LibraryKernel>(library());
#else
  return {};
#endif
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
  nb::class_<Kernel>(module, "Kernel", nb::type_slots(slots), nb::dynamic_attr(),
                     nb::is_weak_referenceable(),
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
  for (const char* name : {"backward", "_pairing"}) module.attr("Kernel").attr(name) = nb::none();
  nb::class_<LibraryKernel, Kernel>(module, "LibraryKernel", nb::type_slots(slots))
      .def("configured", configured<LibraryKernel>);
  for (const char* name : {"Kernel", "LibraryKernel"}) show_call_to_tracers(module.attr(name));

  module.def("load", [](const nb::bytes& path) {
    const std::string text(path.c_str(), path.size());
    return paired<Kernel>(without_gil([&] { return load(text); }).kernels());
  });
  module.def("load_source", [](const std::string& text) {
    return paired<Kernel>(without_gil([&] { return load_text(text); }).kernels());
  });
  module.def("library", library_kernels);
  module.def("simulate", [](const std::string& target, int sms) {
    // An earlier simulator is kept, since other threads and traced calls may still use it.
    host_device() = make_simulator({.target = target, .sms = sms}).release();
  });
  module.attr("version") = KILN_VERSION_STRING;
  bind_measuring(module);
  bind_xla(module);
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_core, module) { kiln::python::bind(module); }

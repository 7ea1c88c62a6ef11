#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <unordered_map>

#include "kiln/runtime/internal/text.h"
#include "kiln/runtime/sim/simulator.h"

namespace kiln::python {
namespace {

using detail::refuse;

nb::object helper(const char* name) { return nb::module_::import_("kiln._frameworks").attr(name); }

const DLPackExchangeAPI* exchange_of(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION)
    header = header->prev_api;
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return api != nullptr && api->dltensor_from_py_object_no_sync != nullptr ? api : nullptr;
}

const Framework& framework_of(nb::handle object) {
  // Guarded by the GIL. Never destroyed, since the interpreter is gone by then.
  static auto& known = *new std::unordered_map<PyObject*, Framework>;
  const nb::handle type = object.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  Framework framework{helper("adapter_for")(object)};
  if (!framework.adapter.is_none()) {
    framework.traces = nb::hasattr(framework.adapter, "call");
    if (nb::cast<bool>(framework.adapter.attr("exchanges"))) framework.exchange = exchange_of(type);
  }
  type.inc_ref();  // So that no other type takes its address.
  return known.emplace(type.ptr(), std::move(framework)).first->second;
}

bool is_sequence(nb::handle object) {
  return nb::isinstance<nb::tuple>(object) || nb::isinstance<nb::list>(object);
}

/// A parameter may be called `out` too, but is never a sequence.
bool names(nb::handle key, nb::handle value, const Parameter& parameter) {
  return nb::cast<std::string_view>(key) == parameter.name &&
         !(parameter.name == "out" && is_sequence(value));
}

TensorView view_of_capsule(nb::handle capsule) {
  // The capsule is not consumed: it frees the tensor when the call lets go of it.
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return view_of(*static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor")));
  }
  const auto* managed = static_cast<DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (managed == nullptr) nb::raise_python_error();
  if (managed->version.major != DLPACK_MAJOR_VERSION) refuse("its DLPack version is not known");
  if ((managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED) == 0) return view_of(*managed);
  TensorView copy = view_of(*managed);
  copy.read_only = true;  // Writing to it would be lost.
  return copy;
}

}  // namespace

Device*& host_device() {
  static Device* device = &simulator();
  return device;
}

nb::tuple shape_of(const TensorView& tensor) {
  nb::list shape;
  for (int axis = 0; axis < tensor.rank; ++axis) shape.append(tensor.shape[axis]);
  return nb::tuple(shape);
}

nb::str to_python(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

Arguments::Arguments(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named)
    : kernel_(kernel) {
  const std::span<const Parameter> parameters = kernel.parameters();
  positional_.reserve(parameters.size() + 2);
  size_t next = 0, names_used = 0;
  for (const Parameter& parameter : parameters) {
    nb::handle object;
    for (const auto& [key, value] : named) {
      if (names(key, value, parameter)) object = value, ++names_used;
    }
    if (!object.is_valid() && !parameter.has_default) {
      if (next == positional.size()) refuse(kernel.name(), ": '", parameter.name, "' is missing");
      object = positional[next++];
    }
    // None asks for the default, as it does in most of Python.
    if (object.is_valid() && !(object.is_none() && parameter.has_default)) {
      add_parameter(parameter, object);
    }
  }
  if (next < positional.size()) {
    refuse(kernel.name(), " takes ", next, " arguments by position, not ", positional.size(),
           "\n  a parameter that has a default is passed by name, and outputs as out=");
  }
  if (names_used == named.size()) return;

  for (const auto& [key, value] : named) {
    const auto name = nb::cast<std::string_view>(key);
    if (std::ranges::any_of(parameters, [&](const Parameter& p) { return names(key, value, p); }))
      continue;
    if (name != "out") named_.push_back({name, {}});  // For the runtime to refuse.
    if (name == "out" && !value.is_none()) out_ = value;
  }
  if (!out_.is_valid()) return;
  if (is_sequence(out_)) {
    for (nb::handle output : out_)
      positional_.push_back(convert(kept_.emplace_back(nb::borrow(output)), "out"));
  } else {
    positional_.push_back(convert(out_, "out"));
  }
}

void Arguments::add_parameter(const Parameter& parameter, nb::handle object) {
  const Argument value = convert(object, parameter.name, parameter.kind == Parameter::Kind::dtype);
  if (parameter.has_default) {
    named_.push_back({parameter.name, value});
  } else {
    positional_.push_back(value);
  }
}

Argument Arguments::convert(nb::handle object, std::string_view name, bool is_dtype) try {
  if (is_dtype) return *dtype_named(nb::cast<std::string_view>(helper("dtype_name")(object)));
  if (object.is_none()) return {};
  if (PyLong_Check(object.ptr())) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
    if (overflow != 0) refuse("it does not fit in 64 bits");
    return value;
  }
  if (PyFloat_Check(object.ptr())) return PyFloat_AsDouble(object.ptr());
  const Framework& framework = framework_of(object);
  if (framework.adapter.is_none()) {
    const nb::object number = helper("number")(object);
    if (PyFloat_Check(number.ptr())) return nb::cast<double>(number);
    return convert(number, name);
  }
  if (!framework.traces) return view(object, framework);
  tracing_adapter_ = framework.adapter;
  return {};
} catch (const Error& error) {
  refuse(kernel_.name(), ": '", name, "': ", error.what());
} catch (nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  const std::string cause = nb::str(error.value()).c_str();
  refuse(kernel_.name(), ": '", name, "': ", cause.substr(0, cause.find('\n')));
}

TensorView Arguments::view(nb::handle object, const Framework& framework) {
  const bool is_first = framework_ == nullptr;
  if (is_first) framework_ = &framework, first_ = object;
  // Another framework's tensor may have work pending on a stream of its own.
  if (framework.exchange == nullptr || framework.exchange != framework_->exchange) {
    if (is_first)
      stream_ =
          reinterpret_cast<void*>(nb::cast<uintptr_t>(framework.adapter.attr("stream")(object)));
    const TensorView result = view_by_adapter(object, framework);
    if (is_first) ordinal_ = result.device;
    return result;
  }
  DLTensor tensor;
  if (framework.exchange->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    nb::raise_python_error();
  }
  const TensorView result = view_of(tensor);
  if (is_first) {
    ordinal_ = result.device;
    if (ordinal_ >= 0 &&
        framework.exchange->current_work_stream(kDLCUDA, ordinal_, &stream_) != 0) {
      nb::raise_python_error();
    }
  }
  return result;
}

TensorView Arguments::view_by_adapter(nb::handle object, const Framework& framework) {
  const nb::object exported =
      framework.adapter.attr("export")(object, reinterpret_cast<uintptr_t>(stream_));
  if (!PyCapsule_CheckExact(exported.ptr())) return nb::cast<TensorView>(exported);
  return view_of_capsule(kept_.emplace_back(exported));
}

Device& Arguments::device() const {
  if (ordinal_ >= 0) return gpu(ordinal_);
  return ordinal_ == TensorView::unstated && has_gpu() ? gpu() : *host_device();
}

nb::object Arguments::allocate(const TensorView& type) const {
  if (framework_ == nullptr) refuse(kernel_.name(), " has no tensor input, so it needs out=");
  return framework_->adapter.attr("empty")(first_, shape_of(type), name_of(type.dtype));
}

nb::object Arguments::add_output(const TensorView& type) {
  nb::object output = allocate(type);
  positional_.push_back(convert(output, "out"));
  positional_.back().tensor.dtype = type.dtype;  // No framework tells tf32 from f32.
  return output;
}

void Arguments::add_workspace(size_t bytes) {
  // The simulator has its own allocator, and so has the runtime, for a framework with none.
  if (ordinal_ < 0 || !nb::cast<bool>(framework_->adapter.attr("allocates"))) return;
  const nb::object memory = allocate(row_major(nullptr, u8, {static_cast<int64_t>(bytes)}));
  kept_.push_back(memory);
  workspace_ = {convert(memory, "workspace").tensor.data, bytes};
}

}  // namespace kiln::python

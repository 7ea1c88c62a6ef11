#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <unordered_map>

#include "runtime/internal/text.h"
#include "runtime/sim/simulator.h"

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
    framework.traces = nb::cast<bool>(framework.adapter.attr("traces"));
    if (nb::hasattr(framework.adapter, "torch_dtypes"))
      framework.pytorch.emplace(framework.adapter.attr("torch_dtypes"));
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

bool is_seed(const Parameter& parameter) {
  return parameter.kind == Parameter::Kind::scalar && !parameter.has_default &&
         is_integer(parameter.dtype) && size_of(parameter.dtype) == 8 && parameter.name == "seed";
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

Arguments::Arguments(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named,
                     bool autograd)
    : kernel_(kernel), autograd_(autograd) {
  const std::span<const Parameter> parameters = kernel.parameters();
  positional_.reserve(parameters.size() + 2);
  given_.reserve(parameters.size() + 2);
  size_t next = 0, names_used = 0;
  for (const Parameter& parameter : parameters) {
    nb::handle object;
    for (const auto& [key, value] : named) {
      if (names(key, value, parameter)) object = value, ++names_used;
    }
    if (!object.is_valid() && !parameter.has_default && next < positional.size())
      object = positional[next++];
    if (is_seed(parameter) && (!object.is_valid() || object.is_none())) {
      missing_seed_ = positional_.size();
      positional_.emplace_back(0);
      continue;
    }
    if (!object.is_valid() && !parameter.has_default)
      refuse(kernel.name(), ": '", parameter.name, "' is missing");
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
      positional_.push_back(convert(kept_.emplace_back(nb::borrow(output)), -1));
  } else {
    positional_.push_back(convert(out_, -1));
  }
}

void Arguments::add_parameter(const Parameter& parameter, nb::handle object) {
  const Argument value = convert(object, static_cast<int>(&parameter - kernel_.parameters().data()),
                                 parameter.kind == Parameter::Kind::dtype);
  if (parameter.has_default) {
    named_.push_back({parameter.name, value});
  } else {
    positional_.push_back(value);
  }
}

std::string_view Arguments::name_of_parameter(int parameter) const {
  return parameter < 0 ? "out" : std::string_view(kernel_.parameters()[parameter].name);
}

Argument Arguments::convert(nb::handle object, int parameter, bool is_dtype) try {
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
    return convert(number, parameter);
  }
  if (framework.traces) tracing_adapter_ = framework.adapter;
  if (tracing_adapter_.is_valid()) return {};
  if (const auto& pytorch = framework.pytorch) {
    const bool is_first = !without_modes_;
    if (is_first) without_modes_.emplace(*pytorch);
    if (autograd_ && ((is_first && pytorch->is_watching()) || pytorch->needs_gradient(object))) {
      tracing_adapter_ = framework.adapter;
      return {};
    }
  }
  return read(given_.emplace_back(Given{object, {}, &framework, parameter}));
} catch (const Error& error) {
  refuse(kernel_.name(), ": '", name_of_parameter(parameter), "': ", error.what());
} catch (nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  const std::string cause = nb::str(error.value()).c_str();
  refuse(kernel_.name(), ": '", name_of_parameter(parameter),
         "': ", cause.substr(0, cause.find('\n')));
}

TensorView Arguments::read(Given& given) {
  const Framework& framework = *given.framework;
  const bool is_first = framework_ == nullptr;
  std::exception_ptr failure;
  try {
    const TensorView result = view(given.object, framework);
    if (!framework.pytorch || framework.pytorch->holds_its_values(given.object, result))
      return result;
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  given.stand_in = kept_.emplace_back(framework.adapter.attr("stand_in")(
      given.object, to_python(kernel_.name()), to_python(name_of_parameter(given.parameter))));
  if (failure && given.stand_in.is(given.object)) std::rethrow_exception(failure);
  if (is_first) framework_ = nullptr;
  return view(given.stand_in, framework);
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
  if (framework_->pytorch) return framework_->pytorch->empty(first_, shape_of(type), type.dtype);
  return framework_->adapter.attr("empty")(first_, shape_of(type), name_of(type.dtype));
}

nb::object Arguments::add_output(const TensorView& type) {
  nb::object output = allocate(type);
  positional_.emplace_back(view(output, framework_of(output)));
  positional_.back().tensor.dtype = type.dtype;  // No framework tells tf32 from f32.
  positional_.back().tensor.fresh = true;
  return output;
}

void Arguments::add_workspace(size_t bytes) {
  // The simulator has its own allocator, and so has the runtime, for a framework with none.
  if (bytes == 0 || ordinal_ < 0 || !nb::cast<bool>(framework_->adapter.attr("allocates"))) return;
  const nb::object memory = allocate(row_major(nullptr, u8, {static_cast<int64_t>(bytes)}));
  kept_.push_back(memory);
  workspace_ = {view(memory, framework_of(memory)).data, bytes};
}

void Arguments::draw_missing_seed() {
  if (!missing_seed_) return;
  if (framework_ == nullptr) refuse(kernel_.name(), ": 'seed' is missing");
  positional_[*missing_seed_] =
      nb::cast<int64_t>(framework_->adapter.attr("seed")(first_, to_python(kernel_.name())));
}

nb::list Arguments::written(uint64_t inputs) const {
  nb::list tensors;
  for (const Given& given : given_)
    if (given.is_written(inputs)) tensors.append(given.object);
  return tensors;
}

void Arguments::check_writes(uint64_t inputs) const {
  for (const Given& given : given_) {
    const auto& pytorch = given.framework->pytorch;
    if (!pytorch || !given.is_written(inputs) || pytorch->may_write(given.object)) continue;
    refuse(kernel_.name(), ": '", name_of_parameter(given.parameter),
           "' is an inference tensor, which may be written only in inference mode");
  }
}

void Arguments::finish_writes(uint64_t inputs) const {
  for (const Given& given : given_) {
    const auto& pytorch = given.framework->pytorch;
    if (!pytorch || !given.is_written(inputs)) continue;
    if (given.stand_in.is_valid()) given.object.attr("copy_")(given.stand_in);
    pytorch->bump_version(given.object);
  }
}

}  // namespace kiln::python

#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <vector>

#include "kiln/runtime/internal/text.h"
#include "kiln/runtime/kernel.h"

namespace kiln::python {

namespace nb = nanobind;

/// How to read one Python type of tensor.
struct Framework {
  nb::object adapter;                           ///< From _frameworks.py; None if it is no tensor.
  const DLPackExchangeAPI* exchange = nullptr;  ///< The way that runs no Python, if there is one.
  bool traces = false;                          ///< The adapter makes the whole call, as for JAX.
};

/// A Python call's arguments as the runtime takes them. The Python objects must outlive it.
class Arguments {
 public:
  Arguments(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named);

  /// If a tensor belongs to a framework that traces, its adapter; nothing else is then valid.
  nb::handle tracing_adapter() const { return tracing_adapter_; }
  /// What `out=` gave, or a null handle.
  nb::handle out() const { return out_; }

  /// That of the first tensor: its GPU, or the simulator for host memory.
  Device& device() const;
  void* stream() const { return stream_; }
  Call call() const { return {positional_, named_, workspace_}; }

  /// Allocates an output where the first tensor is, with its framework, and passes it.
  nb::object add_output(const TensorView& type);
  void add_workspace(size_t bytes);

 private:
  void add_parameter(const Parameter& parameter, nb::handle object);
  Argument convert(nb::handle object, std::string_view name, bool is_dtype = false);
  TensorView view(nb::handle object, const Framework& framework);
  TensorView view_by_adapter(nb::handle object, const Framework& framework);
  nb::object allocate(const TensorView& type) const;

  const Kernel& kernel_;
  std::vector<Argument> positional_;
  std::vector<Named> named_;
  WorkspaceView workspace_;
  std::vector<nb::object> kept_;
  nb::handle first_, out_, tracing_adapter_;
  const Framework* framework_ = nullptr;
  int ordinal_ = TensorView::unstated;
  void* stream_ = nullptr;
};

/// The simulator that host tensors run on.
Device*& host_device();
nb::tuple shape_of(const TensorView& tensor);
nb::str to_python(std::string_view text);

/// Compiling and simulating take long, and other threads may run meanwhile.
template <class Action>
auto without_gil(const Action& action) {
  const nb::gil_scoped_release unlocked;
  return action();
}

/// Answers a query whose tensors may be of any framework that does not trace.
template <class Query>
auto query(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named,
           const Query& ask) {
  const Arguments arguments(kernel, positional, named);
  if (arguments.tracing_adapter().is_valid()) {
    detail::refuse(kernel.name(), ": describe a JAX array with kiln.spec");
  }
  Device& device = arguments.device();
  return without_gil([&] { return ask(device, arguments.call()); });
}

}  // namespace kiln::python

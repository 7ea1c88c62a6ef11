#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "pytorch.h"
#include "runtime/internal/text.h"
#include "runtime/kernel.h"

namespace kiln::python {

namespace nb = nanobind;

/// How to read one Python type of tensor.
struct Framework {
  nb::object adapter;                           ///< From _frameworks.py; None if it is no tensor.
  const DLPackExchangeAPI* exchange = nullptr;  ///< The way that runs no Python, if there is one.
  bool traces = false;                          ///< The adapter makes the whole call, as for JAX.
  std::optional<PyTorch> pytorch;
};

/// A Python call's arguments as the runtime takes them. The Python objects must outlive it.
class Arguments {
 public:
  /// With `autograd`, a call that PyTorch must record is left to its adapter.
  Arguments(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named,
            bool autograd = false);

  /// The adapter that must make the call, if any; nothing else is then valid.
  nb::handle tracing_adapter() const { return tracing_adapter_; }
  /// Takes a required `seed` that was left out from the first tensor's framework. Until then it is
  /// 0, so that a query leaves the generator alone.
  void draw_missing_seed();
  /// What `out=` gave, or a null handle.
  nb::handle out() const { return out_; }

  /// That of the first tensor: its GPU, or the simulator for host memory.
  Device& device() const;
  void* stream() const { return stream_; }
  Call call() const { return {positional_, named_, workspace_}; }

  /// Allocates an output where the first tensor is, with its framework, and passes it.
  nb::object add_output(const TensorView& type);
  void add_workspace(size_t bytes);

  // These take the written inputs, as a bit for each parameter, and add those of `out=`.

  nb::list written(uint64_t inputs) const;
  /// Refuses a write that PyTorch forbids.
  void check_writes(uint64_t inputs) const;
  /// Tells PyTorch that the tensors have changed.
  void finish_writes(uint64_t inputs) const;

 private:
  /// A tensor that the caller passed.
  struct Given {
    nb::handle object;
    nb::handle stand_in;  ///< What the kernel sees, if that is another tensor.
    const Framework* framework;
    int parameter;  ///< -1 for an output.

    bool is_written(uint64_t inputs) const { return parameter < 0 || (inputs >> parameter & 1); }
  };

  void add_parameter(const Parameter& parameter, nb::handle object);
  std::string_view name_of_parameter(int parameter) const;
  Argument convert(nb::handle object, int parameter, bool is_dtype = false);
  TensorView read(Given& given);
  TensorView view(nb::handle object, const Framework& framework);
  TensorView view_by_adapter(nb::handle object, const Framework& framework);
  nb::object allocate(const TensorView& type) const;

  const Kernel& kernel_;
  std::vector<Argument> positional_;
  std::vector<Named> named_;
  WorkspaceView workspace_;
  std::vector<Given> given_;
  std::vector<nb::object> kept_;
  nb::handle first_, out_, tracing_adapter_;
  const Framework* framework_ = nullptr;
  int ordinal_ = TensorView::unstated;
  void* stream_ = nullptr;
  std::optional<size_t> missing_seed_;                  // Its place in `positional_`.
  std::optional<PyTorch::WithoutModes> without_modes_;  // From the first of its tensors on.
  bool autograd_;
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

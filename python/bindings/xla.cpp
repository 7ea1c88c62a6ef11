#include "xla.h"

#include <dlfcn.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "arguments.h"
#include "runtime/internal/host_compiler.h"
#include "runtime/internal/shared_library.h"
#include "runtime/internal/text.h"

namespace kiln::python {
namespace {

constexpr uintptr_t workspace_alignment = 256;

/// A call as JAX traced it: all but its addresses.
struct TracedCall {
  Kernel kernel;
  std::vector<Argument> positional;
  std::vector<Named> named;
  size_t workspace_bytes;
  Device* simulator;
};

std::mutex& calls_mutex = *new std::mutex;
auto& calls = *new std::map<int64_t, TracedCall>;

TracedCall find_call(int64_t token) {
  const std::lock_guard lock(calls_mutex);
  const auto found = calls.find(token);
  if (found == calls.end())
    detail::refuse("this call of a Kiln kernel was traced in another process");
  return found->second;
}

/// The buffers are the tensors without defaults, those with, the outputs, and the workspace.
void launch(int64_t token, std::span<void* const> buffers, size_t inputs, void* stream,
            int gpu_id) {
  TracedCall call = find_call(token);
  auto next = buffers.begin();
  const auto place = [&](Argument& argument) {
    if (argument.kind != Argument::Kind::tensor) return;
    if (next + 1 >= buffers.end()) detail::fail("XLA passed too few buffers");
    argument.tensor.data = *next++;
    argument.tensor.device = TensorView::unstated;
  };
  const auto outputs = call.positional.end() - (buffers.size() - inputs - 1);
  std::for_each(call.positional.begin(), outputs, place);
  for (Named& named : call.named) place(named.value);
  std::for_each(outputs, call.positional.end(), place);

  Device& device = gpu_id >= 0 ? gpu(gpu_id) : *call.simulator;
  Call whole{call.positional, call.named};
  // The trace could only guess the device, whose size may decide how much is needed.
  if (call.kernel.workspace_bytes(device, whole) <= call.workspace_bytes) {
    const auto address = reinterpret_cast<uintptr_t>(buffers.back());
    whole.workspace = {reinterpret_cast<void*>(address + -address % workspace_alignment),
                       call.workspace_bytes};
  }
  call.kernel.launch({device, stream}, whole);
}

/// Called by xla_handler.cpp, on XLA's threads. Returns an error, or null.
const char* dispatch(int64_t token, void* const* buffers, size_t count, size_t inputs, void* stream,
                     int gpu_id) noexcept {
  thread_local std::string message;
  try {
    launch(token, {buffers, count}, inputs, stream, gpu_id);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

size_t remember_call(const Kernel& kernel, int64_t token, const nb::args& positional,
                     const nb::kwargs& named) {
  const Arguments arguments(kernel, positional, named);
  const Call call = arguments.call();
  Device& device = arguments.device();
  TracedCall traced{kernel,
                    {call.positional.begin(), call.positional.end()},
                    {call.named.begin(), call.named.end()},
                    0,
                    host_device()};
  const nb::gil_scoped_release unlocked;
  traced.workspace_bytes = kernel.workspace_bytes(device, call);
  for (const TensorView& output : kernel.outputs(device, call))
    traced.positional.emplace_back(output).tensor.fresh = true;
  const size_t bytes = traced.workspace_bytes;
  const std::lock_guard lock(calls_mutex);
  calls.insert_or_assign(token, std::move(traced));
  return bytes == 0 ? 0 : bytes + workspace_alignment;
}

nb::tuple build_handlers(const std::string& source, const std::string& xla_headers) {
  void* library =
      detail::open_library(detail::build_library(source, {"-isystem", xla_headers}), source);
  void* slot = dlsym(library, "kiln_xla_dispatch");
  if (slot == nullptr) detail::fail(source, " did not find XLA's headers in ", xla_headers);
  *static_cast<decltype(&dispatch)*>(slot) = dispatch;
  return nb::make_tuple(nb::capsule(dlsym(library, "kiln_xla_cpu")),
                        nb::capsule(dlsym(library, "kiln_xla_cuda")));
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def("remember_xla_call", remember_call);
  module.def("build_xla_handlers", build_handlers);
}

}  // namespace kiln::python

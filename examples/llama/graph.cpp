#include "graph.h"

#include <dlfcn.h>
#include <kiln/runtime/error.h>

#include <memory>

namespace llama {
namespace {

/// A program that links CUDA would call it directly. This one also builds without a toolkit.
template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  const int status = function == nullptr ? -1 : function(arguments...);
  if (status != 0)
    throw kiln::Error(name + (" gave error " + std::to_string(status)), kiln::Error::Kind::failure);
}

}  // namespace

std::function<void()> capture(kiln::Device& device, const std::function<void(kiln::Stream)>& work) {
  if (device.is_simulator()) return [&device, work] { work(device); };
  constexpr int global_mode = 0;
  void *stream = nullptr, *graph = nullptr, *executable = nullptr;
  call_driver("cuStreamCreate", &stream, 0U);
  call_driver("cuStreamBeginCapture_v2", stream, global_mode);
  work({device, stream});
  call_driver("cuStreamEndCapture", stream, &graph);
  call_driver("cuGraphInstantiateWithFlags", &executable, graph, 0ULL);
  call_driver("cuGraphDestroy", graph);
  call_driver("cuStreamDestroy_v2", stream);
  const std::shared_ptr<void> owner(executable,
                                    [](void* made) { call_driver("cuGraphExecDestroy", made); });
  return [owner] { call_driver("cuGraphLaunch", owner.get(), nullptr); };
}

}  // namespace llama

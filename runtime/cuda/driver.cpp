#include "runtime/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <string>

#include "runtime/internal/text.h"

namespace kiln::cuda {
namespace {

using detail::concat;

constexpr int oldest_version = 12000;

std::atomic<bool> forked = false;

struct OpenedDriver {
  Driver functions;
  std::string problem;
};

std::string describe(const Driver& functions, Result result) {
  const char *name = nullptr, *text = nullptr;
  functions.error_name(result, &name);
  functions.error_string(result, &text);
  if (name == nullptr || text == nullptr) return concat("CUDA error ", result);
  return concat(text, " (", name, ")");
}

/// Returns the problem, if there is one.
std::string open(Driver& functions) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return concat("no NVIDIA driver: ", dlerror());
  auto* get_version = reinterpret_cast<Result (*)(int*)>(dlsym(library, "cuDriverGetVersion"));
  if (get_version == nullptr || get_version(&functions.version) != success) {
    return "no NVIDIA driver: libcuda.so.1 does not give its version";
  }
  if (functions.version < oldest_version) {
    return concat("the NVIDIA driver is too old: it supports CUDA ",
                  version_name(functions.version), ", and Kiln needs ",
                  version_name(oldest_version));
  }
#define KILN_RESOLVE(member, symbol, ...) \
  functions.member = reinterpret_cast<decltype(functions.member)>(dlsym(library, #symbol));
#define KILN_REQUIRE(member, symbol, ...) \
  if (functions.member == nullptr) return "the NVIDIA driver lacks " #symbol;
  KILN_DRIVER_FUNCTIONS(KILN_RESOLVE)
  KILN_DRIVER_FUNCTIONS(KILN_REQUIRE)
  KILN_DRIVER_QUERIES(KILN_RESOLVE)
#undef KILN_RESOLVE
#undef KILN_REQUIRE
  const Result result = functions.init(0);
  if (result == no_device) return "the NVIDIA driver finds no GPU";
  if (result != success) {
    constexpr Result not_initialized = 3;
    return concat("the NVIDIA driver does not start: ", describe(functions, result),
                  result == not_initialized ? "\n  CUDA cannot be used after a fork" : "");
  }
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return {};
}

const OpenedDriver& opened() {
  // Never destroyed: static destructors of the program's may still release memory.
  static const OpenedDriver& once = *[] {
    auto* result = new OpenedDriver;
    result->problem = open(result->functions);
    return result;
  }();
  return once;
}

/// Faults in device code, which every later call in the context reports again.
bool is_sticky(Result result) {
  return result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719);
}

}  // namespace

std::string version_name(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

const Driver& driver() {
  const OpenedDriver& state = opened();
  if (!state.problem.empty()) detail::refuse(state.problem);
  if (forked.load(std::memory_order_relaxed)) {
    detail::refuse(
        "CUDA cannot be used after a fork: the parent process had already used the GPU\n"
        "  start the child with exec (in Python, the 'spawn' method), or fork earlier");
  }
  return state.functions;
}

void throw_error(Result result, const char* doing) {
  const Driver& functions = opened().functions;
  if (is_sticky(result)) {
    detail::fail("earlier work on the GPU failed: ", describe(functions, result),
                 "\n  this was found while ", doing,
                 ", which is not the cause; the context cannot be used again");
  }
  if (result == unsupported_ptx_version) {
    detail::refuse("the NVIDIA driver is too old for this kernel: it supports CUDA ",
                   version_name(functions.version));
  }
  if (result == cooperative_launch_too_large) {
    detail::refuse("a cooperative launch has more blocks than the GPU runs at once");
  }
  if (result == invalid_cluster_size) {
    detail::refuse("a launch has more blocks in a cluster than the GPU takes");
  }
  if (result == out_of_memory) detail::fail("the GPU ran out of memory while ", doing);
  detail::fail("the GPU failed while ", doing, ": ", describe(functions, result));
}

}  // namespace kiln::cuda

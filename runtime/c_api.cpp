#include "runtime/c_api.h"

#include <dlpack/dlpack.h>

#include <algorithm>
#include <cstdio>
#include <memory>

#include "runtime/bundle.h"
#include "runtime/internal/text.h"
#include "runtime/plan.h"

namespace {

using namespace kiln;
using detail::max_arguments;
using detail::refuse;

static_assert(KILN_E5M2 == static_cast<int>(e5m2) && KILN_MAX_RANK == max_rank);
static_assert(KILN_HOST == TensorView::host && KILN_UNSTATED == TensorView::unstated);

// Of a fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 2048> last_error;

kiln_status remember(const char* message, kiln_status status) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

template <class Action>
kiln_status guarded(const Action& action) noexcept {
  try {
    action();
    return KILN_OK;
  } catch (const Error& error) {
    return remember(error.what(), static_cast<kiln_status>(error.kind()));
  } catch (const std::exception& error) {
    return remember(error.what(), KILN_FAILURE);
  } catch (...) {
    return remember("an unknown exception", KILN_FAILURE);
  }
}

template <class T>
T& given(T* pointer, const char* name) {
  if (pointer == nullptr) refuse("'", name, "' is null");
  return *pointer;
}

Device& unwrap(kiln_device* device) { return given(reinterpret_cast<Device*>(device), "device"); }

const Kernel& unwrap(const kiln_kernel* kernel) {
  return given(reinterpret_cast<const Kernel*>(kernel), "kernel");
}

/// An unknown code stays unknown, for the call to refuse by the argument's name.
DType dtype_of(int32_t code) { return static_cast<DType>(code < 0 || code > 255 ? 255 : code); }

kiln_tensor to_c(const TensorView& view) {
  kiln_tensor tensor{
      view.data, static_cast<int32_t>(view.dtype), view.rank, {}, {}, view.device, view.read_only};
  std::ranges::copy(view.shape, tensor.shape);
  std::ranges::copy(view.strides, tensor.strides);
  return tensor;
}

Argument from_c(const kiln_argument& argument) {
  const kiln_tensor& tensor = argument.tensor;
  switch (argument.kind) {
    case KILN_NOTHING: return {};
    case KILN_INTEGER: return argument.integer;
    case KILN_REAL: return argument.real;
    case KILN_TENSOR:
      return TensorView{tensor.data,
                        dtype_of(tensor.dtype),
                        tensor.rank,
                        std::to_array(tensor.shape),
                        std::to_array(tensor.strides),
                        tensor.device,
                        tensor.read_only != 0};
    default: refuse("an argument has the unknown kind ", argument.kind);
  }
}

class Arguments {
 public:
  Arguments(const kiln_argument* arguments, size_t count) {
    if (count > max_arguments) refuse("a call has more than ", max_arguments, " arguments");
    if (count > 0) given(arguments, "arguments");
    for (const kiln_argument& argument : std::span(arguments, count)) {
      if (argument.name == nullptr) {
        std::construct_at(&positional_[positional_count_++], from_c(argument));
      } else {
        std::construct_at(&named_[named_count_++], Named{argument.name, from_c(argument)});
      }
    }
  }

  Call call(WorkspaceView workspace = {}) const {
    return {{positional_, positional_count_}, {named_, named_count_}, workspace};
  }

 private:
  // The unions leave these uninitialised.
  union {
    Argument positional_[max_arguments];
  };
  union {
    Named named_[max_arguments];
  };
  size_t positional_count_ = 0, named_count_ = 0;
};

}  // namespace

const char* kiln_last_error() { return last_error.data(); }

kiln_status kiln_row_major(void* data, int32_t dtype, int32_t rank, const int64_t* shape,
                           kiln_tensor* tensor) {
  return guarded([&] {
    if (rank < 0) refuse("a tensor has ", rank, " axes");
    if (rank > 0) given(shape, "shape");
    given(tensor, "tensor") = to_c(row_major(data, dtype_of(dtype), std::span(shape, rank)));
  });
}

kiln_status kiln_from_dltensor(const void* dltensor, kiln_tensor* tensor) {
  return guarded([&] {
    const auto& source = given(static_cast<const DLTensor*>(dltensor), "dltensor");
    given(tensor, "tensor") = to_c(view_of(source));
  });
}

kiln_status kiln_from_dlpack_versioned(const void* managed, kiln_tensor* tensor) {
  return guarded([&] {
    const auto& source = given(static_cast<const DLManagedTensorVersioned*>(managed), "managed");
    if (source.version.major != DLPACK_MAJOR_VERSION) {
      refuse("DLPack version ", source.version.major, " is not known");
    }
    given(tensor, "tensor") = to_c(view_of(source));
  });
}

kiln_status kiln_gpu(int ordinal, kiln_device** device) {
  return guarded([&] { given(device, "device") = reinterpret_cast<kiln_device*>(&gpu(ordinal)); });
}

kiln_status kiln_allocate(kiln_device* device, size_t bytes, void** memory) {
  return guarded([&] {
    void*& result = given(memory, "memory");
    result = unwrap(device).allocate(bytes);
  });
}

void kiln_release(kiln_device* device, void* memory) {
  if (device != nullptr && memory != nullptr) reinterpret_cast<Device*>(device)->release(memory);
}

kiln_status kiln_upload(kiln_device* device, void* to, const void* from, size_t bytes) {
  return guarded([&] {
    if (bytes > 0 && (to == nullptr || from == nullptr)) refuse("a copy's address is null");
    unwrap(device).upload(to, from, bytes);
  });
}

kiln_status kiln_download(kiln_device* device, void* to, const void* from, size_t bytes) {
  return guarded([&] {
    if (bytes > 0 && (to == nullptr || from == nullptr)) refuse("a copy's address is null");
    unwrap(device).download(to, from, bytes);
  });
}

kiln_status kiln_synchronize(kiln_device* device, void* stream) {
  return guarded([&] { unwrap(device).synchronize(stream); });
}

kiln_status kiln_read_bundle(const char* path, kiln_module** module) {
  return guarded([&] {
    kiln_module*& result = given(module, "module");
    result = reinterpret_cast<kiln_module*>(new Module(read_bundle(&given(path, "path"))));
  });
}

kiln_status kiln_parse_bundle(const void* bytes, size_t size, kiln_module** module) {
  return guarded([&] {
    kiln_module*& result = given(module, "module");
    const std::string_view text(&given(static_cast<const char*>(bytes), "bytes"), size);
    result = reinterpret_cast<kiln_module*>(new Module(parse_bundle(text)));
  });
}

void kiln_free_module(kiln_module* module) { delete reinterpret_cast<Module*>(module); }

kiln_status kiln_find_kernel(const kiln_module* module, const char* name,
                             const kiln_kernel** kernel) {
  return guarded([&] {
    const Module& kernels = given(reinterpret_cast<const Module*>(module), "module");
    given(kernel, "kernel") = reinterpret_cast<const kiln_kernel*>(&kernels[&given(name, "name")]);
  });
}

const char* kiln_kernel_name(const kiln_module* module, size_t index) {
  if (module == nullptr) return nullptr;
  const std::span<const Kernel> kernels = reinterpret_cast<const Module*>(module)->kernels();
  return index < kernels.size() ? kernels[index].name().c_str() : nullptr;
}

kiln_status kiln_launch(const kiln_kernel* kernel, kiln_device* device, void* stream,
                        const kiln_argument* arguments, size_t count, void* workspace,
                        size_t workspace_bytes) {
  return guarded([&] {
    Stream on(static_cast<CUstream_st*>(stream));
    on.device = reinterpret_cast<Device*>(device);
    unwrap(kernel).launch(on, Arguments(arguments, count).call({workspace, workspace_bytes}));
  });
}

kiln_status kiln_outputs(const kiln_kernel* kernel, kiln_device* device,
                         const kiln_argument* arguments, size_t count, kiln_tensor* outputs,
                         size_t* output_count) {
  return guarded([&] {
    const size_t room = given(output_count, "output_count");
    if (room > 0) given(outputs, "outputs");
    const auto views = unwrap(kernel).outputs(unwrap(device), Arguments(arguments, count).call());
    for (size_t i = 0; i < std::min(room, views.size()); ++i) outputs[i] = to_c(views[i]);
    *output_count = views.size();
  });
}

kiln_status kiln_workspace_bytes(const kiln_kernel* kernel, kiln_device* device,
                                 const kiln_argument* arguments, size_t count, size_t* bytes) {
  return guarded([&] {
    given(bytes, "bytes") =
        unwrap(kernel).workspace_bytes(unwrap(device), Arguments(arguments, count).call());
  });
}

kiln_status kiln_prepare(const kiln_kernel* kernel, kiln_device* device,
                         const kiln_argument* arguments, size_t count) {
  return guarded(
      [&] { unwrap(kernel).prepare(unwrap(device), Arguments(arguments, count).call()); });
}

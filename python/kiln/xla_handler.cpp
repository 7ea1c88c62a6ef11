// Hands XLA's buffers to Kiln. It is compiled on first use, against the installed jaxlib's headers,
// so that one build of Kiln works with any JAX.
#if __has_include(<xla/ffi/api/ffi.h>)

#include <xla/ffi/api/ffi.h>

#include <vector>

namespace ffi = xla::ffi;

#pragma GCC visibility push(default)
extern "C" {
const char* (*kiln_xla_dispatch)(int64_t token, void* const* buffers, size_t count, size_t inputs,
                                 void* stream, int gpu) = nullptr;
XLA_FFI_Error* kiln_xla_cpu(XLA_FFI_CallFrame*);
XLA_FFI_Error* kiln_xla_cuda(XLA_FFI_CallFrame*);
}
#pragma GCC visibility pop

namespace {

ffi::Error on_gpu(void* stream, int32_t gpu, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                  int64_t token) {
  std::vector<void*> buffers;
  for (size_t i = 0; i < inputs.size(); ++i) {
    buffers.push_back(inputs.get<ffi::AnyBuffer>(i).value().untyped_data());
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    buffers.push_back(outputs.get<ffi::AnyBuffer>(i).value()->untyped_data());
  }
  const char* error =
      kiln_xla_dispatch(token, buffers.data(), buffers.size(), inputs.size(), stream, gpu);
  return error == nullptr ? ffi::Error::Success() : ffi::Error::Internal(error);
}

ffi::Error on_simulator(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, int64_t token) {
  return on_gpu(nullptr, -1, inputs, outputs, token);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    kiln_xla_cpu, on_simulator,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<int64_t>("token"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(kiln_xla_cuda, on_gpu,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int64_t>("token"));

#endif

// Built with NVIDIA's header, so that what it logs shows Kiln's own declarations to be right.
#include "tests/runtime/stand_in_driver.h"

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <array>
#include <cstdio>
#include <cstring>
#include <map>
#include <set>

namespace {

using kiln::test::green_context;
using kiln::test::green_stream;
using kiln::test::stand_in;
using Narrow = kiln::test::StandIn::Narrow;

thread_local int context = -1, depth = 0;
thread_local std::array<int, 8> pushed_contexts;
std::set<void*> captured;
std::map<CUevent, CUstream> recorded_on;
uintptr_t handles = 100;

template <class Handle>
CUresult make(Handle* handle) {
  *handle = reinterpret_cast<Handle>(++handles);
  return CUDA_SUCCESS;
}

size_t number(const void* handle) { return reinterpret_cast<size_t>(handle); }

/// Every call that needs a context goes through here.
template <class... Values>
CUresult act(const char* format = nullptr, Values... values) {
  if (context < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (stand_in().sticky_error != 0) return static_cast<CUresult>(stand_in().sticky_error);
  if constexpr (sizeof...(values) > 0) {
    if (!stand_in().logging) return CUDA_SUCCESS;
    std::array<char, 200> line{};
    std::snprintf(line.data(), line.size(), format, values...);
    stand_in().log.emplace_back(line.data());
  }
  return CUDA_SUCCESS;
}

template <class T, class Value>
CUresult give(T* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

}  // namespace

kiln::test::StandIn& kiln::test::stand_in() {
  static StandIn state;
  return state;
}
int kiln::test::stand_in_context() { return context; }
void kiln::test::set_stand_in_context(int number) { context = number; }
void kiln::test::capture_stand_in_stream(void* stream) {
  captured.clear();
  if (stream != nullptr) captured.insert(stream);
}

CUresult cuDriverGetVersion(int* version) { return give(version, stand_in().version); }
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char** name) {
  return give(name, error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "OTHER");
}
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "a stand-in's error"); }
CUresult cuDeviceGetCount(int* count) { return give(count, 2); }
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Stand-in %d", device);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, device == 0 ? stand_in().major : 8);
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return give(value, stand_in().pools);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, 0);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, 227 << 10);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return give(value, 50 << 20);
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return give(value, 2'000'000);
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return give(value, 2'500'000);
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return give(value, 5120);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice device) {
  return give(primary, reinterpret_cast<CUcontext>(device + 1));
}
CUresult cuCtxSetCurrent(CUcontext made) { return give(&context, number(made) - 1); }
CUresult cuCtxPushCurrent(CUcontext made) {
  pushed_contexts.at(depth++) = context;
  return cuCtxSetCurrent(made);
}
CUresult cuCtxPopCurrent(CUcontext*) { return give(&context, pushed_contexts.at(--depth)); }
CUresult cuCtxGetDevice(CUdevice* device) {
  return context < 0 ? CUDA_ERROR_INVALID_CONTEXT : give(device, context % 2);
}
CUresult cuCtxGetId(CUcontext of, unsigned long long* id) {
  if (of != nullptr) return give(id, (number(of) - 1) % 2);
  return context < 0 ? CUDA_ERROR_INVALID_CONTEXT : give(id, context % 2);
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext* its) {
  const bool green = number(stream) == green_stream;
  if (green && stand_in().hides_green_contexts) return CUDA_ERROR_NOT_SUPPORTED;
  if (!green && context < 0) return CUDA_ERROR_INVALID_CONTEXT;
  return give(its, reinterpret_cast<CUcontext>((green ? green_context : context) + 1));
}
CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* green) {
  return give(green, reinterpret_cast<CUgreenCtx>(number(stream) == green_stream));
}
CUresult cuCtxFromGreenCtx(CUcontext* converted, CUgreenCtx) {
  return give(converted, reinterpret_cast<CUcontext>(green_context + 1));
}
CUresult cuCtxGetDevResource(CUcontext of, CUdevResource* resource, CUdevResourceType type) {
  if (type != CU_DEV_RESOURCE_TYPE_SM) return CUDA_ERROR_INVALID_VALUE;
  *resource = {.type = type};
  return give(&resource->sm.smCount, number(of) == green_context + 1 ? 8 : 132);
}
CUresult cuDeviceGetExecAffinitySupport(int* supported, CUexecAffinityType, CUdevice) {
  return give(supported, 1);
}
CUresult cuCtxGetExecAffinity(CUexecAffinityParam* affinity, CUexecAffinityType type) {
  if (type != CU_EXEC_AFFINITY_TYPE_SM_COUNT) return CUDA_ERROR_INVALID_VALUE;
  return give(&affinity->param.smCount.val, context == kiln::test::limited_context ? 20 : 132);
}
CUresult cuCtxSynchronize() { return act(); }

CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  if (stand_in().pools) return CUDA_ERROR_OUT_OF_MEMORY;
  *memory = 0x70000000;
  return act("allocate %zu", bytes);
}
CUresult cuMemFree(CUdeviceptr) { return act("%s", "free"); }
CUresult cuMemcpyHtoD(CUdeviceptr, const void*, size_t) { return act(); }
CUresult cuMemcpyDtoH(void*, CUdeviceptr, size_t) { return act(); }
CUresult cuMemcpyDtoD(CUdeviceptr, CUdeviceptr, size_t) { return act(); }
CUresult cuMemsetD8Async(CUdeviceptr, unsigned char, size_t bytes, CUstream stream) {
  return act("zero %zu on %zu", bytes, number(stream));
}
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (!stand_in().pools) return CUDA_ERROR_NOT_SUPPORTED;
  CUmemPoolProps expected{};
  expected.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  expected.location = {CU_MEM_LOCATION_TYPE_DEVICE, context % 2};
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the reserved bytes matter too.
  if (std::memcmp(properties, &expected, sizeof expected) != 0) return CUDA_ERROR_INVALID_VALUE;
  return make(pool);
}
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void*) {
  return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? act() : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* memory, size_t bytes, CUmemoryPool, CUstream stream) {
  *memory = 0x70000000;
  return act("allocate %zu on %zu", bytes, number(stream));
}
CUresult cuMemFreeAsync(CUdeviceptr, CUstream stream) { return act("free on %zu", number(stream)); }

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return flags == CU_STREAM_NON_BLOCKING ? make(stream) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamSynchronize(CUstream stream) { return act("wait for %zu", number(stream)); }
CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return (flags & ~CU_EVENT_DISABLE_TIMING) == 0 ? make(event) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }
#undef cuEventElapsedTime
extern "C" KILN_API CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  return give(milliseconds, 2.0F);
}
CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void* data) {
  function(data);
  return act();
}
CUresult cuEventRecord(CUevent event, CUstream stream) { return give(&recorded_on[event], stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  if (captured.contains(recorded_on[event])) {
    captured.insert(stream);
  } else if (captured.contains(stream)) {
    return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  }
  return act("%s", number(stream) > 100 ? "fork" : "join");
}
extern "C" KILN_API CUresult cuStreamGetCaptureInfo_v2(CUstream stream,
                                                       CUstreamCaptureStatus* status,
                                                       cuuint64_t* id, CUgraph*,
                                                       const CUgraphNode**, size_t*) {
  *id = 0;
  return give(status, captured.contains(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  make(library);
  const auto* text = static_cast<const char*>(image);
  if (std::strcmp(text, "too new") == 0) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  return text[0] == '\n' ? act() : act("load %s", text);
}
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary, const char*) { return make(kernel); }
CUresult cuKernelGetFunction(CUfunction* function, CUkernel) { return make(function); }
CUresult cuKernelGetAttribute(int* value, CUfunction_attribute, CUkernel, CUdevice) {
  return give(value, 48 << 10);
}
CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel, CUdevice) {
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
    return stand_in().narrow == Narrow::by_attribute ? CUDA_ERROR_NOT_SUPPORTED : act();
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return act("allow %d shared", value);
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int threads, size_t) {
  return give(blocks, 1024 / threads);
}
CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction, const CUlaunchConfig* config) {
  const unsigned size = config->attrs[0].value.clusterDim.x;
  if (size > 8 && stand_in().narrow == Narrow::by_error) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  return give(clusters, size > 8 && stand_in().narrow == Narrow::by_occupancy ? 0 : 120 / size);
}
CUresult cuOccupancyMaxPotentialClusterSize(int* size, CUfunction, const CUlaunchConfig*) {
  return give(size, stand_in().narrow == Narrow::by_largest_size ? 8 : 16);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void*,
                                const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  if (number(map) % 64 != 0 || type != CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 || rank != 2 ||
      steps[1] != 1 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle != CU_TENSOR_MAP_SWIZZLE_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::memset(map, 0xFF, sizeof *map);
  return act("map %zux%zu pitch %zu box %ux%u", extents[0], extents[1], strides[0], box[0], box[1]);
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) {
  std::memset(map, 0xFF, sizeof *map);
  return act("move map to %#zx", number(address));
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                 const cuuint64_t*, const cuuint64_t*, const int*, const int*,
                                 cuuint32_t, cuuint32_t, const cuuint32_t*, CUtensorMapInterleave,
                                 CUtensorMapSwizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  unsigned cluster = 1;
  const char *cooperative = "", *dependent = "";
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const auto& [id, padding, value] = config->attrs[i];
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = value.clusterDim.x;
    if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && value.cooperative == 1)
      cooperative = " cooperative";
    if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
        value.programmaticStreamSerializationAllowed == 1) {
      dependent = " dependent";
    }
  }
  ++stand_in().launches;
  const size_t stream = number(config->hStream);
  return act("launch %u/%u x %u, %u shared%s%s on GPU %d, stream %zu", config->gridDimX, cluster,
             config->blockDimX, config->sharedMemBytes, cooperative, dependent, context % 2,
             stream > 100 ? 100 : stream);
}

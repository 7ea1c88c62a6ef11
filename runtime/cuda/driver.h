#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

// The part of the CUDA driver API that Kiln uses. It is declared here, so that building needs no
// toolkit; the tests' stand-in driver is built from NVIDIA's header and holds the two together.
namespace kiln::cuda {

using Result = int;
using Handle = void*;  ///< A context, stream, event, library, kernel, function or memory pool.

enum : Result {
  success = 0,
  out_of_memory = 2,
  no_device = 100,
  invalid_context = 201,
  unsupported_ptx_version = 222,
  cooperative_launch_too_large = 720,
  not_supported = 801,
  invalid_cluster_size = 912,
};

enum class DeviceAttribute : int {
  kilohertz = 13,
  sm_count = 16,
  memory_kilohertz = 36,
  memory_bits = 37,
  l2_bytes = 38,
  major = 75,
  minor = 76,
  max_shared_bytes = 97,
  memory_pools = 115,
};

enum class KernelAttribute : int { max_dynamic_shared_bytes = 8, non_portable_cluster = 14 };

struct LaunchAttribute {
  enum Id : int { cooperative = 2, cluster = 4, dependent = 6 } id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct PoolProperties {
  int allocation_type = 1;  // Pinned.
  int handle_types = 0;
  int location_type = 1;  // A device.
  int device = 0;
  uint64_t reserved[9] = {};
};

struct SmResource {
  static constexpr int type = 1;
  unsigned char header[96];
  unsigned sm_count;
  unsigned char rest[44];
};

struct SmAffinity {
  static constexpr int type = 0;
  int header;
  unsigned sm_count;
};

// Each row: the member, the exported symbol with its ABI suffix, and the parameters.
#define KILN_DRIVER_FUNCTIONS(X)                                                                 \
  X(init, cuInit, unsigned)                                                                      \
  X(error_name, cuGetErrorName, Result, const char**)                                            \
  X(error_string, cuGetErrorString, Result, const char**)                                        \
  X(device_count, cuDeviceGetCount, int*)                                                        \
  X(device_name, cuDeviceGetName, char*, int, int)                                               \
  X(device_attribute, cuDeviceGetAttribute, int*, DeviceAttribute, int)                          \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, Handle*, int)                              \
  X(set_context, cuCtxSetCurrent, Handle)                                                        \
  X(push_context, cuCtxPushCurrent_v2, Handle)                                                   \
  X(pop_context, cuCtxPopCurrent_v2, Handle*)                                                    \
  X(context_device, cuCtxGetDevice, int*)                                                        \
  X(context_id, cuCtxGetId, Handle, uint64_t*)                                                   \
  X(synchronize_context, cuCtxSynchronize, void)                                                 \
  X(allocate, cuMemAlloc_v2, void**, size_t)                                                     \
  X(release, cuMemFree_v2, void*)                                                                \
  X(upload, cuMemcpyHtoD_v2, void*, const void*, size_t)                                         \
  X(download, cuMemcpyDtoH_v2, void*, const void*, size_t)                                       \
  X(copy, cuMemcpyDtoD_v2, void*, const void*, size_t)                                           \
  X(fill, cuMemsetD8Async, void*, unsigned char, size_t, Handle)                                 \
  X(create_pool, cuMemPoolCreate, Handle*, const PoolProperties*)                                \
  X(set_pool_attribute, cuMemPoolSetAttribute, Handle, int, void*)                               \
  X(allocate_async, cuMemAllocFromPoolAsync, void**, size_t, Handle, Handle)                     \
  X(release_async, cuMemFreeAsync, void*, Handle)                                                \
  X(create_stream, cuStreamCreate, Handle*, unsigned)                                            \
  X(synchronize_stream, cuStreamSynchronize, Handle)                                             \
  X(wait_event, cuStreamWaitEvent, Handle, Handle, unsigned)                                     \
  X(capture_info, cuStreamGetCaptureInfo_v2, Handle, int*, uint64_t*, void*, void*, size_t*)     \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                              \
  X(create_event, cuEventCreate, Handle*, unsigned)                                              \
  X(record_event, cuEventRecord, Handle, Handle)                                                 \
  X(elapsed_time, cuEventElapsedTime, float*, Handle, Handle)                                    \
  X(destroy_event, cuEventDestroy_v2, Handle)                                                    \
  X(launch_host_function, cuLaunchHostFunc, Handle, void (*)(void*), void*)                      \
  X(load_library, cuLibraryLoadData, Handle*, const void*, void*, void*, unsigned, void*, void*, \
    unsigned)                                                                                    \
  X(get_kernel, cuLibraryGetKernel, Handle*, Handle, const char*)                                \
  X(get_function, cuKernelGetFunction, Handle*, Handle)                                          \
  X(get_kernel_attribute, cuKernelGetAttribute, int*, KernelAttribute, Handle, int)              \
  X(set_kernel_attribute, cuKernelSetAttribute, KernelAttribute, int, Handle, int)               \
  X(blocks_per_sm, cuOccupancyMaxActiveBlocksPerMultiprocessor, int*, Handle, int, size_t)       \
  X(active_clusters, cuOccupancyMaxActiveClusters, int*, Handle, const LaunchConfig*)            \
  X(encode_tensor_map, cuTensorMapEncodeTiled, void*, int, uint32_t, void*, const uint64_t*,     \
    const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int)                       \
  X(encode_im2col_map, cuTensorMapEncodeIm2col, void*, int, uint32_t, void*, const uint64_t*,    \
    const uint64_t*, const int*, const int*, uint32_t, uint32_t, const uint32_t*, int, int, int, \
    int)                                                                                         \
  X(move_tensor_map, cuTensorMapReplaceAddress, void*, void*)                                    \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)

// These only ask what a context can do, and are null where the driver lacks them. Green contexts
// came with CUDA 12.4.
#define KILN_DRIVER_QUERIES(X)                                       \
  X(stream_context, cuStreamGetCtx, Handle, Handle*)                 \
  X(stream_green_context, cuStreamGetGreenCtx, Handle, Handle*)      \
  X(context_of_green, cuCtxFromGreenCtx, Handle*, Handle)            \
  X(context_resource, cuCtxGetDevResource, Handle, SmResource*, int) \
  X(has_affinity, cuDeviceGetExecAffinitySupport, int*, int, int)    \
  X(context_affinity, cuCtxGetExecAffinity, SmAffinity*, int)        \
  X(largest_cluster, cuOccupancyMaxPotentialClusterSize, int*, Handle, const LaunchConfig*)

struct Driver {
#define KILN_DECLARE(member, symbol, ...) std::add_pointer_t<Result(__VA_ARGS__)> member = nullptr;
  KILN_DRIVER_FUNCTIONS(KILN_DECLARE)
  KILN_DRIVER_QUERIES(KILN_DECLARE)
#undef KILN_DECLARE
  int version = 0;  ///< 13000 for CUDA 13.0.
};

/// Opens libcuda on first use. Throws if it is missing or too old, or in a child after `fork`.
const Driver& driver();

/// "13.0" for 13000.
std::string version_name(int version);

[[noreturn]] void throw_error(Result result, const char* doing);

/// `doing` completes "the GPU failed while ...".
inline void check(Result result, const char* doing) {
  if (result != success) [[unlikely]] {
    throw_error(result, doing);
  }
}

}  // namespace kiln::cuda

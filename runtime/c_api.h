/* Kiln's C interface: load a bundle and launch its kernels. It needs only kiln-runtime.
 * Every function may be called from any thread, and none lets an exception out. */
#ifndef KILN_RUNTIME_C_API_H
#define KILN_RUNTIME_C_API_H

#include <stddef.h>
#include <stdint.h>

#include "api.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum kiln_status {
  KILN_OK = 0,
  KILN_FAILURE = 1,
  KILN_BAD_INPUT = 2,
  KILN_FINDING = 3 /* The simulator found a fault in the kernel. */
} kiln_status;

/* The message of this thread's latest failure, valid until its next. */
KILN_API const char* kiln_last_error(void);

enum {
  KILN_BOOL,
  KILN_I8,
  KILN_I16,
  KILN_I32,
  KILN_I64,
  KILN_U8,
  KILN_U16,
  KILN_U32,
  KILN_U64,
  KILN_F16,
  KILN_BF16,
  KILN_F32,
  KILN_F64,
  KILN_TF32,
  KILN_E4M3,
  KILN_E5M2
};
enum { KILN_MAX_RANK = 8 };
enum { KILN_HOST = -1, KILN_UNSTATED = -2 /* Taken to be on the stream's device. */ };

typedef struct kiln_tensor {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[KILN_MAX_RANK];
  int64_t strides[KILN_MAX_RANK]; /* In elements. */
  int32_t device;                 /* A GPU's ordinal, KILN_HOST or KILN_UNSTATED. */
  int32_t read_only;
} kiln_tensor;

enum { KILN_NOTHING, KILN_TENSOR, KILN_INTEGER /* Also flags and dtypes. */, KILN_REAL };

/* Arguments with no name are the parameters that have no default, and then the outputs. */
typedef struct kiln_argument {
  const char* name;
  int32_t kind;
  int64_t integer;
  double real;
  kiln_tensor tensor;
} kiln_argument;

KILN_API kiln_status kiln_row_major(void* data, int32_t dtype, int32_t rank, const int64_t* shape,
                                    kiln_tensor* tensor);
/* These take a DLTensor and a DLManagedTensorVersioned, which the caller still owns. */
KILN_API kiln_status kiln_from_dltensor(const void* dltensor, kiln_tensor* tensor);
KILN_API kiln_status kiln_from_dlpack_versioned(const void* managed, kiln_tensor* tensor);

/* Devices last as long as the process. */
typedef struct kiln_device kiln_device;
KILN_API kiln_status kiln_gpu(int ordinal, kiln_device** device);
/* This one is in kiln-sim. */
KILN_API kiln_device* kiln_simulator(void);

/* For programs that have no CUDA code of their own. The copies wait for earlier work. */
KILN_API kiln_status kiln_allocate(kiln_device* device, size_t bytes, void** memory);
KILN_API void kiln_release(kiln_device* device, void* memory);
KILN_API kiln_status kiln_upload(kiln_device* device, void* to, const void* from, size_t bytes);
KILN_API kiln_status kiln_download(kiln_device* device, void* to, const void* from, size_t bytes);
KILN_API kiln_status kiln_synchronize(kiln_device* device, void* stream);

typedef struct kiln_module kiln_module;
/* A kernel belongs to its module. Work that it launched or captured may outlive both. */
typedef struct kiln_kernel kiln_kernel;
KILN_API kiln_status kiln_read_bundle(const char* path, kiln_module** module);
KILN_API kiln_status kiln_parse_bundle(const void* bytes, size_t size, kiln_module** module);
KILN_API void kiln_free_module(kiln_module* module);
KILN_API kiln_status kiln_find_kernel(const kiln_module* module, const char* name,
                                      const kiln_kernel** kernel);
/* The name of each kernel in turn, and then NULL. */
KILN_API const char* kiln_kernel_name(const kiln_module* module, size_t index);

/* `stream` is a CUstream. With a null `device`, the GPU is that of the thread's context, or else
 * of the tensors. With a null `workspace`, any that is needed is allocated on the stream. */
KILN_API kiln_status kiln_launch(const kiln_kernel* kernel, kiln_device* device, void* stream,
                                 const kiln_argument* arguments, size_t count, void* workspace,
                                 size_t workspace_bytes);

/* Queries, for which outputs may be left out and addresses may be null. */

/* `*output_count` gives the room in `outputs`, and receives how many the kernel has. */
KILN_API kiln_status kiln_outputs(const kiln_kernel* kernel, kiln_device* device,
                                  const kiln_argument* arguments, size_t count,
                                  kiln_tensor* outputs, size_t* output_count);
KILN_API kiln_status kiln_workspace_bytes(const kiln_kernel* kernel, kiln_device* device,
                                          const kiln_argument* arguments, size_t count,
                                          size_t* bytes);
KILN_API kiln_status kiln_prepare(const kiln_kernel* kernel, kiln_device* device,
                                  const kiln_argument* arguments, size_t count);

#ifdef __cplusplus
}
#endif
#endif

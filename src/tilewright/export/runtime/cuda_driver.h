// The part of the CUDA driver's binary interface that is used here, so that building needs no
// CUDA toolkit. Handles are plain pointers, and a status of 0 is success.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace tw::cuda {

enum {
  kOutOfMemory = 2,
  kStreamNonBlocking = 1,
  kCaptureRelaxed = 2,
  kMajorOfDevice = 75,
  kMinorOfDevice = 76,
  kDynamicSharedOfFunction = 8,
  kLargeClusterOfFunction = 14,
  kPreferShared = 1,
  kLaunchCooperative = 2,
  kLaunchCluster = 4,
  kLaunchClusterPolicy = 5,
  kLaunchOverlaps = 6,
  kClusterSpread = 1,
  kMemoryUnified = 4,
  kPromote128Bytes = 2,
};

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
  void *kernel, *context;
};

struct FillNode {
  void* to;
  size_t pitch;
  unsigned value, itemsize;
  size_t width, height;
};

struct CopyNode {
  struct Side {
    size_t x, y, z, level;
    int memory_type;
    void *host, *device, *array, *reserved;
    size_t pitch, height;
  } from, to;
  size_t width, height, depth;
};

// The name here, the driver's symbol, and the parameters.
#define TW_CUDA_FUNCTIONS(X)                                                                 \
  X(init, cuInit, unsigned)                                                                  \
  X(version, cuDriverGetVersion, int*)                                                       \
  X(error_string, cuGetErrorString, int, const char**)                                       \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                  \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, void**, int)                           \
  X(current_context, cuCtxGetCurrent, void**)                                                \
  X(set_context, cuCtxSetCurrent, void*)                                                     \
  X(context_id, cuCtxGetId, void*, unsigned long long*)                                      \
  X(context_device, cuCtxGetDevice, int*)                                                    \
  X(synchronize_context, cuCtxSynchronize, void)                                             \
  X(stream_context, cuStreamGetCtx, void*, void**)                                           \
  X(stream_id, cuStreamGetId, void*, unsigned long long*)                                    \
  X(create_stream, cuStreamCreate, void**, unsigned)                                         \
  X(destroy_stream, cuStreamDestroy_v2, void*)                                               \
  X(synchronize_stream, cuStreamSynchronize, void*)                                          \
  X(load_module, cuModuleLoadData, void**, const void*)                                      \
  X(module_function, cuModuleGetFunction, void**, void*, const char*)                        \
  X(set_function_attribute, cuFuncSetAttribute, void*, int, int)                             \
  X(set_function_cache, cuFuncSetCacheConfig, void*, int)                                    \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, void*, void**, void**)                    \
  X(allocate, cuMemAlloc_v2, void**, size_t)                                                 \
  X(release, cuMemFree_v2, void*)                                                            \
  X(fill, cuMemsetD8Async, void*, unsigned char, size_t, void*)                              \
  X(copy, cuMemcpyAsync, void*, const void*, size_t, void*)                                  \
  X(create_event, cuEventCreate, void**, unsigned)                                           \
  X(destroy_event, cuEventDestroy_v2, void*)                                                 \
  X(record_event, cuEventRecord, void*, void*)                                               \
  X(elapsed_ms, cuEventElapsedTime, float*, void*, void*)                                    \
  X(encode_tensor_map, cuTensorMapEncodeTiled, void*, int, unsigned, void*, const uint64_t*, \
    const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int)                   \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                          \
  X(capture_info, cuStreamGetCaptureInfo_v3, void*, int*, uint64_t*, void**, void* const**,  \
    const void**, size_t*)                                                                   \
  X(begin_capture, cuStreamBeginCapture_v2, void*, int)                                      \
  X(end_capture, cuStreamEndCapture, void*, void**)                                          \
  X(instantiate, cuGraphInstantiateWithFlags, void**, void*, unsigned long long)             \
  X(update_kernel, cuGraphExecKernelNodeSetParams_v2, void*, void*, const KernelNode*)       \
  X(update_fill, cuGraphExecMemsetNodeSetParams, void*, void*, const FillNode*, void*)       \
  X(update_copy, cuGraphExecMemcpyNodeSetParams, void*, void*, const CopyNode*, void*)       \
  X(launch_graph, cuGraphLaunch, void*, void*)                                               \
  X(destroy_executable, cuGraphExecDestroy, void*)                                           \
  X(destroy_graph, cuGraphDestroy, void*)

struct Driver {
#define TW_MEMBER(name, symbol, ...) int (*name)(__VA_ARGS__);
  TW_CUDA_FUNCTIONS(TW_MEMBER)
#undef TW_MEMBER
};

}  // namespace tw::cuda

// Compiles only if the runtime's own declarations of the driver agree with the real cuda.h.
#include <cuda.h>

#include <type_traits>

#include "cuda_driver.h"

namespace ours = tw::cuda;

#define SAME(a, b) static_assert(int(ours::a) == int(b))
SAME(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
SAME(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
SAME(kCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(kMajorOfDevice, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(kMinorOfDevice, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(kDynamicSharedOfFunction, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(kLargeClusterOfFunction, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
SAME(kPreferShared, CU_FUNC_CACHE_PREFER_SHARED);
SAME(kLaunchCooperative, CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
SAME(kLaunchCluster, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
SAME(kLaunchClusterPolicy, CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE);
SAME(kLaunchOverlaps, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
SAME(kClusterSpread, CU_CLUSTER_SCHEDULING_POLICY_SPREAD);
SAME(kMemoryUnified, CU_MEMORYTYPE_UNIFIED);
SAME(kPromote128Bytes, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);

#define FIELD(Ours, a, Theirs, b)                       \
  static_assert(sizeof(ours::Ours) == sizeof(Theirs) && \
                offsetof(ours::Ours, a) == offsetof(Theirs, b))
FIELD(LaunchAttribute, value, CUlaunchAttribute, value);
FIELD(LaunchConfig, block, CUlaunchConfig, blockDimX);
FIELD(LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes);
FIELD(LaunchConfig, stream, CUlaunchConfig, hStream);
FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs);
FIELD(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs);
FIELD(KernelNode, grid, CUDA_KERNEL_NODE_PARAMS, gridDimX);
FIELD(KernelNode, block, CUDA_KERNEL_NODE_PARAMS, blockDimX);
FIELD(KernelNode, shared_bytes, CUDA_KERNEL_NODE_PARAMS, sharedMemBytes);
FIELD(KernelNode, parameters, CUDA_KERNEL_NODE_PARAMS, kernelParams);
FIELD(KernelNode, context, CUDA_KERNEL_NODE_PARAMS, ctx);
FIELD(FillNode, value, CUDA_MEMSET_NODE_PARAMS, value);
FIELD(FillNode, itemsize, CUDA_MEMSET_NODE_PARAMS, elementSize);
FIELD(FillNode, width, CUDA_MEMSET_NODE_PARAMS, width);
FIELD(FillNode, height, CUDA_MEMSET_NODE_PARAMS, height);
FIELD(CopyNode, from.memory_type, CUDA_MEMCPY3D, srcMemoryType);
FIELD(CopyNode, from.device, CUDA_MEMCPY3D, srcDevice);
FIELD(CopyNode, to.memory_type, CUDA_MEMCPY3D, dstMemoryType);
FIELD(CopyNode, to.device, CUDA_MEMCPY3D, dstDevice);
FIELD(CopyNode, width, CUDA_MEMCPY3D, WidthInBytes);
FIELD(CopyNode, depth, CUDA_MEMCPY3D, Depth);

// Two parameters are passed alike if they are as wide, and so is what they point at.
template <class A, class B>
constexpr bool alike() {
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B> &&
                !std::is_void_v<std::remove_pointer_t<A>>)
    return alike<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  else return sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B>;
}

template <class... A, class... B>
constexpr bool alike(int (*)(A...), CUresult (*)(B...)) {
  return (alike<A, B>() && ...);
}

#define TW_COMPARE(name, symbol, ...) \
  static_assert(alike(decltype(ours::Driver::name)(), decltype (&symbol)()), #symbol);
TW_CUDA_FUNCTIONS(TW_COMPARE)

// Compiles only if the probe's idea of CUPTI agrees with the real headers on the include path.
// KERNEL, COPY, PEER_COPY and FILL name the newest version of each record in those headers.
#include <cupti.h>

#include "cupti_abi.h"

using namespace tw::cupti;

#define SAME(ours, theirs) static_assert(int64_t(ours) == int64_t(theirs))
#define AT(offset, Record, field, bytes) \
  static_assert((offset) == offsetof(Record, field) && sizeof(Record::field) == (bytes))
#define LAYOUT(layout, Record)                      \
  AT(0, Record, kind, 4);                           \
  AT(layout.start, Record, start, 8);               \
  AT(layout.start + 8, Record, end, 8);             \
  AT(layout.device, Record, deviceId, 4);           \
  AT(layout.device + 8, Record, streamId, 4);       \
  AT(layout.correlation, Record, correlationId, 4); \
  AT(layout.node, Record, graphNodeId, 8)

LAYOUT(kKernelLayout, KERNEL);
LAYOUT(kCopyLayout, COPY);
LAYOUT(kCopyLayout, FILL);
LAYOUT(kPeerCopyLayout, PEER_COPY);
AT(kKernelName, KERNEL, name, 8);
AT(kCopyKind, COPY, copyKind, 1);
AT(kCopyKind, PEER_COPY, copyKind, 1);
AT(kCopyBytes, COPY, bytes, 8);
AT(kCopyBytes, PEER_COPY, bytes, 8);
AT(kCopyBytes, FILL, bytes, 8);

AT(offsetof(ApiCall, site), CUpti_CallbackData, callbackSite, 4);
AT(offsetof(ApiCall, correlation), CUpti_CallbackData, correlationId, 4);
AT(offsetof(GraphChange, node), CUpti_GraphData, node, 8);
AT(offsetof(GraphChange, original_node), CUpti_GraphData, originalNode, 8);
AT(offsetof(ResourceChange, change), CUpti_ResourceData, resourceDescriptor, 8);

SAME(kSuccess, CUPTI_SUCCESS);
SAME(kBuffersAreZeroed, CUPTI_ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER);
SAME(kAlreadySubscribed, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
SAME(kDriver, CUPTI_CB_DOMAIN_DRIVER_API);
SAME(kRuntime, CUPTI_CB_DOMAIN_RUNTIME_API);
SAME(kResource, CUPTI_CB_DOMAIN_RESOURCE);
SAME(kMemcpy, CUPTI_ACTIVITY_KIND_MEMCPY);
SAME(kMemset, CUPTI_ACTIVITY_KIND_MEMSET);
SAME(kConcurrentKernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
SAME(kPeerMemcpy, CUPTI_ACTIVITY_KIND_MEMCPY2);
SAME(kNodeCreated, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED);
SAME(kNodeCloned, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED);
SAME(kEnter, CUPTI_API_ENTER);
SAME(kFlushForced, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
SAME(kHostToDevice, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD);
SAME(kDeviceToHost, CUPTI_ACTIVITY_MEMCPY_KIND_DTOH);
SAME(kDeviceToDevice, CUPTI_ACTIVITY_MEMCPY_KIND_DTOD);
SAME(kPeerToPeer, CUPTI_ACTIVITY_MEMCPY_KIND_PTOP);
static_assert(kMaxCallbackId >= CUPTI_DRIVER_TRACE_CBID_SIZE);
static_assert(kMaxCallbackId >= CUPTI_RUNTIME_TRACE_CBID_SIZE);

// Each function takes as many arguments as the real one, and each of the same size.
template <class Result, class... Ours, class... Theirs>
constexpr bool alike(int (**)(Ours...), Result (*)(Theirs...)) {
  return ((sizeof(Ours) == sizeof(Theirs)) && ...);
}
#define ALIKE(name, ...) static_assert(alike(&name, cupti##name));
TW_CUPTI_FUNCTIONS(ALIKE)

// Stands in for libcuda and libcupti, with the types of their real headers. stand_in.py drives it.
#include <cuda.h>
#include <cupti.h>

#include <cstring>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace {

void (*on_launch)(uintptr_t function, unsigned x, unsigned y, unsigned z, void* stream, void**);
CUpti_CallbackFunc subscriber;
CUpti_BuffersCallbackRequestFunc request_buffer;
CUpti_BuffersCallbackCompleteFunc complete_buffer;
std::set<std::pair<int, uint32_t>> callbacks;
std::set<int> kinds;
std::set<std::string> names;
size_t dropped;

union Record {
  CUpti_ActivityKernel9 kernel;
  CUpti_ActivityMemcpy5 copy;
  CUpti_ActivityMemset4 fill;
};
std::mutex records_mutex;
std::vector<Record> records;

void call_back(int domain, uint32_t id, const void* data) {
  if (subscriber && callbacks.contains({domain, id}))
    subscriber(nullptr, CUpti_CallbackDomain(domain), id, data);
}

}  // namespace

extern "C" {

void stand_in_hook(decltype(on_launch) hook) { on_launch = hook; }
void stand_in_drop(size_t count) { dropped += count; }

void stand_in_call(int domain, uint32_t id, bool enters, uint32_t correlation) {
  CUpti_CallbackData data{};
  data.callbackSite = enters ? CUPTI_API_ENTER : CUPTI_API_EXIT;
  data.correlationId = correlation;
  call_back(domain, id, &data);
}

void stand_in_node(uint64_t node, uint64_t original) {
  CUpti_GraphData change{};
  change.node = CUgraphNode(node), change.originalNode = CUgraphNode(original);
  CUpti_ResourceData data{};
  data.resourceDescriptor = &change;
  call_back(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, &data);
  if (original) call_back(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED, &data);
}

// The names "Memcpy" and "Memset" make records of those kinds.
void stand_in_record(const char* name, uint64_t bytes, uint32_t stream, uint64_t start,
                     uint64_t end, uint32_t correlation, uint64_t node) {
  std::lock_guard lock(records_mutex);
  Record record;
  std::memset(&record, 0xAB, sizeof record);
  auto add = [&](auto& fields, CUpti_ActivityKind kind) {
    fields.kind = kind, fields.start = start, fields.end = end, fields.deviceId = 0;
    fields.streamId = stream, fields.correlationId = correlation, fields.graphNodeId = node;
    if (kinds.contains(kind)) records.push_back(record);
  };
  if (!std::strcmp(name, "Memcpy")) {
    record.copy.bytes = bytes, record.copy.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    add(record.copy, CUPTI_ACTIVITY_KIND_MEMCPY);
  } else if (!std::strcmp(name, "Memset")) {
    record.fill.bytes = bytes;
    add(record.fill, CUPTI_ACTIVITY_KIND_MEMSET);
  } else {
    record.kernel.name = names.emplace(name).first->c_str();
    add(record.kernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  }
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle*, CUpti_CallbackFunc function, void*) {
  if (subscriber) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  return subscriber = function, CUPTI_SUCCESS;
}
CUptiResult cuptiFinalize() { return subscriber = nullptr, callbacks.clear(), CUPTI_SUCCESS; }
CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) { return cuptiFinalize(); }
CUptiResult cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain domain,
                                CUpti_CallbackId id) {
  return callbacks.insert({domain, id}), CUPTI_SUCCESS;
}
CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  static const char* known[][3] = {
      {"cuLaunchKernelEx", "cuGraphLaunch", "cuMemAlloc_v2"},
      {"cudaLaunchKernel_v7000", "cudaGraphLaunch_v10000", "cudaFree"}};
  if (id < 1 || id > 3) return CUPTI_ERROR_INVALID_PARAMETER;
  return *name = known[domain == CUPTI_CB_DOMAIN_RUNTIME_API][id - 1], CUPTI_SUCCESS;
}
CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t* id) {
  return *id = uint64_t(node), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc) { return {}; }
CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  return request_buffer = request, complete_buffer = complete, CUPTI_SUCCESS;
}
CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute, size_t*, void*) { return {}; }
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  return kinds.insert(kind), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  return kinds.erase(kind), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* count) {
  return *count = dropped, dropped = 0, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t valid, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + sizeof(Record) : buffer;
  if (next >= buffer + valid) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  return *record = reinterpret_cast<CUpti_Activity*>(next), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityFlushAll(uint32_t) {
  std::lock_guard lock(records_mutex);
  for (size_t first = 0, count; first < records.size(); first += count) {
    uint8_t* buffer;
    size_t size, most;
    request_buffer(&buffer, &size, &most);
    count = std::min(records.size() - first, size / sizeof(Record));
    std::memcpy(buffer, &records[first], count * sizeof(Record));
    complete_buffer(nullptr, 0, buffer, size, count * sizeof(Record));
  }
  return records.clear(), CUPTI_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(1), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  return *value = 227 << 10, CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  static uintptr_t modules = 0;
  return *module = CUmodule(++modules), CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule) { return {}; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return *function = CUfunction(module), CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute what, CUfunction) {
  if (what == CU_FUNC_ATTRIBUTE_NUM_REGS) return *value = 77, CUDA_SUCCESS;
  return *value = 1024, CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return {}; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return {}; }
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  return *static_cast<CUdeviceptr*>(value) = address, CUDA_SUCCESS;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr, const void*, size_t, CUstream) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void** values, void**) {
  if (on_launch) on_launch(uintptr_t(function), x, y, z, stream, values);
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* at, CUfunction function, void** values, void**) {
  if (on_launch)
    on_launch(uintptr_t(function), at->gridDimX, at->gridDimY, at->gridDimZ, at->hStream, values);
  return CUDA_SUCCESS;
}

}  // extern "C"

// NVIDIA GPUs, through the driver alone. It is opened on first use.
#include <dlfcn.h>
#include <stdlib.h>

#include "cuda_driver.h"
#include "device.h"

namespace tw::device {
namespace {

using namespace cuda;
using Stream = void*;
using EventHandle = void*;
using GraphHandle = void*;
using Executable = void*;
using CaptureMode = int;

constexpr int kSharedWithoutAsking = 48 << 10, kLargestPortableCluster = 8;

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Error{TW_DEVICE_ERROR, std::string("there is no CUDA driver: ") + dlerror()};
  Driver driver;
#define TW_FIND(name, symbol, ...)                                                \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, #symbol)); \
  if (!driver.name)                                                               \
    fail(TW_DEVICE_ERROR,                                                         \
         "the driver is older than CUDA 12.3: it "                                \
         "lacks " #symbol);
  TW_CUDA_FUNCTIONS(TW_FIND)
#undef TW_FIND
  if (const int status = driver.init(0))
    throw Error{TW_DEVICE_ERROR, "there is no usable GPU: CUDA error " + std::to_string(status)};
  return driver;
}

const Driver& gpu() {
  static const Driver driver = open_driver();
  return driver;
}

void check(int status, const char* action, const char* subject = "") {
  if (!status) return;
  const char* text = nullptr;
  gpu().error_string(status, &text);
  throw Error{status == kOutOfMemory ? TW_OUT_OF_MEMORY : TW_DEVICE_ERROR,
              std::string("cannot ") + action + subject + ": " + (text ? text : "unknown error")};
}

void* first_device_context() {
  static void* const context = [] {
    void* primary;
    check(gpu().retain_primary_context(&primary, 0), "start the first GPU");
    return primary;
  }();
  return context;
}

std::string release_of(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// A cubin runs on any driver of its toolkit's major release, unless it uses a later feature.
std::string driver_advice(const Kernel& kernel) {
  int version = 0;
  if (gpu().version(&version) || version >= kernel.toolkit) return "";
  const bool is_major_older = version / 1000 < kernel.toolkit / 1000;
  return ", which was built by CUDA " + release_of(kernel.toolkit) +
         (is_major_older
              ? " and needs a driver for CUDA " + release_of(kernel.toolkit / 1000 * 1000)
              : " and may need a driver for that") +
         ", but this one is for CUDA " + release_of(version);
}

template <class Config>
void set_dimensions(Config& config, const Work& work) {
  for (int axis = 0; axis < 3; axis++) {
    config.grid[axis] = unsigned(work.sizes[axis] * (axis ? 1 : work.kernel->cluster));
    config.block[axis] = axis ? 1 : work.kernel->threads;
  }
  config.shared_bytes = work.kernel->shared_bytes;
}

void launch(const Work& work, void** parameters, void* stream) {
  const Kernel& kernel = *work.kernel;
  LaunchAttribute attributes[4];
  LaunchConfig config{{}, {}, 0, stream, attributes, 0};
  set_dimensions(config, work);
  unsigned& count = config.attribute_count;
  // One that reads before its wait may count on all but the last kernel having ended.
  if ((kernel.flags & kOverlaps && !work.follows_overlap) ||
      (kernel.flags & kAwaitsInputs && work.in_graph))
    attributes[count++] = {kLaunchOverlaps, {1}};
  if (kernel.flags & kCooperative) attributes[count++] = {kLaunchCooperative, {1}};
  if (kernel.cluster > 1) {
    attributes[count++] = {kLaunchCluster, {unsigned(kernel.cluster), 1, 1}};
    attributes[count++] = {kLaunchClusterPolicy, {kClusterSpread}};
  }
  check(gpu().launch(&config, work.function, parameters, nullptr), "launch ", kernel.name);
}

}  // namespace

Scope::Scope(void* stream) {
  check(gpu().current_context(&previous_), "find the current context");
  // The handles up to 2 name the default streams of whichever context is current.
  if (reinterpret_cast<uintptr_t>(stream) > 2)
    check(gpu().stream_context(stream, &context), "use the stream");
  else context = previous_ ? previous_ : first_device_context();
  if (context != previous_) check(gpu().set_context(context), "use the stream's device");
  unsigned long long id = 0;
  int state = 0, status = gpu().context_id(context, &id);
  context_id = id;
  if (!status) status = gpu().capture_info(stream, &state, &stream_id, {}, {}, {}, {});
  capturing = state != 0;
  if (!status && !capturing) status = gpu().stream_id(stream, &id), stream_id = id;
  if (status && context != previous_) gpu().set_context(previous_);
  check(status, "use the stream");
}

Scope::Scope(Of known) : context(known.context) {
  check(gpu().current_context(&previous_), "find the current context");
  if (context != previous_) check(gpu().set_context(context), "use the device");
}

Scope::~Scope() {
  if (context != previous_) gpu().set_context(previous_);
}

int choose_architecture(Array<const char*> names) {
  int device, major, minor, best = -1, best_version = 0;
  check(gpu().context_device(&device), "find the device");
  check(gpu().device_attribute(&major, kMajorOfDevice, device), "ask the device");
  check(gpu().device_attribute(&minor, kMinorOfDevice, device), "ask the device");
  const int own = major * 10 + minor;
  std::string built;
  for (int i = 0; i < names.count; i++) {
    const int version = atoi(names.items[i] + sizeof "sm");
    // From sm_90 on, Triton uses instructions that only the very same architecture has.
    const bool runs = version == own || (version / 10 == major && version < own && major < 9);
    if (runs && version > best_version) best = i, best_version = version;
    built += (i ? ", " : "") + std::string(names.items[i]);
  }
  if (best >= 0) return best;
  throw Error{TW_DEVICE_ERROR,
              "this GPU is sm_" + std::to_string(own) + ", but the library is built for " + built};
}

void* load(const Kernel& kernel) {
  void *module, *function;
  if (const int status = gpu().load_module(&module, kernel.code))
    check(status, "load ", (kernel.name + driver_advice(kernel)).c_str());
  check(gpu().module_function(&function, module, kernel.name), "find ", kernel.name);
  if (kernel.shared_bytes > kSharedWithoutAsking) {
    check(gpu().set_function_cache(function, kPreferShared), "configure ", kernel.name);
    check(gpu().set_function_attribute(function, kDynamicSharedOfFunction, kernel.shared_bytes),
          "get enough shared memory for ", kernel.name);
  }
  if (kernel.cluster > kLargestPortableCluster)
    check(gpu().set_function_attribute(function, kLargeClusterOfFunction, 1),
          "get a cluster large enough for ", kernel.name);
  return function;
}

void encode_tensor_map(int64_t* map, const TensorMapFormat& format, Ptr base, List<Int> shape,
                       List<Int> strides) {
  const int rank = int(shape.size());
  uint64_t sizes[5], steps[5], last_byte = 0;  // from the innermost axis
  uint32_t block[5];
  const uint32_t ones[5] = {1, 1, 1, 1, 1};
  for (int axis = 0; axis < rank; axis++) {
    sizes[axis] = shape.end()[-1 - axis].value;
    steps[axis] = strides.end()[-1 - axis].value * format.itemsize;
    block[axis] = format.block[rank - 1 - axis];
    last_byte += (sizes[axis] - 1) * steps[axis];
  }
  check(gpu().encode_tensor_map(map, format.dtype, rank, base.data, sizes, steps + 1, block, ones,
                                0, format.swizzle, kPromote128Bytes, format.pad_with_nan),
        "make a TMA descriptor");
  // Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB. Triton clears it too.
  int version = 0;
  gpu().version(&version);
  if (version <= 13010 && last_byte + 1 < 128 << 10) map[1] &= ~(int64_t(1) << 21);
}

void copy(void* to, const void* from, int64_t size_bytes, void* stream) {
  check(gpu().copy(to, from, size_bytes, stream), "copy memory");
}

void* last_node(void* stream) {
  int state;
  void* const* nodes;
  const void* edges;
  size_t count = 0;
  check(gpu().capture_info(stream, &state, nullptr, nullptr, &nodes, &edges, &count),
        "follow a graph");
  return count == 1 ? nodes[0] : nullptr;
}

bool update(const Graph& graph, void* node, const Work& work, void** parameters) {
  if (work.kind == Work::kLaunch) {
    KernelNode kernel{work.function, {}, {}, 0, parameters, nullptr, nullptr, nullptr};
    set_dimensions(kernel, work);
    return !gpu().update_kernel(graph.executable, node, &kernel);
  }
  void* context = nullptr;
  gpu().current_context(&context);
  const size_t size_bytes = work.sizes[0];
  if (work.kind == Work::kFill) {
    const FillNode fill{work.to, size_bytes, unsigned(work.sizes[1]), 1, size_bytes, 1};
    return !gpu().update_fill(graph.executable, node, &fill, context);
  }
  CopyNode copy{{}, {}, size_bytes, 1, 1};
  copy.from.memory_type = copy.to.memory_type = kMemoryUnified;
  copy.from.device = work.from, copy.to.device = work.to;
  return !gpu().update_copy(graph.executable, node, &copy, context);
}

void destroy(Graph& graph) noexcept {
  if (graph.executable) gpu().destroy_executable(graph.executable);
  if (graph.definition) gpu().destroy_graph(graph.definition);
}

}  // namespace tw::device

#include "device_gpu.h"

// What the runtime needs of a device. Each target has one file that defines all of this.
#pragma once
#include <string>

#include "library.h"

namespace tw {

struct Error {
  tw_status status;
  std::string message;
};

constexpr int kTensorMapWords = 16;

// A launch, a fill or a copy, with all that is needed to issue it.
struct Work {
  enum Kind { kLaunch, kFill, kCopy } kind;
  const Kernel* kernel;
  void* function;
  int64_t sizes[3];  // the grid; or the bytes, and for a fill their value
  char *to, *from;
  bool in_graph = false;  // of the library's own, where overlapping launches costs the host nothing
  bool follows_overlap = false;  // the kernel before it may start before its own inputs are ready
};

namespace device {

extern const bool kIsHost;

// Makes a stream's device current for as long as this lives.
class Scope {
 public:
  explicit Scope(void* stream);
  struct Of {
    void* context;
  };
  explicit Scope(Of known);
  Scope(const Scope&) = delete;
  ~Scope();

  void* context = nullptr;
  uint64_t context_id = 0;
  uint64_t stream_id = 0;  // or that of the capture
  bool capturing = false;

 private:
  void* previous_ = nullptr;
};

// Allows this thread to allocate and to wait while some stream is being captured.
class Unrestricted {
 public:
  Unrestricted();
  Unrestricted(const Unrestricted&) = delete;
  ~Unrestricted();

 private:
  int mode_ = 0;
};

int choose_architecture(Array<const char*> names);
void* load(const Kernel& kernel);
void encode_tensor_map(int64_t* map, const TensorMapFormat& format, Ptr base, List<Int> shape,
                       List<Int> strides);

void* allocate(int64_t size_bytes);
void release(void* memory) noexcept;
void* create_stream();
void destroy_stream(void* stream) noexcept;
void synchronize(void* stream);
void synchronize_all();

// `parameters` points at each parameter of a launch, and on the CPU they are side by side.
void issue(const Work& work, void** parameters, void* stream);
// Either side may be host memory, which can be reused when this returns.
void copy(void* to, const void* from, int64_t size_bytes, void* stream);
double time_ms(void* stream, void (*run)(void*), void* what);

struct Graph {
  void* definition = nullptr;
  void* executable = nullptr;
};
void begin_capture(void* stream);
void* last_node(void* stream);  // or null, if nodes cannot be updated
void end_capture(void* stream, Graph& graph);
bool update(const Graph& graph, void* node, const Work& work, void** parameters);
void replay(const Graph& graph, void* stream);
void destroy(Graph& graph) noexcept;

}  // namespace device
}  // namespace tw

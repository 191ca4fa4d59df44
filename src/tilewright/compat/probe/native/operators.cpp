// Follows the scope and the torch op that each thread is in.
#include <ATen/core/TensorBase.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <charconv>
#include <optional>
#include <set>
#include <sstream>
#include <vector>

#include "kernel_scope.h"
#include "probe.h"

namespace tw {
namespace {

// Torch hands its debug info on to the threads that run backward, so they inherit the scope.
struct ScopeInfo : c10::DebugInfoBase {
  ScopeInfo(int32_t scope, int32_t visit) : scope(scope), visit(visit) {}
  int32_t scope, visit;
};
const c10::DebugInfoKind& scope_kind() {
  static const c10::DebugInfoKind kind = c10::DebugInfoKind::TEST_INFO_2;
  return kind;
}
const ScopeInfo* scope_info() {
  return static_cast<const ScopeInfo*>(c10::ThreadLocalDebugInfo::get(scope_kind()));
}

// Writes values as JSON. A tensor is {"t": [dtype, is on the GPU, sizes, strides]}.
class Description {
 public:
  std::string text;
  bool on_gpu = false;

  void clear() { text.clear(), on_gpu = false; }

  template <class Values>
  void list(const Values& values) {
    text += '[';
    for (const auto& value : values) add(value), text += ',';
    if (text.back() == ',') text.pop_back();
    text += ']';
  }

 private:
  void add(int64_t number) {
    char digits[24];
    text.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr);
  }

  void add(const c10::IValue& value) {
    if (value.isTensor()) add_tensor(*value.unsafeToTensorImpl());
    else if (value.isBool()) text += value.toBool() ? "true" : "false";
    else if (value.isInt() && std::abs(value.toInt()) < kLargestKept) add(value.toInt());
    else if (value.isList()) list(value.toListRef());
    else text += "null";
  }

  void add_tensor(const c10::TensorImpl& tensor) {
    // Asking a subclass for its shape would run Python. The ops that it makes are seen in turn.
    const bool plain = tensor.has_storage() && !tensor.is_python_dispatch() &&
                       !tensor.has_symbolic_sizes_strides() && !tensor.is_nested() &&
                       !tensor.key_set().has(c10::DispatchKey::Functionalize);
    if (!plain) return void(text += "null");
    const bool here = tensor.key_set().has_backend(c10::BackendComponent::CUDABit);
    on_gpu |= here;
    text.append("{\"t\":[\"").append(c10::toString(tensor.dtype().toScalarType()));
    text += here ? "\",true," : "\",false,";
    list(tensor.sizes()), text += ',', list(tensor.strides()), text += "]}";
  }

  // Formulas need strides and group counts. A step number would only make every call distinct.
  static constexpr int64_t kLargestKept = 1 << 14;
};

struct Frame {
  Description inputs;
  std::string name;
  int32_t call = 0;
  bool has_kernel = false;  // on the virtual GPU, which has just run it
  bool in_family = false;   // a convolution or an attention, which calls others of its kind
  bool whole = false;       // one of those with a formula, which stands for the ones it calls
  Place place;
  std::optional<Node> node;  // of autograd's, which it is part of
};

// Frames are reused, so that an op allocates nothing.
thread_local std::vector<Frame> frames;
thread_local size_t depth = 0;
thread_local size_t emulation_depth = 0;  // of the ops inside one of the virtual GPU's kernels

constexpr std::string_view kAten = "aten::";

using Names = std::set<std::string, std::less<>>;
Names &with_formula = *new Names, &with_cuda_kernel = *new Names;
at::CallbackHandle handle, node_handle;

std::atomic<int64_t> overhead_ns = 0;

// Its lifetime is the probe's own work.
struct Overhead {
  const uint64_t start_ns = now_ns();
  ~Overhead() { overhead_ns += now_ns() - start_ns; }
};

Frame& owner() {
  // A dispatch mode or a tensor subclass does the work of the op that called it.
  const std::string& name = frames[depth - 1].name;
  const bool stands_in = depth > 1 && (name == "PythonDispatchMode" || name == "PythonSubclass");
  Frame& innermost = frames[depth - 1 - stands_in];
  for (size_t i = 0; innermost.in_family && !simulating && i < depth; i++)
    if (frames[i].whole) return frames[i];
  return innermost;
}

bool is_virtual_gpus(std::string_view name) {
  return name == kKernelScope || name == kCompositeScope;
}

// A description begins with the op's name and its overload, each on a line.
bool has_cuda_kernel(const Frame& frame) {
  const std::string_view text = frame.inputs.text;
  return with_cuda_kernel.contains(text.substr(0, text.find('\n', frame.name.size() + 1)));
}

// Only an op that is not ATen's runs Python, so the ops inside one of ATen's share its place.
void place_frame(Frame& frame, const Frame* outer) {
  frame.node = outer ? outer->node : std::nullopt;
  if (frame.name.starts_with("autograd::engine") || current_site) {
    frame.place = {};
  } else if (outer && outer->name.starts_with(kAten)) {
    frame.place = outer->place;
  } else {
    frame.place = locate(frame.node ? &*frame.node : nullptr);
    if (c10::GradMode::is_enabled()) note_forward({frame.place, !frame.name.starts_with(kAten)});
  }
}

void count_op(const Frame& frame, const Frame* outer) {
  const bool is_inner =
      outer && (outer->name.starts_with(kAten) || (outer->node && !outer->node->is_python));
  effort.ops += frame.name.starts_with(kAten) && !is_inner;
}

// The engine has opened a range around the node, which also holds its sums of gradients.
std::unique_ptr<at::ObserverContext> enter_node(const at::RecordFunction& node) {
  if (!depth || emulation_depth) return nullptr;
  frames[depth - 1].node = node_of(node.forwardThreadId(), node.seqNr());
  if (simulating) effort.nodes++;
  return nullptr;
}

std::unique_ptr<at::ObserverContext> enter_op(const at::RecordFunction& op) {
  if (op.isAsync()) return nullptr;  // it ends whenever, and on any thread
  const std::string_view name = op.name();
  if (emulation_depth) {
    emulation_depth++;
    return nullptr;
  }
  if (is_virtual_gpus(name)) {
    if (simulating && depth && (name == kKernelScope || has_cuda_kernel(frames[depth - 1])))
      frames[depth - 1].has_kernel = true, emulation_depth = 1;
    return nullptr;
  }
  const Overhead overhead;
  if (depth == frames.size()) frames.emplace_back();
  Frame& frame = frames[depth++];
  frame.name = name;
  frame.call = 0, frame.has_kernel = false;
  place_frame(frame, depth > 1 ? &frames[depth - 2] : nullptr);
  if (simulating && !current_site) count_op(frame, depth > 1 ? &frames[depth - 2] : nullptr);
  frame.inputs.clear();
  frame.inputs.text.append(frame.name).append("\n").append(op.overload_name()).append("\n");
  frame.inputs.list(op.inputs());
  frame.in_family =
      frame.name.find("conv") != frame.name.npos || frame.name.find("attention") != frame.name.npos;
  frame.whole = frame.in_family && frame.inputs.on_gpu && with_formula.contains(frame.name);
  // Autocast calls an op again, with the types that it will really run in.
  if (frame.whole && depth > 1 && frames[depth - 2].name == frame.name)
    frames[depth - 2].whole = false;
  return nullptr;
}

void leave_op(const at::RecordFunction& op, at::ObserverContext*) {
  if (op.isAsync()) return;
  if (emulation_depth) return void(emulation_depth--);
  if (depth == 0 || frames[depth - 1].name != op.name()) return;
  Frame& frame = frames[depth - 1];
  if (frame.has_kernel && !current_site) simulate_work(current_origin());
  if (frame.call) {
    const Overhead overhead;
    thread_local Description outputs;
    outputs.clear();
    outputs.list(op.outputs());
    describe_outputs(frame.call, outputs.text);
  }
  depth--;
}

}  // namespace

Origin current_origin() {
  Origin origin{.site = int32_t(current_site), .time_ns = int64_t(now_ns())};
  origin.overhead_ns = overhead_ns;
  if (origin.site > kHiddenSite) origin.place = launch_place;
  else if (!origin.site && depth) origin.place = frames[depth - 1].place;
  if (const ScopeInfo* info = scope_info()) origin.scope = info->scope, origin.visit = info->visit;
  if (!origin.site && depth) {
    Frame& frame = owner();
    origin.first = !frame.call;
    if (origin.first) frame.call = intern_call(frame.inputs.text);
    origin.call = frame.call;
  }
  return origin;
}

const Node* current_node() {
  return depth && frames[depth - 1].node ? &*frames[depth - 1].node : nullptr;
}

// The scope in the low half, and the visit in the high half.
TW_EXPORT int64_t tw_scope() {
  const ScopeInfo* info = scope_info();
  return info ? int64_t(info->visit) << 32 | info->scope : 0;
}

TW_EXPORT void tw_set_scope(int64_t both) {
  bool covers_another = scope_info();
  try {
    if (covers_another) c10::ThreadLocalDebugInfo::_pop(scope_kind());
    covers_another = scope_info();
  } catch (const c10::Error&) {  // some other kind of info is on top
  }
  if (both || covers_another)
    c10::ThreadLocalDebugInfo::_push(scope_kind(), std::make_shared<ScopeInfo>(both, both >> 32));
}

// `formulas` names the ops whose FLOPs Python can work out, one on a line. `cuda_kernels` has a
// line for the name and one for the overload of each op that has a CUDA kernel.
TW_EXPORT void tw_watch_ops(const char* formulas, const char* cuda_kernels, bool simulate) {
  with_formula.clear(), with_cuda_kernel.clear();
  std::istringstream lines(formulas), pairs(cuda_kernels);
  for (std::string name; std::getline(lines, name);) with_formula.insert(name);
  for (std::string name, overload; std::getline(pairs, name) && std::getline(pairs, overload);)
    with_cuda_kernel.insert(name + '\n' + overload);
  simulating = simulate;
  handle = at::addGlobalCallback(at::RecordFunctionCallback(enter_op, leave_op)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  node_handle = at::addGlobalCallback(
      at::RecordFunctionCallback(enter_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

TW_EXPORT void tw_unwatch_ops() { at::removeCallback(handle), at::removeCallback(node_handle); }

}  // namespace tw

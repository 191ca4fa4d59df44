// Follows the scope and the torch op that each thread is in.
#include <ATen/core/TensorBase.h>
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <charconv>
#include <set>
#include <sstream>
#include <vector>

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
  bool has_gpu_child = false;
  bool in_family = false;  // a convolution or an attention, which calls others of its kind
  bool whole = false;      // one of those with a formula, which stands for the ones it calls
};

// Frames are reused, so that an op allocates nothing.
thread_local std::vector<Frame> frames;
thread_local size_t depth = 0;

std::set<std::string, std::less<>>& with_formula = *new std::set<std::string, std::less<>>;
at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;

Frame& owner() {
  // A dispatch mode or a tensor subclass does the work of the op that called it.
  const std::string& name = frames[depth - 1].name;
  const bool stands_in = depth > 1 && (name == "PythonDispatchMode" || name == "PythonSubclass");
  Frame& innermost = frames[depth - 1 - stands_in];
  for (size_t i = 0; (innermost.in_family || simulating) && i < depth; i++)
    if (frames[i].whole) return frames[i];
  return innermost;
}

std::unique_ptr<at::ObserverContext> enter_op(const at::RecordFunction& op) {
  if (op.isAsync()) return nullptr;  // it ends whenever, and on any thread
  if (depth == frames.size()) frames.emplace_back();
  Frame& frame = frames[depth++];
  frame.name = op.name();
  frame.call = 0, frame.has_gpu_child = false;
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
  if (op.isAsync() || depth == 0 || frames[depth - 1].name != op.name()) return;
  Frame& frame = frames[depth - 1];
  if (frame.call || simulating) {
    thread_local Description outputs;
    outputs.clear();
    outputs.list(op.outputs());
    const bool on_gpu = frame.inputs.on_gpu || outputs.on_gpu;
    const bool is_work = &owner() == &frame && (frame.whole || !frame.has_gpu_child);
    if (simulating && on_gpu && is_work && !current_site) simulate_work(current_origin());
    if (frame.call) describe_outputs(frame.call, outputs.text);
    if (depth > 1) frames[depth - 2].has_gpu_child |= on_gpu || frame.has_gpu_child;
  }
  depth--;
}

}  // namespace

Origin current_origin() {
  Origin origin{.site = int32_t(current_site)};
  if (const ScopeInfo* info = scope_info()) origin.scope = info->scope, origin.visit = info->visit;
  if (!origin.site && depth) {
    Frame& frame = owner();
    origin.first = !frame.call;
    if (origin.first) frame.call = intern_call(frame.inputs.text);
    origin.call = frame.call;
  } else if (depth) {
    frames[depth - 1].has_gpu_child = true;  // a custom op around a Triton kernel
  }
  return origin;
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

// `formulas` names the ops whose FLOPs Python can work out, one on a line.
TW_EXPORT void tw_watch_ops(const char* formulas, bool simulate) {
  with_formula.clear();
  std::istringstream lines(formulas);
  for (std::string name; std::getline(lines, name);) with_formula.insert(name);
  simulating = simulate;
  handle = at::addGlobalCallback(at::RecordFunctionCallback(enter_op, leave_op)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
}

TW_EXPORT void tw_unwatch_ops() { at::removeCallback(handle); }

}  // namespace tw

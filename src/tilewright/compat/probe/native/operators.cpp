// Follows the scope and the torch op that each thread is in.
#include <ATen/core/TensorBase.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <set>
#include <sstream>
#include <unordered_map>
#include <vector>

#include "description.h"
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

using Names = std::set<std::string, std::less<>>;
Names &with_formula = *new Names, &with_cuda_kernel = *new Names;
at::CallbackHandle handle, node_handle;

// Most of a step's ops are these. They make views or allocate, and leave any work to other ops.
constexpr std::string_view kWithoutWork[] = {
    "_reshape_alias", "_to_copy", "_unsafe_view", "alias", "as_strided", "chunk", "clone",
    "contiguous", "detach", "empty", "empty_like", "empty_strided", "expand", "flatten", "item",
    "linear", "matmul", "narrow", "new_empty", "permute", "reshape", "resolve_conj", "resolve_neg",
    "result_type", "select", "slice", "split", "split_with_sizes", "squeeze", "t", "to",
    "transpose", "type_as", "unbind", "unflatten", "unsqueeze", "view", "view_as"};

// What an op's name says of it.
struct Kind {
  explicit Kind(std::string_view given) : name(given) {}
  const std::string name;
  const bool is_aten = name.starts_with("aten::"), is_engine = name.starts_with("autograd::engine");
  const bool is_virtual_gpus = name == kKernelScope || name == kCompositeScope;
  // A dispatch mode or a tensor subclass does the work of the op that called it.
  const bool stands_in = name == "PythonDispatchMode" || name == "PythonSubclass";
  // A convolution or an attention calls others of its kind.
  const bool in_family = name.find("conv") != name.npos || name.find("attention") != name.npos;
  const bool has_no_work = is_aten && std::ranges::count(kWithoutWork, name.substr(6));
};

struct Frame {
  const Kind* kind;
  Description inputs;  // empty for an op that has no work
  Call call;
  bool has_kernel;  // on the virtual GPU, which has just run it
  bool whole;       // one of a family with a formula, which stands for the ones it calls
  std::optional<Place> place;  // absent until it is needed
  std::optional<Node> node;    // of autograd's, which it is part of
};

// The ops that a thread is in.
struct Stack {
  std::vector<Frame> frames;  // they are reused, so that an op allocates nothing
  size_t depth = 0;
  size_t emulation_depth = 0;  // of the ops inside one of the virtual GPU's kernels
  std::unordered_map<std::string_view, std::unique_ptr<Kind>> kinds;
  Description outputs;

  // The innermost, or one around it. Null if there is none.
  Frame* frame(size_t outwards = 0) {
    return outwards < depth ? &frames[depth - 1 - outwards] : nullptr;
  }

  const Kind& kind_of(std::string_view name) {
    if (auto known = kinds.find(name); known != kinds.end()) return *known->second;
    Kind* kind = new Kind(name);
    return *kinds.emplace(kind->name, kind).first->second;
  }

  Frame& owner() {
    Frame& innermost = *frame(depth > 1 && frame()->kind->stands_in);
    for (size_t i = 0; innermost.kind->in_family && !simulating && i < depth; i++)
      if (frames[i].whole) return frames[i];
    return innermost;
  }
};

// Not inlined, or each use of the result would look up the thread's storage again.
[[gnu::noinline]] Stack& this_stack() {
  thread_local Stack stack;
  return stack;
}

// Its lifetime is the probe's own work.
struct Overhead {
  const uint64_t start_ns = now_ns();
  ~Overhead() { overhead_ns += now_ns() - start_ns; }
};

// A description begins with the op's name and its overload, each on a line.
bool has_cuda_kernel(const Frame& frame) {
  const std::string_view text = frame.inputs.text();
  return with_cuda_kernel.contains(text.substr(0, text.find('\n', frame.kind->name.size() + 1)));
}

bool may_make_nodes(const at::RecordFunction& op) {
  return c10::GradMode::is_enabled() && std::ranges::any_of(op.inputs(), [](const auto& value) {
           return value.isTensor() && value.unsafeToTensorImpl()->requires_grad();
         });
}

void place_frame(Frame& frame) {
  frame.place = locate(frame.node ? &*frame.node : nullptr);
  if (c10::GradMode::is_enabled()) note_forward({*frame.place, !frame.kind->is_aten});
}

void count_op(const Frame& frame, const Frame* outer) {
  const bool is_inner = outer && (outer->kind->is_aten || (outer->node && !outer->node->is_python));
  effort.ops += frame.kind->is_aten && !is_inner;
}

// The engine has opened a range around the node, which also holds its sums of gradients.
std::unique_ptr<at::ObserverContext> enter_node(const at::RecordFunction& node) {
  Stack& stack = this_stack();
  if (!stack.depth || stack.emulation_depth) return nullptr;
  stack.frame()->node = node_of(node.forwardThreadId(), node.seqNr());
  if (simulating) effort.nodes++;
  return nullptr;
}

void describe(Frame& frame, Frame* outer, const at::RecordFunction& op) {
  const Kind& kind = *frame.kind;
  frame.inputs << kind.name << "\n" << op.overload_name() << "\n";
  frame.inputs.list(op.inputs());
  frame.whole = kind.in_family && frame.inputs.on_gpu && with_formula.contains(kind.name);
  // Autocast calls an op again, with the types that it will really run in.
  if (frame.whole && outer && outer->kind == &kind) outer->whole = false;
}

std::unique_ptr<at::ObserverContext> enter_op(const at::RecordFunction& op) {
  if (op.isAsync()) return nullptr;  // it ends whenever, and on any thread
  Stack& stack = this_stack();
  if (stack.emulation_depth) {
    stack.emulation_depth++;
    return nullptr;
  }
  const Kind& kind = stack.kind_of(op.name());
  if (kind.is_virtual_gpus) {
    Frame* frame = stack.frame();
    if (simulating && frame && (kind.name == kKernelScope || has_cuda_kernel(*frame)))
      frame->has_kernel = true, stack.emulation_depth = 1;
    return nullptr;
  }
  if (stack.depth++ == stack.frames.size()) stack.frames.emplace_back();
  Frame &frame = *stack.frame(), *outer = stack.frame(1);
  frame.kind = &kind, frame.call = {}, frame.has_kernel = frame.whole = false;
  frame.node = outer ? outer->node : std::nullopt;
  frame.inputs.clear();
  // Only an op that is not ATen's runs Python, so the ops inside one of ATen's share its place.
  frame.place = outer && outer->kind->is_aten ? outer->place : std::nullopt;
  if (kind.is_engine || current_site) frame.place = Place{};
  if (simulating && !current_site) count_op(frame, outer);
  const bool may_work = !kind.has_no_work || simulating;
  if (!may_work && (frame.place || !may_make_nodes(op))) return nullptr;
  const Overhead overhead;
  if (may_work) describe(frame, outer, op);
  if (!frame.place) place_frame(frame);
  return nullptr;
}

void leave_op(const at::RecordFunction& op, at::ObserverContext*) {
  if (op.isAsync()) return;
  Stack& stack = this_stack();
  if (stack.emulation_depth) return void(stack.emulation_depth--);
  const Frame* frame = stack.frame();
  if (!frame || std::strcmp(frame->kind->name.c_str(), op.name())) return;
  if (frame->has_kernel && !current_site) simulate_work(current_origin());
  if (frame->call.number && !frame->call.has_outputs) {
    stack.outputs.clear();
    stack.outputs.list(op.outputs());
    describe_outputs(frame->call.number, stack.outputs.text());
  }
  stack.depth--;
}

}  // namespace

Origin current_origin() {
  Origin origin{.site = int32_t(current_site), .time_ns = int64_t(now_ns())};
  origin.overhead_ns = overhead_ns;
  if (origin.site == kHiddenSite) return origin;
  if (const ScopeInfo* info = scope_info()) origin.scope = info->scope, origin.visit = info->visit;
  if (origin.site) return origin.place = launch_place, origin;
  Stack& stack = this_stack();
  if (!stack.depth) return origin;
  origin.place = stack.frame()->place.value_or(Place{});
  Frame& frame = stack.owner();
  origin.first = !frame.call.number;
  if (origin.first && !frame.inputs.text().empty()) frame.call = intern_call(frame.inputs.text());
  origin.call = frame.call.number;
  return origin;
}

const Node* current_node() {
  const Frame* frame = this_stack().frame();
  return frame && frame->node ? &*frame->node : nullptr;
}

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

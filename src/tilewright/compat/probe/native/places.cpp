// Finds the user's line and the nn.Module that a thread is in, and where a backward op comes from.
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>
#include <unordered_map>

#include "probe.h"
#include "python_api.h"

namespace tw {
namespace {

using python::Object;

// As in places.py.
enum Role { kLibrary, kUser, kModuleCall, kBackwardCall };
constexpr size_t kMaxForwardOps = 1 << 18;  // of one thread, whose backward is yet to come

struct Code {
  int role;
  std::unordered_map<int, int32_t> lines;  // by instruction
};

struct Forward {
  uint64_t first_node;  // autograd's number for the first node that the op may make
  Node node;
};

struct Places {
  // Python's functions, each of a frame: its role, and the numbers of its line and its module.
  _object *role_of, *line_of, *module_of;
  // The GIL guards these two. Code objects are kept, so that no other gets the same address.
  std::unordered_map<_object*, Code> codes;
  std::unordered_map<_object*, int32_t> modules;

  std::mutex mutex;
  std::unordered_map<uint64_t, std::deque<Forward>> forwards;  // by thread
};
Places& places = *new Places;

// Zero if the function raises, which is no failure of the op's. Ctrl-C is delivered again.
int32_t ask(_object* function, _object* frame) {
  const Object answer(PyObject_CallFunctionObjArgs(function, frame, nullptr));
  if (answer) return PyLong_AsLong(answer.get());
  if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
  PyErr_Clear();
  return 0;
}

int32_t module_in(_object* frame) {
  const Object locals(PyFrame_GetLocals(frame));
  const Object module(locals ? PyMapping_GetItemString(locals.get(), "self") : nullptr);
  if (!module) return PyErr_Clear(), 0;
  if (auto known = places.modules.find(module.get()); known != places.modules.end())
    return known->second;
  const int32_t number = ask(places.module_of, frame);  // during which another thread may run
  return number ? places.modules[module.get()] = number : 0;
}

// What the stack shows, as far as the call of `backward`.
Place on_stack(_object* innermost) {
  Place place;
  Py_IncRef(innermost);
  for (Object frame(innermost); frame; frame.reset(PyFrame_GetBack(frame.get()))) {
    Object code(PyFrame_GetCode(frame.get()));
    auto known = places.codes.find(code.get());
    if (known == places.codes.end()) {
      const int role = ask(places.role_of, frame.get());
      known = places.codes.emplace(code.release(), Code{role}).first;
    }
    Code& entry = known->second;
    if (entry.role == kBackwardCall) break;
    if (entry.role == kModuleCall && !place.module) place.module = module_in(frame.get());
    if (entry.role == kUser && !place.line) {
      int32_t& line = entry.lines[PyFrame_GetLasti(frame.get())];
      place.line = line ? line : line = ask(places.line_of, frame.get());
    }
    if (place.line && place.module) break;
  }
  return place;
}

// What the stack does not show comes from the node's forward op.
Place inside(const Node* node, const Place& place) {
  if (!node) return place;
  return {place.line ? place.line : node->place.line,
          place.module ? place.module : node->place.module, true};
}

}  // namespace

Place locate(const Node* node) {
  Place place;
  // A thread of autograd's must not wait for the GIL unless it is running Python anyway.
  const bool in_python = !node || node->is_python || c10::GradMode::is_enabled();
  if (in_python && PyGILState_GetThisThreadState())
    place = python::inspecting([] { return on_stack(PyEval_GetFrame()); });
  return inside(node, place);
}

void locate_launch(_object* get_frame, _object* skipped) {
  const Object frame(PyObject_CallFunctionObjArgs(get_frame, skipped, nullptr));
  if (!frame) PyErr_Clear();  // there are not so many
  launch_place = inside(current_node(), on_stack(frame ? frame.get() : PyEval_GetFrame()));
}

void note_forward(const Node& node) {
  const uint64_t first_node = at::sequence_number::peek();
  std::lock_guard lock(places.mutex);
  auto& all = places.forwards[at::RecordFunction::currentThreadId()];
  if (!all.empty() && all.back().first_node == first_node) all.pop_back();  // it made none
  all.push_back({first_node, node});
  if (all.size() > kMaxForwardOps) all.pop_front();
}

Node node_of(uint64_t thread, int64_t number) {
  // A parameter's node has no number, and runs right after the one that made its gradient.
  thread_local Place latest;
  if (number < 0) return {latest};
  std::lock_guard lock(places.mutex);
  const auto& all = places.forwards[thread];
  const auto after = std::ranges::upper_bound(all, uint64_t(number), {}, &Forward::first_node);
  const Node node =
      after == all.begin() ? Node{} : after[-1].node;  // or it is older than the profile
  latest = node.place;
  return node;
}

TW_EXPORT void tw_watch_places(_object* role_of, _object* line_of, _object* module_of) {
  places.role_of = role_of, places.line_of = line_of, places.module_of = module_of;
  std::lock_guard lock(places.mutex);
  places.forwards.clear();
}

// A built-in function, which Python calls in a fraction of the time that ctypes takes.
TW_EXPORT _object* tw_launch_locator(_object* get_frame) {
  constexpr int kOneArgument = 8;
  constexpr auto locate_past = [](_object* get_frame, _object* skipped) {
    return locate_launch(get_frame, skipped), python::shared(&_Py_NoneStruct);
  };
  static PyMethodDef method{"locate_launch", locate_past, kOneArgument};
  return PyCFunction_NewEx(&method, get_frame, nullptr);
}

TW_EXPORT void tw_forget_module(_object* module) { places.modules.erase(module); }

}  // namespace tw

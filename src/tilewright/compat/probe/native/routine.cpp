// Makes a Triton launch like one seen before, and any counting launch, with no Python in between.
#include <ATen/core/TensorBase.h>

#include <algorithm>
#include <bit>

#include "probe.h"
#include "python_api.h"

namespace tw {
namespace {

// routine.py fills in these as words, and says what each is.
struct Slot {
  int64_t place, type, low, high, in_key, is_counted;
};
enum SlotType : int64_t { kTensor, kInteger, kFloat };
enum InKey : int64_t { kNot, kByValue, kBySize };

struct Shape {
  int64_t threads, shared_bytes;
};

struct Plan {
  int (*launch)(int64_t function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                unsigned threads_y, unsigned threads_z, unsigned shared_bytes, int64_t stream,
                void** parameters, void** extra);
  _object *entries, *slow, *handlers, *captures, *calls_name, *get_frame, *skipped;
  _object *tensor_type, *parameter_type, *int_type, *bool_type, *float_type;
  int64_t tensor_at, arguments;
  Shape shape;
  int64_t has_counter, slot_count;
  Slot slots[];
};

struct Entry {
  int64_t site;
  int64_t counter, programs;  // the rest is absent unless the plan has a counter
  Shape shape;
  int64_t last[];
};

// A launcher's arguments begin with the grid.
constexpr int kStream = 3, kFunction = 4, kHeadWords = 5, kEnterHook = 7, kExitHook = 8;
// As in routine.py. After a kernel's own parameters, Triton has addresses of scratch memory.
constexpr int kMaxSlots = 96, kMaxLast = 16, kScratches = 4;

bool read_integer(const Plan& plan, _object* value, int64_t& word) {
  _object* type = python::type_of(value);
  if (type != plan.int_type && type != plan.bool_type) return false;
  int overflows;
  word = PyLong_AsLongLongAndOverflow(value, &overflows);
  return !overflows;
}

// False for whatever Triton's launcher should judge.
bool read_slot(const Plan& plan, const Slot& slot, _object* value, int64_t& word, int64_t& size) {
  _object* type = python::type_of(value);
  if (slot.type == kInteger)
    return read_integer(plan, value, word) && slot.low <= word && word <= slot.high;
  if (slot.type == kFloat)
    return type == plan.float_type &&
           (word = std::bit_cast<uint32_t>(float(PyFloat_AsDouble(value))), true);
  if (type != plan.tensor_type && type != plan.parameter_type) return false;
  const auto& tensor = reinterpret_cast<const at::TensorBase*>(value)[plan.tensor_at];
  try {
    word = reinterpret_cast<int64_t>(tensor.data_ptr());
    if (slot.in_key == kBySize) size = tensor.nbytes();
  } catch (const std::exception&) {
    return false;
  }
  return tensor.key_set().has_backend(c10::BackendComponent::CUDABit);
}

// Triton's hooks are chains of calls, which are usually empty.
bool is_empty(const Plan& plan, _object* hook) {
  if (hook == &_Py_NoneStruct) return true;
  const python::Object calls(PyObject_GetAttr(hook, plan.calls_name));
  const bool empty = calls && PyObject_IsTrue(calls.get()) == 0;
  if (!empty) PyErr_Clear();
  return empty;
}

struct Launch {
  int64_t head[kHeadWords], values[kMaxSlots];

  // What tells it from launches with other counts, or null if it needs more care.
  python::Object read(const Plan& plan, _object* const* arguments) {
    int64_t key[kHeadWords + 1 + kMaxSlots];
    for (int at = 0; at < kHeadWords; at++)
      if (!read_integer(plan, arguments[at], head[at])) return nullptr;
    const auto is_extent = [](int64_t n) { return 0 < n && n <= INT32_MAX; };
    if (!std::all_of(head, head + kStream, is_extent)) return nullptr;
    int64_t* end = std::copy_n(head, plan.has_counter ? kStream + 1 : kStream, key);
    if (plan.has_counter) *end++ = int32_t(tw_scope());
    for (int64_t at = 0, size; at < plan.slot_count; at++) {
      const Slot& slot = plan.slots[at];
      if (!read_slot(plan, slot, arguments[slot.place], values[at], size)) return nullptr;
      if (slot.in_key) *end++ = slot.in_key == kBySize ? size : values[at];
    }
    return python::Object(PyBytes_FromStringAndSize(key, (end - key) * sizeof *key));
  }

  bool submit(const Plan& plan, int64_t function, const int64_t* grid, Shape shape,
              void** parameters, int count) {
    int64_t none = 0;
    std::fill_n(parameters + count, kScratches, &none);
    return !plan.launch(function, grid[0], grid[1], grid[2], shape.threads, 1, 1,
                        shape.shared_bytes, head[kStream], parameters, nullptr);
  }

  // A launch that the driver refuses has not been made, so Triton can try it, and say why.
  bool submit(const Plan& plan, Entry& entry, int last_words) {
    void* parameters[kMaxSlots + kMaxLast + kScratches];
    if (plan.has_counter) {
      int count = 0;
      for (int at = 0; at < plan.slot_count; at++)
        if (plan.slots[at].is_counted) parameters[count++] = values + at;
      for (int at = 0; at < last_words; at++) parameters[count++] = entry.last + at;
      const int64_t grid[] = {entry.programs, 1, 1};
      const uint64_t start_ns = now_ns();
      current_site = kHiddenSite;
      if (!submit(plan, entry.counter, grid, entry.shape, parameters, count)) return false;
      overhead_ns += now_ns() - start_ns;
    }
    for (int at = 0; at < plan.slot_count; at++) parameters[at] = values + at;
    current_site = entry.site;
    return submit(plan, head[kFunction], head, plan.shape, parameters, plan.slot_count);
  }
};

// `self` is the bytes of a `Plan`.
_object* launch_routinely(_object* self, _object* const* arguments, intptr_t count) {
  const Plan& plan = *reinterpret_cast<const Plan*>(PyBytes_AsString(self));
  const bool is_plain = count == plan.arguments && !current_site &&
                        PyList_Size(plan.handlers) == 1 &&
                        !(plan.has_counter && PyDict_Size(plan.captures)) &&
                        is_empty(plan, arguments[kEnterHook]) && is_empty(plan, arguments[kExitHook]);
  Launch launch;
  const python::Object key = is_plain ? launch.read(plan, arguments) : nullptr;
  if (_object* found = key ? PyDict_GetItem(plan.entries, key.get()) : nullptr) {
    const python::Object held(python::shared(found));
    auto& entry = *reinterpret_cast<Entry*>(PyBytes_AsString(found));
    const int last_words = (PyBytes_Size(found) - intptr_t(sizeof(Entry))) / 8;
    locate_launch(plan.get_frame, plan.skipped);
    void* thread = PyEval_SaveThread();  // the driver waits if its queue is full
    const bool is_made = launch.submit(plan, entry, last_words);
    current_site = 0;
    PyEval_RestoreThread(thread);
    if (is_made) return python::shared(&_Py_NoneStruct);
  }
  const python::Object all(PyTuple_New(1 + count));
  if (!all) return nullptr;
  PyTuple_SetItem(all.get(), 0, python::shared(key ? key.get() : &_Py_NoneStruct));
  for (intptr_t at = 0; at < count; at++)
    PyTuple_SetItem(all.get(), 1 + at, python::shared(arguments[at]));
  return PyObject_Call(plan.slow, all.get(), nullptr);
}

}  // namespace

TW_EXPORT _object* tw_routine_launcher(_object* plan) {
  constexpr int kFastCall = 0x80;
  static PyMethodDef method{
      "launch", reinterpret_cast<_object* (*)(_object*, _object*)>(launch_routinely), kFastCall};
  return PyCFunction_NewEx(&method, plan, nullptr);
}

}  // namespace tw

// Stands in front of native functions and of torch's ops, and calls back while work is deferred.
// It declares the little that it needs of Python and torch, so it is built without their headers.

#include <link.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>

#define TW_EXPORT extern "C" __attribute__((visibility("default")))

using Object = intptr_t*;  // a Python object, read as words

extern "C" {
Object PyTuple_New(intptr_t size);
Object PyTuple_GetItem(Object tuple, intptr_t at);
int PyTuple_SetItem(Object tuple, intptr_t at, Object stolen);
intptr_t PyTuple_Size(Object tuple);
Object PyDict_New();
int PyDict_SetItem(Object dict, Object key, Object value);
Object PyObject_CallFunctionObjArgs(Object function, ...);
void Py_IncRef(Object);
void Py_DecRef(Object);
void* PyGILState_GetThisThreadState();
}

// Wide enough for both `vectorcallfunc` and `ternaryfunc`.
using Call = Object (*)(Object callable, Object* arguments, size_t count, Object names);

// `_Settings` in interposition.py.
struct Settings {
  std::atomic<pthread_t> deferring_thread;  // 0 while no work is deferred
  const bool* in_queue;                     // a flag of that thread's
  void (*before_call)(Object callable, Object* arguments, size_t count);
  void (*before_op)(const char* name);
  const char* (*name_of_op)(const void* record);
  bool (*reaches_dispatch_mode)();
  Call call_builtin;
  Object (*bind_method)(Object descriptor, Object instance, Object type);
  intptr_t method_at, builtin_call_at, flags_at;  // indices of words
  intptr_t mark;                                  // in the flags of a method that is interposed
  Object take_call, declined;  // a function that may stand in for a call, and its way to say no
};

namespace {

constexpr size_t kThunks = 512;

const Settings* settings;
Call originals[kThunks];
size_t used = 0;  // both are guarded by the GIL

bool is_deferring_here() { return settings->deferring_thread == pthread_self(); }

bool has_work_to_submit() {
  return settings->deferring_thread && !(is_deferring_here() && *settings->in_queue);
}

[[gnu::noinline]] Object forward(Object callable, Object* arguments, size_t count, Object names,
                                 size_t thunk) {
  if (has_work_to_submit()) settings->before_call(callable, arguments, count);
  return originals[thunk](callable, arguments, count, names);
}

template <size_t... N>
constexpr std::array<Call, kThunks> make_thunks(std::index_sequence<N...>) {
  return {[](Object a, Object* b, size_t c, Object d) { return forward(a, b, c, d, N); }...};
}

constexpr auto thunks = make_thunks(std::make_index_sequence<kThunks>());

// A built-in function that takes a tuple has no vectorcall of its own.
// If it is `offered`, `take_call` may take it while this thread has deferred work.
template <bool offered>
Object call_with_tuple(Object callable, Object* arguments, size_t count, Object names) {
  const intptr_t positional = count & INTPTR_MAX, named = names ? PyTuple_Size(names) : 0;
  const Object tuple = PyTuple_New(positional), dict = tuple && named ? PyDict_New() : nullptr;
  bool is_whole = tuple && (dict || !named);
  for (intptr_t at = 0; is_whole && at < positional; ++at) {
    Py_IncRef(arguments[at]);
    PyTuple_SetItem(tuple, at, arguments[at]);
  }
  for (intptr_t at = 0; is_whole && at < named; ++at) {
    is_whole = !PyDict_SetItem(dict, PyTuple_GetItem(names, at), arguments[positional + at]);
  }
  const auto call = reinterpret_cast<Object (*)(Object, Object, Object)>(settings->call_builtin);
  Object result = nullptr;
  if (offered && is_whole && is_deferring_here() && !*settings->in_queue) {
    result = PyObject_CallFunctionObjArgs(settings->take_call, callable, tuple, dict, nullptr);
    if ((is_whole = result == settings->declined)) Py_DecRef(std::exchange(result, nullptr));
  }
  if (is_whole) result = call(callable, tuple, dict);
  Py_DecRef(tuple), Py_DecRef(dict);
  return result;
}

// torch's `RecordFunctionCallback`, with room to grow.
struct OpCallback {
  std::unique_ptr<char> (*start)(const void* record);
  void* end = nullptr;
  double sampling_probability = 1;
  bool scopes_and_needs[64] = {true};  // the first scope is that of ops
};

std::unique_ptr<char> start_op(const void* record) {
  // A thread that Python does not know works only on what an interposed call has handed to it.
  if (has_work_to_submit() && PyGILState_GetThisThreadState()) {
    const char* name = settings->name_of_op(record);
    const bool is_op = std::strstr(name, "::");  // and not just a label for profilers
    // An op that is not ATen's may have its kernel above the dispatch mode.
    const bool is_aten = !std::strncmp(name, "aten::", 6);
    const bool is_heard = is_aten && is_deferring_here() && settings->reaches_dispatch_mode();
    if (is_op && !is_heard) settings->before_op(name);
  }
  return nullptr;
}

}  // namespace

TW_EXPORT void tw_configure(const Settings* given) { settings = given; }

// Puts a thunk in the place of a function pointer. False if there is none left.
TW_EXPORT bool tw_interpose(Call* slot) {
  const Call original = *slot ? *slot : call_with_tuple<false>;
  size_t at = 0;
  while (at < used && originals[at] != original && thunks[at] != original) ++at;
  if (at == kThunks) return false;
  if (at == used) originals[used++] = original;
  *slot = thunks[at];
  return true;
}

// For the vectorcall of a built-in function, if it has none.
TW_EXPORT void tw_offer_calls(Call* slot) {
  if (!*slot) *slot = call_with_tuple<true>;
}

// The `tp_descr_get` of method descriptors: a bound method is interposed if its descriptor is.
TW_EXPORT Object tw_bind_method(Object descriptor, Object instance, Object type) {
  const Object bound = settings->bind_method(descriptor, instance, type);
  const auto* flags =
      reinterpret_cast<Object>(descriptor[settings->method_at]) + settings->flags_at;
  if (bound && bound != descriptor && *reinterpret_cast<const int*>(flags) & settings->mark) {
    tw_interpose(reinterpret_cast<Call*>(bound + settings->builtin_call_at));
  }
  return bound;
}

TW_EXPORT uint64_t tw_observe_ops(uint64_t (*add_global_callback)(OpCallback)) {
  return add_global_callback({start_op});
}

// Goes up whenever the process loads a shared library.
TW_EXPORT uint64_t tw_libraries_loaded() {
  uint64_t count = 0;
  const auto first = [](dl_phdr_info* library, size_t, void* count) {
    *static_cast<uint64_t*>(count) = library->dlpi_adds;
    return 1;
  };
  dl_iterate_phdr(first, &count);
  return count;
}

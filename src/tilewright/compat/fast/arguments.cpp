// Records a launch that is deferred. Triton's binder and a loop in Python would take as long as
// the launch itself.

#include <pthread.h>

#include <bit>
#include <iterator>
#include <span>

#include "python.h"
#include "tensors.h"

namespace tw {
namespace {

// arguments.py fills this in.
struct Types {
  const Interfaces* api;
  int64_t parameter, integer, real, boolean, text, tuple;
  Object none, untyped_storage, frombytes, run, debug;  // all but the first are names
  Object direct;                                        // a `Direct`
  Object get_value;                                     // torch's function
  int64_t float32;                                      // torch's number for it

  static const Types& of(Object self) { return *reinterpret_cast<const Types*>(self[data_at]); }
  int64_t type_of(Object value) const { return value[api->type_at]; }
  bool is_tensor(Object value) const {
    return type_of(value) == api->tensor_type || type_of(value) == parameter;
  }
  bool read_tensor(Object value, Head& head) const {
    int64_t axes[2 * 16];
    return is_tensor(value) && describe(*api, value, head, axes, std::end(axes));
  }
  bool read_integer(Object value, int64_t& number) const {
    int overflow = type_of(value) != integer;
    if (!overflow) number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
  }
  bool extend(Object array, const void* data, intptr_t size) const {
    const Owned bytes(api->new_bytes(data, size));
    return bytes && Owned(PyObject_CallMethodObjArgs(array, frombytes, bytes.get(), nullptr));
  }
};

constexpr intptr_t kMaxValues = 256;

// A launch's values, with the tensors among them read once.
struct Values {
  intptr_t count = 0;
  Object objects[kMaxValues];
  Head heads[kMaxValues];

  bool add(const Types& types, Object value) {
    if (count == kMaxValues) return false;
    objects[count++] = value;
    return !types.is_tensor(value) || types.read_tensor(value, heads[count - 1]);
  }
  bool add_all(const Types& types, Object tuple) {
    for (intptr_t at = 0, size = PyTuple_Size(tuple); at < size; ++at)
      if (!add(types, PyTuple_GetItem(tuple, at))) return false;
    return true;
  }
};

// Differs wherever Triton would specialise a tensor or an integer otherwise, or the type differs.
// An odd kind is no type's address.
int64_t kind_of(const Types& types, Object value, const Head& head) {
  if (types.is_tensor(value)) {
    const bool is_small = head.storage_bytes <= INT32_MAX;  // which AMD's back end assumes
    return head.dtype << 32 | (head.device + 1) << 8 | is_small << 3 | !(head.address % 16) << 2 |
           3;
  }
  int64_t number;
  if (!types.read_integer(value, number)) return types.type_of(value);
  return (number == int32_t(number)) << 4 | (number == 1) << 3 | !(number % 16) << 2 | 1;
}

// The format has two bytes for each word: the index of a value, and a letter. This gives the words
// and then their extents, and `storages` gets those in use. Returns how many words there are, 0 if
// a value is not of the plain type, or -1 if Python has raised.
intptr_t pack(const Types& types, const Values& values, Object format, int64_t device,
              Object storages, int64_t (&words)[2 * kMaxValues]) {
  const auto* pair = reinterpret_cast<const uint8_t*>(PyBytes_AsString(format));
  const intptr_t count = PyBytes_Size(format) / 2;
  if (count > kMaxValues) return 0;
  for (intptr_t at = 0; at < count; ++at, pair += 2) {
    if (pair[0] >= values.count) return 0;
    const Object value = values.objects[pair[0]];
    int64_t& extent = words[count + at] = 0;
    if (pair[1] == 'T' || pair[1] == 't') {  // a tensor that is touched, or is not
      const Head& head = values.heads[pair[0]];
      if (!types.is_tensor(value) || head.device != device) return 0;
      words[at] = head.address;
      if (pair[1] == 't' || !head.address) continue;
      extent = head.span_bytes;
      const Owned storage(PyObject_CallMethodObjArgs(value, types.untyped_storage, nullptr));
      if (!storage || PyList_Append(storages, storage.get())) return -1;
    } else if (pair[1] == 'f') {
      if (types.type_of(value) != types.real) return 0;
      words[at] = std::bit_cast<uint32_t>(float(PyFloat_AsDouble(value)));
    } else if (pair[1] == '?') {
      if (types.type_of(value) != types.boolean) return 0;
      words[at] = PyObject_IsTrue(value);
    } else if (!types.read_integer(value, words[at])) {
      return 0;
    }
  }
  return count;
}

// A call as `kernel[grid](*args, **kwargs)` makes it. Calls with one key pass the same kinds of
// value in the same way.
struct Call {
  Values values;
  int64_t key[2 * kMaxValues + 3];
  intptr_t key_words = 0;

  // The arguments are the function, its caller, Triton's `debug`, `args` and `kwargs`.
  bool read(const Types& types, const Object* arguments) {
    for (const Object each : std::span(arguments, 3)) key[key_words++] = intptr_t(each);
    if (!values.add_all(types, arguments[3])) return false;
    Object name, value;
    for (intptr_t at = 0; arguments[4] && PyDict_Next(arguments[4], &at, &name, &value);) {
      if (!values.add(types, value)) return false;
      key[key_words++] = intptr_t(name);
    }
    for (intptr_t at = 0; at < values.count; ++at)
      key[key_words++] = kind_of(types, values.objects[at], values.heads[at]);
    return true;
  }
};

// The fields of `Shortcut` and of `Journal` in arguments.py.
enum { kConstants, kGuards, kHooks, kDefaults, kFormat, kWrites, kProgramBytes, kEntry };
enum {
  kShortcuts,
  kEntries,
  kMarks,
  kAllWords,
  kExtents,
  kAllWrites,
  kStorages,
  kNumbers,
  kContext
};
enum { kOpen, kCallers, kKnobs, kResult, kFallback };  // of `Direct`
enum { kJournal, kRun, kProbes };                      // of `Opening`
struct Numbers {
  int64_t device, most_programs, loaded_bytes, enough_bytes;
  pthread_t thread;
  bool* in_queue;
};

Numbers& numbers_of(Object journal) {
  return *reinterpret_cast<Numbers*>(PyTuple_GetItem(journal, kNumbers)[data_at]);
}

bool applies(const Types& types, Object shortcut, const Values& values) {
  const Object constants = PyTuple_GetItem(shortcut, kConstants);
  for (intptr_t at = 0; at < values.count; ++at) {
    const Object known = PyTuple_GetItem(constants, at), given = values.objects[at];
    if (known == types.none || known == given) continue;
    // Equal floats may still differ, as 0.0 does from -0.0.
    const int64_t type = types.type_of(given);
    const bool by_value = type == types.integer || type == types.text ||
                          (type == types.real && PyFloat_AsDouble(given));
    if (!by_value || PyObject_RichCompareBool(known, given, kEqual) != 1) return false;
  }
  const Object guards = PyTuple_GetItem(shortcut, kGuards);
  for (intptr_t at = 0, size = PyTuple_Size(guards); at < size; at += 3) {
    const Object found =
        PyDict_GetItem(PyTuple_GetItem(guards, at), PyTuple_GetItem(guards, at + 1));
    if ((found ? found : PyTuple_GetItem(guards, at)) != PyTuple_GetItem(guards, at + 2))
      return false;
  }
  return !PyList_Size(PyTuple_GetItem(shortcut, kHooks));
}

// False unless it is a tuple of sizes that every GPU takes, and has some programs.
bool read_grid(const Types& types, Object grid, int64_t most_programs, int64_t* sizes) {
  const intptr_t rank = types.type_of(grid) == types.tuple ? PyTuple_Size(grid) : 0;
  for (intptr_t axis = 0; axis < rank && axis < 3; ++axis)
    if (!types.read_integer(PyTuple_GetItem(grid, axis), sizes[axis]) || sizes[axis] < 1 ||
        sizes[axis] > (axis ? UINT16_MAX : most_programs))
      return false;
  return rank && rank <= 3 && sizes[0] * sizes[1] * sizes[2] <= most_programs;
}

// `may_record` is asked last, when no more Python can run, and is given the bytes that it loads.
template <class Test>
Object record(const Types& types, const Object* arguments, Test may_record) {
  const Object grid = arguments[6], item = arguments[7];
  const auto part = [&](int field) { return PyTuple_GetItem(arguments[5], field); };
  Call call;
  if (!call.read(types, arguments)) return shared(types.none);
  const Owned key(types.api->new_bytes(call.key, 8 * call.key_words));
  if (!key) return nullptr;
  const Object known = PyDict_GetItem(part(kShortcuts), key.get());
  Owned shortcut;
  for (intptr_t at = 0; known && !shortcut && at < PyTuple_Size(known); ++at)
    if (applies(types, PyTuple_GetItem(known, at), call.values))
      shortcut.reset(shared(PyTuple_GetItem(known, at)));
  if (!shortcut) return shared(types.none);
  if (grid == types.none) return shortcut.release();

  const auto field = [&](int at) { return PyTuple_GetItem(shortcut.get(), at); };
  Numbers& numbers = numbers_of(arguments[5]);
  int64_t marks[] = {1, 1, 1, -1}, words[2 * kMaxValues], program_bytes = 0;
  types.read_integer(item, marks[3]);
  types.read_integer(field(kProgramBytes), program_bytes);
  if (!read_grid(types, grid, numbers.most_programs, marks) ||
      !call.values.add_all(types, field(kDefaults)))
    return shared(types.none);
  const bool was_in_queue = std::exchange(*numbers.in_queue, true);
  const intptr_t count =
      pack(types, call.values, field(kFormat), numbers.device, part(kStorages), words);
  *numbers.in_queue = was_in_queue;
  if (count <= 0) return count ? nullptr : shared(types.none);
  const Object context = PyContext_CopyCurrent();
  if (!context || PyList_SetItem(part(kContext), 0, context)) return nullptr;
  const int64_t loaded_bytes =
      numbers.loaded_bytes + marks[0] * marks[1] * marks[2] * program_bytes;
  if (!may_record(loaded_bytes)) return shared(types.none);
  numbers.loaded_bytes = loaded_bytes;
  const bool is_recorded =
      types.extend(part(kMarks), marks, sizeof marks) &&
      types.extend(part(kAllWords), words, 8 * count) &&
      types.extend(part(kExtents), words + count, 8 * count) &&
      types.extend(part(kAllWrites), PyBytes_AsString(field(kWrites)), count) &&
      !PyList_Append(part(kEntries), field(kEntry));
  return is_recorded ? shortcut.release() : nullptr;
}

// The user's line, if it is known to be where the running frame is.
Object known_caller(Object callers) {
  const Object frame = PyEval_GetFrame();
  if (!frame || PyFrame_GetLasti(frame) >> 20) return nullptr;
  const Owned code(PyFrame_GetCode(frame));
  const Owned key(
      PyLong_FromUnsignedLongLong(uint64_t(code.get()) << 17 | PyFrame_GetLasti(frame)));
  const Object found = key ? PyDict_GetItem(callers, key.get()) : nullptr;
  return found ? shared(PyTuple_GetItem(found, 0)) : nullptr;
}

// As `record`, but with none of the Python in between, while this thread's journal is open.
Object record_directly(const Types& types, Object function, Object grid, Object args,
                       Object kwargs) {
  const auto part = [&](int field) { return PyTuple_GetItem(types.direct, field); };
  const Owned opening(shared(PyList_GetItem(part(kOpen), 0)));
  if (opening.get() == types.none) return shared(types.none);
  const Object journal = PyTuple_GetItem(opening.get(), kJournal);
  const Numbers& numbers = numbers_of(journal);
  if (numbers.thread != pthread_self() || *numbers.in_queue) return shared(types.none);
  const Object probes = PyTuple_GetItem(opening.get(), kProbes);
  for (intptr_t at = 0, size = PyTuple_Size(probes); at < size; at += 2) {
    const Owned answer(PyObject_CallNoArgs(PyTuple_GetItem(probes, at)));
    if (!answer) return nullptr;
    if (PyObject_RichCompareBool(answer.get(), PyTuple_GetItem(probes, at + 1), kEqual) != 1)
      return shared(types.none);
  }
  const Owned run(PyObject_GetAttr(reinterpret_cast<Object>(types.type_of(function)), types.run));
  const Owned debug(run ? PyObject_GetAttr(part(kKnobs), types.debug) : nullptr);
  if (!debug) return nullptr;
  const Owned caller(known_caller(part(kCallers)));
  if (!caller || run.get() != PyTuple_GetItem(opening.get(), kRun)) return shared(types.none);
  const Object all[] = {function, caller.get(), debug.get(), args,
                        kwargs,   journal,      grid,        types.none};
  return record(types, all, [&](int64_t loaded_bytes) {
    return loaded_bytes <= numbers.enough_bytes && PyList_GetItem(part(kOpen), 0) == opening.get();
  });
}

}  // namespace

// The following are METH_FASTCALL functions. arguments.py says what each takes and gives.

TW_EXPORT Object tw_key_of_call(Object self, const Object* arguments, intptr_t) {
  const Types& types = Types::of(self);
  Call call;
  const bool is_known = call.read(types, arguments);
  return types.api->new_bytes(call.key, is_known ? 8 * call.key_words : 0);
}

TW_EXPORT Object tw_record_launch(Object self, const Object* arguments, intptr_t) {
  return record(Types::of(self), arguments, [](int64_t) { return true; });
}

// This one alone takes a tuple and a dict.
TW_EXPORT Object tw_launch(Object self, Object given, Object kwargs) {
  const Types& types = Types::of(self);
  const Object function = PyTuple_GetItem(given, 0), grid = PyTuple_GetItem(given, 1);
  const Owned args(grid ? PyTuple_GetSlice(given, 2, INTPTR_MAX) : nullptr);
  const Owned found(args ? record_directly(types, function, grid, args.get(), kwargs) : nullptr);
  if (!found) return nullptr;
  const Object next =
      PyTuple_GetItem(types.direct, found.get() == types.none ? kFallback : kResult);
  return PyObject_CallFunctionObjArgs(next, function, grid, args.get(), kwargs, nullptr);
}

TW_EXPORT Object tw_pack_arguments(Object self, const Object* arguments, intptr_t) {
  const Types& types = Types::of(self);
  Values values;
  int64_t words[2 * kMaxValues], device;
  const bool is_read =
      values.add_all(types, arguments[0]) && types.read_integer(arguments[2], device);
  const intptr_t count =
      is_read ? pack(types, values, arguments[1], device, arguments[3], words) : 0;
  return count < 0 ? nullptr : types.api->new_bytes(words, 16 * count);
}

TW_EXPORT Object tw_step_count(Object self, const Object* arguments, intptr_t) {
  const Types& types = Types::of(self);
  Head head;
  const bool is_one = types.read_tensor(arguments[0], head) && head.device < 0 &&
                      head.dtype == types.float32 && !head.dim && head.span_bytes == sizeof(float);
  return is_one ? PyFloat_FromDouble(*reinterpret_cast<const float*>(head.address))
                : PyObject_CallFunctionObjArgs(types.get_value, arguments[0], nullptr);
}

}  // namespace tw

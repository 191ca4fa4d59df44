// Numbers the lines of the user's Python from which ops, waits, allocations and frees come.
#include <deque>
#include <unordered_map>

#include "python_api.h"
#include "shim.h"

namespace tw {
namespace {

using python::Object;

struct Code {
  bool is_library;
  std::unordered_map<int, int32_t> places;  // by instruction
};

// The GIL guards these. They keep their code objects, so that no other gets the same address.
auto& codes = *new std::unordered_map<_object*, Code>;
auto& lines = *new std::deque<std::pair<_object*, int>>(1);

// As in callers.py.
bool is_library(_object* frame, _object* code) {
  _object* module = PyDict_GetItemString(Object(PyFrame_GetGlobals(frame)).get(), "__name__");
  const Object file(PyObject_GetAttrString(code, "co_filename"));
  const char* text = PyUnicode_AsUTF8(module ? module : file.get());
  const std::string_view name = text ? text : "", package = name.substr(0, name.find('.'));
  if (!module) return name.starts_with('<') || name.find("/torch/") != name.npos;
  return package == "torch" || package == "triton" || package == "tilewright" ||
         package == "contextlib" || package == "functools" || package == "numpy";
}

int32_t place_of_caller() {
  Py_IncRef(PyEval_GetFrame());
  for (Object frame(PyEval_GetFrame()); frame; frame.reset(PyFrame_GetBack(frame.get()))) {
    Object code(PyFrame_GetCode(frame.get()));
    auto known = codes.find(code.get());
    if (known == codes.end()) {
      known = codes.emplace(code.get(), Code{is_library(frame.get(), code.get())}).first;
      code.release();
    }
    if (known->second.is_library) continue;
    int32_t& place = known->second.places[PyFrame_GetLasti(frame.get())];
    if (!place) {
      place = lines.size();
      lines.emplace_back(known->first, PyFrame_GetLineNumber(frame.get()));
    }
    return place;
  }
  return 0;
}

}  // namespace

int32_t current_place() {
  if (!observer.load() || is_hidden || !PyGILState_GetThisThreadState()) return 0;
  return python::inspecting(place_of_caller);
}

TW_EXPORT int32_t tw_current_place() { return current_place(); }

// Gives the code object, which is null if the place is unknown.
TW_EXPORT _object* tw_place(int32_t place, int* line) {
  const int state = PyGILState_Ensure();
  const auto [code, number] = lines.at(place);
  PyGILState_Release(state);
  *line = number;
  return code;
}

}  // namespace tw

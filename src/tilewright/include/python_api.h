// The little of Python's C interface that the libraries built against torch need. They are built
// on the user's machine, which may lack Python's headers.
#pragma once

#include <cstdint>
#include <memory>

extern "C" {
struct _object;
struct PyMethodDef {
  const char* name;
  _object* (*function)(_object*, _object*);
  int flags;
  const char* doc;
};
extern _object _Py_NoneStruct;
extern _object* PyExc_KeyboardInterrupt;

void Py_IncRef(_object*);
void Py_DecRef(_object*);
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int PyGC_Disable();
int PyGC_Enable();
void PyErr_Fetch(_object**, _object**, _object**);
void PyErr_Restore(_object*, _object*, _object*);
int PyErr_ExceptionMatches(_object*);
void PyErr_SetInterrupt();
void PyErr_Clear();
_object* PyEval_GetFrame();
_object* PyFrame_GetBack(_object*);
_object* PyFrame_GetCode(_object*);
_object* PyFrame_GetGlobals(_object*);
_object* PyFrame_GetLocals(_object*);
int PyFrame_GetLasti(_object*);
int PyFrame_GetLineNumber(_object*);
_object* PyCFunction_NewEx(PyMethodDef*, _object*, _object*);
char* PyBytes_AsString(_object*);
_object* PyBytes_FromStringAndSize(const void*, intptr_t);
intptr_t PyBytes_Size(_object*);
_object* PyDict_GetItem(_object*, _object*);
intptr_t PyDict_Size(_object*);
double PyFloat_AsDouble(_object*);
intptr_t PyList_Size(_object*);
long long PyLong_AsLongLongAndOverflow(_object*, int*);
_object* PyObject_GetAttr(_object*, _object*);
int PyObject_IsTrue(_object*);
_object* PyObject_Type(_object*);
_object* PyObject_Call(_object*, _object*, _object*);
_object* PyTuple_New(intptr_t);
int PyTuple_SetItem(_object*, intptr_t, _object*);
_object* PyDict_GetItemString(_object*, const char*);
long PyLong_AsLong(_object*);
_object* PyMapping_GetItemString(_object*, const char*);
_object* PyObject_CallFunctionObjArgs(_object*, ...);
_object* PyObject_GetAttrString(_object*, const char*);
const char* PyUnicode_AsUTF8(_object*);
}

namespace tw::python {

struct Release {
  void operator()(_object* object) const { Py_DecRef(object); }
};
using Object = std::unique_ptr<_object, Release>;

// The value keeps it alive.
inline _object* type_of(_object* value) { return Object(PyObject_Type(value)).get(); }

inline _object* shared(_object* object) { return Py_IncRef(object), object; }

// Calls a function that reads this thread's frames, from code that may not hold the GIL.
template <class Function>
auto inspecting(Function function) {
  const int state = PyGILState_Ensure();
  const bool collects = PyGC_Disable();  // it would run any finalizer in the middle of an op
  _object *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);  // a tensor may be freed while an exception is raised
  const auto result = function();
  PyErr_Restore(type, value, traceback);
  if (collects) PyGC_Enable();
  PyGILState_Release(state);
  return result;
}

}  // namespace tw::python

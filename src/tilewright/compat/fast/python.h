// The part of Python's interface that is used here, so that no header of Python's is needed.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

namespace tw {

using Object = const int64_t*;  // of Python's, read as words

extern "C" {
intptr_t PyTuple_Size(Object tuple);
Object PyTuple_GetItem(Object tuple, intptr_t at);
intptr_t PyList_Size(Object list);
Object PyList_GetItem(Object list, intptr_t at);
int PyList_Append(Object list, Object item);
Object PyDict_GetItem(Object dict, Object key);
int PyDict_Next(Object dict, intptr_t* at, Object* key, Object* value);
Object PyBytes_FromStringAndSize(const void* data, intptr_t size);
char* PyBytes_AsString(Object bytes);
intptr_t PyBytes_Size(Object bytes);
long long PyLong_AsLongLongAndOverflow(Object number, int* overflow);
double PyFloat_AsDouble(Object number);
Object PyFloat_FromDouble(double number);
int PyObject_IsTrue(Object value);
int PyObject_RichCompareBool(Object left, Object right, int comparison);
Object PyObject_CallMethodObjArgs(Object owner, Object name, ...);
Object Py_BuildValue(const char* format, ...);
Object PyErr_NoMemory();
Object PyObject_CallFunctionObjArgs(Object function, ...);
Object PyObject_CallNoArgs(Object function);
Object PyObject_GetAttr(Object owner, Object name);
Object PyTuple_GetSlice(Object tuple, intptr_t begin, intptr_t end);
int PyList_SetItem(Object list, intptr_t at, Object stolen);
Object PyLong_FromUnsignedLongLong(unsigned long long number);
Object PyContext_CopyCurrent();
Object PyEval_GetFrame();
Object PyFrame_GetCode(Object frame);
int PyFrame_GetLasti(Object frame);
void Py_IncRef(Object);
void Py_DecRef(Object);
}

constexpr int kEqual = 2;  // Py_EQ

struct Release {
  void operator()(Object object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<const int64_t, Release>;

inline Object shared(Object object) { return Py_IncRef(object), object; }

}  // namespace tw

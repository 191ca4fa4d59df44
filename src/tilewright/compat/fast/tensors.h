// Reads a Python object as a tensor, through functions of Python's and torch's that it is handed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "python.h"

#define TW_EXPORT extern "C" __attribute__((visibility("default")))

namespace tw {

template <typename T>
using Query = int32_t (*)(const void* tensor, T* answer);

// tensors.py fills this in.
struct Interfaces {
  int64_t type_at, tensor_at, tensor_type;
  int (*is_subtype)(int64_t type, int64_t base);
  Object (*new_bytes)(const void* data, intptr_t size);
  void* (*as_pointer)(Object number);
  void* (*release_gil)();
  void (*take_gil)(void*);
  int32_t (*strided)();
  size_t (*itemsize)(int32_t dtype);
  Query<int32_t> layout, dtype, device_type, device_index;
  Query<int64_t> dim, data_ptr, storage_offset, storage_bytes;
  Query<const int64_t*> sizes, strides;
};

struct Head {
  int64_t address, span_bytes, device, offset_bytes, storage_bytes, dtype, dim;
};

// Returns the end of the axes, or null for anything but a strided tensor.
inline int64_t* describe(const Interfaces& api, Object item, Head& head, int64_t* axes,
                         int64_t* end) {
  const Object handle = item + api.tensor_at;
  int32_t layout, dtype, device_type, device;
  const int64_t *sizes, *strides;
  if (!api.is_subtype(item[api.type_at], api.tensor_type) || api.layout(handle, &layout) ||
      layout != api.strided() || api.dtype(handle, &dtype) ||
      api.device_type(handle, &device_type) || api.device_index(handle, &device) ||
      api.dim(handle, &head.dim) || 2 * head.dim > end - axes || api.sizes(handle, &sizes) ||
      api.strides(handle, &strides) || api.data_ptr(handle, &head.address) ||
      api.storage_offset(handle, &head.offset_bytes) ||
      api.storage_bytes(handle, &head.storage_bytes)) {
    return nullptr;
  }
  int64_t span = 1;
  for (int64_t axis = 0; axis < head.dim; ++axis) {
    span += (sizes[axis] - 1) * strides[axis];
    *axes++ = sizes[axis], *axes++ = strides[axis];
  }
  const int64_t itemsize = api.itemsize(dtype);
  head.dtype = dtype, head.device = device_type ? device : -1, head.offset_bytes *= itemsize;
  // A storage can be shrunk under its views.
  span = std::min(span * itemsize, head.storage_bytes - head.offset_bytes);
  head.span_bytes = !head.address || span < 0 || std::count(sizes, sizes + head.dim, 0) ? 0 : span;
  return axes;
}

inline int64_t data_at;  // the word of a ctypes array that points to its elements

}  // namespace tw

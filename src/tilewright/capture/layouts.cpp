// Reads the addresses and layouts of a list of tensors. It is handed what it needs of Python's and
// torch's stable C interfaces, so it is built without the headers of either.

#include <cstdint>
#include <initializer_list>

namespace {

template <typename T>
using Query = int32_t (*)(const void* tensor, T* answer);

struct Interfaces {
  const char* (*list_item)(const void* list, intptr_t index);
  intptr_t type_offset, tensor_offset;  // within a Python object
  const void* plain_types[2];
  int32_t (*strided)();
  Query<int32_t> layout, dtype, device_type, device_index;
  Query<int64_t> dim, data_ptr;
  Query<const int64_t*> sizes, strides;
};

const char* pointer_at(const char* place) { return *reinterpret_cast<const char* const*>(place); }

}  // namespace

// Returns how many words of `layouts` it filled, or -1 if they would be over `capacity`, or if an
// item is anything but a plain strided tensor.
extern "C" __attribute__((visibility("default"))) int64_t
tw_read_layouts(const Interfaces* api, const void* list, int64_t count, int64_t* addresses,
                int64_t* layouts, int64_t capacity) {
  constexpr int64_t kAhead = 8, kFixedWords = 4;
  const int32_t strided = api->strided();
  for (int64_t index = 0; index < count; ++index) {
    const void* type = pointer_at(api->list_item(list, index) + api->type_offset);
    if (type != api->plain_types[0] && type != api->plain_types[1]) return -1;
  }
  int64_t used = 0;
  for (int64_t index = 0; index < count; ++index) {
    if (index + kAhead < count) {
      const char* ahead = pointer_at(api->list_item(list, index + kAhead) + api->tensor_offset);
      for (int line = 0; line < 3; ++line) __builtin_prefetch(ahead + 64 * line);
    }
    const void* tensor = api->list_item(list, index) + api->tensor_offset;
    int32_t layout, dtype, device_type, device_index;
    int64_t dim;
    const int64_t *sizes, *strides;
    if (api->layout(tensor, &layout) || layout != strided || api->dtype(tensor, &dtype) ||
        api->device_type(tensor, &device_type) || api->device_index(tensor, &device_index) ||
        api->dim(tensor, &dim) || used + kFixedWords + 2 * dim > capacity ||
        api->sizes(tensor, &sizes) || api->strides(tensor, &strides) ||
        api->data_ptr(tensor, &addresses[index])) {
      return -1;
    }
    for (int64_t word : {int64_t{dtype}, int64_t{device_type}, int64_t{device_index}, dim}) {
      layouts[used++] = word;
    }
    for (int64_t axis = 0; axis < dim; ++axis) {
      layouts[used++] = sizes[axis];
      layouts[used++] = strides[axis];
    }
  }
  return used;
}

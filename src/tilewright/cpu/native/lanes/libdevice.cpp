// CUDA's libdevice.
#include <cstring>

#include "lanes/lanes.h"

namespace tw {

Kernel find_libdevice(const char* symbol) {
  return strcmp(symbol, "__nv_tanhf") ? nullptr : lanes().kernel("tanh", DType::f32);
}

}  // namespace tw

// Copies and fills. The C library's are built for sizes far larger or smaller than a tile's rows.
#pragma once
#include "lanes/apply.h"

namespace tw {
namespace {

template <int size>
void copy(void* target, int64_t to_step, const void* source, int64_t from_step, int64_t count) {
  typedef char Vector __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));
  char* to = static_cast<char*>(target);
  const char* from = static_cast<const char*>(source);
  const int64_t bytes = count * size;
  if (to_step != 1 || uint64_t(from_step) > 1 || bytes < kVectorBytes) {
    for (int64_t i = 0; i < count; i++)
      __builtin_memcpy(to + i * to_step * size, from + i * from_step * size, size);
    return;
  }
  // The last vector overlaps the one before it, so that no lane is left over.
  Vector* last = reinterpret_cast<Vector*>(to + bytes - kVectorBytes);
  if (from_step) {
    for (int64_t at = 0; at < bytes - kVectorBytes; at += kVectorBytes) {
      *reinterpret_cast<Vector*>(to + at) = *reinterpret_cast<const Vector*>(from + at);
      asm("");  // or the compiler turns the loop into a call to memmove
    }
    *last = *reinterpret_cast<const Vector*>(from + bytes - kVectorBytes);
  } else {
    Vector line;
    for (int at = 0; at < kVectorBytes; at += size)
      __builtin_memcpy(reinterpret_cast<char*>(&line) + at, from, size);
    for (int64_t at = 0; at < bytes - kVectorBytes; at += kVectorBytes)
      *reinterpret_cast<Vector*>(to + at) = line;
    *last = line;
  }
}

}  // namespace
}  // namespace tw

// Atomics whose results nothing reads, such as those that add up a gradient. They are applied in
// their program's turn like any other, but the thread goes on computing until then.
#pragma once
#include <vector>

#include "lanes/lanes.h"
#include "tile/plane.h"

namespace tw {

class Access;
class Storage;

class Updates {
 public:
  // `values` has a lane for each of the access, as memory holds it.
  void add(const Access& access, Kernel combine, Plane values);
  bool empty() const { return runs_.empty(); }
  // Whether more would no longer stay in the cache.
  bool full() const { return held_bytes_ > 256 << 10; }
  void apply();

 private:
  struct Update {
    Storage* storage;
    Kernel combine;
    char* memory;
    const char* values;
    int32_t count, size;
  };
  std::vector<Update> runs_;
  std::vector<Plane> held_;
  int64_t held_bytes_ = 0;
};

}  // namespace tw

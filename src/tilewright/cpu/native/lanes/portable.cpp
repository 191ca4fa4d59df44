// The vector loops for any processor, and the choice between the sets.
#include <cstdlib>

#include "lanes/table.h"

namespace tw {

const Lanes& avx2_lanes();

static const Lanes& choose_lanes() {
#ifdef __x86_64__
  // Every processor with these two has F16C. The variable lets tests reach the portable set.
  __builtin_cpu_init();
  const bool wide = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                           !getenv("TILEWRIGHT_PORTABLE");
  if (wide) return avx2_lanes();
#endif
  return kLanes;
}

const Lanes& chosen_lanes = choose_lanes();

}  // namespace tw

// The vector loops for x86-64 processors with AVX2, FMA and F16C. The build passes the flags.
#include "lanes/table.h"

namespace tw {
const Lanes& avx2_lanes() { return kLanes; }
}  // namespace tw

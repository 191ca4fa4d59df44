#include "memory/view.h"

#include <algorithm>

namespace tw {

View::View(int64_t address, int64_t itemsize, std::vector<Dim> dims)
    : begin_(address), end_(address) {
  if (std::ranges::any_of(dims, [](Dim dim) { return dim.size == 0; })) return;
  std::ranges::sort(dims, {}, &Dim::stride_bytes);
  int64_t extent = itemsize;
  for (const Dim& dim : dims) {
    if (dim.size == 1) continue;
    if (!outer_.empty() && dim.stride_bytes == outer_.back().size * outer_.back().stride_bytes)
      outer_.back().size *= dim.size;
    else if (!outer_.empty() || dim.stride_bytes > extent) outer_.push_back({dim, extent});
    extent += (dim.size - 1) * dim.stride_bytes;
  }
  end_ = address + extent;
}

bool View::search(int levels, int64_t offset, int64_t bytes) const {
  if (!levels) return true;
  const Level& level = outer_[levels - 1];
  // There is one candidate, unless the view overlaps itself.
  for (int64_t index = std::min(level.size - 1, offset / level.stride_bytes); index >= 0; index--) {
    const int64_t rest = offset - index * level.stride_bytes;
    if (rest + bytes > level.inner_bytes) return false;
    if (search(levels - 1, rest, bytes)) return true;
  }
  return false;
}

}  // namespace tw

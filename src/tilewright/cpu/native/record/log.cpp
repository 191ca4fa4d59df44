#include "record/log.h"

#include <bit>
#include <cstring>

namespace tw {

void Stream::put(const Value& value, const Shape& shape, int64_t origin) {
  const Plane& data = value.data;
  const int64_t bytes = data ? shape.count(data.vary) * data.width : 0;
  const Written* same = nullptr;
  for (const Written& written : recent_)
    if (data && written.plane && written.plane.as() == data.as() && written.bytes == bytes)
      same = &written;
  put(value.slope | (data ? data.width : 0) << 8 | bool(same) << 16 | int64_t(data.vary) << 32);
  put(uint64_t(value.base) - origin);
  for (Dims left = value.slope; left; left &= left - 1) put(value.step[std::countr_zero(left)]);
  if (same) return put(same->position);
  if (!data) return;
  const int64_t position = words_.size();
  words_.resize(position + (bytes + 7) / 8);
  memcpy(&words_[position], data.as(), bytes);
  recent_[planes_++ % recent_.size()] = {data, bytes, position};
}

std::vector<int64_t> Stream::take() {
  if (std::exchange(planes_, 0)) recent_ = {};
  return std::exchange(words_, {});
}

}  // namespace tw

#include "races/footprint.h"

#include <tuple>

namespace tw {

bool FootprintLog::commit() {
  bool contested = false;
  // Everything is tested before anything is set, so a program does not conflict with itself.
  for (const Span& span : spans_) {
    Storage::Footprint& footprint = *span.storage->footprint;
    for (const Touch other : {Touch::read, Touch::write, Touch::update}) {
      if (other == span.touch && other != Touch::write) continue;
      if (!(span.storage->uses & (other == Touch::read    ? kReads
                                  : other == Touch::write ? kWrites
                                                          : kUpdates)))
        continue;
      footprint.touched[int(other)].each_run(span.begin, span.end, [&](int64_t from, int64_t to) {
        footprint.contested.assign(from, to, contested = true);
      });
    }
  }
  for (const Span& span : spans_)
    span.storage->footprint->touched[int(span.touch)].assign(span.begin, span.end, true);
  spans_.clear();
  return contested;
}

void FootprintLog::compact() {
  std::ranges::sort(spans_, {},
                    [](const Span& s) { return std::tie(s.storage, s.touch, s.begin); });
  size_t kept = 0;
  for (const Span& span : spans_)
    if (!kept || !spans_[kept - 1].absorb(span)) spans_[kept++] = span;
  spans_.resize(kept);
  limit_ = std::max(limit_, 2 * kept);
}

}  // namespace tw

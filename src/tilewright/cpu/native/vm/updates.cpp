#include "vm/updates.h"

#include "vm/access.h"

namespace tw {

void Updates::add(const Access& access, Kernel combine, Plane values) {
  for (const Run& run : access.runs)
    runs_.push_back({run.region->storage, combine, reinterpret_cast<char*>(run.address),
                     values.as() + run.lane * access.size, run.count, int32_t(access.size)});
  held_bytes_ += access.shape.lanes * access.size + access.runs.size() * sizeof(Update);
  held_.push_back(std::move(values));
}

void Updates::apply() {
  constexpr int64_t kRunsAhead = 6, kStripLanes = 256;
  alignas(64) char result[8 * kStripLanes];
  for (const Update& run : runs_) {
    if (&runs_.back() - &run >= kRunsAhead) {
      const Update& later = (&run)[kRunsAhead];
      prefetch_start(later.memory, int64_t(later.count) * later.size);
    }
    const int64_t begin = int64_t(run.memory) - run.storage->address;
    run.storage->before_write(begin, begin + int64_t(run.count) * run.size);
    for (int64_t lane = 0; lane < run.count; lane += kStripLanes) {
      const int64_t count = std::min(kStripLanes, run.count - lane);
      const void* inputs[] = {run.memory + lane * run.size, run.values + lane * run.size};
      run.combine(result, inputs, count);
      copy_lanes(run.memory + lane * run.size, 1, result, 1, count, run.size);
    }
  }
  runs_.clear();
  held_.clear();
  held_bytes_ = 0;
}

}  // namespace tw

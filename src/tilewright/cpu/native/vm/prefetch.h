// Has memory deliver the next program's tiles while this one computes. The processor's own
// prefetcher runs only during a copy, so the two would otherwise take turns.
#pragma once
#include <algorithm>
#include <cstdint>

namespace tw {

// The processor cannot foresee short runs that lie apart, such as the rows of a tile.
inline void prefetch_start(const char* run, int64_t bytes) {
  for (int64_t at = 0; at < std::min<int64_t>(bytes, 256); at += 64) __builtin_prefetch(run + at, 0, 2);
}

class Prefetcher {
 public:
  // Expects the access after this one at the same site to lie as far on again.
  void follow(int32_t site, int64_t address, int64_t bytes) {
    int64_t& last = last_address_[site % kSites];
    const int64_t next = 2 * address - last;
    last = address;
    if (count_ == kRanges || bytes > kMaxBytes) return;
    ranges_[count_++] = {next, next + bytes};
  }
  // Asks for a few lines. Many at once would wait for each other.
  void step() {
    if (!count_) return;
    Range& range = ranges_[count_ - 1];
    const int64_t end = std::min(range.end, range.begin + kStepBytes);
    for (; range.begin < end; range.begin += kLineBytes)
      __builtin_prefetch(reinterpret_cast<const char*>(range.begin), 0, 2);
    count_ -= range.begin >= range.end;
  }
  // For a loop that asks for this many bytes as it goes. Null if few of them are wanted.
  const char* take(int64_t bytes) {
    if (!count_) return nullptr;
    Range& range = ranges_[count_ - 1];
    const int64_t begin = range.begin;
    if (2 * (range.end - begin) < bytes) return nullptr;
    count_ -= (range.begin += bytes) >= range.end;
    return reinterpret_cast<const char*>(begin);
  }

 private:
  static constexpr int kSites = 64, kRanges = 8, kLineBytes = 64;
  static constexpr int kStepBytes = 16 * kLineBytes, kMaxBytes = 64 << 10;
  struct Range {
    int64_t begin, end;
  } ranges_[kRanges];
  int count_ = 0;
  int64_t last_address_[kSites] = {};
};

}  // namespace tw

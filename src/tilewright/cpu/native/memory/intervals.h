// A value for each of some disjoint ranges [begin, end) of bytes.
#pragma once
#include <algorithm>
#include <cstdint>
#include <map>

namespace tw {

template <class T>
class Intervals {
 public:
  bool empty() const { return spans_.empty(); }
  void clear() { spans_.clear(); }

  void erase(int64_t begin, int64_t end) {
    const auto first = split(begin), last = split(end);
    spans_.erase(first, last);
  }

  // Joins the range to the one before it if that has the same value.
  void assign(int64_t begin, int64_t end, const T& value) {
    const auto first = split(begin), last = split(end), next = spans_.erase(first, last);
    if (next != spans_.begin()) {
      Span& before = std::prev(next)->second;
      if (before.end == begin && before.value == value) return void(before.end = end);
    }
    spans_.emplace_hint(next, begin, Span{end, value});
  }

  // Calls `action(begin, end, value)` for each part of the range that has a value.
  template <class Action>
  void visit(int64_t begin, int64_t end, Action action) const {
    auto at = spans_.upper_bound(begin);
    if (at != spans_.begin() && std::prev(at)->second.end > begin) --at;
    for (; at != spans_.end() && at->first < end; ++at)
      action(std::max(begin, at->first), std::min(end, at->second.end), at->second.value);
  }

  // As `visit`, but gaps get a default value and `action` may change each part.
  template <class Action>
  void update(int64_t begin, int64_t end, Action action) {
    split(end);
    for (auto at = split(begin); begin < end; begin = at++->second.end) {
      if (at == spans_.end() || at->first > begin) {
        const int64_t stop = at == spans_.end() ? end : std::min(end, at->first);
        at = spans_.emplace_hint(at, begin, Span{stop, T{}});
      }
      action(begin, at->second.end, at->second.value);
    }
  }

 private:
  struct Span {
    int64_t end;
    T value;
  };

  // Makes `position` a boundary, and returns the first span at or after it.
  auto split(int64_t position) {
    const auto next = spans_.lower_bound(position);
    if (next == spans_.begin()) return next;
    Span& before = std::prev(next)->second;
    if (before.end <= position) return next;
    const auto tail = spans_.emplace_hint(next, position, before);
    before.end = position;
    return tail;
  }

  std::map<int64_t, Span> spans_;
};

}  // namespace tw

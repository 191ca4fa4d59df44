#include "races/order.h"

#include <algorithm>
#include <unordered_set>

namespace tw {

int64_t Clock::at(int64_t channel) const {
  const auto after = std::ranges::upper_bound(steps_, channel, {}, &Step::from);
  return after == steps_.begin() ? 0 : std::prev(after)->count;
}

void Clock::raise(int64_t channel, int64_t count) {
  if (at(channel) >= count) return;
  Clock single;
  single.steps_ = {{channel, count}, {channel + 1, 0}};
  join(single);
}

void Clock::join(const Clock& other) {
  std::vector<Step> joined;
  joined.reserve(steps_.size() + other.steps_.size());
  auto a = steps_.cbegin(), b = other.steps_.cbegin();
  for (int64_t mine = 0, theirs = 0; a != steps_.end() || b != other.steps_.end();) {
    const int64_t from = std::min(a != steps_.end() ? a->from : INT64_MAX,
                                  b != other.steps_.end() ? b->from : INT64_MAX);
    if (a != steps_.end() && a->from == from) mine = a++->count;
    if (b != other.steps_.end() && b->from == from) theirs = b++->count;
    const int64_t count = std::max(mine, theirs);
    if (count != (joined.empty() ? 0 : joined.back().count)) joined.push_back({from, count});
  }
  steps_ = std::move(joined);
}

int32_t Order::epoch(int64_t program) const {
  const auto found = releases_.find(program);
  return found == releases_.end() ? 0 : found->second.size();
}

bool Order::before(int64_t earlier, int32_t epoch, int64_t program) const {
  if (earlier == program) return true;
  const auto clock = clocks_.find(program);
  const auto made = releases_.find(earlier);
  if (clock == clocks_.end() || made == releases_.end()) return false;
  return std::any_of(made->second.begin() + epoch, made->second.end(), [&](const Release& release) {
    return clock->second.at(release.channel) >= release.count;
  });
}

void Order::acquire(int64_t program, const std::vector<int64_t>& addresses) {
  Clock& clock = clocks_[program];
  std::unordered_set<const Clock*> joined;
  for (const int64_t address : addresses) {
    const auto found = channels_.find(address);
    if (found == channels_.end()) continue;
    const Channel& channel = found->second;
    if (clock.at(channel.number) == channel.releases) continue;
    if (joined.insert(channel.known.get()).second) clock.join(*channel.known);
    clock.raise(channel.number, channel.releases);
  }
}

void Order::release(int64_t program, const std::vector<int64_t>& addresses, bool acquired) {
  const auto mine = std::make_shared<const Clock>(clocks_[program]);
  for (const int64_t address : addresses) {
    const Channel fresh{int64_t(channels_.size()), 0, mine};
    Channel& channel = channels_.try_emplace(address, fresh).first->second;
    if (acquired || channel.known == mine) {
      channel.known = mine;
    } else {
      auto both = std::make_shared<Clock>(*channel.known);
      both->join(*mine);
      channel.known = std::move(both);
    }
    releases_[program].push_back({channel.number, ++channel.releases});
  }
}

}  // namespace tw

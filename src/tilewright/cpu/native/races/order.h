// Which accesses are ordered by chains of releases and acquires.
//
// A vector clock over programs would make a lock cost as much as the grid is large. These clocks
// are over the addresses that programs synchronise on: each says how many of an address's
// releases are known, and an access is known if a later release by its program is.
#pragma once
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

namespace tw {

// A step function from the number of a synchronising address to a count of releases. Addresses are
// numbered as they are first released, so a chain through one flag per program stays a few steps.
class Clock {
 public:
  int64_t at(int64_t channel) const;
  void raise(int64_t channel, int64_t count);
  void join(const Clock& other);

 private:
  struct Step {
    int64_t from, count;
  };
  std::vector<Step> steps_;
};

class Order {
 public:
  // A moment in a program: how many releases it had made.
  int32_t epoch(int64_t program) const;
  bool before(int64_t earlier, int32_t epoch, int64_t program) const;

  void acquire(int64_t program, const std::vector<int64_t>& addresses);
  // `acquired` says that the same instruction has just acquired from these addresses.
  void release(int64_t program, const std::vector<int64_t>& addresses, bool acquired);
  void finish(int64_t program) { clocks_.erase(program); }

 private:
  struct Channel {
    int64_t number, releases = 0;
    std::shared_ptr<const Clock> known;
  };
  struct Release {
    int64_t channel, count;
  };

  std::unordered_map<int64_t, Channel> channels_;               // by address
  std::unordered_map<int64_t, Clock> clocks_;                   // by live program
  std::unordered_map<int64_t, std::vector<Release>> releases_;  // by program
};

}  // namespace tw

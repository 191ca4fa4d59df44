// Races between the threads of one program.
//
// A program's lanes are spread over threads, and only a barrier orders two threads' accesses to
// global memory. Which thread has which lane, and which barriers the compiler adds, is known only
// from the compiled kernel. Code without that knowledge just says that it is needed.
#pragma once
#include <map>
#include <span>
#include <vector>

#include "memory/intervals.h"
#include "races/footprint.h"
#include "vm/code.h"
#include "vm/fault.h"

namespace tw {

class Access;
struct Run;

// Python's `Fence` has the same values, and says what each is.
enum class Fence { barrier, inserted_barrier, proxy, tma_wait };

// Why two accesses are not ordered, as a fault's `detail`. Python's `Hazard` has the same values.
enum class Hazard { threads, replicas, proxy, prefetch, tma_store };

// A load that races. It is a fault only if its value turns out to be used.
struct LaneRace {
  Reason reason;
  int32_t other_site;
  Hazard hazard;
  bool operator==(const LaneRace&) const = default;
};

// What one program has touched since its last barrier.
class LaneLog {
 public:
  explicit LaneLog(Program& p);

  void start();
  // Compares an access with the earlier ones, and remembers it. `content` holds what a store is
  // about to write, as memory holds it.
  void watch(const Instr& in, Access& access, Touch touch, const char* content);
  // Whether `watch` would look at what this store writes.
  bool needs_content(const Access& access);
  void fence(Fence kind);
  // Marks the start of a loop that prefetches, or else of one of its turns.
  void begin_turn(size_t loop, bool entering);
  // Looks for stores that other threads may yet make after one thread has made this release.
  void check_release(const Instr& in);

  std::map<int32_t, Intervals<LaneRace>> racy_reads;  // by site

 private:
  // One run of one access.
  struct Visit {
    const Instr* in;
    const Region* region;
    int64_t time, address;
    int32_t lane, lane_step, count, tile_lanes;
    int8_t size;
    Touch touch;
    bool overwrites = false;  // it changed what earlier visits saw, and so takes their place
    bool many = false;        // it stands for other lanes of the same site too
    int32_t next = 0;         // the visit before it to the same bytes

    int64_t end() const { return address + int64_t(count) * size; }
    // Whether the two have the same lanes wherever they overlap, given that they do at `at`.
    bool aligned(const Visit& other, int64_t at) const {
      return size == other.size && lane_step == other.lane_step && tile_lanes == other.tile_lanes &&
             lane_at(at) == other.lane_at(at);
    }
    int64_t lane_at(int64_t at) const { return lane + (at - address) / size * lane_step; }
  };
  struct Hull {
    int64_t low = INT64_MAX, high = 0;
    bool meets(const Hull& other) const { return low < other.high && other.low < high; }
    void widen(const Hull& other) {
      low = std::min(low, other.low), high = std::max(high, other.high);
    }
  };
  // The visits to one storage. They wait in `pending` until an access comes near them.
  struct Visits {
    const Storage* storage;
    Hull touched[3];
    std::vector<Visit> pending;
    std::vector<std::pair<size_t, Hull>> accesses;  // of those: where each begins, and its hull
    Intervals<int32_t> latest;                      // by address, an index into `chains_`
  };
  struct Moment {
    int64_t time, inserted_barrier;
  };
  struct Verdict {
    enum { fine, saved, racy, unknown } kind;
    Hazard hazard = Hazard::threads;
  };

  void forget();
  Visits& visits_to(const Storage* storage);
  void index(Visits& visits);
  bool follows_only_own_loads(const Visits& visits, std::span<const Visit> now, Hull hull) const;
  void link(int32_t& head, const Visit& visit);
  bool since(Fence kind, const Visit& visit) const { return fenced_[int(kind)] >= visit.time; }
  Verdict classify(const Visit& first, const Visit& second, int64_t at, bool whole_tile) const;
  void compare(const Visit& now, int32_t head, int64_t from, int64_t to, const char* content);
  void convict(const Visit& first, const Visit& now, int64_t at, Verdict verdict);
  bool may_have_duplicates(const Access& access);
  void find_duplicates(const Instr& in, const Access& access, const char* content);
  void taint_racy_reads(const Instr& in, Access& access);

  Program& p_;
  const bool tma_;
  int64_t time_ = 0, remembered_ = 0;
  int64_t fenced_[4] = {};  // by `Fence`: the time of the last access before the last such fence
  std::vector<std::vector<Moment>> turns_;  // by loop: the starts of its latest turns
  std::vector<Visits> storages_;
  size_t storages_used_ = 0;  // the others are kept for their capacity
  std::vector<Visit> chains_;

  // Of the access that is being watched.
  std::vector<Visit> now_;
  std::vector<Fault> faults_;
  std::vector<int64_t> hashed_;
  std::vector<std::pair<int64_t, const Run*>> by_address_;
  bool has_duplicates_ = false;
};

}  // namespace tw

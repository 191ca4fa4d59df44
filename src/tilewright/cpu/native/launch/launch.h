// One run of a kernel over its grid.
//
// The outcome is always that of running the programs one after another, however many threads
// there are: atomics wait for their turn, and a launch in which two programs touch the same byte
// is undone and run again on one thread.
#pragma once
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <unordered_map>

#include "ordering/touches.h"
#include "races/history.h"
#include "record/recorder.h"
#include "vm/program.h"

namespace tw {

// As Python's `Settings` packs it.
struct Settings {
  int64_t grid[3];
  int64_t threads;
  int64_t resident;         // how many programs the GPU can keep alive at once
  int64_t max_steps;        // loop turns in one program
  int64_t origin;           // the number that marks give to site 0
  int64_t order;            // 0 runs the programs in order, 1 in reverse, and others scatter them
  int64_t undoable;         // keep what `undo` needs
  int64_t watch_finite;     // look for the first NaN or infinity
  int64_t per_lane;         // take no shortcut, so that tests can check the shortcuts
  int64_t wild_uses;        // what the kernel does through addresses that it makes from integers
  int64_t rewindable;       // keep enough for `undo` to let the launch run again
  int64_t program_threads;  // of one program on the GPU. If 0, races between them are not sought
  int64_t tma;              // descriptors use TMA, and are not plain pointers
  int64_t poison;           // if not 0, unwritten memory gives the pattern of this number
  int64_t ordered;          // its accesses are compared with those of other launches and ops
  int64_t stream;
  int64_t dependent;  // it may start before the launch ahead of it has ended
  int64_t warp_size;
  int64_t batch;  // if not 0, each program of the code stands for this many along axis 0
};

struct Tensor {
  int64_t storage_address, storage_bytes, itemsize;
  std::vector<View::Dim> dims;
};

enum class Pass {
  footprints,  // on all threads at first: does any byte have two programs?
  history,     // if so: which accesses to those bytes are unordered?
  racy_reads,  // if reads are among them: are their values used?
};

class Launch {
 public:
  Launch(const Code& code, const Settings& settings);
  // `tensor` is null for a number, and for an address that was passed as one. `store` is the first
  // site that stores through the argument, or -1.
  void add_argument(int64_t bits, uint32_t uses, int32_t store, const Tensor* tensor);
  // The first pass. Returns whether `examine`, which may take far longer, has anything to do.
  bool scan();
  void examine();
  void stop();
  void undo();
  // Hands the accesses of a launch that is not undone to the ordering.
  void commit();

  // For programs.
  Region* region_holding(int64_t address);
  bool in_some_view(int64_t address, int64_t bytes) const;
  void wait_for_turn(int worker);
  void mark_all_incomplete() { all_incomplete_ = true; }
  bool can_print(int64_t program) const { return program <= last_printing_; }
  void print(Printed line);
  // Null unless accesses are to be noted.
  Touches* touches(int worker) { return noting_ ? &touches_[worker] : nullptr; }

  struct Argument {
    int64_t bits;
    Region* region;
  };
  const Code& code;
  const Settings settings;
  const int64_t width, total;       // programs of the code: along axis 0, and in all
  std::vector<Argument> arguments;  // the parameters, and then the tensors that tables list
  std::unordered_map<int64_t, Region*> listed;  // by the address of a word in a table
  std::deque<Storage> storages;
  Pass pass = Pass::footprints;
  std::unique_ptr<History> history;
  // Loads that race with another thread of their program, by program and site. The first pass
  // finds them, and later ones taint them.
  std::map<std::pair<int64_t, int32_t>, Intervals<LaneRace>> lane_reads;
  bool lane_reads_tainted = false;
  AcceptedFaults accepted;
  std::unique_ptr<Recorder> recorder;  // if the launch is traced
  bool cooperative = false;  // programs may wait for each other, so they take turns on one thread
  bool updates_may_be_late = false;  // there are several threads, and no unwritten value to meet
  int64_t changes = 0;               // writes so far that changed memory which such programs poll
  std::atomic<bool> stopped = false, out_of_memory = false;
  std::atomic<bool> unwritten_index = false;  // a load's address or mask is of unwritten values
  std::atomic<bool> needs_threads = false;  // lanes conflict, and only the compiled kernel can tell
  // Some program of a dependent launch has waited, and has done so before it signalled.
  std::atomic<bool> has_waited = false, waits_first = false;
  std::atomic<int64_t> done = 0;
  int64_t most_alive = 0;  // programs at once, if they take turns

  std::map<decltype(Fault().key()), Fault> faults;
  std::multimap<int64_t, Printed> printed;  // by program
  bool races_cut = false;                   // a storage that has a race was not examined to its end
  // Whether a run in batches has met what only single programs can explain.
  bool needs_programs() const {
    return settings.batch && (contested_ || needs_threads || unwritten_index || !faults.empty());
  }
  bool print_cut() const { return last_printing_ < total; }

 private:
  Storage& storage_at(int64_t address, int64_t bytes, std::shared_ptr<Allocation> allocation);
  void prepare(Storage& storage);
  bool move_windows(int64_t runs);
  void run_pass(Pass which);
  void work(int worker);
  void take_turns();
  int64_t program_at(int64_t position) const;
  // `earlier` holds the footprints of the thread's last programs, which are yet to be committed.
  void retire(Program& program, FootprintLog* earlier = nullptr);
  void commit(FootprintLog& log);

  std::deque<Region> regions_;
  std::unordered_map<int64_t, Storage*> storage_by_address_;
  std::unordered_map<const Storage*, Region*> whole_regions_;
  bool running_ = false, may_race_ = false, race_may_move_accesses_ = false, contested_ = false;
  std::atomic<bool> all_incomplete_ = false;
  int64_t order_stride_ = 1;

  std::mutex lock_;  // guards the tables above, the results, and the hand-out of programs
  std::condition_variable turn_passed_;
  int64_t next_position_ = 0;
  std::atomic<int64_t> shares_taken_ = 0;
  struct alignas(64) Worker {
    int64_t position = INT64_MAX;  // where its current share of programs begins
    bool has_turn = false;
    std::chrono::nanoseconds waited{};  // for its turn
  };
  std::vector<Worker> workers_;
  std::vector<Touches> touches_;  // by worker
  bool noting_ = false;
  std::atomic_flag committing_;
  std::atomic<int64_t> last_printing_ = INT64_MAX;
  int64_t printed_bytes_ = 0;
};

template <class Step>
bool guarded(Launch& launch, Step step) {
  fenv_t callers;  // which may tell the processor to flush subnormals
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  bool result = false;
  try {
    result = step();
  } catch (const std::exception&) {  // no memory, or no more threads
    launch.out_of_memory = true;
    launch.stop();
  }
  fesetenv(&callers);
  return result;
}

}  // namespace tw

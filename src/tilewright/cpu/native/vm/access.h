// Turns a tile of pointers and a mask into runs of memory that are safe to touch, and reports the
// lanes that are not.
#pragma once
#include "vm/program.h"

namespace tw {

// Whether a wrap has moved one lane of `pointer` from `exact` to `address`.
bool overflowed(const Program& p, const Value& pointer, const Region* region, int64_t address,
                Wide exact, int64_t size);

// The instruction's operands begin with the pointers and the mask. Its parameters are the element
// type, and the dimension and width of the vectors that hints let the GPU use.
class Access {
 public:
  // With `in_order`, the lanes of a run are neighbours in the tile too.
  Access(Program& p, const Instr& in, Touch touch, bool in_order);

  // For an instruction that moves no data: whether the corners of the tile prove it valid.
  static bool corners_suffice(const Program& p, const Instr& in);

  // The storage of all the runs, if they are sure to have the same one.
  Storage* only_storage() const {
    return pointer_.region && !pointer_.owners ? pointer_.region->storage : nullptr;
  }
  // Stores the lanes at `from`, which lie `lane_step` apart.
  void write(const Run& run, const char* from) const;
  // The taint that the access itself gives a loaded lane.
  uint32_t& suspect(int64_t lane);
  int64_t lane_at(const Run& run, int64_t address) const {
    return run.lane + (address - run.address) / size * lane_step;
  }

  const Shape& shape;
  const DType type;
  const int64_t size;  // of an element, in bytes
  std::vector<Run>& runs;
  int64_t lane_step = 1;         // between the lanes of a run
  int64_t covered = 0;           // lanes in all the runs
  std::vector<int32_t> dropped;  // live lanes that are in no run
  Plane taint;

 private:
  void add(int64_t address, int64_t lane, int64_t count, Region* region, bool stray);
  void find_runs(bool in_order);
  bool runs_keep_hint() const;
  void find_runs_by_lane();
  void check_hint(const int64_t* addresses, const uint8_t* live);
  bool is_valid(const Run& run) const;
  bool hull_is_valid() const;
  bool accepted(Reason reason) const;
  void sift_runs();
  void note_stray_lane(int64_t lane, Region* region);
  Fault& note(Reason reason, int64_t lane, int64_t address, const Region* region);

  Program& p_;
  const Instr& in_;
  const Value &pointer_, &mask_;
  const Touch touch_;
  uint32_t unwritten_causes_ = 0;  // the unwritten causes in a load's address or mask
  std::vector<Fault> faults_;
};

}  // namespace tw

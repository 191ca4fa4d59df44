// One program of a launch: its registers, where it is, and what it has done wrong.
#pragma once
#include <span>

#include "races/footprint.h"
#include "races/lanes.h"
#include "record/log.h"
#include "vm/code.h"
#include "vm/prefetch.h"
#include "vm/taint.h"
#include "vm/updates.h"

namespace tw {

class Launch;

// Lanes that lie side by side in memory.
struct Run {
  int64_t address;
  int32_t lane, count;
  Region* region;
  bool stray;  // executed, but already reported or the result of garbage: check it no further
};

struct Printed {
  int64_t program;
  int32_t site, operand;
  const Shape* shape;
  std::string lanes;  // separated by spaces
};

// Thrown to leave a program when its launch is over.
struct Stopped {};

class Program {
 public:
  enum class Status {
    running,
    finished,
    waiting,  // gave way in a loop that polls memory
    stuck,    // likewise, and nothing will change for it until another program writes
  };

  Program(Launch& launch, int worker);

  void start(int64_t program);
  Status resume();
  // Runs the combiner that follows `enter` on `count` lanes, and returns what it yields.
  std::vector<Value> combine(const Instr& enter, std::span<const Value> lists, int64_t count);

  const Value& operand(const Instr& in, int i) const { return registers[in.operands[i]]; }
  DType operand_type(const Instr& in, int i) const { return code.registers[in.operands[i]].type; }
  const Shape& operand_shape(const Instr& in, int i) const { return shape_of(in.operands[i]); }
  DType type(const Instr& in) const { return code.registers[in.results[0]].type; }
  const Shape& shape(const Instr& in) const { return shape_of(in.results[0]); }
  const Shape& shape_of(int32_t reg) const {
    const Shape* fixed = code.registers[reg].shape;
    return fixed ? *fixed : combiner_shape_;
  }
  void set(const Instr& in, Value&& value) { registers[in.results[0]] = std::move(value); }

  // Only a move has a result that is also its operand, so any other can be made where it will stay.
  template <class Make>
  Value& emplace(const Instr& in, Make make) {
    Value& out = registers[in.results[0]];
    out.drop_planes();
    return *new (&out) Value(make());
  }

  // A fault of lanes that touch no memory, and so are in no log. A traced launch lists them.
  Fault lane_fault(Reason reason, const Instr& in) const;
  void report(Fault fault);
  bool has_reported(int32_t site) const;
  // Reports the causes in `bits`, whose value has reached `sink`.
  void use(uint32_t bits, const Instr& in, Sink sink);
  // Whatever the program does next is a symptom of a fault that has been reported.
  void mute();
  // Waits until all earlier programs have ended, and applies the updates.
  void take_turn();
  void count_step(const Instr& loop);

  Launch& launch;
  const Code& code;
  const int worker;
  int64_t id = 0;
  int32_t coordinates[3] = {};
  std::vector<Value> registers;
  const Instr* next = nullptr;
  Status status = Status::running;

  Causes causes;
  std::vector<Fault> faults;
  FootprintLog footprint;
  LaneLog lanes;
  Prefetcher prefetcher;
  Updates updates;        // of earlier programs on its thread too
  bool is_early = false;  // its launch is a dependent one, and it has not yet waited
  bool has_signalled = false;
  bool in_combiner = false;
  uint32_t branch_taint = 0;  // of the conditions that a combiner has branched on
  const Instr* waiting_at = nullptr;
  std::vector<std::pair<const Instr*, int64_t>> changes_seen;  // by each while loop

  // Scratch space of single instructions, kept for its capacity.
  std::vector<Run> runs, spare_runs;
  std::vector<Value> spare_values;
  std::vector<Link> links;

  Log log;  // stays empty unless the launch is traced

 private:
  void run_invariant(const Instr& in);

  std::vector<uint8_t> hoisted_;  // by register: holds what every program would put there
  Shape combiner_shape_;
  int64_t steps_ = 0;
  bool muted_ = false;
};

}  // namespace tw

#include "vm/program.h"

#include "launch/launch.h"

namespace tw {

Program::Program(Launch& launch, int worker)
    : launch(launch), code(launch.code), worker(worker), causes(launch.accepted), lanes(*this) {
  hoisted_.assign(code.registers.size(), true);
  for (const Instr& in : code.instrs)
    for (const int32_t reg : in.results) hoisted_[reg] = false;
  registers.reserve(code.registers.size());
  for (const Register& reg : code.registers) registers.emplace_back(reg.bits);
  for (size_t i = 0; i < code.parameters.size(); i++) {
    registers[code.parameters[i]].base = launch.arguments[i].bits;
    registers[code.parameters[i]].region = launch.arguments[i].region;
  }
}

void Program::start(int64_t program) {
  const int64_t width = launch.width, height = launch.settings.grid[1];
  id = program;
  coordinates[0] = id % width;
  coordinates[1] = id / width % height;
  coordinates[2] = id / width / height;

  next = code.instrs.data();
  causes.clear();
  changes_seen.clear();
  lanes.start();
  steps_ = 0;
  muted_ = has_signalled = false;
  is_early = launch.settings.dependent;
  if (launch.recorder) launch.recorder->begin(id, log);
}

// A thread keeps such a result from one program to the next, if nothing about it needs reporting.
void Program::run_invariant(const Instr& in) {
  in.run(*this, in);
  bool hoisted = faults.empty() && !muted_ && !registers[in.results[0]].shadowed() &&
                 !launch.settings.per_lane;
  for (const int32_t reg : in.operands) hoisted &= hoisted_[reg];
  if (const Region* source = in.loads ? operand(in, 0).region : nullptr)
    hoisted &= !source->storage->changes() && !launch.settings.dependent;
  hoisted_[in.results[0]] = hoisted;
}

Program::Status Program::resume() {
  for (status = Status::running; status == Status::running;) {
    const Instr& in = *next++;
    if (in.flags & kInvariant) {
      if (!hoisted_[in.results[0]]) run_invariant(in);
      continue;
    }
    prefetcher.step();
    in.run(*this, in);
    for (const int32_t reg : in.dying) registers[reg].drop_planes();
  }
  return status;
}

std::vector<Value> Program::combine(const Instr& enter, std::span<const Value> lists,
                                    int64_t count) {
  const Instr& leave = code.instrs[enter.params[0]];
  const int64_t at_once = enter.flags & kPerLane ? 1 : count;
  auto type_of = [&](int32_t reg) { return code.registers[reg].type; };
  std::vector<std::vector<Value>> parts(leave.results.size());
  combiner_shape_ = Shape::line(at_once);
  in_combiner = true;
  for (int32_t lane = 0; lane < count; lane += at_once) {
    if (launch.stopped) throw Stopped{};
    for (size_t i = 0; i < lists.size(); i++)
      registers[enter.results[i]] =
          from_list(at_once == count ? lists[i] : take(lists[i], &lane, 1),
                    type_of(enter.results[i]), combiner_shape_);
    branch_taint = 0;
    next = &enter + 1;
    resume();
    for (size_t i = 0; i < parts.size(); i++) {
      Value yielded = operand(leave, i);
      if (branch_taint) {
        yielded.taint = merge_taint(yielded.taint, repeat(&branch_taint, 4, {}, 0), {});
        yielded.defined = {};
      }
      parts[i].push_back(to_list(yielded, operand_type(leave, i), combiner_shape_));
    }
  }
  in_combiner = false;
  status = Status::running;
  std::vector<Value> yielded;
  for (size_t i = 0; i < parts.size(); i++) {
    // Joining in pairs keeps the copying to n log n.
    for (int64_t span = 1; span < int64_t(parts[i].size()); span *= 2)
      for (int64_t at = 0; at + span < count; at += 2 * span)
        parts[i][at] = concat(parts[i][at], span, std::exchange(parts[i][at + span], Value()),
                              std::min(span, count - at - span), operand_type(leave, i));
    yielded.push_back(std::move(parts[i][0]));
  }
  return yielded;
}

Fault Program::lane_fault(Reason reason, const Instr& in) const {
  Fault fault{reason, in.site};
  if (launch.recorder) fault.listed.emplace();
  return fault;
}

void Program::report(Fault fault) {
  fault.program = id;
  if (!muted_) among(faults, fault);
}

bool Program::has_reported(int32_t site) const {
  return std::ranges::any_of(faults, [&](const Fault& fault) {
    return fault.site == site && fault.reason != Reason::reads_other_view &&
           fault.reason != Reason::no_other && !launch.accepted.contains({site, fault.reason});
  });
}

void Program::use(uint32_t bits, const Instr& in, Sink sink) {
  if (in.flags & kUnused) return;
  if (sink != Sink::store) bits &= ~causes.non_finite;
  for (bits &= kCauseBits; bits; bits &= bits - 1) {
    Fault fault = causes.lowest(bits);
    if (fault.reason == Reason::none) continue;
    if (fault.reason == Reason::unwritten && sink == Sink::store)
      fault.reason = Reason::unwritten_stored;
    fault.sink = sink;
    fault.sink_site = in.site;
    report(fault);
  }
}

void Program::mute() {
  muted_ = true;
  launch.mark_all_incomplete();
}

void Program::take_turn() {
  launch.wait_for_turn(worker);
  updates.apply();
}

void Program::count_step(const Instr& loop) {
  if (launch.stopped.load(std::memory_order_relaxed)) throw Stopped{};
  if (++steps_ <= launch.settings.max_steps) return;
  report({Reason::step_limit, loop.site});
  throw Stopped{};
}

}  // namespace tw

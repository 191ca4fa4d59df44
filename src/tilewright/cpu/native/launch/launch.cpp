#include "launch/launch.h"

#include <numeric>
#include <thread>

#include "launch/task.h"

namespace tw {
namespace {

constexpr int64_t kMaxPrintedBytes = 4 << 20, kPageBytes = 4096;

constexpr int64_t kFirstWindowRuns = 1 << 14, kMaxWindowRuns = 1 << 18;

bool is_race(Reason reason) {
  return reason == Reason::racy_write || reason == Reason::racy_read ||
         reason == Reason::racy_write_after_read;
}

bool may_wait(uint32_t uses) { return uses & kPolls && uses & (kWrites | kUpdates); }

}  // namespace

Launch::Launch(const Code& code, const Settings& settings)
    : code(code),
      settings(settings),
      width(settings.batch ? (settings.grid[0] - 1) / settings.batch + 1 : settings.grid[0]),
      total(width * settings.grid[1] * settings.grid[2]) {
  if (settings.dependent || code.signals) expects_overlap = true;
  if (settings.order < 2) return;
  // Near a golden section of the grid, so that neighbours in time are far apart.
  order_stride_ = total * 0.382 + settings.order;
  while (std::gcd(order_stride_, total) != 1) order_stride_++;
}

int64_t Launch::program_at(int64_t position) const {
  if (settings.order < 2) return settings.order ? total - 1 - position : position;
  return (Wide(position) * order_stride_ + total / settings.order) % total;
}

Storage& Launch::storage_at(int64_t address, int64_t bytes,
                            std::shared_ptr<Allocation> allocation) {
  Storage*& known = storage_by_address_[address];
  if (known && known->size_bytes == bytes) return *known;
  known = &storages.emplace_back(address, bytes, std::move(allocation));
  known->uses = settings.wild_uses;
  if (running_) prepare(*known);
  return *known;
}

void Launch::add_argument(int64_t bits, uint32_t uses, int32_t store, const Tensor* tensor) {
  Region* region = nullptr;
  if (tensor) {
    std::unique_lock guard(allocation_lock());
    auto allocation = find_allocation(tensor->storage_address);
    guard.unlock();
    Storage& storage = storage_at(tensor->storage_address, tensor->storage_bytes, allocation);
    const View view(bits, tensor->itemsize, tensor->dims);
    region = &regions_.emplace_back(Region{&storage, view, bits, int(arguments.size())});
  } else if (code.registers[code.parameters[arguments.size()]].type == DType::ptr) {
    region = region_holding(bits);
  }
  if (region) region->storage->uses |= uses;
  if (region && store >= 0) region->storage->intended_store = settings.origin + store;
  arguments.push_back({bits, region});
}

Region* Launch::region_holding(int64_t address) {
  std::unique_lock table(allocation_lock());
  auto allocation = find_allocation(address);
  if (!allocation)
    allocation = find_allocation(uint64_t(address) - 1);  // the end of a tensor is its own
  table.unlock();
  const std::lock_guard guard(lock_);
  Storage* storage = nullptr;
  if (allocation) storage = &storage_at(allocation->address, allocation->size_bytes, allocation);
  for (const Argument& argument : arguments)
    if (!storage && argument.region && argument.region->storage->holds(address, 1))
      storage = argument.region->storage;
  if (!storage) return nullptr;
  Region*& region = whole_regions_[storage];
  if (!region) {
    const View all(storage->address, storage->size_bytes, {});
    region = &regions_.emplace_back(Region{storage, all, storage->address, -1});
  }
  return region;
}

bool Launch::in_some_view(int64_t address, int64_t bytes) const {
  return std::any_of(arguments.begin(), arguments.begin() + code.parameters.size(),
                     [&](const Argument& argument) {
                       return argument.region && argument.region->view.contains(address, bytes);
                     });
}

void Launch::prepare(Storage& storage) {
  if ((total > 1 || settings.undoable) && may_conflict(storage.uses))
    storage.footprint = std::make_unique<Storage::Footprint>(storage.size_bytes);
  // Memory that is only written ends the same when the launch runs again, unless a race can change
  // which parts are written.
  const bool feeds_back = storage.uses & (kReads | kUpdates) || race_may_move_accesses_;
  if (storage.changes() &&
      (settings.undoable || ((may_race_ || settings.rewindable) && feeds_back)))
    storage.keep_old_bytes();
  // Atomics come in short runs, so a storage that they may well cover is quicker to keep whole.
  if (!settings.undoable && !may_conflict(storage.uses) && storage.size_bytes / kPageBytes < total)
    storage.before_write(0, storage.size_bytes);
}

bool Launch::scan() {
  auto any = [&](bool (*test)(uint32_t)) {
    return test(settings.wild_uses) || std::ranges::any_of(storages, test, &Storage::uses);
  };
  if (!total) return false;
  may_race_ = (total > 1 || settings.program_threads) && any(may_conflict);
  race_may_move_accesses_ =
      any([](uint32_t uses) { return may_conflict(uses) && uses & kReads; }) &&
      any([](uint32_t uses) { return uses & kAddressing && uses & (kWrites | kUpdates); });
  cooperative = any(may_wait);
  for (Storage& storage : storages) prepare(storage);
  running_ = true;

  run_pass(Pass::footprints);
  return !settings.batch && (contested_ || !lane_reads.empty());
}

void Launch::examine() {
  if (settings.batch ? needs_programs() : needs_threads && settings.rewindable)
    return;  // the caller will run it again
  if (contested_ && race_may_move_accesses_ && workers_.size() > 1 && !stopped) {
    // Which bytes the threads touched depended on their timing.
    for (Storage& storage : storages)
      if (storage.footprint)
        storage.footprint = std::make_unique<Storage::Footprint>(storage.size_bytes);
    run_pass(Pass::footprints);
  }
  for (int64_t runs = kFirstWindowRuns; contested_ && !stopped && move_windows(runs);
       runs = std::min(4 * runs, kMaxWindowRuns)) {
    history = std::make_unique<History>();
    run_pass(Pass::history);
    if (history->has_racy_reads() && !stopped) run_pass(Pass::racy_reads);
  }
  if (!lane_reads.empty() && !stopped && !lane_reads_tainted) {
    history.reset();
    run_pass(Pass::racy_reads);
  }
  // Races that were left unexamined may have read what was not yet written.
  all_incomplete_ = all_incomplete_ || races_cut;
  if (all_incomplete_ || stopped)
    for (Storage& storage : storages) storage.incomplete = true;
}

// History is expensive, so a storage with very many separate contested runs is examined a window at
// a time, until one shows a race. Returns whether any window is left.
bool Launch::move_windows(int64_t runs) {
  bool any = false;
  for (Storage& storage : storages) {
    if (!storage.footprint) continue;
    Storage::Footprint& footprint = *storage.footprint;
    const int64_t size = storage.size_bytes;
    int64_t at = footprint.window_begin =
        footprint.contested.find(footprint.window_end, size, true);
    const bool convicted = std::ranges::any_of(faults, [&](const auto& entry) {
      const Fault& fault = entry.second;
      return is_race(fault.reason) && fault.region->storage == &storage &&
             !accepted.contains({fault.site, fault.reason});
    });
    races_cut |= convicted && at < size;
    for (int64_t i = 0; i < runs && at < size && !convicted; i++)
      at = footprint.contested.find(footprint.contested.find(at, size, false), size, true);
    footprint.window_end = at;
    any |= footprint.window_begin < at;
  }
  return any;
}

void Launch::run_pass(Pass which) {
  const bool first = workers_.empty();
  if (!first) {
    undo();
    std::erase_if(faults, [](const auto& entry) {
      const Reason reason = entry.second.reason;  // only a pass with history finds these again
      return !is_race(reason) && reason != Reason::volatile_poll &&
             reason != Reason::missing_barrier_before_release;
    });
    printed.clear();
    printed_bytes_ = 0;
    last_printing_ = INT64_MAX;
  }
  if (recorder) recorder->clear();
  pass = which;
  lane_reads_tainted = which != Pass::footprints;
  if (which == Pass::footprints) lane_reads.clear();
  done = next_position_ = 0;
  workers_.assign(first && !cooperative ? settings.threads : 1, {});
  if ((noting_ = settings.ordered && which == Pass::footprints))
    touches_ = std::vector<Touches>(workers_.size());
  updates_may_be_late = workers_.size() > 1 && !settings.wild_uses &&
                        std::ranges::none_of(storages, [](const Storage& storage) {
                          return storage.uses & (kReads | kUpdates) && storage.has_marks();
                        });
  if (cooperative) return take_turns();
  std::deque<Task> helpers;
  for (size_t worker = 1; worker < workers_.size(); worker++)
    helpers.emplace_back([this, worker] { work(worker); });
  work(0);
}

void Launch::undo() {
  all_incomplete_ = false;
  for (Storage& storage : storages) storage.undo();
}

void Launch::commit() {
  if (touches_.empty()) return;
  const Stamp stamp{.stream = settings.stream, .place = int32_t(settings.origin)};
  for (size_t worker = 1; worker < touches_.size(); worker++) touches_[0].add(touches_[worker]);
  std::vector<Touched> accesses = touches_[0].take(stamp);
  submit(stamp, accesses, !settings.dependent || waits_first);
}

void Launch::stop() {
  const std::lock_guard guard(lock_);
  stopped = true;
  turn_passed_.notify_all();
}

void Launch::commit(FootprintLog& log) {
  if (log.empty()) return;
  // Held for a few dozen nanoseconds, which is too short to be worth sleeping on.
  for (int tries = 0; committing_.test_and_set(std::memory_order_acquire); tries++)
    if (tries > 200) std::this_thread::yield();
  const std::unique_ptr<std::atomic_flag, void (*)(std::atomic_flag*)> release(
      &committing_, [](std::atomic_flag* flag) { flag->clear(std::memory_order_release); });
  if (log.commit()) contested_ = true;
}

void Launch::retire(Program& program, FootprintLog* earlier) {
  if (recorder) recorder->end(program.id, program.log);
  if (!earlier) {
    commit(program.footprint);
  } else if (!earlier->append(program.footprint)) {
    commit(*earlier);
    std::swap(*earlier, program.footprint);
  }
  if (pass == Pass::history) history->order.finish(program.id);
  if (program.faults.empty() && program.lanes.racy_reads.empty()) return;
  const std::lock_guard guard(lock_);
  for (auto& [site, reads] : program.lanes.racy_reads)
    lane_reads[{program.id, site}] = std::move(reads);
  for (Fault& fault : program.faults) {
    const auto [known, is_new] = faults.emplace(fault.key(), fault);
    if (is_new) continue;
    fault.programs = known->second.programs = std::min(known->second.programs + 1, total);
    if (fault.program < known->second.program) known->second = fault;
  }
  program.faults.clear();
}

// Keeps the output of the first programs, whichever threads ran them.
void Launch::print(Printed line) {
  const std::lock_guard guard(lock_);
  if (!can_print(line.program)) return;
  auto cost = [](const Printed& entry) { return int64_t(entry.lanes.size()) + 16; };
  printed_bytes_ += cost(line);
  printed.emplace(line.program, std::move(line));
  while (printed_bytes_ > kMaxPrintedBytes) {
    const auto last = std::prev(printed.end());
    last_printing_ = last->first - 1;
    printed_bytes_ -= cost(last->second);
    printed.erase(last);
  }
}

}  // namespace tw

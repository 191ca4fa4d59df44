#include "races/lanes.h"

#include <bit>
#include <cstring>
#include <ranges>

#include "launch/launch.h"
#include "vm/monitors.h"

namespace tw {
namespace {

// Past this many runs with no barrier, a program forgets them, which bounds its memory.
constexpr int64_t kMaxRemembered = 1 << 18;
constexpr int kLanesOfOneSite = 4;  // that are told apart at one address
constexpr size_t kMaxPrefetchTurns = 32;

constexpr bool conflict(Touch a, Touch b) { return a != b || a == Touch::write; }

const char* memory_at(int64_t address) { return reinterpret_cast<const char*>(address); }

}  // namespace

LaneLog::LaneLog(Program& p) : p_(p), tma_(p.launch.settings.tma && p.code.has_descriptors) {}

void LaneLog::start() {
  forget();
  racy_reads.clear();
}

void LaneLog::forget() {
  storages_used_ = remembered_ = 0;
  chains_.resize(1);  // so that 0 can end a chain
}

void LaneLog::fence(Fence kind) {
  fenced_[int(kind)] = time_;
  if (kind == Fence::barrier && !tma_) forget();  // a barrier alone does not order TMA
}

void LaneLog::begin_turn(size_t loop, bool entering) {
  if (turns_.size() <= loop) turns_.resize(loop + 1);
  std::vector<Moment>& turns = turns_[loop];
  if (entering) turns.clear();
  if (turns.size() > kMaxPrefetchTurns) turns.erase(turns.begin());
  turns.push_back({time_, fenced_[int(Fence::inserted_barrier)]});
}

LaneLog::Visits& LaneLog::visits_to(const Storage* storage) {
  for (size_t i = 0; i < storages_used_; i++)
    if (storages_[i].storage == storage) return storages_[i];
  if (storages_used_ == storages_.size()) storages_.emplace_back();
  Visits& visits = storages_[storages_used_++];
  visits.storage = storage;
  std::ranges::fill(visits.touched, Hull());
  visits.pending.clear();
  visits.accesses.clear();
  visits.latest.clear();
  return visits;
}

void LaneLog::index(Visits& visits) {
  for (const Visit& visit : visits.pending)
    visits.latest.update(visit.address, visit.end(), [&](int64_t from, int64_t, int32_t& head) {
      // Chains share their tails, so one that changes is made anew.
      const int32_t old = std::exchange(head, 0);
      int lanes = 1;
      bool many = false;
      for (int32_t at = old; at; at = chains_[at].next) {
        const Visit kept = chains_[at];
        if (visit.overwrites && kept.time < visit.time) continue;
        if (kept.in == visit.in && kept.lane_step == visit.lane_step &&
            kept.lane_at(from) == visit.lane_at(from)) {
          many |= kept.many;
        } else if (kept.in == visit.in && ++lanes > kLanesOfOneSite) {
          many = true;
        } else {
          link(head, kept);
        }
      }
      link(head, visit);
      chains_.back().many = many;
    });
  visits.pending.clear();
  visits.accesses.clear();
}

void LaneLog::link(int32_t& head, const Visit& visit) {
  chains_.push_back(visit);
  chains_.back().next = std::exchange(head, chains_.size() - 1);
  remembered_++;
}

// With `whole_tile`, the lanes of the two are the same wherever they overlap, and the verdict must
// hold for them all.
LaneLog::Verdict LaneLog::classify(const Visit& first, const Visit& second, int64_t at,
                                   bool whole_tile) const {
  const Instr &a = *first.in, &b = *second.in;
  const bool a_is_tma = tma_ && a.flags & kDescriptor, b_is_tma = tma_ && b.flags & kDescriptor;
  if (a.flags & b.flags & kAtomic) return {Verdict::fine};
  if (a_is_tma && first.touch == Touch::read) return {Verdict::fine};  // every thread waited for it
  if (a_is_tma && !p_.code.has_threads) return {Verdict::unknown};
  if (a_is_tma && !since(Fence::tma_wait, first)) return {Verdict::racy, Hazard::tma_store};
  if (!a_is_tma && b_is_tma && first.touch != Touch::read && !since(Fence::proxy, first))
    return {Verdict::racy, Hazard::proxy};
  if (since(Fence::barrier, first)) return {Verdict::fine};

  const int64_t lane_a = first.lane_at(at), lane_b = second.lane_at(at);
  const bool same_lane = !first.many && first.tile_lanes == second.tile_lanes && lane_a == lane_b;
  // A value must have been loaded before what is computed from it can be written.
  const bool dependent = std::ranges::any_of(b.dependences, [&](const Dependence& dependence) {
    if (dependence.site != a.site) return false;
    if (first.many) return std::ranges::all_of(dependence.bits, [](int bit) { return bit < 0; });
    return whole_tile ? dependence.lanewise() : dependence.holds(lane_a, lane_b);
  });
  // Lanes that count into one bin lose each other's counts, in whatever order they run.
  const bool own_update = std::ranges::count(b.dependences, a.site, &Dependence::site);
  if (has_duplicates_ && b.flags & kIndirect && own_update && !dependent) return {Verdict::racy};
  // The first thread makes every write of a scalar.
  const bool both_write = first.touch != Touch::read && second.touch != Touch::read;
  if (both_write && first.tile_lanes == 1 && second.tile_lanes == 1) return {Verdict::fine};
  if (&a == &b && same_lane && !a_is_tma) return {Verdict::fine};
  if (!p_.code.has_threads) {
    // A tile with fewer lanes than the program has threads is loaded by several warps.
    const bool one_copy =
        first.tile_lanes >= p_.launch.settings.program_threads || a.flags & kKeepsLanes;
    return {dependent && one_copy ? Verdict::fine : Verdict::unknown};
  }

  int64_t inserted_barrier = fenced_[int(Fence::inserted_barrier)];
  if (const size_t ahead = b.threads.prefetch_turns) {
    // The load was issued before this turn began, or else before the loop did.
    const std::vector<Moment>& turns = turns_[b.threads.loop];
    const Moment issued = turns[turns.size() > ahead + 1 ? turns.size() - ahead : 0];
    if (first.time > issued.time) return {Verdict::racy, Hazard::prefetch};
    inserted_barrier = issued.inserted_barrier;
  }
  const bool replicated = a.threads.replicated || b.threads.replicated;
  const bool intended = dependent || (same_lane && !replicated);
  if (inserted_barrier >= first.time) return {intended ? Verdict::fine : Verdict::saved};
  if (replicated)
    return {Verdict::racy, intended || same_lane ? Hazard::replicas : Hazard::threads};
  if (intended && (dependent || !a.threads.known || !b.threads.known)) return {Verdict::fine};
  if (!a.threads.known || !b.threads.known) return {Verdict::saved};
  if (first.many) return {Verdict::racy};
  const int64_t thread_a = a.threads.owner(lane_a), thread_b = b.threads.owner(lane_b);
  if (whole_tile ? a.threads.bases == b.threads.bases : thread_a == thread_b)
    return {same_lane ? Verdict::fine : Verdict::saved};
  // A warp's threads keep in step, so its load comes before its later write. A store gets no such
  // grace: the assembler moves a thread's later accesses ahead of it, if their addresses differ.
  const int64_t warp_size = p_.launch.settings.warp_size;
  const bool one_warp = thread_a / warp_size == thread_b / warp_size;
  return {one_warp && first.touch == Touch::read ? Verdict::saved : Verdict::racy};
}

void LaneLog::convict(const Visit& first, const Visit& now, int64_t at, Verdict verdict) {
  if (verdict.kind == Verdict::unknown) {
    p_.launch.needs_threads.store(true, std::memory_order_relaxed);
  } else if (verdict.kind == Verdict::saved ||
             (first.touch != Touch::read && now.touch != Touch::read)) {
    const Reason reason =
        verdict.kind == Verdict::saved ? Reason::saved_by_compiler : Reason::missing_barrier;
    Fault& fault =
        among(faults_, {reason, now.in->site, first.in->site, now.region, int64_t(verdict.hazard)});
    if (!fault.lanes || fault.last_lane != now.lane_at(at)) fault.add_lane(now.lane_at(at), at);
  } else if (p_.launch.pass == Pass::footprints) {
    const bool read_first = first.touch == Touch::read;
    const Reason reason = !read_first       ? Reason::missing_barrier
                          : has_duplicates_ ? Reason::lost_update
                                            : Reason::missing_barrier_after_read;
    racy_reads[(read_first ? first : now).in->site].assign(
        at, at + now.size, {reason, (read_first ? now : first).in->site, verdict.hazard});
  }
}

// Compares the part [from, to) of `now` with the chain at `head`.
void LaneLog::compare(const Visit& now, int32_t head, int64_t from, int64_t to,
                      const char* content) {
  from -= (from - now.address) % now.size;
  bool ordered = true;
  for (int32_t i = head; i && ordered; i = chains_[i].next) {
    const Visit& first = chains_[i];
    if (!conflict(first.touch, now.touch)) continue;
    ordered = since(Fence::barrier, first) || first.aligned(now, from);
    ordered = ordered && classify(first, now, from, true).kind == Verdict::fine;
  }
  if (ordered) return;
  const Storage& storage = *now.region->storage;
  for (int64_t at = from; at < to; at += now.size) {
    // No order matters to a store that changes nothing.
    if (content && !memcmp(memory_at(at), content + now.lane_at(at) * now.size, now.size) &&
        !storage.marked(at - storage.address, at - storage.address + now.size))
      continue;
    // The stores of a chain all wrote one value, so a later access needs to follow only one.
    const Visit* store = nullptr;
    Verdict best{Verdict::unknown};
    for (int32_t i = head; i; i = chains_[i].next) {
      const Visit& first = chains_[i];
      if (!conflict(first.touch, now.touch)) continue;
      const Verdict verdict = classify(first, now, std::max(at, first.address), false);
      if (now.touch == Touch::read && first.touch == Touch::write) {
        if (!store || verdict.kind < best.kind) store = &first, best = verdict;
      } else if (verdict.kind != Verdict::fine) {
        convict(first, now, at, verdict);
      }
    }
    if (store && best.kind != Verdict::fine) convict(*store, now, at, best);
    if (p_.launch.needs_threads.load(std::memory_order_relaxed)) return;
  }
}

// The quick way for an update in place, which needs no index: whether a few accesses are pending,
// and `now` meets none but loads of its own lanes that are in order.
bool LaneLog::follows_only_own_loads(const Visits& visits, std::span<const Visit> now,
                                     Hull hull) const {
  constexpr size_t kFewAccesses = 16;
  auto ascends = [](std::span<const Visit> runs) {
    auto back = [](const Visit& a, const Visit& b) { return a.end() > b.address; };
    return std::ranges::adjacent_find(runs, back) == runs.end();
  };
  if (!visits.latest.empty() || visits.accesses.size() > kFewAccesses || !ascends(now))
    return false;
  const Visit* end = visits.pending.data() + visits.pending.size();
  for (const auto& [first, near] : std::views::reverse(visits.accesses)) {
    const std::span<const Visit> earlier(visits.pending.data() + first, end);
    end = earlier.data();
    if (!hull.meets(near) || !conflict(earlier[0].touch, now[0].touch)) continue;
    if (!ascends(earlier)) return false;
    bool classified = false;
    for (auto a = earlier.begin(), b = now.begin(); a != earlier.end() && b != now.end();) {
      if (const int64_t at = std::max(a->address, b->address); at < std::min(a->end(), b->end())) {
        if (a->touch != Touch::read || !a->aligned(*b, at)) return false;
        if (!std::exchange(classified, true) && classify(*a, *b, at, true).kind != Verdict::fine)
          return false;
      }
      ++(a->end() < b->end() ? a : b);
    }
  }
  return true;
}

bool LaneLog::may_have_duplicates(const Access& access) {
  const auto& runs = access.runs;
  auto back = [&](const Run& a, const Run& b) {
    return a.address + a.count * access.size > b.address;
  };
  if (std::ranges::adjacent_find(runs, back) == runs.end()) return false;
  if (access.covered > 2 * int64_t(runs.size())) return true;
  // For a scatter, a table of addresses is quicker than a sort.
  const int bits = std::bit_width(uint64_t(access.covered)) + 1;
  hashed_.assign(size_t(1) << bits, 0);
  for (const Run& run : runs)
    for (int64_t i = 0, at = run.address; i < run.count; i++, at += access.size) {
      size_t slot = uint64_t(at) * 0x9e3779b97f4a7c15 >> (64 - bits);
      for (; hashed_[slot]; slot = (slot + 1) % hashed_.size())
        if (hashed_[slot] == at) return true;
      hashed_[slot] = at;
    }
  return false;
}

// Where lanes of one store give an element different values, any of them may win.
void LaneLog::find_duplicates(const Instr& in, const Access& access, const char* content) {
  const int64_t size = access.size;
  auto end_of = [&](const Run& run) { return run.address + run.count * size; };
  by_address_.clear();
  for (const Run& run : access.runs)
    if (!run.stray) by_address_.emplace_back(run.address, &run);
  std::ranges::sort(by_address_);
  const Run* before = nullptr;  // of the runs so far, the one that reaches furthest
  for (const auto& [address, run] : by_address_) {
    for (int64_t at = address; before && at < std::min(end_of(*before), end_of(*run)); at += size) {
      has_duplicates_ = true;
      const int64_t a = access.lane_at(*before, at), b = access.lane_at(*run, at);
      if (!memcmp(content + a * size, content + b * size, size)) continue;
      if (!p_.code.has_threads) return p_.launch.needs_threads.store(true);
      const bool one_thread = in.threads.known && in.threads.owner(a) == in.threads.owner(b);
      const Reason reason =
          one_thread ? Reason::duplicate_lanes_in_thread : Reason::duplicate_lanes;
      among(faults_, {reason, in.site, -1, run->region}).add_lane(b, at);
    }
    if (!before || end_of(*run) >= end_of(*before)) before = run;
  }
}

void LaneLog::taint_racy_reads(const Instr& in, Access& access) {
  const auto found = p_.launch.lane_reads.find({p_.id, in.site});
  if (found == p_.launch.lane_reads.end()) return;
  Suspects suspects;
  each_valid_run(access, [&](const Run& run, Storage&, int64_t begin, int64_t end) {
    found->second.visit(
        run.address, run.address + end - begin, [&](int64_t from, int64_t to, LaneRace race) {
          const Fault cause{race.reason, in.site, race.other_site, run.region, int(race.hazard)};
          each_lane(access, run, from, to,
                    [&](int64_t lane, int64_t at) { suspects.add(cause, lane, at); });
        });
  });
  suspects.taint(p_, access, ~0u);
}

bool LaneLog::needs_content(const Access& access) {
  if (!p_.launch.settings.program_threads) return false;
  Hull hull;
  for (const Run& run : access.runs)
    hull.widen({run.address, run.address + run.count * access.size});
  for (const Visits& visits : std::span(storages_.data(), storages_used_))
    for (const Hull& touched : visits.touched)
      if (hull.meets(touched)) return true;
  return may_have_duplicates(access);
}

void LaneLog::watch(const Instr& in, Access& access, Touch touch, const char* content) {
  if (!p_.launch.settings.program_threads) return;
  if (p_.launch.needs_threads.load(std::memory_order_relaxed)) return;
  if (touch == Touch::read && p_.launch.pass != Pass::footprints) taint_racy_reads(in, access);
  has_duplicates_ = false;
  if (touch == Touch::write && may_have_duplicates(access)) find_duplicates(in, access, content);
  if (remembered_ > kMaxRemembered) forget();
  time_++;
  const bool followed = in.flags & kFollowed;
  // Runs of one storage are taken together. Nearly always, that is all of them.
  for (auto first = access.runs.begin(), last = first;
       (followed || storages_used_) && first != access.runs.end(); first = last) {
    const Storage* storage = first->region->storage;
    Hull hull;
    for (; last != access.runs.end() && last->region->storage == storage; ++last)
      hull.widen({last->address, last->address + last->count * access.size});
    if (!may_conflict(storage->uses)) continue;
    Visits& visits = visits_to(storage);
    bool near = false;
    for (const Touch other : {Touch::read, Touch::write, Touch::update})
      near |= conflict(touch, other) && hull.meets(visits.touched[int(other)]);
    now_.clear();
    for (auto run = first; run != last && (near || followed); ++run)
      if (!run->stray)
        now_.push_back({&in, run->region, time_, run->address, run->lane, int32_t(access.lane_step),
                        run->count, int32_t(access.shape.lanes), int8_t(access.size), touch});
    if (now_.empty()) continue;
    if (near && !follows_only_own_loads(visits, now_, hull)) {
      index(visits);
      for (Visit& now : now_)
        visits.latest.visit(now.address, now.end(), [&](int64_t from, int64_t to, int32_t head) {
          compare(now, head, from, to, content);
          for (int64_t at = from; content && at < to && !now.overwrites; at += now.size)
            now.overwrites = memcmp(memory_at(at), content + now.lane_at(at) * now.size,
                                    std::min<int64_t>(now.size, to - at));
        });
    }
    if (!followed) continue;
    visits.accesses.emplace_back(visits.pending.size(), hull);
    visits.pending.insert(visits.pending.end(), now_.begin(), now_.end());
    remembered_ += now_.size();
    visits.touched[int(touch)].widen(hull);
  }
  for (const Fault& fault : faults_) p_.report(fault);
  faults_.clear();
}

void LaneLog::check_release(const Instr& in) {
  for (size_t i = 0; i < storages_used_; i++) {
    const Storage& storage = *storages_[i].storage;
    if (!storage.footprint) continue;
    index(storages_[i]);
    storages_[i].latest.visit(0, INT64_MAX, [&](int64_t from, int64_t to, int32_t head) {
      if (!storage.footprint->contested.any(from - storage.address, to - storage.address)) return;
      for (; head; head = chains_[head].next) {
        const Visit& store = chains_[head];
        // The first thread makes a scalar's stores and atomics.
        if (store.touch != Touch::write || store.tile_lanes == 1) continue;
        if (since(Fence::barrier, store) || since(Fence::inserted_barrier, store)) continue;
        if (!p_.code.has_threads) return p_.launch.needs_threads.store(true);
        for (int64_t at = from; at < to; at += store.size)
          if (store.in->threads.owner(store.lane_at(at)))
            return p_.report(
                {Reason::missing_barrier_before_release, in.site, store.in->site, store.region});
      }
    });
  }
}

}  // namespace tw

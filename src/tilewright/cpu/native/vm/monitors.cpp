#include "vm/monitors.h"

#include "launch/launch.h"

namespace tw {
namespace {

// Calls `action(run, storage, begin, end)`, with offsets into the storage, for each sound run.
template <class Action>
void each_sound_run(const Access& access, Action action) {
  for (const Run& run : access.runs) {
    if (run.astray) continue;
    Storage& storage = *run.region->storage;
    const int64_t begin = run.address - storage.address;
    action(run, storage, begin, begin + run.count * access.size);
  }
}

// Calls `action(lane, address)` for the elements of `run` that overlap the addresses [from, to).
template <class Action>
void each_lane(const Access& access, const Run& run, int64_t from, int64_t to, Action action) {
  for (int64_t at = from - (from - run.address) % access.size; at < to; at += access.size)
    action(access.lane_at(run, at), at);
}

// The fault like `wanted` among those of one instruction, which is added if it is new.
Fault& among(std::vector<Fault>& faults, const Fault& wanted) {
  const auto known = std::ranges::find(faults, wanted.other_site, &Fault::other_site);
  return known == faults.end() ? faults.emplace_back(wanted) : *known;
}

// Collects lanes for causes, so that each is complete before it gets its bit.
class Suspects {
 public:
  void add(const Fault& cause, int64_t lane, int64_t address) {
    auto group =
        std::ranges::find_if(groups_, [&](auto& g) { return g.first.key() == cause.key(); });
    if (group == groups_.end()) group = groups_.insert(group, {cause, {}});
    group->first.add_lane(lane, address);
    group->second.push_back(lane);
  }
  void taint(Program& p, Access& access, uint32_t keep) {
    for (const auto& [cause, lanes] : groups_) {
      const uint32_t bit = p.causes.add(cause);
      for (const int32_t lane : lanes) access.suspect(lane) = (access.suspect(lane) & keep) | bit;
    }
  }

 private:
  std::vector<std::pair<Fault, std::vector<int32_t>>> groups_;
};

// The addresses of the lanes that programs may synchronise on.
std::vector<int64_t> channels(const Access& access) {
  std::vector<int64_t> addresses;
  each_sound_run(access, [&](const Run& run, Storage& storage, int64_t, int64_t) {
    for (int64_t i = 0; i < run.count && storage.uses & kAcquires; i++)
      addresses.push_back(run.address + i * access.size);
  });
  return addresses;
}

void record_history(Program& p, const Instr& in, Access& access, Touch touch, const char* content) {
  History& history = *p.launch.history;
  const Accessor who{p.id, in.site};
  // A plain store is how a flag that others poll with volatile loads gets raised.
  const bool acquires = in.flags & kAcquire;
  const bool releases = in.flags & kRelease || (touch == Touch::write && p.code.polls_volatile);
  const auto addresses = acquires || releases ? channels(access) : std::vector<int64_t>();
  // A volatile load races with the store that it then acquires from.
  if (acquires && !(in.flags & kVolatile)) history.order.acquire(p.id, addresses);
  std::vector<Fault> clashes;
  each_sound_run(access, [&](const Run& run, Storage& storage, int64_t begin, int64_t end) {
    if (!storage.footprint) return;
    auto clash = [&](Accessor earlier, int64_t from, int64_t to) {
      Fault& fault = among(
          clashes, {Reason::racy_write, in.site, earlier.site, run.region, 0, earlier.program});
      each_lane(access, run, from, to, [&](int64_t lane, int64_t at) { fault.add_lane(lane, at); });
    };
    const Storage::Footprint& footprint = *storage.footprint;
    footprint.contested.each_run(
        std::max(begin, footprint.window_begin), std::min(end, footprint.window_end),
        [&](int64_t from, int64_t to) {
          const int64_t first = storage.address + from, last = storage.address + to;
          if (touch == Touch::read) history.read(who, first, last);
          else if (touch == Touch::update) history.update(who, first, last, clash);
          else
            history.write(who, first, last, content + run.lane * access.size + from - begin, clash);
        });
    // Another run of this store may hit the same bytes, and must be compared with what is there
    // then.
    if (touch == Touch::write) access.write(run, content + run.lane * access.size);
  });
  for (const Fault& fault : clashes) p.report(fault);
  if (acquires && in.flags & kVolatile) history.order.acquire(p.id, addresses);
  if (releases && !addresses.empty()) history.order.release(p.id, addresses, acquires);
}

void taint_racy_reads(Program& p, const Instr& in, Access& access) {
  const Intervals<RacyRead>* racy = p.launch.history->racy_reads({p.id, in.site});
  if (!racy) return;
  Suspects suspects;
  each_sound_run(access, [&](const Run& run, Storage&, int64_t begin, int64_t end) {
    racy->visit(run.address, run.address + end - begin, [&](int64_t from, int64_t to, auto& race) {
      if (in.flags & p.code.instrs[race.writer.site].flags & kAtomic) return;
      const Reason reason = in.flags & kVolatile && in.flags & kAcquire ? Reason::volatile_poll
                            : race.read_first ? Reason::racy_write_after_read
                                              : Reason::racy_read;
      const Fault cause{reason, in.site, race.writer.site, run.region, 0, race.writer.program};
      each_lane(access, run, from, to,
                [&](int64_t lane, int64_t at) { suspects.add(cause, lane, at); });
    });
  });
  // Memory that is unwritten because its writer has yet to run is this fault and no other.
  suspects.taint(p, access, ~(p.causes.unwritten | kComputedBit));
}

}  // namespace

void read_marks(Program& p, const Instr& in, Access& access) {
  Suspects suspects;
  each_sound_run(access, [&](const Run& run, Storage& storage, int64_t begin, int64_t end) {
    if (!storage.marked(begin, end)) return;
    storage.visit_marks(begin, end, [&](int64_t from, int64_t to, Mark mark) {
      const int32_t origin =
          kind_of(mark) == kUnwritten ? p.launch.settings.origin + in.site : origin_of(mark);
      const Fault cause{Reason::unwritten, in.site, -1, run.region, origin};
      each_lane(access, run, storage.address + from, storage.address + to,
                [&](int64_t lane, int64_t at) {
                  suspects.add(cause, lane, at);
                  if (kind_of(mark) == kComputed) access.suspect(lane) |= kComputedBit;
                });
    });
  });
  suspects.taint(p, access, ~0u);
}

void write_marks(Program& p, const Instr& in, const Access& access, const Plane& taint) {
  const bool any = all_bits(taint, access.shape) & p.causes.unwritten;
  const Plane lanes = any ? expand(taint, access.shape, access.shape.dims) : Plane();
  auto mark_for = [&](uint32_t bits) {
    if (!(bits & p.causes.unwritten) || bits & kFaultedBit) return Mark(0);
    const int32_t origin = p.causes.lowest(bits & p.causes.unwritten).detail;
    return make_mark(bits & kComputedBit ? kComputed : kCopied, origin);
  };
  for (const Run& run : access.runs) {
    Storage& storage = *run.region->storage;
    const int64_t begin = run.address - storage.address;
    storage.note_store(p.launch.settings.origin + in.site);
    if (!any) {
      storage.set_marks(begin, begin + run.count * access.size, 0);
      continue;
    }
    const uint32_t* bits = lanes.as<uint32_t>() + run.lane;
    for (int64_t i = 0, stop; i < run.count; i = stop) {
      for (stop = i + 1; stop < run.count && bits[stop] == bits[i];) stop++;
      storage.set_marks(begin + i * access.size, begin + stop * access.size, mark_for(bits[i]));
    }
  }
}

void watch_races(Program& p, const Instr& in, Access& access, Touch touch, const char* content) {
  switch (p.launch.pass) {
    case Pass::footprints:
      return each_sound_run(access, [&](const Run&, Storage& storage, int64_t begin, int64_t end) {
        if (storage.footprint) p.footprint.add(&storage, touch, begin, end);
      });
    case Pass::history: return record_history(p, in, access, touch, content);
    case Pass::racy_reads: return touch == Touch::read ? taint_racy_reads(p, in, access) : void();
  }
}

void watch_barriers(Program& p, const Instr& in, const Access& access, Touch touch) {
  if (touch == Touch::read && p.unfenced.empty()) return;
  std::vector<Fault> faults;
  each_sound_run(access, [&](const Run& run, Storage& storage, int64_t begin, int64_t end) {
    if (!storage.changes() || !(storage.uses & kReads)) return;
    const int64_t stop = run.address + end - begin;
    if (touch == Touch::write)
      return p.unfenced.assign(
          run.address, stop,
          {in.site, run.lane, int32_t(access.lane_step), run.address, access.shape.lanes});
    p.unfenced.visit(
        run.address, stop, [&](int64_t from, int64_t to, const Program::Stored& stored) {
          auto moved = [&](int64_t lane, int64_t at) {
            return stored.lanes != access.shape.lanes ||
                   lane != stored.lane + (at - stored.address) / access.size * stored.lane_step;
          };
          if (!moved(access.lane_at(run, from), from) &&
              !moved(access.lane_at(run, to - 1), to - 1))
            return;
          Fault& fault = among(faults, {Reason::missing_barrier, in.site, stored.site, run.region});
          each_lane(access, run, from, to, [&](int64_t lane, int64_t at) {
            if (moved(lane, at)) fault.add_lane(lane, at);
          });
        });
  });
  for (const Fault& fault : faults)
    if (fault.lanes) p.report(fault);
}

}  // namespace tw

#include "vm/marks.h"

#include <cstring>

#include "launch/launch.h"
#include "vm/defined_bits.h"
#include "vm/monitors.h"

namespace tw {
namespace {

// Calls `action(run, lane, address, mark)` for each element that has a marked byte.
template <class Action>
void each_marked_lane(const Access& access, Action action) {
  each_valid_run(access, [&](const Run& run, Storage& storage, int64_t begin, int64_t end) {
    if (!storage.marked(begin, end)) return;
    int64_t done = 0;  // the bytes of one element may have several marks
    storage.visit_marks(begin, end, [&](int64_t from, int64_t to, Mark mark) {
      each_lane(access, run, storage.address + from, storage.address + to,
                [&](int64_t lane, int64_t at) {
                  if (std::exchange(done, at) != at) action(run, lane, at, mark);
                });
    });
  });
}

uint64_t defined_at(const Access& access, const Run& run, int64_t address) {
  const Storage& storage = *run.region->storage;
  return storage.defined_bits(address - storage.address, access.size);
}

// Marks one element, of which `defined` bits are written.
void mark_element(const Access& access, const Run& run, int64_t address, Mark mark,
                  uint64_t defined) {
  Storage& storage = *run.region->storage;
  for (int64_t i = 0, at = address - storage.address; i < access.size; i++, at++, defined >>= 8)
    storage.set_marks(at, at + 1, uint8_t(defined) == 0xff ? 0 : mark, defined);
}

// The greatest and the least signed number, all ones, and then noise.
uint64_t poison_bits(int64_t poison, int64_t size, int64_t offset) {
  const uint64_t sign = uint64_t(1) << (8 * size - 1);
  if (poison <= 3) return poison == 1 ? sign - 1 : poison == 2 ? sign : ~uint64_t(0);
  const uint64_t noise = (offset + poison) * 0x9e3779b97f4a7c15;
  return (noise ^ noise >> 32) * 0xd6e8feb86659fd93 >> (64 - 8 * size);
}

}  // namespace

Plane read_marks(Program& p, const Instr& in, Access& access) {
  if (const Storage* only = access.only_storage(); only && !only->has_marks()) return {};
  Suspects suspects;
  Plane defined;
  each_marked_lane(access, [&](const Run& run, int64_t lane, int64_t at, Mark mark) {
    const bool is_first = kind_of(mark) == kUnwritten || !origin_of(mark);
    const int32_t origin = is_first ? p.launch.settings.origin + in.site : origin_of(mark);
    suspects.add({Reason::unwritten, in.site, -1, run.region, origin}, lane, at);
    if (kind_of(mark) == kClamped) access.suspect(lane) |= kClampedBit;
    if (const uint64_t some = is_float(access.type) ? 0 : defined_at(access, run, at)) {
      if (!defined) defined = Plane::zeros(access.shape, 8);
      defined.as<int64_t>()[lane] = sign_extended(some, access.type);
    }
  });
  suspects.taint(p, access, ~0u);
  return defined;
}

Plane poisoned(const Program& p, const Access& access, const Plane& packed) {
  Plane out(access.shape, access.size);
  memcpy(out.as(), packed.as(), access.shape.lanes * access.size);
  each_marked_lane(access, [&](const Run& run, int64_t lane, int64_t at, Mark mark) {
    if (kind_of(mark) == kClamped) return;  // its range is not known
    const uint64_t keep = defined_at(access, run, at);
    uint64_t bits = 0;
    memcpy(&bits, out.as() + lane * access.size, access.size);
    bits = (bits & keep) |
           (poison_bits(p.launch.settings.poison, access.size, at - run.region->address) & ~keep);
    memcpy(out.as() + lane * access.size, &bits, access.size);
  });
  return out;
}

void write_marks(Program& p, const Instr& in, const Access& access, const Plane& taint,
                 const Plane& defined) {
  const Shape& shape = access.shape;
  const bool any = all_bits(taint, shape) & p.causes.unwritten;
  if (Storage* only = access.only_storage(); only && !any && !only->has_marks()) {
    if (!access.runs.empty()) only->note_store(p.launch.settings.origin + in.site);
    return;
  }
  const Plane lanes = any ? expand(taint, shape, shape.dims) : Plane();
  const Plane known = any && defined ? expand(defined, shape, shape.dims) : Plane();
  auto mark_for = [&](uint32_t bits) {
    if (!(bits & p.causes.unwritten) || bits & kFaultedBit) return Mark(0);
    const int32_t origin = p.causes.lowest(bits & p.causes.unwritten).detail;
    return make_mark(bits & kClampedBit ? kClamped : kLoaded, origin);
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
    const uint64_t* some = known ? known.as<uint64_t>() + run.lane : nullptr;
    for (int64_t i = 0, stop; i < run.count; i = stop) {
      stop = i + 1;
      if (some) {
        mark_element(access, run, run.address + i * access.size, mark_for(bits[i]), some[i]);
        continue;
      }
      while (stop < run.count && bits[stop] == bits[i]) stop++;
      storage.set_marks(begin + i * access.size, begin + stop * access.size, mark_for(bits[i]));
    }
  }
}

void define_bits(Program& p, const Instr& in, const Access& access) {
  const Plane values = to_lanes(p.operand(in, 2), access.type, access.shape, access.shape.dims);
  const int32_t origin = p.launch.settings.origin + in.site;
  each_marked_lane(access, [&](const Run& run, int64_t lane, int64_t at, Mark mark) {
    const uint64_t value = read_lane(values.as() + lane * values.width, access.type);
    mark_element(access, run, at, kind_of(mark) == kUnwritten ? make_mark(kLoaded, origin) : mark,
                 defined_at(access, run, at) | (in.detail == "or" ? value : ~value));
  });
}

}  // namespace tw

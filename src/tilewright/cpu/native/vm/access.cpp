#include "vm/access.h"

#include <bit>
#include <cstring>

#include "launch/launch.h"

namespace tw {

static int64_t within_reach(Wide address) {
  return std::clamp<Wide>(address, INT64_MIN / 2, INT64_MAX / 2);
}

bool overflowed(const Program& p, const Value& pointer, const Region* region, int64_t address,
                Wide exact, int64_t size) {
  if (exact == address) return false;
  // A cast that unpacks the low half of a word loses nothing that was ever an index. Nor does a
  // byte that counts round a table of 256.
  const bool unpacked = p.code.narrows(pointer.wrap_site) && region &&
                        region->view.contains(address, size) &&
                        !region->storage->holds(within_reach(exact), size);
  return !unpacked;
}

Access::Access(Program& p, const Instr& in, Touch touch, bool in_order)
    : shape(p.operand_shape(in, 0)),
      type(DType(in.params[0])),
      size(memory_bytes(type)),
      runs(p.runs),
      p_(p),
      in_(in),
      pointer_(p.operand(in, 0)),
      mask_(p.operand(in, 1)),
      touch_(touch) {
  uint32_t bits = 0;
  if (pointer_.taint || mask_.taint) {
    const uint32_t of_mask = all_bits(mask_.taint, shape);
    const uint32_t of_address = all_bits(taint_where(pointer_.taint, mask_, true, shape), shape);
    // A load from an address made of unwritten values is harmless if it stays in its tensor for
    // any such values, and what it gives is discarded.
    if (touch == Touch::read) unwritten_causes_ = (of_mask | of_address) & p.causes.unwritten;
    p.use(of_mask & ~unwritten_causes_, in, Sink::mask);
    p.use(of_address & ~unwritten_causes_, in, Sink::address);
    bits = of_mask | of_address;
  }
  runs.clear();
  const bool plain = !(bits & (p.causes.garbage | unwritten_causes_)) && !pointer_.exact &&
                     !mask_.exact && !pointer_.owners && !p.launch.settings.per_lane;
  if (plain) find_runs(in_order);
  if (!plain || !runs_keep_hint()) find_runs_by_lane();
  if (!hull_is_valid() && !std::ranges::all_of(runs, [&](const Run& run) { return is_valid(run); }))
    sift_runs();
  for (const Fault& fault : faults_) p.report(fault);
  if (Touches* touches = p.launch.touches(p.worker); touches && !(in.flags & kAddressOnly)) {
    // To other launches, an atomic with the scope of one program is as a plain write.
    const bool is_plain = in.flags & kLocal && touch == Touch::update;
    const bool is_atomic = !(in.flags & kLocal) && in.flags & kAtomic;
    touches->add(p, in, is_plain ? Touch::write : is_atomic ? Touch::update : touch, runs, size);
  }
}

bool Access::corners_suffice(const Program& p, const Instr& in) {
  const Value &pointer = p.operand(in, 0), &mask = p.operand(in, 1);
  const Shape& shape = p.operand_shape(in, 0);
  const int64_t size = memory_bytes(DType(in.params[0]));
  if (pointer.shadowed() || mask.shadowed() || p.launch.settings.per_lane) return false;
  if (!mask.base) return true;
  if (pointer.data.vary == shape.dims && shape.dims) return false;  // it is scattered
  const Range offsets = data_range(pointer, DType::i64, shape);
  Wide low = pointer.base + offsets.low, high = pointer.base + offsets.high;
  int64_t grain = pointer.base;
  for (int64_t i = 0, count = pointer.data ? shape.count(pointer.data.vary) : 0; i < count; i++)
    grain |= pointer.data.as<int64_t>()[i];
  for (Dims left = pointer.slope; left; left &= left - 1) {
    const int d = std::countr_zero(left);
    const bool clipped = mask.slope >> d & 1;
    const Wide first = Wide(pointer.step[d]) * (clipped ? mask.box[d].low : 0);
    const Wide last = Wide(pointer.step[d]) * ((clipped ? mask.box[d].high : shape.size[d]) - 1);
    low += std::min(first, last);
    high += std::max(first, last);
    grain |= pointer.step[d];
  }
  const Region* region = pointer.region;
  return region && !(grain & (size - 1)) && low >= 0 && high < INT64_MAX / 2 &&
         region->view.contains(low, high - low + size) &&
         region->storage->holds(low, high - low + size);
}

void Access::write(const Run& run, const char* from) const {
  Storage& storage = *run.region->storage;
  const int64_t begin = run.address - storage.address, bytes = run.count * size;
  void* to = reinterpret_cast<void*>(run.address);
  storage.before_write(begin, begin + bytes);
  if (p_.launch.cooperative && storage.uses & kPolls && memcmp(to, from, bytes))
    p_.launch.changes++;
  copy_lanes(to, 1, from, lane_step, run.count, size);
}

uint32_t& Access::suspect(int64_t lane) {
  if (!taint) taint = Plane::zeros(shape, 4);
  return taint.as<uint32_t>()[lane];
}

inline void Access::add(int64_t address, int64_t lane, int64_t count, Region* region, bool stray) {
  covered += count;
  if (!runs.empty()) {
    Run& last = runs.back();
    if (uint64_t(address) - last.address == uint64_t(last.count * size) &&
        lane == last.lane + last.count * lane_step && region == last.region && stray == last.stray)
      return void(last.count += count);
  }
  runs.push_back({address, int32_t(lane), int32_t(count), region, stray});
}

// Calls `action(first, length)` for each stretch of true lanes.
template <class Action>
static void each_stretch(const uint8_t* live, int64_t count, Action action) {
  auto next = [&](int64_t from, bool wanted) -> int64_t {
    const void* found = memchr(live + from, wanted, count - from);
    return found ? static_cast<const uint8_t*>(found) - live : count;
  };
  for (int64_t first = next(0, true), end; first < count; first = next(end, true))
    action(first, (end = next(first, false)) - first);
}

void Access::find_runs(bool in_order) {
  if (!mask_.base) return;
  if (!shape.dims) return add(pointer_.base, 0, 1, pointer_.region, false);
  auto is_contiguous = [&](int d) {
    return pointer_.step_along(d) == size && !(pointer_.data.vary >> d & 1);
  };
  // Where lanes of a store share an address the last one wins, so runs of a store may cross the
  // order of the lanes only if they cannot overlap in part.
  auto may_run_along = [&](int d) {
    if (!is_contiguous(d) || touch_ == Touch::read) return is_contiguous(d);
    const Dims others = pointer_.slope & ~(Dims(1) << d);
    const int64_t live =
        mask_.slope >> d & 1 ? mask_.box[d].high - mask_.box[d].low : shape.size[d];
    return !pointer_.data && std::has_single_bit(others) &&
           pointer_.step[std::countr_zero(others)] >= live * size;
  };
  int along = std::bit_width(shape.dims) - 1;
  for (int d = along; d >= 0 && !in_order && !is_contiguous(along); d--)
    if (may_run_along(d)) along = d;

  if (std::has_single_bit(shape.dims) && is_contiguous(along) && !pointer_.data && !mask_.data) {
    const int64_t low = mask_.slope ? mask_.box[along].low : 0;
    const int64_t high = mask_.slope ? mask_.box[along].high : shape.lanes;
    return add(uint64_t(pointer_.base) + low * size, low, high - low, pointer_.region, false);
  }

  // Walks the rows along that dimension inside the mask's box.
  struct Cursor {
    uint64_t address;
    int64_t lane, pointer, mask;  // the last two index the planes
    void move(const Cursor& by, int64_t times) {
      address += by.address * times, lane += by.lane * times;
      pointer += by.pointer * times, mask += by.mask * times;
    }
  };
  int64_t strides[3][kMaxRank], count[kMaxRank], index[kMaxRank];
  shape.strides(shape.dims, strides[0]);
  shape.strides(pointer_.data.vary, strides[1]);
  shape.strides(mask_.data.vary, strides[2]);
  Cursor row{uint64_t(pointer_.base), 0, 0, 0}, steps[kMaxRank];
  for (int d = 0; d < shape.rank; d++) {
    const bool clipped = mask_.slope >> d & 1;
    steps[d] = {uint64_t(pointer_.step_along(d)), strides[0][d], strides[1][d], strides[2][d]};
    count[d] = clipped ? mask_.box[d].high - mask_.box[d].low : shape.size[d];
    index[d] = 0;
    if (clipped) row.move(steps[d], mask_.box[d].low);
  }
  lane_step = steps[along].lane;
  const uint64_t* offsets = pointer_.data ? pointer_.data.as<uint64_t>() : nullptr;
  const uint8_t* live = mask_.data ? mask_.data.as<uint8_t>() : nullptr;
  const int64_t at_once = is_contiguous(along) && !steps[along].mask ? count[along] : 1;
  const bool has_stretches = is_contiguous(along) && steps[along].mask == 1;
  Dims across = 0;
  for (int d = 0; d < shape.rank; d++) across |= Dims(d != along && count[d] != 1) << d;
  if (std::has_single_bit(across) && at_once == count[along]) {  // a matrix, and a run for each row
    const Cursor step = steps[std::countr_zero(across)];
    const int64_t rows = count[std::countr_zero(across)], bytes = at_once * size;
    runs.resize(rows);
    Run* next = runs.data();
    uint64_t end_address = 0;
    for (int64_t i = 0, end_lane = -1; i < rows; i++, row.move(step, 1)) {
      if (live && !live[row.mask]) continue;
      const uint64_t address = row.address + (offsets ? offsets[row.pointer] : 0);
      if (address == end_address && row.lane == end_lane) next[-1].count += at_once;
      else
        *next++ = {int64_t(address), int32_t(row.lane), int32_t(at_once), pointer_.region, false};
      end_address = address + bytes, end_lane = row.lane + at_once * lane_step, covered += at_once;
    }
    return runs.resize(next - runs.data());
  }
  for (int d = 0; d >= 0;) {
    Cursor at = row;
    if (has_stretches)
      each_stretch(live + at.mask, count[along], [&](int64_t first, int64_t length) {
        add(at.address + (offsets ? offsets[at.pointer] : 0) + first * size,
            at.lane + first * lane_step, length, pointer_.region, false);
      });
    for (int64_t i = 0; i < count[along] && !has_stretches; i += at_once, at.move(steps[along], 1))
      if (!live || live[at.mask])
        add(at.address + (offsets ? offsets[at.pointer] : 0), at.lane, at_once, pointer_.region,
            false);
    for (d = shape.rank - 1; d >= 0; d--) {
      if (d == along) continue;
      row.move(steps[d], 1);
      if (++index[d] < count[d]) break;
      row.move(steps[d], -std::exchange(index[d], 0));
    }
  }
}

bool Access::runs_keep_hint() const {
  const int64_t width = in_.params[2];
  if (width == 1) return true;
  if (Axis(shape, in_.params[1], ~0u).inner != lane_step) return runs.empty();
  return std::ranges::all_of(runs, [&](const Run& run) {
    return !((run.lane / lane_step | run.count | run.address / size) & (width - 1));
  });
}

// The GPU takes the address and the mask of a whole vector from its first lane.
void Access::check_hint(const int64_t* addresses, const uint8_t* live) {
  const int64_t width = in_.params[2], step = Axis(shape, in_.params[1], ~0u).inner;
  Fault fault{Reason::false_hint, in_.site, -1, pointer_.region, width * size};
  std::vector<int64_t> changed;
  for (int64_t lane = 0; lane < shape.lanes; lane++) {
    const int64_t place = lane / step % width, first = lane - place * step;
    if (taint && (suspect(lane) | suspect(first)) & kFaultedBit) continue;
    const bool moved = addresses[first] % (width * size) ||
                       uint64_t(addresses[lane]) != uint64_t(addresses[first]) + place * size;
    if (live[lane] != live[first] || (live[lane] && moved))
      fault.add_lane(changed.emplace_back(lane), addresses[lane]);
  }
  if (changed.empty()) return;
  if (touch_ != Touch::read) return faults_.push_back(fault);
  const uint32_t bit = p_.causes.add(fault);
  for (const int64_t lane : changed) suspect(lane) |= bit;
}

void Access::find_runs_by_lane() {
  runs.clear();
  covered = 0;
  lane_step = 1;
  const Plane addresses = to_lanes(pointer_, DType::ptr, shape, shape.dims);
  const Plane live = to_lanes(mask_, DType::i1, shape, shape.dims);
  const Plane owners = owner_lanes(pointer_, shape, shape.dims);
  const Plane of_address = taint_lanes(pointer_, shape, shape.dims);
  const Plane of_mask = taint_lanes(mask_, shape, shape.dims);
  const Plane exact = pointer_.exact ? expand(pointer_.exact, shape, shape.dims) : Plane();
  const Plane exact_live = mask_.exact ? expand(mask_.exact, shape, shape.dims) : Plane();
  for (int64_t lane = 0; lane < shape.lanes; lane++) {
    const int64_t address = addresses.as<int64_t>()[lane];
    const bool on = live.as<uint8_t>()[lane];
    Region* region = owners.as<Region*>()[lane];
    const uint32_t bits = of_mask.as<uint32_t>()[lane] | (on ? of_address.as<uint32_t>()[lane] : 0);
    bool stray = bits & p_.causes.garbage & ~unwritten_causes_;
    if (!stray && bits & unwritten_causes_) {
      p_.launch.unwritten_index.store(true, std::memory_order_relaxed);
      suspect(lane) |= bits & (unwritten_causes_ | kClampedBit);
      if (on && !is_valid({address, int32_t(lane), 1, region, false})) {
        const uint32_t moved = of_address.as<uint32_t>()[lane] & unwritten_causes_;
        const uint32_t causes = moved ? moved : bits & unwritten_causes_;
        p_.use(causes, in_, moved ? Sink::address : Sink::mask);
        stray = causes & p_.causes.garbage;
      }
    } else if (!stray && on && exact && exact.as<Wide>()[lane] != address) {
      const Wide meant = exact.as<Wide>()[lane];
      if (overflowed(p_, pointer_, region, address, meant, size)) {
        stray = !accepted(Reason::wrapped_address);
        Fault& fault = note(Reason::wrapped_address, lane, address, region);
        if (fault.lanes == 1)
          fault.other_site = pointer_.wrap_site, fault.detail = within_reach(meant);
      }
    } else if (!stray && exact_live && bool(exact_live.as<Wide>()[lane]) != on) {
      note(Reason::wrapped_mask, lane, address, region).other_site = mask_.wrap_site;
      stray = !accepted(Reason::wrapped_mask);
    }
    if (stray) note_stray_lane(lane, region);
    if (on) add(address, lane, 1, region, stray);
  }
  if (in_.params[2] > 1) check_hint(addresses.as<int64_t>(), live.as<uint8_t>());
}

bool Access::accepted(Reason reason) const {
  return p_.launch.accepted.contains({in_.site, reason});
}

inline bool Access::is_valid(const Run& run) const {
  const int64_t bytes = run.count * size;
  return run.region && run.region->storage->holds(run.address, bytes) &&
         (run.stray ||
          (!(run.address & (size - 1)) && run.region->view.contains(run.address, bytes)));
}

// For many runs, a quicker test that is enough in a dense tensor.
bool Access::hull_is_valid() const {
  if (runs.size() < 4 || !only_storage() || !pointer_.region->view.dense()) return false;
  uint64_t low = UINT64_MAX, high = 0, bits = 0;
  for (const Run& run : runs) {
    low = std::min<uint64_t>(low, run.address);
    high = std::max<uint64_t>(high, run.address + uint64_t(run.count * size));
    bits |= run.address;
  }
  return !(bits >> 62 | (bits & (size - 1))) && only_storage()->holds(low, high - low) &&
         pointer_.region->view.contains(low, high - low);
}

void Access::sift_runs() {
  std::swap(runs, p_.spare_runs);
  runs.clear();
  covered = 0;
  for (const Run& run : p_.spare_runs) {
    if (is_valid(run)) {
      add(run.address, run.lane, run.count, run.region, run.stray);
      continue;
    }
    for (int64_t i = 0; i < run.count; i++) {
      const int64_t address = uint64_t(run.address) + i * size, lane = run.lane + i * lane_step;
      const bool inside = run.region && run.region->storage->holds(address, size);
      if (in_.spills) {  // it is bound to leave the view, and an allocation has room after its end
        if (inside) add(address, lane, 1, run.region, run.stray);
        continue;
      }
      Reason reason = Reason::none;
      if (!inside) reason = run.region ? Reason::outside_storage : Reason::wild_pointer;
      else if (address & (size - 1)) reason = Reason::unaligned_pointer;
      else if (!run.region->view.contains(address, size))
        reason = !p_.launch.in_some_view(address, size) ? Reason::outside_view
                 : touch_ == Touch::read                ? Reason::reads_other_view
                                                        : Reason::writes_other_view;
      if (reason != Reason::none && !run.stray) note(reason, lane, address, run.region);
      const bool stray = run.stray || (reason != Reason::none &&
                                       reason != Reason::reads_other_view && !accepted(reason));
      if (stray) note_stray_lane(lane, run.region);
      if (inside) add(address, lane, 1, run.region, stray);
      else dropped.push_back(lane);
    }
  }
}

void Access::note_stray_lane(int64_t lane, Region* region) {
  suspect(lane) |= kFaultedBit;
  if (touch_ == Touch::read || in_.flags & kAddressOnly) return;
  if (region) region->storage->incomplete.store(true, std::memory_order_relaxed);
  else p_.launch.mark_all_incomplete();
}

Fault& Access::note(Reason reason, int64_t lane, int64_t address, const Region* region) {
  const Fault wanted{reason, in_.site, -1, region};
  auto fault = std::ranges::find_if(faults_, [&](const Fault& known) {
    return known.reason == reason && known.argument() == wanted.argument();
  });
  if (fault == faults_.end()) fault = faults_.insert(fault, wanted);
  if (fault->region == region) fault->add_lane(lane, address);
  return *fault;
}

}  // namespace tw

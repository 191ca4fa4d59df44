// Loads, stores and atomics.
#include <cstring>

#include "launch/launch.h"
#include "vm/marks.h"
#include "vm/monitors.h"
#include "vm/ops.h"
#include "vm/scattered.h"

namespace tw {
namespace {

const Shape kScalar{};

char* at(int64_t address) { return reinterpret_cast<char*>(address); }

// The lanes of `value` as memory holds them.
Plane encode(const Value& value, DType type, const Shape& shape) {
  const Plane own = to_lanes(value, type, shape, value.vary());
  const Convert convert = lanes().encode(type);
  if (!convert) return expand(own, shape, shape.dims);
  const Plane packed(shape.count(own.vary), memory_bytes(type), own.vary);
  convert(packed.as(), own.as(), shape.count(own.vary));
  return expand(packed, shape, shape.dims);
}

Value decode(Plane packed, DType type, const Shape& shape) {
  const Convert convert = lanes().decode(type);
  if (!convert) return from_lanes(std::move(packed), type);
  Plane wide(shape, lane_bytes(type));
  convert(wide.as(), packed.as(), shape.lanes);
  return from_lanes(std::move(wide), type);
}

// Handles an access that is only checked. One fault for each site of a program is enough there.
bool check_address_only(Program& p, const Instr& in, Touch touch) {
  if (!(in.flags & kAddressOnly)) return false;
  if (!Access::corners_suffice(p, in) && !Scattered(p, in) && !p.has_reported(in.site))
    Access(p, in, touch, false);
  return true;
}

// A NaN or an infinity that comes from memory is no program's fault, nor is what follows from it.
void excuse_non_finite(Program& p, Access& access, const Value& loaded) {
  const Plane classes = float_classes(loaded, access.type, access.shape);
  if (!all_bits(classes, access.shape)) return;
  const uint32_t bit = p.causes.add({});
  for (const Run& run : access.runs)
    for (int64_t i = 0, lane = run.lane; i < run.count; i++, lane += access.lane_step)
      if (classes.as<uint32_t>()[lane]) access.suspect(lane) |= bit;
}

// What a load gives the lanes that its mask turns off.
const Value& filler(const Program& p, const Instr& in) {
  static const Value zero;
  return in.operands.size() > 2 ? p.operand(in, 2) : zero;
}

// The taint of the lanes that the mask turns off.
Plane filler_taint(Program& p, const Instr& in, const Shape& shape) {
  const Value& mask = p.operand(in, 1);
  if (in.operands.size() > 2) return taint_where(p.operand(in, 2).taint, mask, false, shape);
  const uint32_t bit = p.causes.add({Reason::no_other, in.site, -1, p.operand(in, 0).region});
  return taint_where(repeat(&bit, 4, shape, 0), mask, false, shape);
}

void prefetch_next(Program& p, const Instr& in, const Access& access) {
  constexpr int64_t kCachedBytes = 2 << 20;  // a smaller storage is likely in the cache
  if (access.runs.empty() || access.runs[0].region->storage->size_bytes <= kCachedBytes) return;
  const Run &first = access.runs.front(), &last = access.runs.back();
  const int64_t bytes = access.covered * access.size;
  if (last.address + last.count * access.size - first.address == bytes)
    p.prefetcher.follow(in.site, first.address, bytes);
}

// Gives `other` to the lanes that are in no run, and perhaps to more.
void fill_gaps(const Plane& tile, const Access& access, const Plane& other) {
  const int64_t step = bool(other.vary), width = tile.width;
  auto fill = [&](int64_t from, int64_t to) {
    if (from < to)
      copy_lanes(tile.as() + from * width, 1, other.as() + from * step * width, step, to - from,
                 width);
  };
  int64_t filled = 0;
  // Long runs in the order of their lanes leave a few gaps.
  if (access.lane_step == 1 && access.covered > 32 * std::ssize(access.runs))
    for (const Run& run : access.runs) fill(std::exchange(filled, run.lane + run.count), run.lane);
  fill(filled, access.shape.lanes);
  for (const int32_t lane : access.dropped) memset(tile.as() + lane * width, 0, width);
}

// The tile that a load gives: as memory holds its elements, or else through `convert`.
Plane fetch(const Access& access, const Value& other, Convert convert = nullptr) {
  const Shape& shape = access.shape;
  const int64_t width = convert ? lane_bytes(access.type) : access.size;
  const Run* first = access.runs.data();
  if (access.runs.size() == 1 && access.lane_step == 1 && first->count == shape.lanes &&
      !first->stray && !first->region->storage->changes() && !convert)
    return Plane::borrow(at(first->address), shape, width);
  Plane tile(shape, width);
  if (access.covered < shape.lanes) {
    const Shape& own = other.uniform() ? kScalar : shape;
    fill_gaps(
        tile, access,
        convert ? to_lanes(other, access.type, own, own.dims) : encode(other, access.type, own));
  }
  for (const Run& run : access.runs) {
    if (constexpr int kAhead = 12; &access.runs.back() - &run >= kAhead)
      prefetch_start(at((&run)[kAhead].address), (&run)[kAhead].count * access.size);
    char* to = tile.as() + run.lane * width;
    if (convert) convert(to, at(run.address), run.count);
    else copy_lanes(to, access.lane_step, at(run.address), 1, run.count, width);
  }
  return tile;
}

bool load_scattered(Program& p, const Instr& in) {
  const Scattered scattered(p, in);
  if (!scattered) return false;
  const Shape& shape = p.shape(in);
  const DType type = DType(in.params[0]);
  Plane packed(shape, memory_bytes(type));
  if (Touches* touches = p.launch.touches(p.worker))
    touches->add(p, in, Touch::read, scattered, packed.width);
  if (scattered.live)
    memcpy(packed.as(), encode(filler(p, in), type, shape).as(), shape.lanes * packed.width);
  with_width(packed.width, [&](auto lane) {
    scattered.each_lane([to = packed.as<decltype(lane)>()](int64_t i, const char* memory) {
      memcpy(to + i, memory, sizeof lane);
    });
  });
  Value& out = p.emplace(in, [&] { return decode(std::move(packed), type, shape); });
  if (scattered.live) out.taint = filler_taint(p, in, shape);
  return true;
}

void load_lanes(Program& p, const Instr& in) {
  if (check_address_only(p, in, Touch::read) || load_scattered(p, in)) return;
  if (in.flags & kAtomic) p.take_turn();
  Access access(p, in, Touch::read, false);
  const Shape& shape = access.shape;
  const bool whole = access.covered == shape.lanes;
  // Long runs are converted as they are copied.
  const bool direct = access.lane_step == 1 && access.covered >= 16 * std::ssize(access.runs) &&
                      !p.launch.settings.poison && !p.launch.settings.per_lane;
  const Convert convert = direct ? lanes().decode(access.type) : nullptr;
  Plane packed = fetch(access, filler(p, in), convert);
  prefetch_next(p, in, access);
  // Bits are defined only if it is known which memory they come from.
  const bool valid = !access.taint;
  Plane defined = read_marks(p, in, access);
  if (p.launch.settings.poison && access.taint) packed = poisoned(p, access, packed);
  if (const Region* only = p.operand(in, 0).region;
      !only || only->storage->changes() || in.flags & kAcquire) {
    watch_races(p, in, access, Touch::read, nullptr);
    p.lanes.watch(in, access, Touch::read, nullptr);
  }
  Value& out = p.emplace(in, [&] {
    return convert ? from_lanes(std::move(packed), access.type)
                   : decode(std::move(packed), access.type, shape);
  });
  if (p.launch.settings.watch_finite) excuse_non_finite(p, access, out);
  if (access.taint || !whole)
    out.taint = merge_taint(access.taint, whole ? Plane() : filler_taint(p, in, shape), shape);
  if (defined && valid) out.defined = std::move(defined);
}

// An address from a table that describes its tensors belongs to one of them, as an argument does.
void load(Program& p, const Instr& in) {
  load_lanes(p, in);
  if (p.launch.listed.empty() || in.results.empty() || !p.operand(in, 0).uniform()) return;
  const auto found = p.launch.listed.find(p.operand(in, 0).base);
  if (found != p.launch.listed.end()) p.registers[in.results[0]].region = found->second;
}

// Reports the causes among the live lanes of operand `i`, and returns their taint.
Plane use_stored(Program& p, const Instr& in, int i) {
  if (!p.operand(in, i).taint) return {};
  const Shape& shape = p.operand_shape(in, 0);
  const Plane taint = taint_where(p.operand(in, i).taint, p.operand(in, 1), true, shape);
  p.use(all_bits(taint, shape), in, Sink::store);
  return taint;
}

void store(Program& p, const Instr& in) {
  if (check_address_only(p, in, Touch::write)) return;
  const Plane taint = use_stored(p, in, 2);
  const bool in_order =
      p.launch.pass != Pass::footprints || p.launch.cooperative || (taint && p.causes.unwritten);
  Access access(p, in, Touch::write, in_order);
  store_to(p, in, access, taint);
}

// The lanes that TMA writes past the end of a row, up to the next multiple of 16 bytes. They are
// checked and not written. `detail` is "add" if they would be added to memory.
void spill(Program& p, const Instr& in) {
  if (!p.launch.settings.tma) return;
  Access access(p, in, Touch::write, true);
  const Plane packed = encode(p.operand(in, 2), access.type, access.shape);
  Fault fault{Reason::row_tail, in.site, -1, p.operand(in, 0).region};
  each_valid_run(access, [&](const Run& run, Storage& storage, int64_t begin, int64_t) {
    for (int64_t i = 0, size = access.size, zero = 0; i < run.count; i++, begin += size) {
      const void* same =
          in.detail == "add" ? static_cast<void*>(&zero) : at(run.address + i * size);
      if (memcmp(same, packed.as() + (run.lane + i) * size, size) &&
          !storage.marked(begin, begin + size))
        fault.add_lane(run.lane + i, run.address + i * size);
    }
  });
  if (fault.lanes) p.report(fault);
  if (!(in.flags & kAtomic)) watch_races(p, in, access, Touch::write, packed.as());
}

// Lanes take their turns in order, so those that share an address all count.
void apply_atomic(Program& p, const Instr& in, const Access& access, const Plane& old) {
  const Shape& shape = access.shape;
  const DType type = access.type;
  const int64_t size = access.size, width = lane_bytes(type);
  const Convert unpack = lanes().decode(type), pack = lanes().encode(type);
  const Plane values = in.kernel ? to_lanes(p.operand(in, 2), type, shape, shape.dims)
                                 : encode(p.operand(in, 2), type, shape);
  const Plane expected = in.operands.size() > 3 ? encode(p.operand(in, 3), type, shape) : Plane();
  const Plane wide(shape, width), result(shape, width), packed(shape, size);
  for (const Run& run : access.runs) {
    char* before =
        static_cast<char*>(memcpy(old.as() + run.lane * size, at(run.address), run.count * size));
    const char* after = values.as() + run.lane * values.width;
    if (in.kernel) {
      if (unpack) unpack(wide.as(), before, run.count);
      const void* inputs[] = {unpack ? wide.as() : before, after};
      in.kernel(result.as(), inputs, run.count);
      if (in.round) in.round(result.as(), run.count);
      if (pack) pack(packed.as(), result.as(), run.count);
      after = pack ? packed.as() : result.as();
    } else if (expected) {
      for (int64_t i = 0; i < run.count * size; i += size) {
        const bool equal = !memcmp(before + i, expected.as() + run.lane * size + i, size);
        memcpy(packed.as() + i, (equal ? after : before) + i, size);
      }
      after = packed.as();
    }
    access.write(run, after);
  }
}

// Whether it can be one of the `Updates`. A stray run may not be aligned.
bool only_accumulates(const Program& p, const Instr& in, const Access& access) {
  const bool is_unread = in.results.empty() || std::ranges::count(in.dying, in.results[0]);
  return is_unread && in.kernel && access.type == lane_type(access.type) && !p.launch.cooperative &&
         !p.launch.settings.watch_finite && !p.launch.settings.per_lane &&
         std::ranges::none_of(access.runs, &Run::stray);
}

// Whether nothing but other atomics could tell when it is applied.
bool may_be_late(const Program& p, const Instr& in) {
  const Region* region = p.operand(in, 0).region;
  return p.launch.updates_may_be_late && region && !p.operand(in, 0).owners &&
         !(region->storage->uses & (kReads | kWrites));
}

// Taints the lanes whose update took finite numbers to an infinity.
void watch_atomic_finite(Program& p, const Instr& in, const Access& access, const Value& old) {
  const Shape& shape = access.shape;
  Plane packed = Plane::zeros(shape, access.size);
  for (const Run& run : access.runs)
    memcpy(packed.as() + run.lane * access.size, at(run.address), run.count * access.size);
  Value now = decode(std::move(packed), access.type, shape);
  const Plane inputs = merge_taint(float_classes(old, access.type, shape),
                                   float_classes(p.operand(in, 2), access.type, shape), shape);
  if (all_bits(taint_where(inputs, p.operand(in, 1), true, shape), shape)) return;
  watch_finite(p, in, inputs, now);
  p.use(all_bits(now.taint, shape), in, Sink::store);
}

// For a histogram and its like, in a type that needs no conversion.
bool update_scattered(Program& p, const Instr& in) {
  const DType type = DType(in.params[0]);
  if (!in.kernel || type != lane_type(type) || p.operand(in, 2).taint || p.launch.history)
    return false;
  const Scattered scattered(p, in);
  if (!scattered) return false;
  p.take_turn();
  scattered.before_write(*p.operand(in, 0).region->storage, memory_bytes(type));
  if (Touches* touches = p.launch.touches(p.worker))
    touches->add(p, in, Touch::update, scattered, memory_bytes(type));
  const Shape& shape = p.shape(in);
  const Plane values = to_lanes(p.operand(in, 2), type, shape, shape.dims);
  Plane old = Plane::zeros(shape, values.width);
  with_width(old.width, [&](auto lane) {
    scattered.each_lane([&](int64_t i, char* memory) {
      const void* inputs[] = {memcpy(old.as() + i * sizeof lane, memory, sizeof lane),
                              values.as() + i * sizeof lane};
      in.kernel(memory, inputs, 1);
    });
  });
  p.emplace(in, [&] { return from_lanes(std::move(old), type); });
  return true;
}

// The operands after the mask are the value and, for a compare-and-swap, what is expected.
void atomic(Program& p, const Instr& in) {
  const int64_t copies = p.launch.settings.program_threads / p.operand_shape(in, 0).lanes;
  if (in.flags & kEveryThread && copies > 1 && p.operand(in, 1).base)
    p.report({Reason::repeated_atomic, in.site, -1, p.operand(in, 0).region, copies});
  if (check_address_only(p, in, Touch::update) || update_scattered(p, in)) return;
  Plane stored = use_stored(p, in, 2);
  const Shape& shape = p.operand_shape(in, 0);
  if (in.operands.size() > 3) stored = merge_taint(stored, use_stored(p, in, 3), shape);
  Access access(p, in, Touch::update, true);
  const bool accumulates = only_accumulates(p, in, access),
             is_late = accumulates && may_be_late(p, in);
  if (!access.runs.empty() && !is_late) p.take_turn();
  read_marks(p, in, access);
  p.lanes.watch(in, access, Touch::update, nullptr);
  watch_races(p, in, access, Touch::update, nullptr);
  // One thread does a scalar atomic, and hands the result to the others across a barrier.
  if (!shape.rank && in.flags & kAcquire) p.lanes.fence(Fence::barrier);
  Plane old;
  if (!accumulates) {
    apply_atomic(p, in, access, old = Plane::zeros(shape, access.size));
  } else if (!access.runs.empty()) {
    p.updates.add(access, in.kernel, to_lanes(p.operand(in, 2), access.type, shape, shape.dims));
    if (!is_late || p.updates.full()) p.take_turn();
  }
  if (in.detail != "xchg") p.use(all_bits(access.taint, shape), in, Sink::store);
  if (!stored && access.taint && (in.detail == "and" || in.detail == "or"))
    define_bits(p, in, access);
  else
    write_marks(p, in, access,
                in.detail == "xchg" ? stored : merge_taint(stored, access.taint, shape));
  if (!old) return;
  Value out = decode(std::move(old), access.type, shape);
  if (p.launch.settings.watch_finite && is_float(access.type))
    watch_atomic_finite(p, in, access, out);
  out.taint = access.taint;
  p.set(in, std::move(out));
}

}  // namespace

void store_to(Program& p, const Instr& in, Access& access, const Plane& taint) {
  if (access.runs.empty()) return;
  const Plane packed = encode(p.operand(in, 2), access.type, access.shape);
  p.lanes.watch(in, access, Touch::write, packed.as());
  watch_races(p, in, access, Touch::write, packed.as());
  for (const Run& run : access.runs) access.write(run, packed.as() + run.lane * access.size);
  write_marks(p, in, access, taint, p.operand(in, 2).defined);
  prefetch_next(p, in, access);
}

bool begin_store(Program& p, const Instr& in, Access& access) {
  if (p.lanes.needs_content(access)) return false;
  p.lanes.watch(in, access, Touch::write, nullptr);
  watch_races(p, in, access, Touch::write, nullptr);
  for (const Run& run : access.runs) {
    const int64_t begin = run.address - run.region->storage->address;
    run.region->storage->before_write(begin, begin + run.count * access.size);
  }
  return true;
}

void end_store(Program& p, const Instr& in, const Access& access) {
  write_marks(p, in, access, {}, {});
}

const OpTable kMemoryOps = {{"load", load}, {"store", store}, {"atomic", atomic}, {"spill", spill}};

}  // namespace tw
